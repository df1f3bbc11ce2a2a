"""The tokenizer. Text is split at added tokens, cut into words, and each word merged into tokens."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import regex

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.text.bpe import Bpe
from hipfire_cli.text.messages import SURROGATE, TOKEN_MARK
from hipfire_cli.text.pre_tokenizers import PRE_TOKENIZERS, matches
from hipfire_cli.text.vocabulary import GEMMA, MetadataSource, TokenKind, Vocabulary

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
# Python sorts a run of combining marks in quadratic time, so an absurd run is composed in parts.
_COMPOSABLE = regex.compile(r"\P{M}*\p{M}{0,256}")
_MAX_ADDED_CHARACTERS = 1 << 18  # they all go into one regular expression
_ADDED_KINDS = frozenset({TokenKind.CONTROL, TokenKind.USER_DEFINED})


def check_unicode(text: str) -> None:
    if not text.isascii() and (fault := SURROGATE.search(text)):
        nearby = text[max(fault.start() - 10, 0) : fault.end() + 10]
        raise UsageError(f"the text is not valid Unicode, at {nearby!r}")


def unmarked(text: str) -> str:
    return text.replace(TOKEN_MARK, "")


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class Tokenizer:
    """Turns text into token ids and back. `markup` is its control and added tokens, such as `<|im_start|>`.

    Added tokens that are only a word or white space extend the vocabulary, and are no markup.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.pre_tokenizer not in PRE_TOKENIZERS:
            raise ModelError(f"the pre-tokenizer {vocabulary.pre_tokenizer[:40]!r} is not supported")
        tokens = vocabulary.tokens
        self.vocabulary = vocabulary
        self.size = len(tokens)
        self._pre_tokenizer = PRE_TOKENIZERS[vocabulary.pre_tokenizer]
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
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
        self._bpe = Bpe(vocabulary, self._pre_tokenizer, self._ids, self.markup)
        # To Gemma this is only HTML.
        ends = set(_END_TOKENS) - ({"</s>"} if vocabulary.pre_tokenizer == GEMMA else set())
        self.stop_ids = frozenset(
            [*vocabulary.eos_ids, *(self._ids[name] for name in ends if name in self._ids)]
        )

    @classmethod
    def from_metadata(cls, metadata: MetadataSource) -> "Tokenizer":
        try:
            return cls(Vocabulary.from_metadata(metadata))
        except ModelError as error:
            cause = str(error).removeprefix(f"{metadata.path}: ")
            raise ModelError(f"{metadata.path}: {cause}") from None

    def encode(self, text: str, add_bos: bool | None = None, *, most: float = math.inf) -> list[int]:
        """Tokenises raw text, in which added tokens count wherever they are spelt.

        `add_bos=None` puts around the text what the model asks for. It gives up once past `most` ids.
        """
        check_unicode(text)
        ids = self._encode(text, self._spelt_tokens, add_bos, most)
        return ids + list(self.vocabulary.eos_ids[:1]) if add_bos is None and self.vocabulary.add_eos else ids

    def encode_marked(self, text: str, add_bos: bool | None = None, *, most: float = math.inf) -> list[int]:
        """Tokenises a chat prompt, in which markup without a mark before it is ordinary text."""
        return self._encode(text, self._marked_tokens, add_bos, most)

    def encode_within(self, text: str, markup: Iterable[str] | None = None) -> list[int]:
        """Tokenises the middle of a reply, so nothing is put before it. Only this `markup` counts, or all."""
        runs = self._runs(self.mark(text, markup), self._marked_tokens, math.inf, continues=True)
        return [token for run in runs for token in run]

    def mark(self, text: str, only: Iterable[str] | None = None) -> str:
        """The text with its markup marked as real tokens: all of it, or `only` these."""
        pattern = self.markup_pattern if only is None else _any_of(self.markup.intersection(only))
        return re.sub(pattern, rf"{TOKEN_MARK}\g<0>", text)

    @cached_property
    def longest_token(self) -> int:
        """The most characters that one token stands for, with its mark."""
        return max(map(len, self.vocabulary.tokens)) + 1

    @cached_property
    def markup_pattern(self) -> str:
        return _any_of(self.markup)

    @cached_property
    def _spelt_tokens(self) -> re.Pattern[str]:
        return re.compile(_any_of(self._added))

    @cached_property
    def _marked_tokens(self) -> re.Pattern[str]:
        marked = f"{TOKEN_MARK}(?:{self.markup_pattern})"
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

    def _runs(
        self, text: str, added: re.Pattern[str], most: float, *, continues: bool = False
    ) -> Iterator[Sequence[int]]:
        """The ids of each word and added token in turn."""
        start = 0
        for match in itertools.chain(added.finditer(text), [None]):
            plain = unmarked(text[start : match.start() if match else None])
            if self._nfc and not plain.isascii():
                plain = "".join(unicodedata.normalize("NFC", run) for run in matches(_COMPOSABLE, [plain]))
            if plain and self.vocabulary.space_prefix and (start or not continues):
                plain = f" {plain}"
            for word in self._pre_tokenizer.words(plain):
                yield self._bpe.encode(word, most)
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
        return spelling.encode() if kind in _ADDED_KINDS else self._bpe.bytes_of(token)

    def id_of(self, markup: str) -> int:
        return self._added[markup]

    def find(self, spellings: Iterable[str]) -> int | None:
        """The first of these that is a token."""
        return next((self._ids[each] for each in spellings if each in self._ids), None)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether every id means the same token to both, as drafting with another model needs."""
        return self.without_padding() == other.without_padding()

    def without_padding(self) -> list[str]:
        """The tokens without the unused ones at the end, which differ between sizes of one family."""
        end = self.size
        while end and self.vocabulary.kinds[end - 1] == TokenKind.UNUSED:
            end -= 1
        return list(self.vocabulary.tokens[:end])
