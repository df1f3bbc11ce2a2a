"""The residual streams, as the ops that add to them and the mixer or norm that reads them see them."""

from dataclasses import dataclass, replace
from typing import Any

from hipfire_cli.backends.abi import DECODE_THREADS, NARROW_ROWS, TILE, Arguments, pack
from hipfire_cli.backends.base import Launch, Step
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.plan import Plan


@dataclass(frozen=True)
class Residual:
    """The residual's `values`, [rows, streams, width], and buffers that carry work to a later op.

    Decode prepares the next norm in `weighted` and `squares`. A prefill of several streams has the mixer's
    input in `weighted`, and on a GPU, a product's `addition` with its `inject` until they have been joined.
    """

    values: Buffer
    weighted: Buffer | None = None
    squares: Buffer | None = None
    addition: Buffer | None = None
    inject: Buffer | None = None
    replaced: bool = False  # by an addition, as if it held zeros
    gain: float = 1  # of an addition that has no weights of its own

    @classmethod
    def over(cls, plan: Plan, values: Buffer) -> "Residual":
        rows, streams, width = values.shape
        if plan.prefill and streams == 1:
            return cls(values)
        weighted = plan.activations(rows, streams * width)
        if plan.gpu_prefill:
            return cls(values, weighted, None, plan.activations(rows, width), plan.scratch(rows, (streams,)))
        return cls(values, weighted, plan.scratch(rows, (streams, width // TILE)))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Residual":
        buffers: dict[str, Any] = {
            name: each[rows] for name, each in vars(self).items() if isinstance(each, Buffer)
        }
        return replace(self, **buffers)

    def arguments(self, plan: Plan, inject: Buffer | None = None) -> Arguments:
        rows, streams, width = self.values.shape
        return pack(
            "Residual", values=self.values, weighted=self.weighted, squares=self.squares, inject=inject,
            streams=streams, width=width, rows=plan.count(rows), replaces=self.replaced, gain=self.gain,
        )  # fmt: skip

    def add_nothing(self, plan: Plan) -> None:
        """Stands in for another device's last addition, so that the next norm rounds as it would there."""
        if not plan.prefill:
            arguments = self.arguments(plan)
            plan.add("weigh", arguments, weigh(arguments))

    def weigh_in_last_op(self, plan: Plan, norm: Buffer) -> bool:
        """If the last op adds to this residual, have it prepare the mixer's input, which saves a launch."""
        into = _last_addition(plan.steps, self.values.address, len(self))
        if into:
            into.next_norm = norm.address
        return into is not None

    def join(
        self,
        plan: Plan,
        additions: Buffer,
        inject: Buffer | None,
        shares: Buffer | None = None,
        count: int = 1,
    ) -> Launch:
        """Ends an op of a GPU's prefill: adds `count` of `additions`, [rows, slots, width] over HEADROOM.

        If only a mixer has read the residual since `addition` was joined, that join's write is saved.
        """
        arguments = pack(
            "Join", into=self.arguments(plan, inject), additions=additions, shares=shares,
            slots=additions.shape[1], count=count,
        )  # fmt: skip
        after_mixer = self.addition and len(plan.steps) > 1 and plan.steps[-1].op == "mixer"
        earlier = self._join_of(plan.steps[-2]) if after_mixer else None
        if earlier and earlier.into.next_norm and self.addition and self.inject:
            is_free = earlier.additions == self.addition.address != additions.address
            if is_free and not (earlier.earlier or earlier.into.replaces):
                arguments.earlier, earlier.deferred = self.addition.address, True
                arguments.earlier_inject = earlier.earlier_inject = self.inject.address
        return _joining(plan, arguments, len(self))

    def norm_in_join(self, plan: Plan, source: Arguments, eps: float) -> list[Launch]:
        """Has the last op's join make the `weighted` rows of `source`, or else returns a join that does."""
        last = _last_step(plan.steps)
        if self.weighted and last and (join := self._join_of(last)):
            join.into.next_norm, join.eps = source.next_norm, eps
            return []
        return [_joining(plan, pack("Join", into=source, eps=eps), len(self))]

    def _join_of(self, step: Step) -> Arguments | None:
        for launch in step.launches[-1:]:
            if isinstance(launch, Launch) and launch.module == "join" and launch.arguments:
                return launch.arguments if launch.arguments.into.values == self.values.address else None
        return None


def _joining(plan: Plan, arguments: Arguments, rows: int) -> Launch:
    built = next(streams for streams in (1, 4, CONSTANTS["MAX_STREAMS"]) if streams >= arguments.into.streams)
    return Launch("join", f"join_{built}", (plan.blocks(rows),), CONSTANTS["JOIN_THREADS"], arguments)


def weigh(residual: Arguments) -> Launch:
    module = "mixer_wide_slim" if residual.rows.fixed > NARROW_ROWS else "mixer_slim"
    return Launch(module, "weigh", (residual.width // TILE,), DECODE_THREADS, residual)


def fold_norm(plan: Plan, x: Buffer) -> Arguments:
    """If `x` is the norm of what the op before added to, share that work between it and the caller's product.

    That saves a GPU a launch. The CPU still runs the norm, and reads `x`.
    """
    if not plan.prefill and plan.steps and plan.steps[-1].op == "norm":
        norm = plan.steps[-1].arguments
        into = _last_addition(plan.steps[:-1], norm.x, norm.rows.fixed)
        if into and norm.y == x.address and not norm.floats and into.streams == 1:
            into.next_norm = norm.weight
            plan.skip_last(x)
            return pack(
                "FoldedNorm", weighted=into.weighted, squares=into.squares, width=norm.width, eps=norm.eps
            )
    return pack("FoldedNorm")


def append_norm(plan: Plan, norm: Arguments) -> bool:
    """If the last op is an `add_normed` into the norm's input, have it do the norm too."""
    last = _last_step(plan.steps)
    if not last or last.op != "add_normed" or norm.floats:
        return False
    adding = last.arguments
    same = (adding.residual, adding.width, bytes(adding.rows), adding.eps) == (
        norm.x,
        norm.width,
        bytes(norm.rows),
        norm.eps,
    )
    # In an arena, the norm's rows may lie where the addition still does.
    read = filter(None, (adding.operands["addition"], adding.operands["second"]))
    apart = not any(norm.operands["y"].overlaps(each) for each in read)
    if fits := same and (apart or not plan.gpu_prefill) and adding.nexts < len(adding.next):
        adding.next_norm[adding.nexts], adding.next[adding.nexts] = norm.weight, norm.y
        adding.operands[f"next {adding.nexts}"] = norm
        adding.nexts += 1
    return bool(fits)


def _last_step(steps: list[Step]) -> Step | None:
    """Taps and their copies are passed over, so that they change no bit."""
    return next((step for step in reversed(steps) if step.op not in ("tap", "copy")), None)


def _last_addition(steps: list[Step], values: int, rows: int) -> Arguments | None:
    """The last op's Residual, if it adds to these rows."""
    last = _last_step(steps)
    into = last and (last.arguments if last.op == "weigh" else getattr(last.arguments, "into", None))
    return into if into and (into.values, into.rows.fixed) == (values, rows) else None
