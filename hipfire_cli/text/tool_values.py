"""The values of a tool call's arguments, and the types that its JSON schema gives them."""

import ast
import json
import math
import warnings
from typing import Any

from hipfire_cli.text.schemas import allowed_types, listed_strings, only_types

# Templates write earlier calls with Python's spellings, and models follow them.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LONGEST_PYTHON = 1 << 16


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def strict_json(text: str) -> Any:
    """Raises ValueError for whatever could not be written as JSON again. Strings may hold line breaks."""
    try:
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def typed(text: str, schema: object, root: object, *, quoted: bool = False) -> Any:
    """An XML argument's value: its text, unless that reads as another type that `schema` allows.

    A `$ref` starts at `root`. A `quoted` one is JSON even if it is a string, unless the schema lists it.
    """
    allowed = allowed_types(schema, root)
    if text in listed_strings(schema, root):
        return text
    try:
        value = _literal(text.strip(), allowed)
    except ValueError:
        return text
    if isinstance(value, str):
        return value if quoted else text if accepts_text(schema, root) else typed(value, schema, root)
    if isinstance(value, float) and value.is_integer() and int in allowed and float not in allowed:
        return int(value)
    return value if quoted or type(value) in allowed or not allowed else text


def _literal(text: str, allowed: frozenset[type]) -> Any:
    word = (
        text.lower()
        if allowed and str not in allowed
        else {"True": "true", "False": "false", "None": "none"}.get(text)
    )
    if word in _WORDS:
        return _WORDS[word]
    try:
        return strict_json(text)
    except ValueError:
        if str in allowed or not allowed & {list, dict} or len(text) > _LONGEST_PYTHON:
            raise
    try:
        with warnings.catch_warnings(action="ignore"):
            return strict_json(json.dumps(ast.literal_eval(text)))
    except (MemoryError, RecursionError, SyntaxError, TypeError) as error:
        raise ValueError from error


def coerced(value: Any, schema: object, root: object) -> Any:
    """A JSON argument in the type that its schema wants, if it plainly spells one, as "40" does 40."""
    if isinstance(value, str):
        return value if accepts_text(schema, root) else typed(value, schema, root)
    return as_json(value) if type(value) in (int, float) and allowed_types(schema, root) == {str} else value


def accepts_text(schema: object, root: object) -> bool:
    return str in (allowed_types(schema, root) or {str})


def text_from(schema: object, root: object) -> float:
    """The length from which an XML value can only be a string."""
    allowed = allowed_types(schema, root)
    if allowed == {str}:
        return 0
    return max(map(len, _WORDS)) + 1 if str in allowed and allowed <= {str, bool, type(None)} else math.inf


def is_free_text(schema: object, root: object) -> bool:
    """Whether every string fits it, and any other value of a type that it allows."""
    return accepts_text(schema, root) and only_types(schema, root)
