"""XML has only text, so the tool's JSON schema must say whether 42 is a number."""

import json
import math
from collections.abc import Mapping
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
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def strict_json(text: str) -> Any:
    """Raises ValueError for whatever could not be written as JSON again. Strings may hold line breaks."""
    try:
        return json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def properties(schema: object) -> Mapping[str, object]:
    found = schema.get("properties") if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def typed(text: str, schema: object, root: object) -> Any:
    """It stays text unless it reads as another type that `schema` allows. A `$ref` starts at `root`."""
    try:
        value = strict_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    allowed = _allowed_types(schema, root)
    if isinstance(value, float) and value.is_integer() and int in allowed and float not in allowed:
        return int(value)
    return value if not isinstance(value, str) and (type(value) in allowed or not allowed) else text


def _allowed_types(schema: object, root: object) -> set[type]:
    """Empty if the schema does not say."""
    allowed: set[type] = set()
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        allowed.update(kind for name in _listed(node, "type") for kind in _TYPES.get(str(name), ()))
        allowed.update(map(type, _listed(node, "enum")), [type(node["const"])] if "const" in node else [])
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(node, key)]
        pending += [_referred(str(path), root) for path in _listed(node, "$ref")]
    return allowed


def _listed(node: Mapping[str, object], key: str) -> list[object]:
    value = node.get(key, [])
    return value if isinstance(value, list) else [value]


def _referred(path: str, node: object) -> object:
    for key in path.split("/")[1:]:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number
