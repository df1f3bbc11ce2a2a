"""The header of one GGUF file: its metadata, and the index of its tensors.

Nothing in the file is trusted: every count and offset is checked before use. The `gguf` package's reader
is not used because it makes a NumPy array per string, which takes seconds on a large vocabulary.
"""

import math
import mmap
import stat
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError
from hipfire_cli.system.files import map_start, open_shared
from hipfire_cli.weights.tensor import TYPES, Tensor, TensorType, placeholder

T = TypeVar("T")


@dataclass(frozen=True)
class LazyStrings:
    """A list that is decoded on demand: a sidecar repeats a vocabulary that nobody reads."""

    packed: bytes
    size: int

    def __call__(self) -> list[str]:
        strings, packed, length_at, end = [], self.packed, _LENGTH.unpack_from, 0
        for _ in range(self.size):
            start = end + 8
            end = start + length_at(packed, end)[0]
            strings.append(packed[start:end].decode("utf-8", "replace"))
        return strings


Value: TypeAlias = bool | int | float | str | NDArray[np.generic] | LazyStrings

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
TOKENS_KEY = "tokenizer.ggml.tokens"

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 1 << 10
MAX_ARRAY_LENGTH = 1 << 22
MAX_TOKENS = 1 << 21
MAX_HEADER_BYTES = 1 << 27

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Metadata:
    """A GGUF file's key-value pairs.

    Each getter raises ModelError for a wrong type, or for a missing key that has no default.
    """

    def __init__(self, path: Path, values: Mapping[str, Value], prefix: str = "") -> None:
        self.path = path
        self._values = values
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def keys(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix)]

    def scoped(self, prefix: str) -> "Metadata":
        """The keys under `prefix.`, without it."""
        return Metadata(self.path, self._values, f"{self._prefix}{prefix}.")

    def value(self, key: str) -> object:
        """Whatever the key holds, for display: a scalar, a NumPy array or a list of strings."""
        value: Value = self._get(key, None, "anything", lambda value: True)
        return value() if callable(value) else value

    def length(self, key: str) -> int:
        """The items of a list, which stays undecoded. 0 for anything else."""
        value = self._values.get(self._prefix + key)
        return value.size if isinstance(value, LazyStrings | np.ndarray) else 0

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "an integer", lambda value: type(value) is int))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a finite number", _is_number))

    def string(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda value: isinstance(value, str))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, "true or false", lambda value: isinstance(value, bool))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        """An array of integers, or of booleans as 0 and 1."""
        array = np.asarray(self._get(key, default, "a list of integers", _is_integer_array))
        return cast(list[int], (array.view(np.uint8) if array.dtype == bool else array).tolist())

    def numbers(self, key: str) -> list[float]:
        array: NDArray[Any] = np.asarray(
            self._get(key, None, "a list of numbers", lambda value: isinstance(value, np.ndarray))
        )
        return cast(list[float], array.tolist())

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        value = cast(list[str] | LazyStrings, self._get(key, default, "a list of strings", callable))
        return value() if callable(value) else value

    def _get(self, key: str, default: T | None, expected: str, accepts: Callable[[Value], bool]) -> T:
        name = self._prefix + key
        if name not in self._values:
            if default is None:
                raise ModelError(f"{self.path}: the metadata key {name} is missing")
            return default
        if not accepts(self._values[name]):
            raise ModelError(f"{self.path}: the metadata key {name} must be {expected}")
        return cast(T, self._values[name])


