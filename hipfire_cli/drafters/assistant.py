"""Drafts with Gemma's assistant, which reads the target's caches and remembers nothing itself."""

from collections.abc import Iterator

from hipfire_cli.drafters.drafter import Draft, DraftSampler
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.families.gemma4_assistant import GemmaAssistant
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Output, Runner
from hipfire_cli.runtime.sequence import Sequence


class AssistantDrafter(HeadDrafter):
    def __init__(self, head: Runner, trunk: Runner, *, chained: bool | None = None) -> None:
        super().__init__(head, trunk, chained=chained)
        self._blank = head.new_sequence(2)  # stands for its rows in a pass

    def observe(self, sequence: Sequence) -> None:
        pass

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> Iterator[Draft]:
        if sequence.position > sequence.tapped_from:
            self._blank.rewind(0)
            source = self._trunk.tapped(sequence, self.taps[0], sequence.position - 1)
            first = Span(self._blank, [sequence.tokens[sequence.position]], source=source, lender=sequence)
            yield from self._drafts(sequence, first, depth, sampler)

    def _guess(self, first: Span, token: int, step: int) -> Span:
        return first._replace(ids=[token])

    def warm_up(self, rows: int) -> None:
        self.head.warm_up(1, Output.LAST_CANDIDATES, steps=rows - 1)


def head_drafter(head: Runner, trunk: Runner) -> HeadDrafter:
    """The drafter for a model's own MTP head, which for Gemma is its assistant."""
    return (AssistantDrafter if isinstance(head.network, GemmaAssistant) else HeadDrafter)(head, trunk)
