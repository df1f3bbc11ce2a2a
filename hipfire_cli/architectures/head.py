"""Runs an MTP head beside its trunk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.network import HeadNetwork, Inputs
from hipfire_cli.architectures.passes import Pass, Passes, Result, Shortlist, Stage
from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.linear import linear, rescore
from hipfire_cli.ops.movement import low_bit_copy
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.select import select_best
from hipfire_cli.sampling.candidates import Candidates
from hipfire_cli.weights.tensor import Q4_0

DRAFT_CANDIDATES = 8


@dataclass
class Progress:
    """How far the trunk has come."""

    position: int = 0
    fresh: int = 0  # rows committed from its latest pass, whose hidden states are still on the device


class Head:
    """The head's row j takes the trunk's state at position j and token j + 1, and predicts token j + 2.

    `next_ids` are the tokens that follow each of the trunk's last committed rows. Those rows must come from
    its latest pass.
    """

    def __init__(self, stage: Stage, network: HeadNetwork, trunk: Progress) -> None:
        self._stage, self._network, self._trunk = stage, network, trunk
        self._passes = Passes()
        self._output = self._ranking = stage.network.output
        if self._output.row_bytes > Q4_0.row_bytes(self._output.inputs):
            plan = Plan(stage.workspace, prefill=True)
            self._ranking = low_bit_copy(plan, self._output)
            plan.compile()()
        self._shortlist = Shortlist(stage.backend, min(DRAFT_CANDIDATES, self._output.outputs))
        self._position = self._last_row = 0

    def absorb(self, next_ids: Sequence[int]) -> None:
        """Only write the head's cache."""
        self._follow(next_ids, Result.CACHES, prefill=len(next_ids) > DECODE_ROWS)

    def propose(self, next_ids: Sequence[int]) -> Candidates:
        """Absorb up to 8 rows, and predict the token after the last."""
        self._follow(next_ids, Result.CANDIDATES, prefill=False)
        return self._shortlist.read(1)[0]

    def extend(self, token: int) -> Candidates:
        """The next draft step, from the head's own last state and the token drafted from it."""
        self._run([token], self._position, self._last_row, Result.CANDIDATES, prefill=False)
        return self._shortlist.read(1)[0]

    def logits(self, next_ids: Sequence[int], *, prefill: bool) -> NDArray[np.float32]:
        logits = self._follow(next_ids, Result.LOGITS, prefill).logits
        assert logits is not None
        return self._stage.backend.download(logits)

    def _follow(self, next_ids: Sequence[int], result: Result, prefill: bool) -> Pass:
        rows, trunk = len(next_ids), self._trunk
        if rows > trunk.fresh:
            raise ValueError(f"the trunk's latest pass left {trunk.fresh} rows, not {rows}")
        return self._run(next_ids, trunk.position - rows, trunk.fresh - rows, result, prefill)

    def _run(self, ids: Sequence[int], position: int, source_row: int, result: Result, prefill: bool) -> Pass:
        self._stage.check(ids, position, prefill=prefill)
        recorded = self._passes.get(self._stage, self._record, len(ids), result, prefill)
        recorded.feed.write(ids, position, source_row=source_row)
        recorded.run()
        self._position, self._last_row = position + len(ids), self._stage.backend.chunk_rows + len(ids) - 1
        return recorded

    def _record(self, plan: Plan, inputs: Inputs, rows: int, result: Result) -> Buffer | None:
        residual = self._stage.residuals[self._stage.backend.chunk_rows :][:rows]
        wanted = {Result.LOGITS: slice(None), Result.CANDIDATES: slice(-1, None)}.get(result)
        self._network.record(plan, inputs, self._stage.residuals, residual, wanted)
        if result is Result.LOGITS:
            return linear(plan, [self._output], self._network.record_final(plan, residual))
        if result is Result.CANDIDATES:
            # Rank the vocabulary by the low-bit copy, then score the best few by the real rows.
            x, best = self._network.record_final(plan, residual[-1:]), self._shortlist
            select_best(plan, linear(plan, [self._ranking], x), None, best.ids, best.logits)
            rescore(plan, self._output, x, best.ids, best.logits)
        return None
