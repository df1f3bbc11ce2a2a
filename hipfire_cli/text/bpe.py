"""Byte-pair encoding: a word's letters are merged into tokens, the best pair first.

The letters are its bytes in GPT-2's printable alphabet, or else its characters, with a mark for a space.
The `tokenizers` package needs over a second to build a model of 248K tokens; two dictionaries need a tenth of
that, and a prompt has few distinct words.
"""

import heapq
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache

from hipfire_cli.errors import ModelError
from hipfire_cli.text.pre_tokenizers import PreTokenizer
from hipfire_cli.text.vocabulary import GEMMA, TokenKind, Vocabulary

_SPACE = "\u2581"
_LONGEST_CACHED_WORD = 256
_CACHED_WORDS = 1 << 15
_CACHED_WINDOWS = 1 << 10

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_SHIFTED)
}
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in _LETTER_OF_BYTE.items()}
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


def spell(data: bytes) -> str:
    """Bytes in GPT-2's alphabet, which has a printable letter for each."""
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def unspell(token: str) -> bytes:
    return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in token)


def merge_pairs(letters: list[str], rank_of: Callable[[str, str], float | None]) -> list[str]:
    """Join neighbours, lowest rank first and leftmost on a tie, until no pair has a rank."""
    end = len(letters)
    parts = [*letters, ""]  # a part absorbs its right neighbour, which becomes empty
    following = list(range(1, end + 2))
    preceding = list(range(-1, end))
    queue: list[tuple[float, int]] = []

    def rank_at(left: int) -> float | None:
        if left < 0 or not parts[left] or following[left] == end:
            return None
        return rank_of(parts[left], parts[following[left]])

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


class Bpe:
    """Merges a word into tokens. It never makes `markup`, even where the merges spell some."""

    def __init__(
        self, vocabulary: Vocabulary, words: PreTokenizer, ids: Mapping[str, int], markup: Container[str]
    ) -> None:
        self._vocabulary, self._words, self._ids, self._markup = vocabulary, words, ids, markup
        self._ranks = dict(zip(vocabulary.merges, range(len(vocabulary.merges)), strict=True))
        self._encode_short = lru_cache(_CACHED_WORDS)(self._word_ids)
        self._merge_short = lru_cache(_CACHED_WINDOWS)(self._merge)

    def encode(self, word: str, most: float) -> Sequence[int]:
        """A word's ids. It may give up once past `most` of them."""
        short = len(word) <= _LONGEST_CACHED_WORD
        return self._encode_short(word) if short else self._ids_of(self._merge_long(word, most))

    def bytes_of(self, token: int) -> bytes:
        spelling = self._vocabulary.tokens[token]
        if not self._words.in_characters:
            return unspell(spelling)
        if self._vocabulary.kinds[token] == TokenKind.BYTE and spelling in _BYTE_TOKENS:
            return _BYTE_TOKENS[spelling]
        return spelling.replace(_SPACE, " ").encode()

    def _spelt(self, text: str) -> str:
        return text.replace(" ", _SPACE) if self._words.in_characters else spell(text.encode())

    def _rank(self, left: str, right: str) -> float | None:
        if not (scores := self._vocabulary.scores):
            return self._ranks.get(f"{left} {right}")
        return None if (token := self._ids.get(left + right)) is None else -scores[token]

    def _word_ids(self, word: str) -> tuple[int, ...]:
        spelling = self._spelt(word)
        whole = self._words.whole_words_first or (self._vocabulary.pre_tokenizer == GEMMA and word[0] == "\n")
        return self._ids_of([spelling] if whole and spelling in self._ids else self._merge(spelling))

    def _merge(self, spelling: str) -> tuple[str, ...]:
        # SmolLM2 has no token for a few control bytes, and its own tokenizer drops them. A lack of
        # printable ASCII is damage, and is kept for the error in `_ids_of`.
        keeps_all = self._words.in_characters
        letters = [letter for letter in spelling if keeps_all or letter in self._ids or letter.isascii()]
        return tuple(merge_pairs(letters, self._rank))

    def _merge_long(self, word: str, most: float) -> list[str]:
        """Merges a window at a time, so that it can give up early and a repeated window costs nothing.

        That is exact: tokens are BPE's result if every two neighbours, merged on their own, stay those two.
        Where that fails at a window's edge, the tokens before it are merged again with the window.
        """
        parts: list[str] = []
        for start in range(0, len(word), _LONGEST_CACHED_WORD):
            new, back = self._merge_short(self._spelt(word[start : start + _LONGEST_CACHED_WORD])), 1
            while parts and new and self._merge_short(parts[-1] + new[0]) != (parts[-1], new[0]):
                new = self._merge_short("".join([*parts[-back:], *new]))
                del parts[-back:]
                back *= 2
            parts += new
            if len(parts) > most:
                break
        return parts

    def _ids_of(self, parts: Iterable[str]) -> tuple[int, ...]:
        pieces = [piece for part in parts for piece in (part if part in self._markup else [part])]
        if self._words.in_characters:  # What has no token is given as its bytes.
            pieces = [
                each
                for piece in pieces
                for each in ([piece] if piece in self._ids else _as_byte_tokens(piece))
            ]
        try:
            return tuple(self._ids[piece] for piece in pieces)
        except KeyError as part:
            raise ModelError(f"the vocabulary is damaged: it has no token for {part!s:.40}") from None


def _as_byte_tokens(text: str) -> list[str]:
    return [f"<0x{byte:02X}>" for byte in text.encode()]
