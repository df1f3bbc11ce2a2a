"""The layers that towers are built from. Each loads its tensors, and records its ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from hipfire_cli.backends.abi import HEADROOM
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.families.loader import Loader
from hipfire_cli.ops.encoder import NO_LIMITS, TANH_GELU, Biased, Limits, Norm, activate, layer_norm
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.vision import Heads, PatchGrid, attend_patches
from hipfire_cli.weights.tensor import F32, Tensor


@dataclass(frozen=True)
class Product:
    """A matrix with any bias, and any limits on its input and its output."""

    matrix: Matrix
    bias: Buffer | None
    streamed: bool
    input_limits: Limits = NO_LIMITS
    output_limits: Limits = NO_LIMITS

    def record(self, plan: Plan, x: Buffer, divided_by: float = 1, y: Buffer | None = None) -> Biased:
        matrix, (low, high) = self.matrix, self.input_limits
        y = y or plan.scratch(len(x), (matrix.outputs,))
        with plan.scope():
            if self.input_limits != NO_LIMITS:
                x = activate(plan, Biased(x), limits=(low / divided_by, high / divided_by))
            if self.streamed:
                matrix = replace(matrix, data=plan.buffer(matrix.data.shape, np.uint8))
                copy(plan, self.matrix.data, matrix.data)
            linear(plan, [matrix], x, y, scale=divided_by, in_floats=True)
        if self.output_limits == NO_LIMITS:
            return Biased(y, self.bias)
        return Biased(activate(plan, Biased(y, self.bias), limits=self.output_limits, in_place=True))


@dataclass(frozen=True)
class TowerLoader:
    """Loads a tower's products and norms."""

    load: Loader
    eps: float
    streamed: bool

    def block(self, index: int) -> "TowerLoader":
        return replace(self, load=replace(self.load, prefix=f"v.blk.{index}."))

    def vector(self, name: str, width: int) -> Buffer | None:
        return self.load.floats(name, (width,)) if name in self.load else None

    def norm(self, name: str, width: int, *, centred: bool = True) -> Norm:
        bias = self.load.floats(f"{name}.bias", (width,)) if centred else None
        return Norm(self.eps, self.load.floats(name, (width,)), bias, centred)

    def product(self, name: str, outputs: int, inputs: int) -> Product:
        return self._product(name, self.load.tensor(name, (outputs, inputs)))

    def patch_product(self, names: Sequence[str], outputs: int, side: int) -> Product:
        """The sum of the kernels that turn a patch into a row."""
        shapes = (outputs, 3, side, side), (outputs, 3 * side * side)
        kernels = [self.load.tensor(name, *shapes) for name in names]
        summed = reduce(np.add, (kernel.floats().reshape(shapes[1]) for kernel in kernels))
        tensor = replace(kernels[0], type=F32, shape=summed.shape, data=summed.view(np.uint8))
        return self._product(names[0], tensor, in_file=False)

    def _product(self, name: str, tensor: Tensor, *, in_file: bool = True) -> Product:
        stored, backend = HostMatrix.of(tensor), self.load.backend
        stored = stored if in_file else replace(stored, source=None)
        matrix = backend.pin_matrix(stored) if self.streamed else backend.upload_matrix(stored)
        limits = (
            (self._number(f"{name}.{end}_min", -math.inf), self._number(f"{name}.{end}_max", math.inf))
            for end in ("input", "output")
        )
        return Product(matrix, self.vector(f"{name}.bias", matrix.outputs), self.streamed, *limits)

    def _number(self, name: str, default: float) -> float:
        return self.load.tensor(name, (1,)).floats().item() if name in self.load else default


class Block:
    """A layer with a norm before its attention and its feed-forward, and in Gemma's, after each too.

    Each branch leaves its result in `added`, which the next norm adds into the residual.
    """

    def __init__(self, load: TowerLoader, heads: Heads, ffn_width: int, *, gemma: bool = False) -> None:
        width, has = heads.number * heads.size, load.load
        self.norms = [load.norm(name, width, centred=not gemma) for name in ("ln1", "ln2")]
        self.post_norms = [
            load.norm(f"{name}_post_norm", width, centred=False) for name in ("attn", "ffn") if gemma
        ]
        norms = [has.floats(f"attn_{part}_norm", (heads.size,)) for part in "qk" if gemma]
        self.heads = heads._replace(norms=norms)
        parts = {"qkv": 3 * width} if "attn_qkv" in has else dict.fromkeys("qkv", width)
        self.projections = [load.product(f"attn_{part}", outputs, width) for part, outputs in parts.items()]
        self.output = load.product("attn_out", width, width)
        # Older files have these two names the wrong way round.
        swapped = ffn_width != width and (named_up := has.find("ffn_up")) and named_up.shape[0] == width
        up, down = ("ffn_down", "ffn_up") if swapped else ("ffn_up", "ffn_down")
        self.up, self.down = load.product(up, ffn_width, width), load.product(down, width, ffn_width)
        self.gate = load.product("ffn_gate", ffn_width, width) if gemma else None

    def record(
        self,
        plan: Plan,
        residual: Buffer,
        pending: Biased,
        added: Buffer,
        grid: PatchGrid,
        angles: Buffer | None,
    ) -> Biased:
        """Returns what is pending for the next layer."""
        plan.pause()
        with plan.scope():
            x = layer_norm(plan, residual, self.norms[0], pending)
            projected = [each.record(plan, x) for each in self.projections]
            attended = attend_patches(plan, self.heads, projected, grid, angles)
            pending = self._post_normed(plan, self.output.record(plan, attended, y=added), 0)
        plan.pause()
        with plan.scope():
            x = layer_norm(plan, residual, self.norms[1], pending)
            raised = self.up.record(plan, x)
            gates, factors = (self.gate.record(plan, x), raised.values) if self.gate else (raised, None)
            hidden = activate(plan, gates, TANH_GELU, factors=factors, scale=1 / HEADROOM)
            return self._post_normed(plan, self.down.record(plan, hidden, HEADROOM, added), 1)

    def _post_normed(self, plan: Plan, result: Biased, branch: int) -> Biased:
        if not (self.post_norms and result.values):
            return result
        return Biased(
            layer_norm(plan, result.values, self.post_norms[branch], Biased(None, result.bias), in_place=True)
        )


def record_blocks(
    plan: Plan, blocks: Sequence[Block], residual: Buffer, bias: Buffer | None, grid: PatchGrid,
    angles: Buffer | None,
) -> Biased:  # fmt: skip
    """Adds the `bias` and the blocks into the residual. Returns what has yet to be added to it."""
    pending, added = Biased(None, bias), plan.scratch(len(residual), residual.shape[1:])
    for block in blocks:
        pending = block.record(plan, residual, pending, added, grid, angles)
    return pending
