"""The residual streams, as the ops that add to them and the mixer or norm that reads them see them."""

from dataclasses import dataclass, replace

from hipfire_cli.backends.abi import DECODE_THREADS, NARROW_ROWS, TILE, Arguments, pack
from hipfire_cli.backends.base import Launch, Step
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan


@dataclass(frozen=True)
class Residual:
    """`values` is [rows, streams, width]. In the others, an op that adds to it prepares the next norm."""

    values: Buffer
    weighted: Buffer
    squares: Buffer
    replaced: bool = False  # by an addition, as if it held zeros
    gain: float = 1  # of an addition that has no weights of its own

    @classmethod
    def over(cls, plan: Plan, values: Buffer) -> "Residual":
        rows, streams, width = values.shape
        return cls(
            values, plan.activations(rows, streams * width), plan.scratch(rows, (streams, width // TILE))
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Residual":
        return replace(self, values=self.values[rows], weighted=self.weighted[rows], squares=self.squares[rows])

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
    if fits := same and adding.nexts < len(adding.next):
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
