"""BERT's tokenizer, which `tokenizers` builds from a GGUF file's vocabulary."""

import re
from collections.abc import Iterator, Sequence

from hipfire_cli.errors import ModelError
from hipfire_cli.text.vocabulary import MetadataSource, TokenKind

WORDPIECE = "bert"  # as `tokenizer.ggml.model`
_WORD_START = "\u2581"  # A GGUF marks the tokens that begin a word, and not those that continue one.
# A long text is tokenised in slices, which end at white space if they can, so that one may be given up early.
_SLICE = re.compile(r".{1,16384}(?:\s|\Z)|.{16384}", re.DOTALL)
_BATCH, _SHORT = 256, 4096  # texts that are tokenised at once, and the characters that each may have


class WordPiece:
    """Turns text into ids. Nothing in a text is a special token: `first` and `separator` go around it."""

    def __init__(self, metadata: MetadataSource) -> None:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        def key(name: str) -> str | None:
            return spelt if (spelt := f"tokenizer.ggml.{name}") in metadata else None

        def token_id(usual: int, *names: str) -> int:
            found = next(
                (metadata.integer(each) for name in names if (each := key(f"{name}_token_id"))), usual
            )
            if not 0 <= found < len(tokens):
                raise ModelError(f"{metadata.path}: the special token id {found} is outside the vocabulary")
            return found

        if (model := metadata.string("tokenizer.ggml.model")) != WORDPIECE:
            raise ModelError(f"{metadata.path}: an encoder's tokenizer must be WordPiece, not {model[:40]!r}")
        tokens = metadata.strings("tokenizer.ggml.tokens")
        kinds = metadata.integers("tokenizer.ggml.token_type", [TokenKind.NORMAL] * len(tokens))
        self.size, self.first = len(tokens), token_id(101, "cls", "bos")
        self.separator = token_id(102, "seperator", "separator", "eos")  # The first is GGUF's spelling.
        vocabulary = {
            token[1:] if token.startswith(_WORD_START) else f"##{token}": number
            for number, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
            if kind == TokenKind.NORMAL
        }
        vocabulary["[UNK]"] = token_id(100, "unknown")
        lowercase = metadata.flag(each) if (each := key("normalizer.lowercase")) else True
        strips = metadata.flag(each) if (each := key("normalizer.strip_accents")) else lowercase
        self._tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        self._tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips)
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def encode(self, text: str, most: int) -> list[int]:
        """Gives up once past `most` ids."""
        ids: list[int] = []
        for part in _SLICE.finditer(text):
            ids += self._tokenizer.encode(part[0]).ids
            if len(ids) > most:
                break
        return ids

    def encode_each(self, texts: Sequence[str], most: int) -> Iterator[list[int]]:
        """On all cores, since a GPU embeds short texts faster than one core tokenises them."""
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            short = iter(self._tokenizer.encode_batch_fast([text for text in batch if len(text) <= _SHORT]))
            yield from (next(short).ids if len(text) <= _SHORT else self.encode(text, most) for text in batch)
