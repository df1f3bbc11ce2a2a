"""Experts that live in host memory, and the card's cache of those that were chosen lately."""

import numpy as np

from hipfire_cli.backends.abi import PLAIN_THREADS, divide_up, pack
from hipfire_cli.backends.base import Backend, Launch
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.movement import CELL_BYTES
from hipfire_cli.ops.plan import Plan


class ExpertCache:
    """One layer's. With no slots, it only spares prefill from reading an expert over the bus twice."""

    def __init__(self, backend: Backend, matrices: tuple[Matrix, Matrix, Matrix], tally: Buffer) -> None:
        """`matrices` are the gate, up and down. `tally` counts decode's lookups and misses."""
        self.experts, self._tally, self._parts = matrices[0].experts, tally, []
        for matrix in matrices:
            assert matrix.copies
            host, slots, landing = matrix.copies
            # The second half of a merged gate and up travels with the first.
            cells = matrix.expert_bytes // CELL_BYTES if matrix.data.address == host.address else 0
            self._parts.append(
                pack(
                    "ExpertPart",
                    host=host,
                    slots=slots,
                    landing=landing,
                    expert_bytes=matrix.expert_bytes,
                    cells=cells,
                )
            )
            self.slots = len(slots) // matrix.expert_bytes
        self._table = backend.allocate((1 + self.experts + 2 * self.slots,), np.int32, zeroed=True)

    def launches(
        self, plan: Plan, choices: Buffer, counts: Buffer | None
    ) -> tuple[list[Launch], Buffer | None]:
        """What runs between routing and the products, and where it says that each expert now lies."""
        if not (self.slots or plan.prefill):
            return [], None
        shifts = plan.buffer((self.experts, len(self._parts)), np.int64)
        arguments = pack(
            "ExpertCache", part=self._parts, table=self._table, tally=self._tally, choices=choices,
            counts=counts, shifts=shifts, moves=plan.buffer((1 + 2 * self.experts,), np.int32),
            experts=self.experts, slots=self.slots, pairs=len(choices.flat()),
            rows_in_place=CONSTANTS["PREFILL_ROWS"],
        )  # fmt: skip
        blocks = divide_up(max(part.cells for part in self._parts), CONSTANTS["FETCH_CELLS"] * PLAIN_THREADS)
        assign = Launch("expert_cache", "cache_assign", (1,), PLAIN_THREADS, arguments)
        fetch = Launch("expert_cache", "cache_fetch", (blocks, len(self._parts)), PLAIN_THREADS, arguments)
        return [assign, fetch], shifts
