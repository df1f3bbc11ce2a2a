"""The tokenizer: byte-level BPE, built from the vocabulary in a GGUF file's metadata.

Text is split at added tokens and cut into words by the pre-tokenizer. Each word's bytes are then spelt in
GPT-2's printable alphabet and merged by rank. The `tokenizers` package needs over a second to build a model
of 248K tokens; two dictionaries need a tenth of that, and a prompt has few distinct words.
"""

import heapq
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

import regex

from hipfire_cli.errors import ModelError, UsageError

# In a chat prompt, one of these stands before each control or added token that is meant as one.
# They are halves of surrogate pairs, which `check_unicode` keeps out of a caller's text.
TOKEN_MARK, ROLE_MARK = "\udc00", "\udc01"
SURROGATE = re.compile("[\ud800-\udfff]")

# A file names one end token, but a model also ends on those of these that it has, as in llama.cpp.
_END_TOKENS = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>"),
    *("<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<|return|>", "<|flush|>"),
    *("<|call|>", "<|calls|>", "<|tool_response>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # Between the files of a repository, and as padding.
    *("<|file_sep|>", "<|plamo:file_separator|>", "<|repo_name|>", "<reponame>", "<REPO>", "<|fim_repo|>"),
    *("<fim-repo>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
)
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Under `tokenizer.ggml.`: what would change the ids or the reply, and is not implemented.
_REFUSED_FLAGS = (
    *("add_space_prefix", "remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"),
)
_REFUSED_LISTS = ("suppress_tokens", "precompiled_charsmap")
_ROLE_TOKEN = re.compile(r"(\W+)(?:system|developer|user|assistant|tool)\W+", re.IGNORECASE)
# Python sorts a run of combining marks in quadratic time, so an absurd run is composed in parts.
_COMPOSABLE = regex.compile(r"\P{M}*\p{M}{0,256}")
_LONGEST_CACHED_WORD = 256
_CACHED_WORDS = 1 << 15
_CACHED_WINDOWS = 1 << 10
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
    add_eos: bool = False
    nfc: bool | None = None  # likewise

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

        def flag(name: str) -> bool | None:
            return metadata.flag(key) if (key := f"tokenizer.ggml.{name}") in metadata else None

        def token_id(name: str) -> int | None:
            return metadata.integer(key) if (key := f"tokenizer.ggml.{name}_token_id") in metadata else None

        lists = [name for name in _REFUSED_LISTS if metadata.integers(f"tokenizer.ggml.{name}", [])]
        if refused := [*filter(flag, _REFUSED_FLAGS), *lists]:
            raise ModelError(f"tokenizer.ggml.{refused[0]} is set, which is not supported")
        tokens = metadata.strings("tokenizer.ggml.tokens")
        kinds = metadata.integers("tokenizer.ggml.token_type", [TokenKind.NORMAL] * len(tokens))
        if added := set(metadata.strings("tokenizer.ggml.added_tokens", [])):
            kinds = list(kinds)
            for index, token in enumerate(tokens[: len(kinds)]):
                if token in added and kinds[index] == TokenKind.NORMAL:
                    kinds[index] = TokenKind.USER_DEFINED
        return cls(
            tokens=tokens,
            kinds=kinds,
            merges=metadata.strings("tokenizer.ggml.merges", []),
            pre_tokenizer=metadata.string("tokenizer.ggml.pre"),
            bos_id=token_id("bos"),
            eos_ids=tuple(token for token in map(token_id, _END_KEYS) if token is not None),
            add_bos=flag("add_bos_token"),
            add_eos=bool(flag("add_eos_token")),
            nfc=flag("normalizer.nfc"),
        )


@dataclass(frozen=True)
class PreTokenizer:
    """Cuts text into words. Each of `patterns` splits the pieces of the one before, and drops nothing."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False
    nfc: bool = False  # accents are composed first

    def words(self, text: str) -> Iterator[str]:
        pieces: Iterator[str] = iter([text])
        for pattern in self.patterns:
            pieces = _matches(regex.compile(pattern), pieces)
        return pieces


def _matches(pattern: "regex.Pattern[str]", texts: Iterable[str]) -> Iterator[str]:
    return (match[0] for text in texts for match in pattern.finditer(text))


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
    "qwen2": PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}"),), nfc=True),
    "qwen35": PreTokenizer((_gpt4_style(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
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


def check_unicode(text: str) -> None:
    if not text.isascii() and (fault := SURROGATE.search(text)):
        nearby = text[max(fault.start() - 10, 0) : fault.end() + 10]
        raise UsageError(f"the text is not valid Unicode, at {nearby!r}")


def unmarked(text: str) -> str:
    return text.replace(TOKEN_MARK, "").replace(ROLE_MARK, "")


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class Tokenizer:
    """Byte-level BPE. `markup` is its control and added tokens, such as `<|im_start|>`.

    Added tokens that are only a word or white space extend the vocabulary, and are no markup.
    """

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
        self.markup = frozenset(
            spelling
            for spelling, token in self._added.items()
            if vocabulary.kinds[token] == TokenKind.CONTROL or not (spelling.strip() or "a").isalnum()
        )
        self._nfc = self._pre_tokenizer.nfc if vocabulary.nfc is None else vocabulary.nfc
        self._encode_word = lru_cache(_CACHED_WORDS)(self._word_ids)
        self._merge_short = lru_cache(_CACHED_WINDOWS)(self._merge)
        self.stop_ids = frozenset(
            [*vocabulary.eos_ids, *(self._ids[name] for name in _END_TOKENS if name in self._ids)]
        )

    @classmethod
    def from_metadata(cls, metadata: MetadataSource) -> "Tokenizer":
        try:
            return cls(Vocabulary.from_metadata(metadata))
        except ModelError as error:
            cause = str(error).removeprefix(f"{metadata.path}: ")
            raise ModelError(f"{metadata.path}: {cause}") from None

    def encode(self, text: str, add_bos: bool | None = None, *, most: float = math.inf) -> list[int]:
        """Added tokens are recognised wherever the text spells them.

        `add_bos=None` puts around the text what the model asks for. It gives up once past `most` ids.
        """
        check_unicode(text)
        ids = self._encode(text, self._spelt_tokens, add_bos, most)
        return ids + list(self.vocabulary.eos_ids[:1]) if add_bos is None and self.vocabulary.add_eos else ids

    def encode_marked(self, text: str, add_bos: bool | None = None, *, most: float = math.inf) -> list[int]:
        """For a chat prompt, in which markup without a mark before it is ordinary text."""
        return self._encode(text, self._marked_tokens, add_bos, most)

    def mark(self, text: str, only: Iterable[str] | None = None) -> str:
        """The text with its markup marked as real tokens: all of it, or `only` these."""
        pattern = self._markup_pattern if only is None else _any_of(self.markup.intersection(only))
        return re.sub(pattern, rf"{TOKEN_MARK}\g<0>", text)

    @cached_property
    def longest_token(self) -> int:
        """In characters, of which a mark can be one."""
        return max(map(len, self.vocabulary.tokens)) + 1

    @cached_property
    def literal_marks(self) -> tuple[tuple[str, str], ...]:
        """The patterns to find in a template's own strings, each with the mark to put before it.

        Some templates build a token around a role, as in `'<|' + role + '|>'`.
        """
        openings = _any_of(set(self._role_openings.values()))
        return (self._markup_pattern, TOKEN_MARK), (rf"(?:{openings})\Z", ROLE_MARK)

    @cached_property
    def _markup_pattern(self) -> str:
        return _any_of(self.markup)

    @cached_property
    def _role_openings(self) -> dict[str, str]:
        return {match[0]: match[1] for match in map(_ROLE_TOKEN.fullmatch, self.markup) if match}

    @cached_property
    def _spelt_tokens(self) -> re.Pattern[str]:
        return re.compile(_any_of(self._added))

    @cached_property
    def _marked_tokens(self) -> re.Pattern[str]:
        marked = f"{TOKEN_MARK}(?:{self._markup_pattern})|{ROLE_MARK}(?:{_any_of(self._role_openings)})"
        words = self._added.keys() - self.markup
        return re.compile(f"{marked}|{_any_of(words)}" if words else marked)

    def _encode(self, text: str, added: re.Pattern[str], add_bos: bool | None, most: float) -> list[int]:
        ids: list[int] = []
        for run in self._runs(text, added, most):
            ids += run
            if len(ids) > most:
                break
        bos = self.vocabulary.bos_id
        if bos is not None and (self.adds_bos if add_bos is None else add_bos) and ids[:1] != [bos]:
            ids.insert(0, bos)
        return ids

    def _runs(self, text: str, added: re.Pattern[str], most: float) -> Iterator[Sequence[int]]:
        """The ids of each word and added token in turn."""
        start = 0
        for match in itertools.chain(added.finditer(text), [None]):
            plain = unmarked(text[start : match.start() if match else None])
            if self._nfc and not plain.isascii():
                plain = "".join(unicodedata.normalize("NFC", run) for run in _matches(_COMPOSABLE, [plain]))
            for word in self._pre_tokenizer.words(plain):
                short = len(word) <= _LONGEST_CACHED_WORD
                yield self._encode_word(word) if short else self._ids_of(self._merge_long(word, most))
            if match:
                start = match.end()
                yield [self._added[unmarked(match[0])]]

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

    def id_of(self, markup: str) -> int:
        return self._added[markup]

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

    def _word_ids(self, word: str) -> tuple[int, ...]:
        if self._pre_tokenizer.whole_words_first and (spelling := spell(word.encode())) in self._ids:
            return self._ids_of([spelling])
        return self._ids_of(self._merge(spell(word.encode())))

    def _merge(self, spelling: str) -> tuple[str, ...]:
        # SmolLM2 has no token for a few control bytes, and its own tokenizer drops them. A lack of
        # printable ASCII is damage, and is kept for the error in `_ids_of`.
        letters = [letter for letter in spelling if letter in self._ids or letter.isascii()]
        return tuple(merge_pairs(letters, self._ranks))

    def _merge_long(self, word: str, most: float) -> list[str]:
        """Merges a window at a time, so that it can give up early and a repeated window costs nothing.

        That is exact: tokens are BPE's result if every two neighbours, merged on their own, stay those two.
        Where that fails at a window's edge, the tokens before it are merged again with the window.
        """
        parts: list[str] = []
        for start in range(0, len(word), _LONGEST_CACHED_WORD):
            new, back = self._merge_short(spell(word[start : start + _LONGEST_CACHED_WORD].encode())), 1
            while parts and new and self._merge_short(parts[-1] + new[0]) != (parts[-1], new[0]):
                new = self._merge_short("".join([*parts[-back:], *new]))
                del parts[-back:]
                back *= 2
            parts += new
            if len(parts) > most:
                break
        return parts

    def _ids_of(self, parts: Iterable[str]) -> tuple[int, ...]:
        """Merging never makes markup, even in a vocabulary whose merges spell some."""
        try:
            return tuple(
                self._ids[piece] for part in parts for piece in (part if part in self.markup else [part])
            )
        except KeyError as part:
            raise ModelError(f"the vocabulary is damaged: it has no token for {part!s:.40}") from None
