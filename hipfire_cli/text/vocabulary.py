"""A tokenizer as plain data, read from a GGUF file's metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Protocol

from hipfire_cli.errors import ModelError

SENTENCEPIECE, GEMMA = "sentencepiece", "gemma4"  # as pre-tokenizers

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_KEYS = {
    **{role: role for role in ("prefix", "suffix", "middle")},  # in older files
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_rep": "repository",
    "fim_sep": "file",
}
# Under `tokenizer.ggml.`: what would change the ids, and is not implemented.
_REFUSED_FLAGS = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")


class TokenKind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class MetadataSource(Protocol):
    """What this layer needs of a model file's metadata."""

    @property
    def path(self) -> Path: ...
    def __contains__(self, key: str) -> bool: ...
    def integer(self, key: str) -> int: ...
    def flag(self, key: str) -> bool: ...
    def string(self, key: str, default: str | None = None) -> str: ...
    def integers(self, key: str, default: list[int] | None = None) -> list[int]: ...
    def numbers(self, key: str) -> list[float]: ...
    def strings(self, key: str, default: list[str] | None = None) -> list[str]: ...


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as plain data.

    Normal tokens and merges ("left right") are spelt as `bpe.py` says; added tokens are text.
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
    scores: Sequence[float] = field(default=(), repr=False)  # SentencePiece merges by these
    space_prefix: bool = False  # at the start of a text, and after each added token
    infill_ids: tuple[tuple[str, int], ...] = ()  # by their role, as far as the file gives them

    def __post_init__(self) -> None:
        size = len(self.tokens)
        if size == 0 or len(self.kinds) != size:
            raise ModelError(f"the vocabulary has {size} tokens and {len(self.kinds)} token types")
        if self.pre_tokenizer == SENTENCEPIECE and len(self.scores) != size:
            raise ModelError(f"the vocabulary has {size} tokens and {len(self.scores)} scores")
        for token in (self.bos_id, *self.eos_ids, *dict(self.infill_ids).values()):
            if token is not None and not 0 <= token < size:
                raise ModelError(f"the special token id {token} is outside the vocabulary of {size}")

    @classmethod
    def from_metadata(cls, metadata: MetadataSource) -> "Vocabulary":
        def flag(name: str) -> bool | None:
            return metadata.flag(key) if (key := f"tokenizer.ggml.{name}") in metadata else None

        def token_id(name: str) -> int | None:
            return metadata.integer(key) if (key := f"tokenizer.ggml.{name}_token_id") in metadata else None

        tokens = metadata.strings("tokenizer.ggml.tokens")
        scored = (pre_tokenizer := _pre_tokenizer(metadata, tokens)) == SENTENCEPIECE
        refused = [*filter(flag, (*_REFUSED_FLAGS, *["add_space_prefix"] * (not scored)))]
        if refused := refused + ["precompiled_charsmap"] * bool(
            metadata.integers("tokenizer.ggml.precompiled_charsmap", [])
        ):
            raise ModelError(f"tokenizer.ggml.{refused[0]} is set, which is not supported")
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
            pre_tokenizer=pre_tokenizer,
            bos_id=1 if scored and token_id("bos") is None else token_id("bos"),
            eos_ids=(
                *(token for token in map(token_id, _END_KEYS) if token is not None),
                *metadata.integers("tokenizer.ggml.eos_token_ids", []),
            ),
            add_bos=flag("add_bos_token"),
            add_eos=bool(flag("add_eos_token")),
            nfc=flag("normalizer.nfc"),
            scores=metadata.numbers("tokenizer.ggml.scores") if scored else (),
            space_prefix=scored and flag("add_space_prefix") is not False,
            infill_ids=tuple(
                (role, id_) for key, role in _INFILL_KEYS.items() if (id_ := token_id(key)) is not None
            ),
        )


def _pre_tokenizer(metadata: MetadataSource, tokens: list[str]) -> str:
    """The pre-tokenizer's name. ollama calls Gemma's `llama`, and may not name Llama 3's or Mistral's."""
    model, name = metadata.string("tokenizer.ggml.model"), metadata.string("tokenizer.ggml.pre", "default")
    if model == GEMMA or (model == "llama" and name == GEMMA):
        return GEMMA
    if model == "llama":
        return SENTENCEPIECE
    if model != "gpt2":
        raise ModelError(f"the tokenizer {model[:40]!r} is not supported, only gpt2, llama and {GEMMA}")
    if name == "default" and "<|start_header_id|>" in tokens:
        return "llama-bpe"
    if name == "default" and metadata.string("general.architecture", "") == "mistral3":
        return "tekken"
    return metadata.string("tokenizer.ggml.pre")
