"""Drafts by prompt lookup: what followed the last few tokens when they last appeared in the conversation."""

from dataclasses import dataclass, field

from hipfire_cli.drafters.drafter import Draft, Drafter, DraftSampler
from hipfire_cli.runtime.sequence import Sequence


@dataclass
class _Index:
    indexed: int  # tokens
    following: dict[tuple[int, ...], int] = field(default_factory=dict)


class NgramDrafter(Drafter):
    name = "ngram"
    step_cost = 0.0

    def __init__(self, match: int) -> None:
        self._match = match

    def observe(self, sequence: Sequence) -> None:
        tokens, match = sequence.tokens, self._match
        index = sequence.derived.get(self) or sequence.derived.setdefault(self, _Index(match))
        for end in range(index.indexed, len(tokens)):
            index.following[tuple(tokens[end - match : end])] = tokens[end]
        index.indexed = max(index.indexed, len(tokens))

    def propose(self, sequence: Sequence, depth: int, sampler: DraftSampler) -> list[Draft]:
        self.observe(sequence)
        following, key = sequence.derived[self].following, tuple(sequence.tokens[-self._match :])
        drafts: list[Draft] = []
        while len(drafts) < depth and (token := following.get(key)) is not None:
            drafts.append(Draft(token, {token: 1.0}))
            key = (*key[1:], token)
        return drafts
