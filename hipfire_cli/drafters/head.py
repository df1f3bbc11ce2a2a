"""Drafts token by token with a head: the model's own for multi-token prediction (MTP), or EAGLE-3."""

from collections.abc import Iterator

from hipfire_cli.backends.base import Program
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.drafters.vocabulary import DraftVocabulary
from hipfire_cli.families.draft_network import DraftNetwork
from hipfire_cli.families.mtp_head import MtpHead
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.select import CHAIN, DRAFT_CANDIDATES, chain_step, read_chain, write_chain
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Output, Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Candidates, penalize_candidates

_MTP_STEP_COST = 0.1


class HeadDrafter(Drafter):
    """Drafts with a head, whose row j takes the trunk's state at j and token j + 1, and predicts j + 2.

    Each further draft takes the head's own last hidden state, and the token drafted from it.
    """

    def __init__(self, head: Runner, trunk: Runner, *, chained: bool | None = None) -> None:
        """A GPU runs a window's draft steps `chained`. On the CPU waiting is free, and a step is not."""
        assert isinstance(head.network, DraftNetwork)
        self.head, self._trunk, self._ranking = head, trunk, head.network.listed_ranking
        self.name, self.taps = head.network.kind, head.network.taps
        is_a_layer = isinstance(head.network, MtpHead)
        self.step_cost = (
            _MTP_STEP_COST if is_a_layer else head.network.token_bytes / trunk.network.token_bytes
        )
        chained = head.backend.kind != "cpu" if chained is None else chained
        self.drafts_at_once = chained and head.vocabulary >= DRAFT_CANDIDATES and bool(self._ranking)
        embedding = head.network.embedding if self.drafts_at_once else None
        self._vocabulary = self._ranking and DraftVocabulary(head.backend, self._ranking, embedding)
        self._chain, self._host_chain = head.backend.allocate_shared((), CHAIN)
        self._draws: dict[tuple[int, object], Program] = {}

    def backlog(self, sequence: Sequence) -> Span:
        """The head's rows for what the trunk has committed since the head last did."""
        own = self.head.follower_of(sequence)
        ids = sequence.tokens[own.position + 1 : sequence.position + 1]
        return Span(own, ids, source=self._trunk.tapped(sequence, self.taps[0], own.position))

    def observe(self, sequence: Sequence) -> None:
        reopened = self._reopen_last_row(sequence)
        span = self.backlog(sequence)
        if reopened:
            self.head.store(span)
            span.sequence.commit(len(span.ids))
        else:
            self.head.absorb(span)

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> Iterator[Draft]:
        if not sequence.position:  # after a one-token prompt there is no hidden state to draft from
            return
        self._reopen_last_row(sequence)
        yield from self._drafts(sequence, self.backlog(sequence), depth, sampler)

    def _drafts(self, sequence: Sequence, span: Span, depth: int, sampler: DraftSampler) -> Iterator[Draft]:
        """Yields a window's drafts. `span` has the rows of the first step."""
        if self._vocabulary:
            self._vocabulary.update(sequence)
        penalties = sampler.penalties
        history = sequence.tokens[-penalties.window :] if penalties.active else []
        steps = (
            self._chained(span, depth, sampler, history)
            if self.drafts_at_once
            else self._one_by_one(span, depth, history)
        )
        for candidates in steps:
            draft = sampler.draft(penalize_candidates(candidates, history, penalties))
            history.append(draft.token)
            yield draft

    def _one_by_one(self, span: Span, depth: int, history: list[int]) -> Iterator[Candidates]:
        """Runs each step when it is asked for, from the token that was last added to `history`."""
        best, own = self.head.last_candidates(span), span.sequence
        own.commit(len(span.ids))
        for step in range(1, depth + 1):
            yield Candidates(self._ranking.tokens_of(best.ids), best.logits) if self._ranking else best
            if step < depth:
                best = self.head.last_candidates(self._guess(span, history[-1], step), step)

    def _chained(
        self, span: Span, depth: int, sampler: DraftSampler, history: list[int]
    ) -> Iterator[Candidates]:
        """Runs all steps with one wait: between them the device draws as the host will."""
        chain, own = self._host_chain, span.sequence
        write_chain(chain, sampler.sampler, history, sampler.upcoming(depth))
        running = self.head.prepare(span, Output.LAST_CANDIDATES)
        running.start()
        own.commit(len(span.ids))
        for step in range(1, depth):
            following = self.head.prepare(self._guess(span, 0, step), Output.LAST_CANDIDATES, step)
            self._draw(step - 1, running.result, following.token_rows)()
            following.start()
        self._draw(depth - 1, running.result, None)()
        self.head.backend.wait()
        return iter(read_chain(chain, depth))

    def _guess(self, first: Span, token: int, step: int) -> Span:
        """The row of a draft, which is never committed."""
        own = first.sequence
        source = self.head.tapped(own, self.head.last_tap, own.position + step - 2)
        return Span(own, [token], source=source, ahead=step - 1)

    def _draw(self, step: int, logits: Buffer, next_row: Buffer | None) -> Program:
        if (key := (step, next_row and next_row.address)) not in self._draws:
            assert self._ranking and self._vocabulary and self._vocabulary.embeddings
            plan = Plan(Workspace(self.head.backend))
            chain_step(
                plan,
                self._chain,
                step,
                self._ranking.entries,
                self._ranking.tokens,
                logits,
                self._vocabulary.embeddings,
                next_row,
            )
            self._draws[key] = plan.compile(graph=False, wait=False)
        return self._draws[key]

    def warm_up(self, rows: int) -> None:
        self.head.warm_up(rows, Output.STATE)
        self.head.warm_up(rows, Output.LAST_CANDIDATES, steps=rows - 1)

    def _reopen_last_row(self, sequence: Sequence) -> bool:
        """A prompt's last row runs again to predict the first draft. A decode pass rounds it differently, so
        it also does if there is no draft, and the cache is the same either way.
        """
        own = self.head.follower_of(sequence)
        if again := 0 < own.position == sequence.position == len(sequence.tokens) - 1:
            own.rewind(own.position - 1)
        return again
