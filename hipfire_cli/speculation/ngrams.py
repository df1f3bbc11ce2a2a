"""Drafts that cost nothing: what followed the last few tokens when they last appeared in this request."""


class NgramPool:
    def __init__(self, match: int, longest: int) -> None:
        self._match = match
        self._longest = longest
        self._following: dict[tuple[int, ...], int] = {}
        self._indexed = match

    def propose(self, tokens: list[int]) -> list[int]:
        """Up to `longest` tokens. `tokens` only ever grows, and only its new part is read."""
        match, following = self._match, self._following
        for end in range(self._indexed, len(tokens)):
            following[tuple(tokens[end - match : end])] = tokens[end]
        self._indexed = max(self._indexed, len(tokens))

        key = tuple(tokens[-match:])
        proposal: list[int] = []
        while len(proposal) < self._longest and (token := following.get(key)) is not None:
            proposal.append(token)
            key = (*key[1:], token)
        return proposal
