"""The sizes that families share, read from the metadata and held to what the kernels support."""

from hipfire_cli.architectures.loader import MAX_HEADS, MAX_LAYERS, Keys
from hipfire_cli.backends.abi import CONSTANTS

MAX_TAPS = 8


def trunk_layers(keys: Keys) -> int:
    """`block_count` includes the head, where the file declares one."""
    blocks = keys.size("block_count", MAX_LAYERS)
    return blocks - keys.size("nextn_predict_layers", blocks - 1, least=0, default=0)


class Sizes:
    streams = 1

    def __init__(self, keys: Keys) -> None:
        self.layers = trunk_layers(keys)
        self.width = keys.hidden_width()
        self.eps = keys.eps()
        self.heads = keys.size("attention.head_count", MAX_HEADS)
        self.kv_heads = keys.divisor("attention.head_count_kv", self.heads, self.heads)
        self.head_size = keys.head_size("attention.key_length", self.width // self.heads)


class HybridSizes(Sizes):
    """Of a model in which Gated DeltaNet replaces most layers' attention."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.value_heads = keys.size("ssm.time_step_rank", MAX_HEADS)
        self.key_heads = keys.divisor("ssm.group_count", self.value_heads)
        self.state_size = keys.head_size("ssm.state_size")
        self.taps = keys.size("ssm.conv_kernel", MAX_TAPS)
        self.recurrent = _recurrent_layers(keys, self.layers)


class ExpertSizes:
    def __init__(self, keys: Keys) -> None:
        self.count = keys.size("expert_count", CONSTANTS["MAX_EXPERTS"])
        self.used = keys.size("expert_used_count", min(self.count, CONSTANTS["MAX_SLOTS"] - 1))
        self.width = keys.size("expert_feed_forward_length")
        self.shared_width = keys.size("expert_shared_feed_forward_length")


def _recurrent_layers(keys: Keys, layers: int) -> list[bool]:
    if "attention.recurrent_layers" in keys.values:
        flags = keys.values.integers("attention.recurrent_layers")
        keys.require(len(flags) >= layers, "attention.recurrent_layers", "a flag for each layer")
        return [bool(flag) for flag in flags[:layers]]
    interval = keys.size("full_attention_interval", MAX_LAYERS, default=4)
    return [(layer + 1) % interval != 0 for layer in range(layers)]
