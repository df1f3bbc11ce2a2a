"""The one generation loop. Plain decoding is the window with no drafts."""

import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice, takewhile, tee
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.decoding.confidence import EarlyStop
from hipfire_cli.decoding.constraint import ConstrainedSampler, Constraint
from hipfire_cli.decoding.mask_writer import MaskWriter
from hipfire_cli.decoding.policy import Choice, FixedPolicy, Policy
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.decoding.window import FORCED, PLAIN, Window
from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.families.pictures import NO_PICTURES, Pictures
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.snapshot import common_prefix
from hipfire_cli.sampling import Candidates, NotANumberError, Steering

_LONGEST_OPENING = 32  # tokens that a template puts between the last message and the reply
_UNSETTLED = 8  # tokens at the end of a text, which may be tokenised anew when it is continued
_QUESTION = 128  # tokens at the end of a long message, where the next about the same document may differ
_WORTH_A_PASS = 64
_STRIDE = 8192  # so that a long prompt that is given up is not all lost
_LONGEST_LAG = 8  # rows that a resting drafter may fall behind in shared passes, to catch up in one go


class TurnTokens(NamedTuple):
    """The special tokens that end a turn and open reasoning."""

    turn_ends: Container[int]
    reasoning_start: int | None


def turn_boundaries(prompt: list[int], special: TurnTokens) -> set[int]:
    """The end of the system prompt, of the last turn before any reasoning, and of the last turn of all.

    A later prompt is likely to differ just after these, so they get checkpoints.
    Templates drop reasoning once the user speaks again, and word a past reply's opening differently.
    The last is always near the prompt's end, so the reply is read again from there.
    """
    ends = [at for at, token in enumerate(prompt[:-1]) if token in special.turn_ends]
    reasoning = prompt.index(special.reasoning_start) if special.reasoning_start in prompt else 0
    found = {*ends[:1], *[at for at in ends if at < reasoning][-1:], *ends[-1:]}
    if len(prompt) - max(found, default=-_LONGEST_OPENING) > _LONGEST_OPENING:
        found.add(len(prompt) - 1 - _UNSETTLED)
    return found


def document_end(prompt: list[int], special: TurnTokens, cached: int, fork: int, last: int) -> set[int]:
    """Where a long last message, which ends at `last`, may turn from a document to a question about it.

    That is where it left an earlier prompt, or if it is mostly new, a question's length before its end.
    """
    guess = len(prompt) - 1 - _QUESTION
    place = guess if guess - max(cached, fork) > cached else fork
    is_deep = _QUESTION < place < last and not any(
        token in special.turn_ends for token in prompt[place - _QUESTION : last]
    )
    return {place} if is_deep else set()


def read_drafts(proposed: Iterable[Draft], stop: EarlyStop | None) -> tuple[list[Draft], int]:
    """The drafts to send, and how many were read. Each is made only once it is known to be wanted."""
    if not stop:
        drafts = list(proposed)
        return drafts, len(drafts)
    drafts, read = [], 0
    for draft in proposed:
        read += 1
        if not stop.sends(draft.confidence):
            break
        drafts.append(draft)
        if not stop.wants_more():
            break
    if isinstance(proposed, Generator):
        proposed.close()
    return drafts, read


def _is_taken(constraint: Constraint, draft: Draft) -> bool:
    return constraint.take(draft.token)


class Proposal(NamedTuple):
    """A window up to its pass. `drafter` made the `drafts`, and `unsent` more; or they are forced."""

    span: Span
    drafter: Drafter | None
    drafts: list[Draft]
    unsent: int
    began: float
    drafted: float
    compiled: int
    stalled_s: float


