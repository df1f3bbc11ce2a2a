"""The tokenizer: byte-level BPE, built from the vocabulary in a GGUF file's metadata.

Text is split at added tokens and cut into words by the pre-tokenizer. Each word's bytes are then spelt in
GPT-2's printable alphabet and merged by rank. The `tokenizers` package needs over a second to build a model
of 248K tokens; two dictionaries need a tenth of that, and a prompt has few distinct words.
"""

import heapq
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import regex

from hipfire_cli.errors import ModelError, UsageError

# A file names one end token, but chat models also end on the others of these that they have.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_LONGEST_CACHED_WORD = 256
_CACHED_WORDS = 1 << 15
_MAX_ADDED_CHARACTERS = 1 << 18  # they all go into one regular expression


class TokenKind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ADDED_KINDS = frozenset({TokenKind.CONTROL, TokenKind.USER_DEFINED})


class MetadataSource(Protocol):
    """What this layer needs of a model file's metadata."""

    @property
    def path(self) -> Path: ...
    def __contains__(self, key: str) -> bool: ...
    def integer(self, key: str) -> int: ...
    def flag(self, key: str) -> bool: ...
    def string(self, key: str, default: str | None = None) -> str: ...
    def integers(self, key: str, default: list[int] | None = None) -> list[int]: ...
    def strings(self, key: str, default: list[str] | None = None) -> list[str]: ...


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as plain data.

    Normal tokens and merges ("left right") are spelt in GPT-2's byte alphabet; added tokens are text.
    """

    tokens: Sequence[str] = field(repr=False)
    kinds: Sequence[int] = field(repr=False)
    merges: Sequence[str] = field(repr=False)
    pre_tokenizer: str
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    add_bos: bool | None = None  # None leaves it to the pre-tokenizer's default

    def __post_init__(self) -> None:
        size = len(self.tokens)
        if size == 0 or len(self.kinds) != size:
            raise ModelError(f"the vocabulary has {size} tokens and {len(self.kinds)} token types")
        for token in (self.bos_id, *self.eos_ids):
            if token is not None and not 0 <= token < size:
                raise ModelError(f"the special token id {token} is outside the vocabulary of {size}")

    @classmethod
    def from_metadata(cls, metadata: MetadataSource) -> "Vocabulary":
        model = metadata.string("tokenizer.ggml.model")
        if model != "gpt2":
            raise ModelError(f"the tokenizer {model[:40]!r} is not supported, only byte-level BPE ('gpt2')")
        tokens = metadata.strings("tokenizer.ggml.tokens")
        bos_key, add_bos_key = "tokenizer.ggml.bos_token_id", "tokenizer.ggml.add_bos_token"
        eos_keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
        return cls(
            tokens=tokens,
            kinds=metadata.integers("tokenizer.ggml.token_type", [TokenKind.NORMAL] * len(tokens)),
            merges=metadata.strings("tokenizer.ggml.merges", []),
            pre_tokenizer=metadata.string("tokenizer.ggml.pre"),
            bos_id=metadata.integer(bos_key) if bos_key in metadata else None,
            eos_ids=tuple(metadata.integer(key) for key in eos_keys if key in metadata),
            add_bos=metadata.flag(add_bos_key) if add_bos_key in metadata else None,
        )


@dataclass(frozen=True)
class PreTokenizer:
    """Cuts text into words. Each of `patterns` splits the pieces of the one before, and drops nothing."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False

    def words(self, text: str) -> list[str]:
        pieces = [text]
        for pattern in map(regex.compile, self.patterns):
            pieces = [word for piece in pieces for word in pattern.findall(piece)]
        return pieces


def _gpt4_style(letters: str, number: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SINGLE_DIGITS = r"\p{N}|\P{N}+"

# By the name in `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "llama-bpe": PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}{1,3}"),), whole_words_first=True, adds_bos=True),
    "qwen2": PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}"),)),
    "qwen35": PreTokenizer((_gpt4_style(r"\p{L}\p{M}", r"\p{N}"),)),
    "smollm": PreTokenizer((_SINGLE_DIGITS, _GPT2)),
}


_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_SHIFTED)
}
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in _LETTER_OF_BYTE.items()}


