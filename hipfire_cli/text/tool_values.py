"""The values of a tool call's arguments, and the types that its JSON schema gives them."""

import ast
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# Templates write earlier calls with Python's spellings, and models follow them.
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LONGEST_PYTHON = 1 << 16
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
_COMBINATORS = ("anyOf", "oneOf", "allOf")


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


def properties_of(schema: object) -> Mapping[str, object]:
    found = schema.get("properties") if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def typed(text: str, schema: object, root: object, *, quoted: bool = False) -> Any:
    """An XML argument's value: its text, unless that reads as another type that `schema` allows.

    A `$ref` starts at `root`. A `quoted` one is JSON even if it is a string.
    """
    allowed = allowed_types(schema, root)
    try:
        value = strict_json(text) if quoted else _literal(text.strip(), allowed)
    except ValueError:
        return text
    if isinstance(value, str):
        return value if quoted else text if accepts_text(schema, root) else typed(value, schema, root)
    if isinstance(value, float) and value.is_integer() and int in allowed and float not in allowed:
        return int(value)
    return value if quoted or type(value) in allowed or not allowed else text


def _literal(text: str, allowed: set[type]) -> Any:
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
    """Whether every string fits it, and nothing else but null."""
    plain = ANNOTATIONS | {"type", "anyOf", "$ref"}
    allowed = allowed_types(schema, root)
    return allowed - {type(None)} == {str} and all(node.keys() <= plain for node in _nodes(schema, root))


def allowed_types(schema: object, root: object) -> set[type]:
    """The Python types that a JSON schema allows. Empty if it does not say."""
    allowed: set[type] = set()
    for node in _nodes(schema, root):
        allowed.update(kind for name in _listed(node, "type") for kind in _TYPES.get(str(name), ()))
        allowed.update(map(type, _listed(node, "enum")), [type(node["const"])] if "const" in node else [])
    return allowed


def _nodes(schema: object, root: object) -> Iterator[Mapping[str, object]]:
    """The schema, and those that it combines or refers to."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(node := pending.pop(), Mapping) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [part for key in _COMBINATORS for part in _listed(node, key)]
            pending += [_referred(str(path), root) for path in _listed(node, "$ref")]


def _listed(node: Mapping[str, object], key: str) -> list[object]:
    value = node.get(key, [])
    return value if isinstance(value, list) else [value]


def _referred(path: str, node: object) -> object:
    for key in path.split("/")[1:]:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node
