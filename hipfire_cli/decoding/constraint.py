"""Constrained decoding: which tokens may come next, under a grammar and a budget for reasoning.

Reasoning is free, and the grammar starts at the answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.drafters.drafter import Draft, DraftSampler
from hipfire_cli.errors import UsageError
from hipfire_cli.sampling import Candidates, Penalties
from hipfire_cli.text.grammar import Grammar
from hipfire_cli.text.reply import ReasoningTags
from hipfire_cli.text.tokenizer import Tokenizer


class Phase(Enum):
    OPENING = auto()  # the model may yet begin to reason
    REASONING = auto()
    GAP = auto()
    ANSWER = auto()
    FREE = auto()  # the answer without a grammar, or whatever follows a stop


class _State(NamedTuple):
    phase: Phase
    length: int = 0  # the reasoning's tokens, or the gap's line breaks
    tail: bytes = b""  # of the reasoning, in case it spells its end piece by piece
    consumed: int = 0  # by the matcher


class Constraint:
    """What one reply may say next. `advance` follows its tokens; everything else leaves it as it was."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tags: ReasoningTags,
        grammar: Grammar | None,
        phase: Phase,
        budget: int | None,
    ) -> None:
        spelt, self._tags = tokenizer.encode_within, tags
        self._close, self._gap = tags.closing.encode(), len(tags.gap)
        self._tokenizer, self._grammar, self._first_phase, self._budget = tokenizer, grammar, phase, budget
        self._matcher = grammar.matcher() if grammar else None
        self._opening = ids if len(ids := spelt(tags.token)) == 1 else []
        self._closing = spelt(f"\n{tags.closing}")
        self._breaks = {
            ids[0]: count for count in range(1, self._gap + 1) if len(ids := spelt("\n" * count)) == 1
        }
        self._heading = len(spelt(tags.opening)) - len(self._opening)  # tokens that no budget may cut
        self._state = _State(Phase.FREE if phase is Phase.ANSWER and not grammar else phase)
        self.emitted: list[int] = []

    def independent(self, emitted: Sequence[int]) -> "Constraint":
        """The same constraint after those tokens, which can run at the same time as this one."""
        grammar = self._grammar.recompiled() if self._grammar else None
        other = Constraint(self._tokenizer, self._tags, grammar, self._first_phase, self._budget)
        other.advance(emitted)
        return other

    def restricts(self, rows: int) -> bool:
        """Whether any of the next rows could need a mask."""
        phase, count, *_ = self._state
        near_budget = self._budget is not None and count + rows > self._budget
        return phase is not Phase.FREE and bool(self._matcher or (near_budget and phase is not Phase.GAP))

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self.take(token):
                raise self._failure()
        self.emitted += tokens

    def check(self) -> None:
        if self._matcher and self._matcher.is_error():
            raise self._failure()

    def _failure(self) -> UsageError:
        cause = self._matcher.get_error().partition("\n")[0] if self._matcher else ""
        return UsageError(f"The grammar could not be followed any further: {cause or 'the reply left it'}")

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Gives back, at its end, the tokens that are taken inside it."""
        before = self._state
        try:
            yield
        finally:
            if self._matcher and self._state.consumed > before.consumed:
                self._matcher.rollback(self._state.consumed - before.consumed)
            self._state = before

    def allows(self, token: int) -> bool:
        """A mask may be narrower, where the grammar leaves only one way to spell what comes."""
        phase, matcher = self._state.phase, self._matcher
        if phase is Phase.REASONING:
            forced = self.forced()
            return token == forced[0] if forced else not (matcher and token in self._tokenizer.stop_ids)
        if not matcher or phase is Phase.FREE or token in self._preludes():
            return True
        return (
            matcher.is_accepting()
            if token in self._tokenizer.stop_ids
            else matcher.validate_tokens([token]) == 1
        )

    def take(self, token: int) -> bool:
        """Moves on by that token, if it is allowed."""
        if not self.allows(token):
            return False
        state = self._state
        if state.phase is Phase.REASONING:
            text = state.tail + self._tokenizer.token_bytes(token)
            closed = self._close in text
            self._state = (
                _State(Phase.GAP)
                if closed
                else _State(state.phase, state.length + 1, text[-len(self._close) :])
            )
        elif token in self._preludes():
            opens = state.phase is Phase.OPENING
            self._state = (
                _State(Phase.REASONING, -self._heading)
                if opens
                else _State(Phase.GAP, state.length + self._breaks[token])
            )
        elif state.phase is Phase.FREE or not self._matcher or token in self._tokenizer.stop_ids:
            self._state = state._replace(phase=Phase.FREE)
        else:
            self._matcher.consume_token(token)
            self._state = _State(Phase.ANSWER, consumed=state.consumed + 1)
        return True

    def _preludes(self) -> list[int]:
        """What may come before the grammar's first token."""
        phase, count, *_ = self._state
        if phase is Phase.GAP:
            return [token for token, breaks in self._breaks.items() if count + breaks <= self._gap]
        return self._opening if phase is Phase.OPENING else []

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        phase, count, *_ = self._state
        if phase is Phase.REASONING:
            return (
                self._closing[count - self._budget :]
                if self._budget is not None and count >= self._budget
                else []
            )
        if self._matcher and phase is not Phase.FREE and not self._preludes():
            return self._matcher.compute_ff_tokens()
        return []

    def write_masks(self, drafts: Sequence[int], masks: NDArray[np.uint32], rows: range) -> None:
        """Writes row n's mask, for the token after n drafts. It has a bit a token, and all start set."""
        with self.trying():
            for row in range(rows[-1] + 1):
                if row and not self.take(drafts[row - 1]):
                    break
                if row in rows:
                    self._write_mask(masks[row])

    def _write_mask(self, mask: NDArray[np.uint32]) -> None:
        phase, matcher = self._state.phase, self._matcher
        if phase is Phase.REASONING and (forced := self.forced()):
            mask[:] = 0
            _set(mask, forced[:1], True)
        elif phase is Phase.REASONING and matcher:  # or the reply could end without an answer
            _set(mask, self._tokenizer.stop_ids, False)
        elif matcher and phase is not Phase.FREE:
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            _set(mask, self._preludes(), True)


