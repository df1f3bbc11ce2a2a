"""Drafts a block of tokens in one pass: DFlash, DFlash 2 and DSpark."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.base import Program
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.drafters.vocabulary import DraftVocabulary
from hipfire_cli.families.dflash import DFlash
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.select import CHAIN, DRAFT_CANDIDATES, chain_step, read_chain, select_best, write_chain
from hipfire_cli.runtime.feed import Span, TableReader
from hipfire_cli.runtime.runner import Output, Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Candidates, NotANumberError, best_first, penalize_candidates
from hipfire_cli.weights.requantize import float_rows

_BLOCK_STEP = 1
_ROW_SHARE = 0.1  # a guess at what each further row adds to a pass


class BlockDrafter(Drafter):
    """Drafts a whole block at once.

    The block always has its trained length, since every row sees the others. Only the rows that are wanted
    become logits. All of a window's work on the device takes one wait.
    """

    drafts_at_once = True

    def __init__(self, runner: Runner, trunk: Runner) -> None:
        assert isinstance(runner.network, DFlash)
        self.runner, self._trunk, self._network = runner, trunk, runner.network
        network, share = self._network, runner.network.token_bytes / trunk.network.token_bytes
        self.name, self.taps = network.kind, network.taps
        self.usual_depth = self.most_depth = network.drafts
        self.block_cost, self.step_cost = share, share * _ROW_SHARE
        # Apart from the passes' own, which holds the hidden states that these plans read.
        self._workspace = Workspace(runner.backend)
        self._heads: dict[tuple[int, int], Program] = {}
        self._log_odds, self._host_log_odds = runner.backend.allocate_shared((2, DECODE_ROWS), np.float32)

    @abstractmethod
    def _record_head(self, plan: Plan, x: Buffer) -> None:
        """Records the ops from the hidden states of the drafts' rows to what `_candidates` reads."""

    @abstractmethod
    def _prepare(self, sequence: Sequence, depth: int, sampler: DraftSampler, history: list[int]) -> None:
        """The host's work before that runs."""

    @abstractmethod
    def _candidates(self, depth: int, history: list[int]) -> Iterator[Candidates]:
        """Yields each row's candidates. When one is asked for, `history` ends with the token before it."""

    def _backlog(self, sequence: Sequence) -> Span:
        own = self.runner.follower_of(sequence)
        source = self._trunk.tapped(sequence, self.taps[0], own.position)
        return Span(own, sequence.tokens[own.position : sequence.position], source=source)

    def observe(self, sequence: Sequence) -> None:
        self.runner.absorb(self._backlog(sequence))

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> Iterator[Draft]:
        span, network, penalties = self._backlog(sequence), self._network, sampler.penalties
        own, history = span.sequence, sequence.tokens[-max(penalties.window, 1) :]
        rows = min(network.block, own.capacity - sequence.position)
        depth = min(depth, self.most_depth, rows - network.first_draft)
        if depth < 1 or len(span.ids) > DECODE_ROWS:
            self.observe(sequence)
        elif span.ids:
            self.runner.prepare(span, Output.STATE).start()
            own.commit(len(span.ids))
        if depth < 1:
            return
        self._prepare(sequence, depth, sampler, history)
        self._run(own, history[-1], rows, depth)
        log_odds = self._host_log_odds.sum(0).tolist()
        for row, candidates in enumerate(self._candidates(depth, history)):
            draft = sampler.draft(penalize_candidates(candidates, history, penalties))
            history.append(draft.token)
            if network.confidence:
                draft = draft._replace(confidence=_sigmoid(log_odds[row] + network.confidence.bias))
            yield draft

    def _run(self, own: Sequence, anchor: int, rows: int, depth: int) -> None:
        network = self._network
        block = self.runner.prepare(
            Span(own, [anchor] + [network.mask_token] * (rows - 1)), Output.HIDDEN, _BLOCK_STEP
        )
        x = block.result[network.first_draft :][:depth]
        if (key := (x.address, depth)) not in self._heads:
            plan = Plan(self._workspace, depth)
            self._record_head(plan, x)
            if network.confidence:
                linear(plan, [network.confidence.of_hidden], x, self._log_odds[:1])
            self._heads[key] = plan.compile()
        block.start()
        self._heads[key]()

    def warm_up(self, rows: int) -> None:
        self.runner.warm_up(rows, Output.STATE)
        recorded, block = {depth for _, depth in self._heads}, self._network.block
        if block <= self.runner.context:
            for depth in set(range(1, min(rows, self.most_depth + 1))) - recorded:
                self._run(self.runner.new_sequence(block), 0, block, depth)