def _is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_integer_array(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biu"


@dataclass(frozen=True)
class _TensorEntry:
    name: str
    shape: tuple[int, ...]
    type: TensorType
    relative_offset: int


class TruncatedError(ModelError):
    """A file ends too soon."""


class HeaderPendingError(ModelError):
    """More of a file's start is needed to read its header."""


def read_file(path: Path, whole_size: int | None = None) -> tuple[Metadata, dict[str, Tensor]]:
    """Map `path` and index it, touching only its header.

    With `whole_size` it is only the start of a file of that size, and the tensors' values are placeholders.
    """
    header = _Header(path, _map(path, begun=whole_size is not None), whole_size)
    tensor_count, key_count = header.counts()
    metadata = Metadata(path, header.values(key_count))
    entries = [header.tensor_entry() for _ in range(tensor_count)]
    alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
    if alignment < 8 or alignment.bit_count() != 1:
        raise header.damaged(f"its alignment, {alignment}, is not a power of two from 8 up")
    return metadata, header.tensors(entries, alignment)


def vocabulary_bytes(path: Path) -> bytes:
    """The part of a header from its list of tokens to the end of the tokenizer's lists that follow."""
    header = _Header(path, file := _map(path, begun=True))
    values, run = header.values(header.counts()[1]), list[int]()
    for key in dropwhile(TOKENS_KEY.__ne__, values):
        if not (key.startswith("tokenizer.") and isinstance(values[key], LazyStrings | np.ndarray)):
            break
        run += header.spans[key]
    return file[run[0] : run[-1]] if run else b""


def _map(path: Path, *, begun: bool = False) -> mmap.mmap:
    try:
        # Opening a pipe would block, and a folder or device cannot be mapped.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path} is not a GGUF file: it is not a regular file")
        with open_shared(path) as file:
            start = file.read(64)
            if not start.startswith(MAGIC):
                raise ModelError(f"{path} is not a GGUF file: {_describe_other_file(start)}")
            if begun:
                return map_start(file, MAX_HEADER_BYTES)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        cause = "it links to a file that is gone" if path.is_symlink() else "no such file"
        raise ModelError(f"{path}: {cause}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _describe_other_file(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page; download the file itself"
    if start[8:10] == b'{"':
        return "it looks like a safetensors checkpoint; convert it to GGUF first"
    return f"it starts with {start[:4]!r}, not {MAGIC!r}"


class _Header:
    """A cursor over the file that never reads past its end."""

    def __init__(self, path: Path, file: mmap.mmap, whole_size: int | None = None) -> None:
        self._path = path
        self._file = file
        self._size = whole_size or len(file)
        self._at = len(MAGIC)
        self.spans: dict[str, tuple[int, int]] = {}  # where each key and its value lie

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}")

    def counts(self) -> tuple[int, int]:
        version = self._unsigned(4)
        if version not in VERSIONS:
            kind = "big-endian GGUF" if version >> 24 in VERSIONS else f"GGUF version {version}"
            raise ModelError(f"{self._path} is {kind}; only little-endian versions 2 and 3 are supported")
        return self._count(8, MAX_TENSORS, "tensors"), self._count(8, MAX_KEYS, "metadata keys")

    def values(self, count: int) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for _ in range(count):
            start, key = self._at, self._name()
            if key in values:
                raise self.damaged(f"the metadata key {key} appears twice")
            values[key] = self._value(key)
            self.spans[key] = start, self._at
        return values

    def tensor_entry(self) -> _TensorEntry:
        name = self._name()
        dimensions = self._count(4, MAX_DIMENSIONS, f"dimensions in tensor {name}")
        shape = tuple(self._unsigned(8) for _ in range(dimensions))[::-1] or (1,)
        type_id = self._unsigned(4)
        if type_id not in TYPES:
            raise ModelError(
                f"{self._path}: tensor {name} has the unknown type id {type_id}; choose another quantisation"
            )
        type_ = TYPES[type_id]
        if 0 in shape or shape[-1] % type_.block_weights:
            raise self.damaged(f"tensor {name} has the shape {list(shape)}, which {type_.name} cannot hold")
        return _TensorEntry(name, shape, type_, self._unsigned(8))

    def tensors(self, entries: list[_TensorEntry], alignment: int) -> dict[str, Tensor]:
        data_start = -(-self._at // alignment) * alignment
        whole_file = np.frombuffer(self._file, np.uint8)
        tensors: dict[str, Tensor] = {}
        end = data_start
        for entry in sorted(entries, key=lambda entry: entry.relative_offset):
            start = data_start + entry.relative_offset
            if entry.name in tensors:
                raise self.damaged(f"tensor {entry.name} appears twice")
            if start % alignment or start < end:
                raise self.damaged(f"tensor {entry.name} is misaligned or overlaps another")
            byte_shape = (*entry.shape[:-1], entry.type.row_bytes(entry.shape[-1]))
            end = start + math.prod(byte_shape)
            if end > self._size:
                raise self._truncated(f"tensor {entry.name} needs {end:,}")
            is_here = end <= len(whole_file)
            data = (
                whole_file[start:end].reshape(byte_shape) if is_here else placeholder(entry.type, entry.shape)
            )
            tensors[entry.name] = Tensor(entry.name, entry.type, entry.shape, self._path, start, data)
        return tensors

    def _value(self, key: str) -> Value:
        kind = self._unsigned(4)
        if kind == _STRING:
            return self._take(self._unsigned(8)).decode(errors="replace")
        if kind != _ARRAY:
            scalar: bool | int | float = self._numbers(key, kind, 1).item()
            return scalar
        kind = self._unsigned(4)
        length = self._count(8, MAX_TOKENS if key == TOKENS_KEY else MAX_ARRAY_LENGTH, f"items in {key}")
        return self._strings(length) if kind == _STRING else self._numbers(key, kind, length)

    def _numbers(self, key: str, kind: int, count: int) -> np.ndarray:
        if kind not in _SCALARS:
            raise self.damaged(f"the metadata key {key} has the unsupported value type {kind}")
        dtype = np.dtype("<" + _SCALARS[kind])
        raw = self._take(count * dtype.itemsize)
        return np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)

    def _strings(self, count: int) -> LazyStrings:
        file, length_at, end = self._file, _LENGTH.unpack_from, self._at
        try:
            for _ in range(count):
                end += 8 + length_at(file, end)[0]
        except (struct.error, OverflowError):
            raise self._header_goes_on() from None
        return LazyStrings(self._take(end - self._at), count)

    def _name(self) -> str:
        name = self._take(self._count(8, MAX_NAME_BYTES, "bytes in a name")).decode(errors="replace")
        # Names go into messages, and so to a terminal.
        if not name.isprintable():
            raise self.damaged(f"the name {name[:40]!r} holds control characters")
        return name

    def _count(self, size: int, limit: int, what: str) -> int:
        count = self._unsigned(size)
        if count > limit:
            raise self.damaged(f"it declares {count:,} {what}; the limit is {limit:,}")
        return count

    def _unsigned(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._file):
            raise self._header_goes_on()
        if self._at > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        return self._file[start : self._at]

    def _header_goes_on(self) -> ModelError:
        if len(self._file) < min(self._size, MAX_HEADER_BYTES):
            return HeaderPendingError(f"the header of {self._path} has not all arrived")
        return self._truncated("its header goes on")

    def _truncated(self, need: str) -> ModelError:
        return TruncatedError(
            f"{self._path} is truncated: it has {self._size:,} bytes, but {need}. Download it again"
        )
