"""Drafts with a smaller model that has the target's tokenizer."""

from collections.abc import Iterator

from hipfire_cli.backends.abi import DECODE_ROWS, NARROW_ROWS
from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.snapshot import common_prefix
from hipfire_cli.sampling import Candidates


class ModelDrafter(Drafter):
    """Drafts with a whole model, until its own context ends. The vocabularies' padding may differ."""

    name = "model"

    def __init__(self, runner: Runner, target: Runner) -> None:
        self.runner, self._target_vocabulary = runner, target.vocabulary
        self.step_cost = runner.network.token_bytes / target.network.token_bytes

    def observe(self, sequence: Sequence) -> None:
        """Catches up, but leaves a short backlog for the next draft's first pass, which takes it almost free.

        A prompt's is never left, so that its bits do not depend on where the prompt was cut.
        """
        runner, own = self.runner, self.runner.follower_of(sequence)
        # Only its last few tokens can be drafts that the target did not take.
        start = max(min(len(own.tokens), sequence.position) - DECODE_ROWS, 0)
        known = sequence.tokens[start : sequence.position + 1]
        known = [token if token < runner.vocabulary else 0 for token in known]
        own.rewind(min(start + common_prefix(own.tokens[start:], known), sequence.position))
        own.tokens[start:] = known
        end = min(sequence.position, own.capacity)
        if end - own.position >= NARROW_ROWS or sequence.position == sequence.prefilled:
            for first in range(own.position, end, runner.chunk_rows):
                runner.prefill(Span(own, own.tokens[first : min(first + runner.chunk_rows, end)]))

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> Iterator[Draft]:
        self.observe(sequence)
        own = self.runner.follower_of(sequence)
        known = len(own.tokens)
        for _ in range(min(depth, own.capacity - known + 1)):
            ((*_, last),) = self.runner.candidates(Span(own, own.tokens[own.position :], sampler.penalties))
            # A recurrent state cannot go back over several passes, so it is fed its drafts again each time.
            own.commit((known if own.layout.recurrent else len(own.tokens)) - own.position)
            usable = self._in_target_vocabulary(last)
            if not len(usable.ids):
                break
            draft = sampler.draft(usable)
            own.tokens.append(draft.token)
            yield draft

    def warm_up(self, rows: int) -> None:
        self.runner.warm_up(max(rows, NARROW_ROWS))

    def _in_target_vocabulary(self, candidates: Candidates) -> Candidates:
        if self.runner.vocabulary <= self._target_vocabulary:
            return candidates
        shared = candidates.ids < self._target_vocabulary
        return Candidates(candidates.ids[shared], candidates.logits[shared])
