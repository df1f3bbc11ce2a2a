"""A GGUF file's keys, read through getters that check each value's type."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError

T = TypeVar("T")

# A list of strings is decoded on demand: a sidecar repeats a vocabulary that nobody reads.
LazyStrings: TypeAlias = Callable[[], list[str]]
Value: TypeAlias = bool | int | float | str | NDArray[np.generic] | LazyStrings


class Metadata:
    """Each getter raises ModelError for a wrong type, or for a missing key that has no default."""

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