def _set(mask: NDArray[np.uint32], tokens: Iterable[int], allowed: bool) -> None:
    for token in tokens:
        bit = np.uint32(1 << token % 32)
        mask[token // 32] = mask[token // 32] | bit if allowed else mask[token // 32] & ~bit


@dataclass
class ConstrainedSampler:
    """Keeps a drafter to what the constraint allows, inside its `trying`. Any q leaves the output exact."""

    inner: DraftSampler
    constraint: Constraint
    left_it: bool = False  # with the last draft, so later ones are of no use

    def __post_init__(self) -> None:
        self.sampler = self.inner.sampler

    @property
    def penalties(self) -> Penalties:
        return self.inner.penalties

    def upcoming(self, count: int) -> list[int]:
        return self.inner.upcoming(count)

    def draft(self, candidates: Candidates) -> Draft:
        if forced := self.constraint.forced():
            candidates = Candidates(np.array(forced[:1], np.int32), np.zeros(1, np.float32))
        else:
            candidates = self._allowed(candidates)
        draft = self.inner.draft(candidates)
        self.left_it = not self.constraint.take(draft.token)
        return draft

    def _allowed(self, candidates: Candidates) -> Candidates:
        """The allowed candidates, or all if none is. Each check idles the card, so it makes few."""
        allows, ids = self.constraint.allows, candidates.ids.tolist()
        drawable = len(self.sampler.distribution(candidates))
        if all(allowed := list(map(allows, ids[:drawable]))):
            return candidates
        allowed += map(allows, ids[drawable:])
        return Candidates(candidates.ids[allowed], candidates.logits[allowed]) if any(allowed) else candidates

    def until_left(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """The draft that leaves it is still sent: dropping that one would skew what is drawn in its place."""
        for draft in drafts:
            yield draft
            if self.left_it:
                return
