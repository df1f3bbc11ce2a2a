"""The residual streams, as the ops that add to them and the mixer that reads them see them."""

from dataclasses import dataclass

from hipfire_cli.backends.abi import TILE, Arguments, pack
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.plan import Plan


@dataclass(frozen=True)
class Residual:
    """`values` is [rows, streams, width]. In the others, an op that adds to it prepares the next mixer."""

    values: Buffer
    weighted: Buffer
    squares: Buffer

    @classmethod
    def over(cls, plan: Plan, values: Buffer) -> "Residual":
        rows, streams, width = values.shape
        return cls(
            values, plan.activations(rows, streams * width), plan.scratch(rows, (streams, width // TILE))
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Residual":
        return Residual(self.values[rows], self.weighted[rows], self.squares[rows])

    def arguments(self, plan: Plan, inject: Buffer | None = None) -> Arguments:
        rows, streams, width = self.values.shape
        return pack(
            "Residual", **vars(self), inject=inject, streams=streams, width=width, rows=plan.count(rows)
        )

    def weigh_in_last_op(self, plan: Plan, norm: Buffer) -> bool:
        """If the last op adds to this residual, have it prepare the mixer's input, which saves a launch."""
        into = getattr(plan.steps[-1].arguments, "into", None) if plan.steps else None
        if into is None or (into.weighted, into.rows.fixed) != (self.weighted.address, len(self)):
            return False
        into.next_norm = norm.address
        return True
