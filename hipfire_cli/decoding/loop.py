"""The one generation loop. Plain decoding is the window with no drafts."""

import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hipfire_cli.backends.abi import NARROW_ROWS
from hipfire_cli.decoding.confidence import EarlyStop
from hipfire_cli.decoding.policy import Policy
from hipfire_cli.decoding.verification import Verifier
from hipfire_cli.decoding.window import PLAIN, Window
from hipfire_cli.drafters.drafter import Draft, Drafter
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence, common_prefix

_LONGEST_OPENING = 32  # tokens that a template puts between the last message and the reply
_WORTH_A_PASS = 64
_STRIDE = 8192  # so that a long prompt that is given up is not all lost


class TurnTokens(NamedTuple):
    """The special tokens that end a turn and open reasoning."""

    turn_ends: Container[int]
    reasoning_start: int | None


def turn_boundaries(prompt: list[int], special: TurnTokens) -> set[int]:
    """The end of the system prompt, of the last turn before any reasoning, and of the last turn of all.

    A later prompt is likely to differ just after these, so they get checkpoints.
    Templates drop reasoning once the user speaks again, and word a past reply's opening differently.
    """
    ends = [at for at, token in enumerate(prompt[:-1]) if token in special.turn_ends]
    reasoning = prompt.index(special.reasoning_start) if special.reasoning_start in prompt else 0
    found = {*ends[:1], *[at for at in ends if at < reasoning][-1:], *ends[-1:]}
    if len(prompt) - max(found, default=-_LONGEST_OPENING) > _LONGEST_OPENING:
        found.add(len(prompt) - 1 - NARROW_ROWS)  # Text that is continued may be tokenised anew at its end.
    return found


def fork_and_strides(cached: int, shared: int, length: int) -> set[int]:
    """Where this prompt left the one before, since the next may do so too, and strides through the rest."""
    fork = [shared - 1] if shared - cached > _WORTH_A_PASS else []
    return {*fork, *range(cached + _STRIDE, length - _WORTH_A_PASS, _STRIDE)}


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


@dataclass
class Loop:
    """One request on one sequence: `prefill`, then `decode`. Stop tokens and strings are the caller's job.

    With `reuse` it leaves checkpoints for later prompts, and `keep_reply` adds one after the reply.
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
    _boundaries: set[int] = field(default_factory=set)

    def prefill(self, prompt: list[int], progress: Callable[[int, int], None] = lambda *_: None) -> int:
        """Reads what the sequence lacks of the prompt, and returns how many tokens it had already.

        The last token is left to be row 0 of the first window, however that is drafted.
        """
        sequence, end = self.sequence, len(prompt) - 1
        shared = common_prefix(sequence.tokens, prompt)
        cached = sequence.resume(prompt)
        cuts = self._checkpoint_positions(prompt, cached, shared)
        self._observe()
        for cut in [*cuts, end]:
            while (start := sequence.position) < cut:
                self._read(prompt[start : min(start + self.runner.chunk_rows, cut)])
                self._observe()
                if sequence.position in cuts or (self.reuse and sequence.rewinds_freely):
                    sequence.checkpoint(self._boundaries)
                progress(sequence.position - cached, end - cached)
        return cached

    def decode(self, limit: int) -> Iterator[Window]:
        """Windows that emit `limit` tokens in all. The prompt and those must fit the sequence."""
        sequence, verifier, clock = self.sequence, self.verifier, self.clock
        backend = self.runner.backend
        end = len(sequence.tokens) + limit
        while len(sequence.tokens) < end:
            position, compiled, started = sequence.position, backend.compiled, clock()
            drafter, drafts, unsent = self._draft(room=end - len(sequence.tokens) - 1)
            ids = [draft.token for draft in drafts]
            drafted = clock()

            (rows,) = self.runner.candidates(Span(sequence, [sequence.tokens[-1], *ids], verifier.penalties))
            emitted = verifier.verify(drafts, rows)
            sequence.commit(len(emitted))
            sequence.tokens.append(emitted[-1])

            times = 1000 * (drafted - started), 1000 * (clock() - drafted)
            window = Window(PLAIN, position, ids, emitted, *times)
            window.unsent, window.cold = unsent, backend.compiled > compiled
            if drafter and drafts:
                window.source, window.free = drafter.name, drafter is self.free_drafter
            self.policy.record(window)
            yield window

    def keep_reply(self, length: int) -> None:
        """The conversation is `length` tokens long, which may end inside the latest window."""
        self.sequence.rewind(length - 1)
        self._observe()
        self.sequence.checkpoint(self._boundaries)

    def _checkpoint_positions(self, prompt: list[int], cached: int, shared: int) -> list[int]:
        if not self.reuse:
            return []
        end, self._boundaries = len(prompt) - 1, turn_boundaries(prompt, self.reuse)
        # Without checkpoints it stops only where the same prompt would resume, so that it gets the same bits.
        wanted = (
            {end - 1}
            if self.sequence.rewinds_freely
            else self._boundaries | fork_and_strides(cached, shared, end)
        )
        return sorted(cut for cut in wanted if cached < cut < end)

    def _read(self, ids: list[int]) -> None:
        """Checkpoints leave pieces of a few tokens, which are far quicker through a decode pass."""
        if self.reuse and len(ids) <= NARROW_ROWS:
            self.runner.candidates(Span(self.sequence, ids))
            self.sequence.commit(len(ids))
        else:
            self.runner.prefill(Span(self.sequence, ids))

    def _working_drafter(self) -> Drafter | None:
        """Taps do not last, so a drafter that reads them keeps up for the next request, even once retired."""
        keeps_up = self.reuse and self.drafter and self.drafter.taps
        return self.drafter if keeps_up or not self.policy.retirement else None

    def _observe(self) -> None:
        for drafter in filter(None, (self._working_drafter(), self.free_drafter)):
            drafter.observe(self.sequence)

    def _draft(self, room: int) -> tuple[Drafter | None, list[Draft], int]:
        """Who drafts this window, the drafts to send, and how many more were made."""
        sequence, free = self.sequence, self.free_drafter
        guess = list(free.propose(sequence, self.free_depth, self.verifier)) if free else []
        choice = self.policy.choose(room, guess)
        if drafter := self._working_drafter():
            if choice.depth and not choice.free:
                drafts, read = read_drafts(
                    drafter.propose(sequence, choice.depth, self.verifier), choice.stop
                )
                made = choice.depth if read and drafter.drafts_at_once else read
                return drafter, drafts, made - len(drafts)
            drafter.observe(sequence)
        return free, guess[: choice.depth], 0
