"""Text to token ids and back."""

import re
from collections.abc import Iterable
from functools import lru_cache

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.text import bpe
from hipfire_cli.text.pre_tokenizers import PRE_TOKENIZERS
from hipfire_cli.text.vocabulary import MetadataSource, TokenKind, Vocabulary

__all__ = ["Tokenizer", "Vocabulary"]

# A file names one end token, but chat models also end on the others of these that they have.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_ADDED_KINDS = frozenset({TokenKind.CONTROL, TokenKind.USER_DEFINED})
_LONGEST_CACHED_WORD = 256
_CACHED_WORDS = 1 << 15
_MAX_ADDED_CHARACTERS = 1 << 18  # they all go into one regular expression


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
        """May be part of a UTF-8 character. Padding entries are empty."""
        spelling, kind = self.vocabulary.tokens[token], self.vocabulary.kinds[token]
        if kind == TokenKind.UNUSED:
            return b""
        return spelling.encode() if kind in _ADDED_KINDS else bpe.unspell(spelling)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether every id means the same token to both, as drafting with another model needs."""
        return self._without_padding() == other._without_padding()

    def _without_padding(self) -> list[str]:
        """Sizes of one family pad their vocabularies to different lengths."""
        end = self.size
        while end and self.vocabulary.kinds[end - 1] == TokenKind.UNUSED:
            end -= 1
        return list(self.vocabulary.tokens[:end])

    def _merge_word(self, word: str) -> tuple[int, ...]:
        try:
            spelling = bpe.spell(word.encode())
        except UnicodeEncodeError:
            raise UsageError(f"the text is not valid Unicode, at {word[:20]!r}") from None
        if self._pre_tokenizer.whole_words_first and spelling in self._ids:
            return (self._ids[spelling],)
        # SmolLM2 has no token for a few control bytes, and its own tokenizer drops them. A lack of
        # printable ASCII is damage, and is kept for the error below.
        letters = [letter for letter in spelling if letter in self._ids or letter.isascii()]
        parts = bpe.merge(letters, self._ranks)
        try:
            return tuple(self._ids[part] for part in parts)
        except KeyError as part:
            raise ModelError(f"the vocabulary is damaged: it has no token for {part!s:.40}") from None