def spell(data: bytes) -> str:
    """Bytes in GPT-2's alphabet, which has a printable letter for each."""
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def unspell(token: str) -> bytes:
    return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in token)


def merge_pairs(letters: list[str], ranks: Mapping[str, int]) -> list[str]:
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


class Tokenizer:
    """Byte-level BPE. Added tokens such as `<|im_start|>` are recognised wherever the text spells them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.pre_tokenizer not in PRE_TOKENIZERS:
            raise ModelError(
                f"the pre-tokenizer {vocabulary.pre_tokenizer[:40]!r} is not supported, "
                f"only {', '.join(PRE_TOKENIZERS)}"
            )
        tokens, merges = vocabulary.tokens, vocabulary.merges
        self.vocabulary = vocabulary
        self.size = len(tokens)
        self._pre_tokenizer = PRE_TOKENIZERS[vocabulary.pre_tokenizer]
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))
        self._added = {
            tokens[token]: token
            for token, kind in enumerate(vocabulary.kinds)
            if kind in _ADDED_KINDS and tokens[token]
        }
        if sum(map(len, self._added)) > _MAX_ADDED_CHARACTERS:
            raise ModelError(f"the added tokens are over the limit of {_MAX_ADDED_CHARACTERS:,} characters")
        longest_first = sorted(self._added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._encode_word = lru_cache(_CACHED_WORDS)(self._merge_word)
        self.stop_ids = frozenset(
            [*vocabulary.eos_ids, *(self._added[name] for name in _END_TOKENS if name in self._added)]
        )

    @classmethod
    def from_metadata(cls, metadata: MetadataSource) -> "Tokenizer":
        try:
            return cls(Vocabulary.from_metadata(metadata))
        except ModelError as error:
            cause = str(error).removeprefix(f"{metadata.path}: ")
            raise ModelError(f"{metadata.path}: {cause}") from None

    def encode(self, text: str, add_bos: bool | None = None) -> list[int]:
        """`add_bos=None` follows the model. A text that starts with the token does not get a second."""
        ids: list[int] = []
        for index, piece in enumerate(self._added_pattern.split(text)):
            if index % 2:
                ids.append(self._added[piece])
            else:
                for word in self._pre_tokenizer.words(piece):
                    ids += (
                        self._encode_word(word)
                        if len(word) <= _LONGEST_CACHED_WORD
                        else self._merge_word(word)
                    )
        bos = self.vocabulary.bos_id
        if bos is not None and (self.adds_bos if add_bos is None else add_bos) and ids[:1] != [bos]:
            ids.insert(0, bos)
        return ids

    @property
    def adds_bos(self) -> bool:
        declared = self.vocabulary.add_bos
        return self._pre_tokenizer.adds_bos if declared is None else declared

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a UTF-8 character. Padding entries are empty."""
        spelling, kind = self.vocabulary.tokens[token], self.vocabulary.kinds[token]
        if kind == TokenKind.UNUSED:
            return b""
        return spelling.encode() if kind in _ADDED_KINDS else unspell(spelling)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether every id means the same token to both, as drafting with another model needs."""
        return self.without_padding() == other.without_padding()

    def without_padding(self) -> list[str]:
        """Sizes of one family pad their vocabularies to different lengths."""
        end = self.size
        while end and self.vocabulary.kinds[end - 1] == TokenKind.UNUSED:
            end -= 1
        return list(self.vocabulary.tokens[:end])

    def _merge_word(self, word: str) -> tuple[int, ...]:
        try:
            spelling = spell(word.encode())
        except UnicodeEncodeError:
            raise UsageError(f"the text is not valid Unicode, at {word[:20]!r}") from None
        if self._pre_tokenizer.whole_words_first and spelling in self._ids:
            return (self._ids[spelling],)
        # SmolLM2 has no token for a few control bytes, and its own tokenizer drops them. A lack of
        # printable ASCII is damage, and is kept for the error below.
        letters = [letter for letter in spelling if letter in self._ids or letter.isascii()]
        parts = merge_pairs(letters, self._ranks)
        try:
            return tuple(self._ids[part] for part in parts)
        except KeyError as part:
            raise ModelError(f"the vocabulary is damaged: it has no token for {part!s:.40}") from None