@dataclass
class Loop:
    """One request on one sequence. Stop tokens and strings are the caller's job.

    Its prompt is `begin` and then `read`, and each window is `propose`, a pass that others may share, and
    `settle`.

    With `reuse` it leaves checkpoints for later prompts. They can use the reply too once `reread` has read
    it by prefill.
    """

    runner: Runner
    sequence: Sequence
    verifier: Verifier
    policy: Policy
    drafter: Drafter | None = None
    free_drafter: Drafter | None = None
    free_depth: int = 0
    reuse: TurnTokens | None = None
    clock: Callable[[], float] = time.perf_counter
    constraint: Constraint | None = None
    steering: Steering | None = None  # without the constraint's masks
    drafts_forced: bool = False  # what the constraint forces is drafted, at no cost
    on_prompt_logits: Callable[[int, NDArray[np.float32]], None] | None = None  # by their first position
    on_drafter_failure: Callable[[], None] | None = None  # its numbers were not finite, and the model's were
    _drafter_failed: bool = False  # in this window
    _cuts: list[int] = field(default_factory=list)
    _reading: Generator[int, None, None] | None = None
    _lag: int = 0

    def begin(self, prompt: list[int], pictures: Pictures = NO_PICTURES) -> int:
        """Takes the prompt, and returns how many of its tokens the sequence had read already."""
        self.sequence.show(pictures)
        shared = common_prefix(self.sequence.tokens, prompt)
        forks = shared < len(self.sequence.tokens)
        cached = self.sequence.resume(prompt)
        # Where this prompt left the one before, the next may do so too.
        fork = 0 if not forks else shared - 1 if shared - cached > _WORTH_A_PASS else cached
        self._cuts = self._checkpoint_positions(prompt, cached, fork)
        self._observe()
        return cached

    @property
    def unread(self) -> int:
        """The tokens left to prefill. The last is left to be row 0 of the first window."""
        return len(self.sequence.tokens) - 1 - self.sequence.position

    @property
    def paused(self) -> bool:
        """Whether it has read a part of a chunk, and holds a lane for the rest."""
        return self._reading is not None

    def read(self, most: int | None = None) -> int:
        """Prefills the prompt for a moment: a chunk or a part of one, of at `most` that many tokens.

        Returns how many tokens' worth are left.
        """
        runner, sequence, start = self.runner, self.sequence, self.sequence.position
        reading, self._reading = self._reading, None
        if not reading:
            cut = next((cut for cut in self._cuts if cut > start), start + self.unread)
            span = Span(sequence, sequence.tokens[start : min(start + (most or cut), cut)])
            if self.on_prompt_logits:
                return self._score(span._replace(ids=span.ids[: runner.logit_rows]), self.on_prompt_logits)
            reading = runner.read(span, self._after_chunk, 0 if most else self.unread - len(span.ids))
        if (ahead := next(reading, None)) is not None:
            self._reading = reading
        return self.unread - (ahead or 0)

    def _score(self, span: Span, deliver: Callable[[int, NDArray[np.float32]], None]) -> int:
        """Prefills a span for its logits, unless another prompt has paused in the lane for that."""
        if self.runner.can_score:
            deliver(self.sequence.position, self.runner.prefill_logits(span))
            self._after_chunk()
        return self.unread

    def stop_reading(self) -> None:
        """Gives up a chunk that has paused, and any room that the prompt has borrowed."""
        reading, self._reading = self._reading, None
        if reading:
            reading.close()
        self.runner.expect(self.sequence, 0)

    def _after_chunk(self) -> None:
        self._observe()
        if self.sequence.position in self._cuts:
            self.sequence.checkpoint()

    def propose(self, room: int, requests: int = 1) -> Proposal:
        """A window of at most `room` tokens, for a pass with rows of that many `requests`."""
        sequence, compiled, began = self.sequence, self.runner.backend.compiled, self.clock()
        self.verifier.begin(len(sequence.tokens))
        drafter, drafts, unsent = self._draft(room - 1, requests)
        ids = [sequence.tokens[-1], *(draft.token for draft in drafts)]
        steering = self.steering
        if self.constraint and self.constraint.restricts(len(ids)):
            steering = replace(steering or Steering(), masks=partial(self._mask_writer.writing, ids[1:]))
        span = Span(sequence, ids, self.verifier.penalties, steering=steering)
        return Proposal(span, drafter, drafts, unsent, began, self.clock(), compiled, self.runner.stalled_s)

    @cached_property
    def _mask_writer(self) -> MaskWriter:
        assert self.constraint
        return MaskWriter(self.constraint)

    def settle(self, proposal: Proposal, rows: Iterable[Candidates]) -> Window:
        sequence, position = self.sequence, self.sequence.position
        kept: Iterable[Candidates] = ()
        if self.steering and self.steering.keeps_rows:
            rows, kept = tee(rows)
        emitted = self._verified(proposal.drafts, rows)
        sequence.commit(len(emitted))
        sequence.tokens.append(emitted[-1])
        self._lag += len(emitted)

        times = 1000 * (proposal.drafted - proposal.began), 1000 * (self.clock() - proposal.drafted)
        window = Window(PLAIN, position, proposal.span.ids[1:], emitted, *times)
        window.unsent, window.cold = proposal.unsent, self.runner.backend.compiled > proposal.compiled
        window.stall_ms = 1000 * (self.runner.stalled_s - proposal.stalled_s)
        window.rows = list(islice(kept, len(emitted)))
        if proposal.drafts:
            window.source = proposal.drafter.name if proposal.drafter else FORCED
            window.free = proposal.drafter in (None, self.free_drafter)
        self.policy.record(window)
        # Only now is it clear that the drafter did not just read the model's own NaNs.
        failed, self._drafter_failed = self._drafter_failed, False
        if failed and self.on_drafter_failure:
            self.on_drafter_failure()
        return window

    def _verified(self, drafts: list[Draft], rows: Iterable[Candidates]) -> list[int]:
        if not self.constraint:
            return self.verifier.verify(drafts, rows)
        try:
            emitted = self.verifier.verify(drafts, rows)
        finally:
            self.constraint.check()  # A grammar that gave up has left masks that mean nothing.
        self.constraint.advance(emitted)
        return emitted

    def end_reply(self, length: int) -> None:
        """Cuts the conversation to `length` tokens, which may end inside the latest window."""
        self.sequence.rewind(length - 1)

    def rereader(self) -> Callable[[Sequence], "Loop"]:
        """Makes a loop for `reread`, whose drafter keeps up even if it was retired. It holds no sequence."""
        return partial(
            Loop,
            self.runner,
            verifier=self.verifier,
            policy=FixedPolicy(0),
            drafter=self.drafter,
            reuse=self.reuse,
        )

    def reread(self, most: int) -> None:
        """Prefills at `most` that many tokens of a finished reply, in place of what decode made of them."""
        sequence = self.sequence
        if sequence.position > sequence.reusable:
            sequence.resume(sequence.tokens)
        self._cuts = [len(sequence.tokens) - 1]
        self.read(most)
        while self.paused:
            self.read()

    def _checkpoint_positions(self, prompt: list[int], cached: int, fork: int) -> list[int]:
        if not self.reuse:
            return []
        end, boundaries = len(prompt) - 1, turn_boundaries(prompt, self.reuse)
        is_chat = prompt[max(*boundaries, 0)] in self.reuse.turn_ends
        boundaries |= document_end(prompt, self.reuse, cached, fork, max(boundaries))
        pictures = self.sequence.pictures  # Another question about the last is likely too.
        boundaries = {*map(pictures.outside, boundaries), *(frame.end for frame in pictures.frames[-1:])}
        self.sequence.boundaries = boundaries if is_chat else {*boundaries, end}  # Raw text is one message.
        if not self.sequence.needs_checkpoints:
            return []
        stride = max(_STRIDE, self.runner.chunk_rows)
        wanted = {*boundaries, fork, *range(cached + stride, end - _WORTH_A_PASS, stride)}
        return sorted(cut for cut in set(map(pictures.outside, wanted)) if cached < cut < end)

    def _working_drafter(self) -> Drafter | None:
        """The drafter, unless it is retired. One that reads taps still keeps up, as they do not last."""
        keeps_up = self.reuse and self.drafter and self.drafter.taps
        return self.drafter if keeps_up or not self.policy.retirement else None

    def _observe(self) -> None:
        for drafter in filter(None, (self._working_drafter(), self.free_drafter)):
            drafter.observe(self.sequence)
        self._lag = 0

    def _draft(self, room: int, requests: int) -> tuple[Drafter | None, list[Draft], int]:
        """Who drafts this window, the drafts to send, and how many more were made."""
        sequence, free = self.sequence, self.free_drafter
        guess = list(free.propose(sequence, self.free_depth, self.verifier)) if free else []
        if self.constraint:  # A copy is no matter of chance, so the part that cannot be right is dropped.
            with self.constraint.trying():
                guess = list(takewhile(partial(_is_taken, self.constraint), guess))
        choice = self.policy.choose(room, guess, requests)
        drafter, forced = self._working_drafter(), self._forced(min(room, DECODE_ROWS // requests - 1))
        if drafter and choice.depth > len(forced) and not choice.free:
            if self._lag > DECODE_ROWS:
                drafter.observe(sequence)
            drafts, read = self._drafts_of(drafter, choice)
            made, self._lag = choice.depth if read and drafter.drafts_at_once else read, 0
            return drafter, drafts, made - len(drafts)
        if drafter and (requests == 1 or self._lag >= _LONGEST_LAG):
            drafter.observe(sequence)
            self._lag = 0
        if forced:
            return None, [Draft(token, {token: 1.0}) for token in forced], 0
        return free, guess[: choice.depth], 0

    def _forced(self, room: int) -> list[int]:
        return self.constraint.forced()[:room] if self.constraint and self.drafts_forced else []

    def _drafts_of(self, drafter: Drafter, choice: Choice) -> tuple[list[Draft], int]:
        if not self.constraint:
            return read_drafts(self._while_finite(drafter, choice.depth, self.verifier), choice.stop)
        sampler = ConstrainedSampler(self.verifier, self.constraint)
        with self.constraint.trying():
            return read_drafts(
                sampler.until_left(self._while_finite(drafter, choice.depth, sampler)), choice.stop
            )

    def _while_finite(self, drafter: Drafter, depth: int, sampler: DraftSampler) -> Iterator[Draft]:
        """The drafts before the first that is not a number. Dropping those too would skew what is drawn."""
        try:
            yield from drafter.propose(self.sequence, depth, sampler)
        except NotANumberError:
            self._drafter_failed = True
