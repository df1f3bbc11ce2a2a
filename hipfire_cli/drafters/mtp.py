"""Drafts with the model's own multi-token prediction (MTP) head."""

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Output, Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import penalize_candidates


class MtpDrafter(Drafter):
    """The head's row j takes the trunk's hidden state at j and token j + 1, and predicts token j + 2.

    Each further draft takes the head's own last hidden state, and the token drafted from it.
    """

    name = "mtp"
    step_cost = 0.1

    def __init__(self, head: Runner, trunk: Runner) -> None:
        self.head, self._trunk = head, trunk
        self.taps = (trunk.last_tap,)

    def backlog(self, sequence: Sequence) -> Span:
        """The head's rows for what the trunk has committed since the head last did."""
        own = self.head.follower_of(sequence)
        ids = sequence.tokens[own.position + 1 : sequence.position + 1]
        return Span(own, ids, source=self._trunk.tapped(sequence, self._trunk.last_tap, own.position))

    def observe(self, sequence: Sequence) -> None:
        reopened = self._reopen_last_row(sequence)
        span = self.backlog(sequence)
        if not span.ids:
            return
        if not reopened and (len(span.ids) > DECODE_ROWS or (span.source and span.source.prefilled)):
            self.head.prefill(span)
        else:
            self.head.store(span)
            span.sequence.commit(len(span.ids))

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> list[Draft]:
        head, own, position = self.head, self.head.follower_of(sequence), sequence.position
        if not position:  # after a one-token prompt there is no hidden state to draft from
            return []
        self._reopen_last_row(sequence)
        span, penalties = self.backlog(sequence), sampler.penalties
        history = sequence.tokens[-penalties.window :] if penalties.active else []
        drafts: list[Draft] = []
        while True:
            candidates = head.last_candidates(span)
            own.commit(len(span.ids))
            drafts.append(sampler.draft(penalize_candidates(candidates, history, penalties)))
            if len(drafts) == depth:
                own.rewind(position)
                return drafts
            history.append(drafts[-1].token)
            span = Span(own, history[-1:], source=head.tapped(own, head.last_tap, own.position - 1))

    def warm_up(self, rows: int) -> None:
        self.head.warm_up(rows, Output.STATE)
        self.head.warm_up(rows, Output.LAST_CANDIDATES)

    def _reopen_last_row(self, sequence: Sequence) -> bool:
        """A prompt's last row runs again to predict the first draft. A decode pass rounds it differently, so
        it also does if there is no draft, and the cache is the same either way.
        """
        own = self.head.follower_of(sequence)
        if again := 0 < own.position == sequence.position == len(sequence.tokens) - 1:
            own.rewind(own.position - 1)
        return again
