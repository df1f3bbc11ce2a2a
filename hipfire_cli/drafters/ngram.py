"""Drafts by prompt lookup: it copies what followed the last few tokens earlier in the conversation."""

from dataclasses import dataclass, field
from itertools import takewhile

from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.runtime.sequence import Sequence

_PLACES = 4  # of the latest where the tokens appeared, compared for the longest match
_LONGEST = 64  # a longer match is no surer
# By the length of the match: 0.58 at 5 tokens, 0.89 at 16 and 0.98 at 64. The policy corrects it as it goes.
_CONFIDENCE = [length**1.5 / (length**1.5 + 4**1.5) for length in range(_LONGEST + 1)]


@dataclass
class _Index:
    """Where each n-gram was seen. A place is the position just after it, and 0 stands for none."""

    earlier: list[int]  # for each place, the one before it with the same n-gram
    latest: dict[tuple[int, ...], int] = field(default_factory=dict)


class NgramDrafter(Drafter):
    name = "ngram"
    step_cost = 0.0

    def __init__(self, match: int) -> None:
        self._match = match

    def observe(self, sequence: Sequence) -> None:
        tokens, match = sequence.tokens, self._match
        index = sequence.derived.get(self) or sequence.derived.setdefault(self, _Index([0] * match))
        for place in range(len(index.earlier), len(tokens)):
            key = tuple(tokens[place - match : place])
            index.earlier.append(index.latest.get(key, 0))
            index.latest[key] = place

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> list[Draft]:
        self.observe(sequence)
        place, length = self._longest_match(sequence.tokens, sequence.derived[self])
        if not place:
            return []
        copied = (sequence.tokens[place : place + depth] * depth)[:depth]  # one that runs out is a cycle
        copied = list(takewhile(lambda token: token >= 0, copied))  # and none of a picture's rows
        return [
            Draft(token, {token: 1.0}, _CONFIDENCE[matched if matched < _LONGEST else _LONGEST])
            for matched, token in enumerate(copied, length)
        ]

    def _longest_match(self, tokens: list[int], index: _Index) -> tuple[int, int]:
        """The place and the length of the longest match. Ties go to the latest."""
        place, best, longest = index.latest.get(tuple(tokens[-self._match :]), 0), 0, 0
        for _ in range(_PLACES):
            if not place or longest >= _LONGEST:
                break
            length, most = self._match, min(place, _LONGEST)
            while length < most and tokens[place - length - 1] == tokens[-length - 1]:
                length += 1
            if length > longest:
                best, longest = place, length
            place = index.earlier[place]
        return best, longest
