"""A model's vocabulary as plain data, and how to read it from GGUF metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Protocol

from hipfire_cli.errors import ModelError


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
    def strings(self, key: str, default: list[str] | None = None) -> list[str]: ...


@dataclass(frozen=True)
class Vocabulary:
    """Normal tokens and merges ("left right") are spelt in GPT-2's byte alphabet; added tokens are text."""

    tokens: Sequence[str] = field(repr=False)
    kinds: Sequence[int] = field(repr=False)
    merges: Sequence[str] = field(repr=False)
    pre_tokenizer: str
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    add_bos: bool | None = None  # None leaves it to the pre-tokenizer's custom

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
