"""Builds what an embedder or a reranker reads: each text's tokens, with the model's own around them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hipfire_cli.errors import LongTextError, ModelError, UsageError
from hipfire_cli.runtime.text_runner import Text
from hipfire_cli.text.tokenizer import Tokenizer, check_unicode
from hipfire_cli.text.vocabulary import MetadataSource
from hipfire_cli.text.wordpiece import WordPiece
from hipfire_cli.weights.hf_pooling import RERANK_TEMPLATE_KEY

AnyText = str | Sequence[int]
_ALWAYS_COUNTED = 4096  # tokens


class _Parts(NamedTuple):
    """A text's tokens. A cut takes the end off the `body`, and must leave more than its first `kept`."""

    body: list[int]
    closing: list[int]
    kept: int = 0
    second: int = Text._field_defaults["second"]


class TextBuilder(ABC):
    """Tokenises texts, in which markup stays text. It touches no device, so any thread may use it.

    A text past the `context` is refused, unless `cut` says how many tokens it may keep.
    """

    size: int  # of the vocabulary

    def __init__(self, context: int) -> None:
        self.context, self._most = context, max(context * 5 // 4, _ALWAYS_COUNTED)

    @abstractmethod
    def _alone(self, texts: Sequence[str]) -> Iterator[_Parts]: ...

    @abstractmethod
    def _pairing(self, query: str, documents: Sequence[str]) -> Iterator[_Parts]: ...

    def texts(self, given: Sequence[AnyText], cut: int | None) -> list[Text]:
        """Token ids are taken as they are, with nothing put around them."""
        encoded = self._alone([_checked(x, at) for at, x in enumerate(given) if isinstance(x, str)])
        parts = (next(encoded) if isinstance(x, str) else self._of_ids(x, at) for at, x in enumerate(given))
        return [self._fitted(each, index, cut) for index, each in enumerate(parts)]

    def pairs(self, query: str, documents: Sequence[str], cut: int | None) -> list[Text]:
        """The query with each document. Only the document is ever cut."""
        if not (isinstance(query, str) and query and all(isinstance(each, str) for each in documents)):
            raise UsageError("The query and the documents must be strings, and the query cannot be empty.")
        for text in query, *documents:
            check_unicode(text)
        return [self._fitted(each, index, cut) for index, each in enumerate(self._pairing(query, documents))]

    def _of_ids(self, ids: Sequence[int], index: int) -> _Parts:
        if not (
            isinstance(ids, list | tuple) and ids and all(type(x) is int and 0 <= x < self.size for x in ids)
        ):
            raise UsageError(
                f"Text {index} must be a string, or this model's own token ids, from 0 to {self.size - 1}."
            )
        return _Parts(list(ids), [])

    def _fitted(self, parts: _Parts, index: int, cut: int | None) -> Text:
        limit, length = min(cut or self.context, self.context), len(parts.body) + len(parts.closing)
        if length > limit and (not cut or limit - len(parts.closing) <= parts.kept):
            counted = f"more than {self._most}" if length > self._most else str(length)
            raise LongTextError(index, counted, limit, bool(cut))
        return Text(parts.body[: limit - len(parts.closing)] + parts.closing, parts.second)


def _checked(text: str, index: int) -> str:
    if not text:
        raise UsageError(f"Text {index} is empty.")
    check_unicode(text)
    return text


class EncoderTexts(TextBuilder):
    """[CLS] text [SEP], and in a pair, the document and another [SEP]."""

    def __init__(self, metadata: MetadataSource, context: int) -> None:
        super().__init__(context)
        self._tokenizer = WordPiece(metadata)
        self.size = self._tokenizer.size

    def _alone(self, texts: Sequence[str]) -> Iterator[_Parts]:
        tokenizer = self._tokenizer
        for ids in tokenizer.encode_each(texts, self._most):
            yield _Parts([tokenizer.first, *ids], [tokenizer.separator], 1)

    def _pairing(self, query: str, documents: Sequence[str]) -> Iterator[_Parts]:
        body, closing, *_ = next(self._alone([query]))
        first = body + closing
        for ids in self._tokenizer.encode_each(documents, self._most):
            yield _Parts(first + ids, closing, len(first), len(first))


class DecoderTexts(TextBuilder):
    """A text with the tokens that the file asks for around it, or a pair in the file's template."""

    def __init__(self, metadata: MetadataSource, context: int, *, ranks: bool) -> None:
        super().__init__(context)
        self._tokenizer = tokenizer = Tokenizer.from_metadata(metadata)
        self.size = tokenizer.size
        self._closing = list(tokenizer.vocabulary.eos_ids[: tokenizer.vocabulary.add_eos])
        self._template = re.fullmatch(
            r"(?s)(.*)\{query\}(.*)\{document\}(.*)", metadata.string(RERANK_TEMPLATE_KEY, "")
        )
        if ranks and not self._template:
            raise ModelError(
                f"{metadata.path}: a reranker needs {RERANK_TEMPLATE_KEY}, with {{query}}, then {{document}}"
            )

    def _encode(self, text: str) -> list[int]:
        # More characters than these cannot make fewer tokens than are counted.
        return self._tokenizer.encode_marked(
            text[: (self._most + 2) * self._tokenizer.longest_token], most=self._most
        )

    def _alone(self, texts: Sequence[str]) -> Iterator[_Parts]:
        return (_Parts(self._encode(text), self._closing) for text in texts)

    def _pairing(self, query: str, documents: Sequence[str]) -> Iterator[_Parts]:
        assert self._template
        opening, between = (self._tokenizer.mark(self._template[at]) for at in (1, 2))
        first, closing = opening + query + between, self._tokenizer.encode_within(self._template[3])
        kept = len(self._encode(first))
        for document in documents:
            yield _Parts(self._encode(first + document), closing, kept)