def _sigmoid(x: float) -> float:
    if not math.isfinite(x):
        raise NotANumberError
    return (1 + math.tanh(x / 2)) / 2


class DFlashDrafter(BlockDrafter):
    """DFlash, which ranks rows side by side. DFlash 2 then rescores each by the token drawn before it."""

    def __init__(self, runner: Runner, trunk: Runner) -> None:
        super().__init__(runner, trunk)
        backend, network = runner.backend, self._network
        self._vocabulary = DraftVocabulary(backend, network.ranking, None)
        self._rows, self._host_rows = backend.allocate_shared(network.ranking.entries.shape, np.int32)
        self._logits, self._host_logits = backend.allocate_shared(self._rows.shape, np.float32)
        rank = network.selector.hidden.outputs if network.selector else 1
        self._gates, self._host_gates = backend.allocate_shared((DECODE_ROWS, rank), np.float32)

    def _record_head(self, plan: Plan, x: Buffer) -> None:
        self._network.ranking.record(plan, x, self._rows, self._logits)
        if selector := self._network.selector:
            linear(plan, [selector.hidden], x, self._gates)

    def _prepare(self, sequence: Sequence, depth: int, sampler: DraftSampler, history: list[int]) -> None:
        self._vocabulary.update(sequence)

    def _candidates(self, depth: int, history: list[int]) -> Iterator[Candidates]:
        network = self._network
        ids, logits = (
            network.ranking.tokens_of(self._host_rows[:depth]),
            self._capped(self._host_logits[:depth]),
        )
        if not (selector := network.selector):
            yield from best_first(ids, logits)
            return
        with np.errstate(all="ignore"):  # The sampler reports what is not finite.
            gated = float_rows(selector.successor, ids) * self._host_gates[:depth, None]
        for row in range(depth):
            with np.errstate(all="ignore"):
                scores = logits[row] + gated[row] @ float_rows(selector.predecessor, np.array(history[-1]))
            yield from best_first(ids[row : row + 1], scores[None])

    def _capped(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        scaled, cap = logits * np.float32(self._network.logit_scale), np.float32(self._network.softcap)
        return np.tanh(scaled / cap) * cap if cap else scaled


class DSparkDrafter(BlockDrafter):
    """DSpark, which biases each row by the token before. The device draws that token as the host will."""

    def __init__(self, runner: Runner, trunk: Runner) -> None:
        super().__init__(runner, trunk)
        assert self._network.markov
        backend, self._markov = runner.backend, self._network.markov
        self._chain, self._host_chain = backend.allocate_shared((), CHAIN)
        row_bytes = self._markov.w1.row_bytes
        # `expand` may read a little too far.
        self._row = backend.allocate_shared((row_bytes + 32,), np.uint8)[0].reshape(1, 1, row_bytes)
        self._reader = TableReader(self._markov.w1, self._row)

    def _record_head(self, plan: Plan, x: Buffer) -> None:
        markov, confidence, depth = self._markov, self._network.confidence, len(x)
        logits, previous = linear(plan, [self._network.output], x), plan.activations(depth, markov.rank)
        entries, best = plan.scratch(1, (DRAFT_CANDIDATES,), np.int32), plan.scratch(1, (DRAFT_CANDIDATES,))
        for step in range(depth):
            with plan.scope():
                expand(plan, self._row, markov.w1.type, previous[step : step + 1])
                bias = linear(plan, [markov.w2], previous[step : step + 1])
                select_best(plan, logits[step : step + 1], None, entries, best, bias)
                following = self._row if step + 1 < depth else None
                chain_step(
                    plan, self._chain, step, entries, markov.tokens, best, markov.drafted_rows, following
                )
        if confidence and confidence.of_markov:
            linear(plan, [confidence.of_markov], previous, self._log_odds[1:])

    def _prepare(self, sequence: Sequence, depth: int, sampler: DraftSampler, history: list[int]) -> None:
        write_chain(self._host_chain, sampler.sampler, history, sampler.upcoming(depth))
        self._reader.read(history[-1:])

    def _candidates(self, depth: int, history: list[int]) -> Iterator[Candidates]:
        return iter(read_chain(self._host_chain, depth))
