"""A model's hyperparameters, read from its metadata and held to what the kernels support."""

import json
import math
from collections.abc import Container, Sequence

import numpy as np

from hipfire_cli.backends.abi import GROUP
from hipfire_cli.errors import ModelError
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.weights.gguf_file import GgufModel

HEAD_SIZES = (64, 128, 256, 512)
MAX_WIDTH = 1 << 17
MAX_HEADS = 256
MAX_LAYERS = 1024
MAX_TAPS = 8  # of a convolution


class Keys:
    """The metadata under the architecture's name."""

    def __init__(self, file: GgufModel) -> None:
        self.file = file
        self.values = file.metadata.scoped(file.architecture)

    def refuse(self, reason: str) -> ModelError:
        return ModelError(f"{self.file.path}: {reason}")

    def require(self, holds: bool, key: str, rule: str) -> None:
        if not holds:
            raise self.refuse(f"{self.file.architecture}.{key} is not supported: it must be {rule}")

    def size(self, key: str, most: int = MAX_WIDTH, *, least: int = 1, default: int | None = None) -> int:
        value = self.values.integer(key, default)
        self.require(least <= value <= most, f"{key} = {value}", f"from {least} to {most}")
        return value

    def per_layer(self, key: str, layers: int, most: int = MAX_WIDTH, *, least: int = 1) -> list[int]:
        """One number may stand for all."""
        if not self.values.length(key):
            return [self.size(key, most, least=least)] * layers
        sizes = self.values.integers(key)[:layers]
        fits = len(sizes) == layers and least <= min(sizes) and max(sizes) <= most
        self.require(fits, key, f"from {least} to {most}, for each of {layers} layers")
        return sizes

    def one_of(self, key: str, allowed: Container[int], rule: str, default: int | None = None) -> int:
        value = self.values.integer(key, default)
        self.require(value in allowed, f"{key} = {value}", rule)
        return value

    def head_size(self, key: str, default: int | None = None) -> int:
        return self.one_of(key, HEAD_SIZES, "64, 128, 256 or 512", default)

    def divisor(self, key: str, multiple: int, default: int | None = None) -> int:
        divisors = [size for size in range(1, multiple + 1) if multiple % size == 0]
        return self.one_of(key, divisors, f"a divisor of {multiple}", default)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.values.number(key, default)
        self.require(value > 0, f"{key} = {value}", "positive")
        return value

    def scale(self, key: str) -> float | None:
        """A positive multiplier, if one is set. Writers use 0 for none."""
        return self.positive(key) if self.values.number(key, 0) else None

    def neutral(self, key: str, allowed: Sequence[float | str]) -> None:
        """Refuse a key that nothing applies, unless its value, or each layer's, changes nothing."""
        if key not in self.values:
            return
        value = self.values.value(key)
        for item in np.unique(value).tolist() if isinstance(value, np.ndarray) else [value]:
            fits = any(_same(item, neutral) for neutral in allowed)
            self.require(fits, f"{key} = {json.dumps(item):.40}", json.dumps(allowed[0]))

    def hidden_width(self) -> int:
        return self.one_of("embedding_length", range(GROUP, MAX_WIDTH, GROUP), f"a multiple of {GROUP}")

    def eps(self) -> float:
        return self.positive("attention.layer_norm_rms_epsilon")


def _same(value: object, wanted: float | str) -> bool:
    """Whether two values are equal as the float32 that files hold."""
    if isinstance(value, float) and not isinstance(wanted, str):
        return math.isclose(value, wanted, rel_tol=1e-6)
    return value == wanted


def trunk_layers(keys: Keys) -> int:
    """The layers without the head, which `block_count` includes where the file declares one."""
    blocks = keys.size("block_count", MAX_LAYERS)
    return blocks - keys.size("nextn_predict_layers", blocks - 1, least=0, default=0)


def _kv_heads(keys: Keys, layers: int, heads: int) -> int:
    """The key heads. ollama gives a number for each layer, which is 0 where there is no attention."""
    if not keys.values.length(key := "attention.head_count_kv"):
        return keys.divisor(key, heads, heads)
    counts = set(keys.per_layer(key, layers, heads, least=0)) - {0} or {heads}
    keys.require(len(counts) == 1 and heads % min(counts) == 0, key, f"one divisor of {heads} in all layers")
    return min(counts)


class Sizes:
    streams = 1

    def __init__(self, keys: Keys) -> None:
        self.layers = trunk_layers(keys)
        self.width = keys.hidden_width()
        self.eps = keys.eps()
        self.heads = keys.size("attention.head_count", MAX_HEADS)
        self.kv_heads = _kv_heads(keys, self.layers, self.heads)
        self.head_size = keys.head_size("attention.key_length", self.width // self.heads)
        self.score_scale = self.read_score_scale(keys)
        self.windows = self.read_windows(keys)

    def read_score_scale(self, keys: Keys) -> float | None:
        """What multiplies the attention scores. None is one over the root of the head's size."""
        keys.neutral("attention.scale", (self.head_size**-0.5, 0))
        return None

    def read_windows(self, keys: Keys) -> list[int]:
        """For each layer, how many positions a row sees. 0 is all."""
        if window := keys.values.integer("attention.sliding_window", 0):
            covers_all = window >= keys.values.integer("context_length")
            keys.require(covers_all, f"attention.sliding_window = {window}", "0, or the whole context")
        return [0] * self.layers


class HybridSizes(Sizes):
    """The sizes of a model in which Gated DeltaNet replaces most layers' attention."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.value_heads = keys.size("ssm.time_step_rank", MAX_HEADS)
        self.key_heads = keys.divisor("ssm.group_count", self.value_heads)
        self.state_size = keys.one_of("ssm.state_size", HEAD_SIZES[:3], "64, 128 or 256")
        self.taps = keys.size("ssm.conv_kernel", MAX_TAPS)
        self.recurrent = _recurrent_layers(keys, self.layers)


class ExpertSizes:
    def __init__(
        self, keys: Keys, *, shared: bool = True, width_key: str = "expert_feed_forward_length"
    ) -> None:
        self.count = keys.size("expert_count", CONSTANTS["MAX_EXPERTS"])
        self.used = keys.size("expert_used_count", min(self.count, CONSTANTS["MAX_SLOTS"] - 1))
        self.width = keys.size(width_key)
        self.shared_width = keys.size("expert_shared_feed_forward_length") if shared else 0


def _recurrent_layers(keys: Keys, layers: int) -> list[bool]:
    if "attention.recurrent_layers" in keys.values:
        flags = keys.values.integers("attention.recurrent_layers")
        keys.require(len(flags) >= layers, "attention.recurrent_layers", "a flag for each layer")
        return [bool(flag) for flag in flags[:layers]]
    interval = keys.size("full_attention_interval", MAX_LAYERS, default=4)
    return [(layer + 1) % interval != 0 for layer in range(layers)]
