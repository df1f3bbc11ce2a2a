"""A loaded model: one sequence of tokens, and the passes that extend it."""

from collections.abc import Container, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.architectures.checkpoints import Checkpoints
from hipfire_cli.architectures.head import Head, Progress
from hipfire_cli.architectures.network import HeadNetwork, Inputs, Network
from hipfire_cli.architectures.passes import Pass, Passes, Result, Shortlist, Stage
from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.base import Backend, Step
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.select import MAX_PENALTY_WINDOW, select_best, write_penalty
from hipfire_cli.sampling.candidates import POOL, Candidates
from hipfire_cli.sampling.penalties import Penalties, host_candidates

__all__ = ["MAX_ROWS", "Head", "Model"]

MAX_ROWS = DECODE_ROWS


class Model:
    """`logits` and `candidates` try up to 8 rows, each with the bits that it would have alone, and `commit`
    keeps the first few. Prefill is faster and commits at once. Every pass waits for the device.
    """

    def __init__(
        self,
        backend: Backend,
        network: Network,
        head: HeadNetwork | None,
        context: int,
        state: Sequence[Buffer],
        placement: str,
    ) -> None:
        self.vocabulary = network.output.outputs
        self.context = context
        self.placement = placement
        self.chunk_rows = backend.chunk_rows
        self.token_bytes = network.token_bytes
        self.can_rewind = not network.recurrent
        self.checkpoints = Checkpoints(backend, state)
        self._stage = Stage(backend, network, context)
        self._passes = Passes()
        self._shortlist = Shortlist(backend, min(POOL, self.vocabulary))
        self._progress = Progress()
        self._tokens: list[int] = []
        self._tried: Sequence[int] = ()
        self._replay = 0  # rows committed since the recurrent state's checkpoint
        self.head = Head(self._stage, head, self._progress) if head else None

    @property
    def position(self) -> int:
        return self._progress.position

    def reset(self) -> None:
        self.checkpoints.forget_after(0)
        self._move_to(0)

    def resume(self, ids: Sequence[int]) -> int:
        """Go back to the furthest checkpoint that `ids` agree with. Their last is always left to be read."""
        position = self.checkpoints.restore(ids)
        self._tokens = list(ids[:position])
        self._move_to(position)
        return position

    def keep(self, next_token: int, spared: Container[int] = ()) -> None:
        """Make a checkpoint here. The head must have absorbed every row, the last with `next_token`."""
        if self._replay and not self.can_rewind:
            # Any pass folds the pending rows in, so a checkpoint is the same however they were grouped.
            self.candidates([next_token], Penalties(), ())
        self.checkpoints.save([*self._tokens, next_token], spared)

    def rewind(self, position: int) -> None:
        """Not past the latest checkpoint."""
        if not self.can_rewind or not 0 <= position <= self.position:
            raise ValueError(f"this model cannot go back from position {self.position} to {position}")
        self._move_to(position)

    def take_back(self, rows: int) -> None:
        """Undo the commit of the last `rows` of the latest decode pass."""
        if not 0 <= rows <= self._replay:
            raise ValueError(f"cannot take back {rows} of {self._replay} rows")
        kept = self._replay - rows
        self._move_to(self.position - rows)
        self._replay = self._progress.fresh = kept

    def prefill(self, ids: Sequence[int]) -> None:
        """One chunk, of up to `chunk_rows` tokens."""
        self._run(self._prepare(ids, Result.CACHES, prefill=True), ids)

    def prefill_logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        return self._logits(ids, prefill=True)

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        return self._logits(ids, prefill=False)

    def candidates(
        self, ids: Sequence[int], penalties: Penalties, history: Sequence[int]
    ) -> list[Candidates]:
        """Each row's best logits after penalties. `history` ends with the token before `ids`."""
        if penalties.active and penalties.window > MAX_PENALTY_WINDOW:
            return list(host_candidates(self.logits(ids), ids, penalties, history))
        recorded = self._prepare(ids, Result.CANDIDATES, prefill=False)
        write_penalty(recorded.feed.penalty, penalties, history, ids)
        self._run(recorded, ids)
        return self._shortlist.read(len(ids))

    def commit(self, rows: int) -> None:
        if not 0 <= rows <= len(self._tried):
            raise ValueError(f"cannot commit {rows} of {len(self._tried)} rows")
        self._tokens += self._tried[:rows]
        self._tried = self._tried[rows:]
        self._replay += rows
        self._progress.position += rows
        self._progress.fresh += rows

    def warm_up(self, rows: Iterable[int]) -> None:
        """Run the passes of these row counts once, so that none is first recorded while it is being timed."""
        for count in rows:
            ids = [0] * min(count, self.context)
            self.reset()
            self.candidates(ids, Penalties(), ())
            self.commit(len(ids))
            if self.head:
                self.head.absorb(ids)
                self.head.propose(ids)
        self.reset()

    def reserve_scratch(self) -> None:
        """Record the widest pass, so that its memory is claimed now and not in the middle of a request."""
        self._passes.get(self._stage, self._record, min(self.chunk_rows, self.context), Result.CACHES, True)

    def steps(self, ids: Sequence[int], *, prefill: bool) -> Sequence[Step]:
        """Run a pass without penalties, and return its ops so that they can be timed. Reset afterwards."""
        recorded = self._prepare(ids, Result.CACHES if prefill else Result.CANDIDATES, prefill)
        write_penalty(recorded.feed.penalty, Penalties(), (), ids)
        self._run(recorded, ids)
        return recorded.plan.steps

    def _move_to(self, position: int) -> None:
        del self._tokens[position:]
        self._tried, self._replay = (), 0
        self._progress.position, self._progress.fresh = position, 0

    def _logits(self, ids: Sequence[int], *, prefill: bool) -> NDArray[np.float32]:
        recorded = self._prepare(ids, Result.LOGITS, prefill)
        self._run(recorded, ids)
        assert recorded.logits is not None
        return self._stage.backend.download(recorded.logits)

    def _prepare(self, ids: Sequence[int], result: Result, prefill: bool) -> Pass:
        self._stage.check(ids, self.position, prefill=prefill)
        recorded = self._passes.get(self._stage, self._record, len(ids), result, prefill)
        recorded.feed.write(ids, self.position, earlier=self._tokens, replay=self._replay)
        return recorded

    def _run(self, recorded: Pass, ids: Sequence[int]) -> None:
        recorded.run()
        self._tried, self._progress.fresh = list(ids), 0
        if recorded.plan.prefill:
            self.commit(len(ids))
        self._replay = 0

    def _record(self, plan: Plan, inputs: Inputs, rows: int, result: Result) -> Buffer | None:
        network, residual = self._stage.network, self._stage.residuals[:rows]
        expand(plan, inputs.token_rows, network.embedding.type, residual)
        network.record(plan, inputs, residual)
        if result is Result.CACHES:
            return None
        logits = linear(plan, [network.output], network.record_final(plan, residual))
        if result is Result.CANDIDATES:
            select_best(plan, logits, inputs.penalty, self._shortlist.ids, self._shortlist.logits)
        return logits
