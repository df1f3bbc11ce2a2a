"""Byte-level BPE: GPT-2's printable spelling of bytes, and merging by rank.

The `tokenizers` package needs over a second to build a model of 248K tokens; two dictionaries need a
tenth of that, and a prompt has few distinct words.
"""

import heapq
from collections.abc import Mapping

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_SHIFTED)
}
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in _LETTER_OF_BYTE.items()}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def unspell(token: str) -> bytes:
    return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in token)


def merge(letters: list[str], ranks: Mapping[str, int]) -> list[str]:
    """Join neighbours, lowest rank first and leftmost on a tie, until no pair has a rank."""
    end = len(letters)
    parts = [*letters, ""]  # a part absorbs its right neighbour, which becomes empty
    following = list(range(1, end + 2))
    preceding = list(range(-1, end))
    queue: list[tuple[int, int]] = []

    def rank_at(left: int) -> int | None:
        if left < 0 or not parts[left] or following[left] == end:
            return None
        return ranks.get(f"{parts[left]} {parts[following[left]]}")

    def offer(left: int) -> None:
        if (rank := rank_at(left)) is not None:
            heapq.heappush(queue, (rank, left))

    for left in range(end - 1):
        offer(left)
    while queue:
        rank, left = heapq.heappop(queue)
        if rank_at(left) != rank:
            continue  # one of the pair was merged since
        right = following[left]
        parts[left], parts[right] = parts[left] + parts[right], ""
        following[left] = following[right]
        preceding[following[left]] = left
        offer(preceding[left])
        offer(left)
    return [part for part in parts if part]
