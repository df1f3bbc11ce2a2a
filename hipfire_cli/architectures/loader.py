"""Reads a model's sizes and tensors. Each is checked before it reaches a device."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

from hipfire_cli.architectures.placement import Placement
from hipfire_cli.backends.abi import FORMATS, GROUP, TABLE_FORMATS
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Shape
from hipfire_cli.errors import ModelError
from hipfire_cli.ops.attention import Attention, AttentionCache
from hipfire_cli.ops.deltanet import DeltaNet, DeltaNetState
from hipfire_cli.ops.ple import Ple
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.tensor import Table, Tensor

HEAD_SIZES = (64, 128, 256)
MAX_WIDTH = 1 << 17
MAX_HEADS = 256
MAX_LAYERS = 1024
MAX_VOCABULARY = 1 << 21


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

    def one_of(self, key: str, allowed: Container[int], rule: str, default: int | None = None) -> int:
        value = self.values.integer(key, default)
        self.require(value in allowed, f"{key} = {value}", rule)
        return value

    def head_size(self, key: str, default: int | None = None) -> int:
        return self.one_of(key, HEAD_SIZES, "64, 128 or 256", default)

    def divisor(self, key: str, multiple: int, default: int | None = None) -> int:
        divisors = [size for size in range(1, multiple + 1) if multiple % size == 0]
        return self.one_of(key, divisors, f"a divisor of {multiple}", default)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.values.number(key, default)
        self.require(value > 0, f"{key} = {value}", "positive")
        return value

    def hidden_width(self) -> int:
        return self.one_of("embedding_length", range(GROUP, MAX_WIDTH, GROUP), f"a multiple of {GROUP}")

    def eps(self) -> float:
        return self.positive("attention.layer_norm_rms_epsilon")


def _squeezed(shape: Shape) -> list[int]:
    return [*(length for length in shape[:-1] if length != 1), shape[-1]]


@dataclass(frozen=True)
class Loader:
    """Tensors are named as in the file, without `prefix` and without `.weight`."""

    backend: Backend
    file: GgufModel
    context: int
    placement: Placement
    eight_bit_state: bool = False
    on_upload: Callable[[int], None] = lambda _: None
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    matrices: list[Matrix] = field(default_factory=list)
    # What later tokens overwrite. With the caches, which only grow, it is all that a sequence has.
    state: list[Buffer] = field(default_factory=list)

    def block(self, index: int) -> "Loader":
        return replace(self, prefix=f"blk.{index}.")

    def _find(self, name: str) -> Tensor | None:
        tensors, name = self.file.tensors, self.prefix + name
        return tensors.get(f"{name}.weight") or tensors.get(name)

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def tensor(self, name: str, *shapes: Shape, scalable: bool = False) -> Tensor:
        """It must have one of `shapes`, apart from axes of length 1. An axis of -1 may be any length."""
        tensor = self._find(name)
        if tensor is None:
            raise ModelError(f"{self.file.path}: the tensor {self.prefix}{name}.weight is missing")
        formats = FORMATS | TABLE_FORMATS if scalable else FORMATS
        if tensor.type.id not in formats:
            raise ModelError(
                f"{tensor.path}: the tensor {tensor.name} has the type {tensor.type.name}, which is not "
                f"supported. Use a file with only {', '.join(formats.values())}"
            )
        if f"{name}.scale" in self and not scalable:
            raise ModelError(
                f"{tensor.path}: the tensor {tensor.name} has a separate scale, which is not supported"
            )
        self.taken.add(tensor.name)
        for shape in shapes:
            wanted = tuple(tensor.shape[0] if length == -1 else length for length in shape)
            if _squeezed(wanted) == _squeezed(tensor.shape):
                return replace(tensor, shape=wanted)
        raise ModelError(
            f"{tensor.path}: the tensor {tensor.name} has the shape {list(tensor.shape)}, "
            f"but the metadata implies {list(shapes[0])}"
        )

    def floats(self, name: str, shape: Shape, *other_shapes: Shape) -> Buffer:
        return self.backend.upload(self.tensor(name, shape, *other_shapes).floats().reshape(shape))

    def matrix(self, name: str, *shape: int) -> Matrix:
        tensor = self.tensor(name, shape)
        stored = HostMatrix.of(tensor)
        # A head is read at every draft step, so its experts never leave the device.
        movable = name.endswith("_exps") and "nextn.enorm" not in self
        matrix = self.placement.upload(self.prefix, stored) if movable else self.backend.upload_matrix(stored)
        self.matrices.append(matrix)
        self.on_upload(tensor.nbytes)
        return matrix

    def attention_cache(self, layer: Attention) -> AttentionCache:
        cache = AttentionCache(self.backend, layer, self.context)
        if layer.indexer:
            self.state.append(cache.raw_keys)
        return cache

    def deltanet_state(self, layer: DeltaNet) -> DeltaNetState:
        state = DeltaNetState(self.backend, layer, eight_bit=self.eight_bit_state)
        self.state.extend(filter(None, (state.checkpoint, state.scales, state.inputs)))
        return state

    def ple_ring(self, layer: Ple) -> Buffer:
        self.state.append(layer.allocate_ring(self.backend))
        return self.state[-1]

    def token_bytes(self, experts_used: int = 1) -> int:
        """What one token reads of the matrices loaded so far."""
        return sum(w.nbytes * min(experts_used, w.experts) for w in self.matrices)

    def merged(self, name: str, parts: dict[str, int], inputs: int) -> list[Matrix]:
        """Newer files hold `parts`, by name and output count, as the one tensor `name`."""
        if name in self:
            return [self.matrix(name, sum(parts.values()), inputs)]
        return [self.matrix(part, outputs, inputs) for part, outputs in parts.items()]

    def table(self, name: str, width: int, *, scalable: bool = False) -> Table:
        """A `scalable` one may be FP8, and have one factor for all its values."""
        tensor = self.tensor(name, (-1, width), scalable=scalable)
        if tensor.type.row_bytes(width) % 2:
            raise ModelError(f"{tensor.path}: the rows of {tensor.name} must be an even number of bytes")
        scale = f"{name}.scale"
        return Table(tensor, self.tensor(scale, (1,)).floats().item() if scale in self else 1)

    def vocabulary(self, width: int) -> tuple[Table, Matrix]:
        """The embedding and the output matrix, which may be the same tensor."""
        embedding = self.table("token_embd", width)
        if not 1 <= embedding.rows <= MAX_VOCABULARY:
            raise ModelError(f"{self.file.path}: a vocabulary of {embedding.rows} tokens is not supported")
        return embedding, self.matrix("output" if "output" in self else "token_embd", embedding.rows, width)
