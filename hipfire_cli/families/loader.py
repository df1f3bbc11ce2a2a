"""Reads a model's tensors onto a device. Each is checked first."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hipfire_cli.backends.abi import FORMATS, TABLE_FORMATS
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.backends.gpu import GpuBackend
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Shape
from hipfire_cli.errors import ModelError
from hipfire_cli.ops.disk_tier import AnyCache, DiskLayer, DiskTier
from hipfire_cli.ops.expert_cache import CachedLayer, ExpertCache
from hipfire_cli.ops.experts import FeedForward
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.system.machine import usable_cores
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.requantize import as_q8_0
from hipfire_cli.weights.tensor import Q8_0, Table, Tensor, placeholder

MAX_VOCABULARY = 1 << 21


class Placement:
    """Puts routed experts on the device for the first `device_layers` layers, and the rest in host memory.

    A card with memory of its own is given the `host_bytes` of each of those layers, and gets a cache for
    `cached_share` of their experts. Any other reads them where they are. With `ram_bytes`, on any card, they
    stay in their file instead, and a cache of that size in RAM comes between.
    """

    def __init__(
        self,
        backend: Backend,
        device_layers: int | None = None,
        host_bytes: tuple[int, ...] = (),
        cached_share: float = 0,
        ram_bytes: int | None = None,
    ) -> None:
        self._backend, self._device_layers = backend, device_layers
        self._host_bytes, self._cached_share, self._ram_bytes = host_bytes, cached_share, ram_bytes
        self.cache: AnyCache | None = None
        self.pinned_bytes = 0
        self.experts = 0  # in a layer
        self._bytes: Counter[str] = Counter()
        self._on_host: set[str] = set()

    @property
    def layer_bytes(self) -> tuple[int, ...]:
        return tuple(self._bytes.values())

    def upload(self, layer: str, matrix: HostMatrix) -> Matrix:
        self._bytes[layer] += matrix.tiled_bytes
        self.experts = len(matrix.rows)
        if self._device_layers is None or len(self._bytes) <= self._device_layers:
            return self._backend.upload_matrix(matrix)
        self._on_host.add(layer)
        if self._ram_bytes is None:
            pinned = self._backend.pin_matrix(matrix)
            self.pinned_bytes += matrix.tiled_bytes
            return pinned
        if not isinstance(self.cache, DiskTier):
            assert isinstance(self._backend, GpuBackend)
            self.cache = DiskTier(self._backend, self._host_bytes, self.experts, self._slots, self._ram_bytes)
        return self.cache.place(layer, matrix)

    @property
    def _slots(self) -> int:
        return int(self._cached_share * self.experts)

    def cache_for(self, layer: str, routed: FeedForward) -> CachedLayer | DiskLayer | None:
        if not (self._host_bytes and layer in self._on_host):
            return None
        self.cache = self.cache or ExpertCache(self._backend, self._host_bytes, self.experts, self._slots)
        return self.cache.add(layer, routed.gate, routed.up, routed.down)


class Home(NamedTuple):
    """Where some layers go."""

    layers: range
    backend: Backend
    placement: Placement
    layout: StateLayout


def _squeezed(shape: Shape) -> list[int]:
    return [*(length for length in shape[:-1] if length != 1), shape[-1]]


@dataclass(frozen=True)
class Loader:
    """Tensors are named as in the file, without `prefix` and without `.weight`."""

    backend: Backend
    file: GgufModel
    placement: Placement
    eight_bit_state: bool = False
    on_upload: Callable[[int], None] = lambda _: None
    draft_vocabulary: int = 0  # the likely tokens that a head ranks; 0 is all
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    matrices: list[Matrix] = field(default_factory=list)
    layout: StateLayout = field(default_factory=StateLayout)
    earlier: tuple[Home, ...] = ()  # the first layers, if they go to other devices
    sees: bool = False  # prompts may have pictures
    two_way_rows: int = 0  # the most in a picture whose rows see each other, and so share a chunk
    pools: bool = False  # no logits are wanted, so the output matrix is only checked

    def block(self, index: int) -> "Loader":
        return replace(self._at(index), prefix=f"blk.{index}.")

    def each_device(self) -> dict[int, "Loader"]:
        """A loader for each device, by the first of its layers."""
        return {first: self._at(first) for first in (0, *(home.layers.stop for home in self.earlier))}

    def _at(self, layer: int) -> "Loader":
        for layers, backend, placement, layout in self.earlier:
            if layer in layers:
                return replace(self, backend=backend, placement=placement, layout=layout)
        return self

    def find(self, name: str) -> Tensor | None:
        tensors, name = self.file.tensors, self.prefix + name
        return tensors.get(f"{name}.weight") or tensors.get(name)

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def ignore(self, *names: str) -> None:
        """Allows these tensors to be there, with no part in the result."""
        self.taken.update(tensor.name for tensor in map(self.find, names) if tensor)

    def tensor(self, name: str, *shapes: Shape, scalable: bool = False) -> Tensor:
        """A tensor that has one of `shapes`, apart from axes of length 1. An axis of -1 may be any length."""
        tensor = self.find(name)
        if tensor is None:
            whole = name if name.endswith((".bias", ".scale")) else f"{name}.weight"
            raise ModelError(f"{self.file.path}: the tensor {self.prefix}{whole} is missing")
        formats = FORMATS | TABLE_FORMATS if scalable else FORMATS
        if tensor.type.id not in formats:
            raise ModelError(
                f"{tensor.path}: the tensor {tensor.name} has the type {tensor.type.name}, which is not "
                f"supported. Use a file with only {', '.join(formats.values())}"
            )
        if (scale := self.find(f"{name}.scale")) and not scalable and scale.name not in self.taken:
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
        stored = self._quantized(tensor) if self.file.unquantized else HostMatrix.of(tensor)
        # A head is read at every draft step, so its experts never leave the device.
        movable = name.endswith("_exps") and "nextn.enorm" not in self
        matrix = self.placement.upload(self.prefix, stored) if movable else self.backend.upload_matrix(stored)
        self.matrices.append(matrix)
        self.on_upload(stored.type.row_bytes(math.prod(tensor.shape)))
        return matrix

    def _quantized(self, tensor: Tensor) -> HostMatrix:
        """Always a copy, since safetensors does not align its tensors."""
        if tensor.shape[-1] % Q8_0.block_weights:
            tensor = replace(tensor, data=tensor.data.copy())
        elif isinstance(self.backend, DryRun):
            tensor = replace(tensor, type=Q8_0, data=placeholder(Q8_0, tensor.shape))
        else:
            tensor = as_q8_0(tensor, usable_cores())
        return replace(HostMatrix.of(tensor), source=None)

    def token_bytes(self, experts_used: int = 1) -> int:
        """What one token reads of the matrices loaded so far."""
        return sum(w.nbytes * min(experts_used, w.experts) for w in self.matrices)

    def merged(self, name: str, parts: dict[str, int], inputs: int) -> list[Matrix]:
        """The matrices `parts`, by name and output count, which newer files hold as the one tensor `name`."""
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
        load = replace(self, backend=DryRun(self.backend)) if self.pools else self
        return embedding, load.matrix("output" if "output" in self else "token_embd", embedding.rows, width)
