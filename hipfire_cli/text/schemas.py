"""What a JSON schema means, however it is spelt: its types, its references and an object's properties."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_ANY_TYPE = frozenset(itertools.chain(*TYPES.values()))
_COMBINATORS = ("anyOf", "oneOf", "allOf")
# The keywords that restrict a value, by the type that they apply to.
_RESTRICTING = {
    dict: {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
    list: {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    str: {"pattern", "format", "minLength", "maxLength"},
    int: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_OF_ANY_VALUE = {"enum", "const", "not", "if"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_IN_PLACE = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "not", "if", "then", "else", *_COMBINATORS),
)
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "then", "else"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas", "patternProperties"), ({},)),
    **dict.fromkeys(("minProperties", "minLength", "minItems"), (0,)),
    **dict.fromkeys(("uniqueItems", "not"), (False,)),
    "pattern": ("", ".*", "^.*"),
}
# Any other format is only an annotation.
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_REFERENCE = re.compile(r'(?<!\\)"\$ref": "(#[^"]*)"')
_DEEPEST, _MOST_PARTS = 64, 1024  # of the schemas that one combines or refers to


def listed(node: Schema, keyword: str) -> list[Any]:
    value = node.get(keyword, [])
    return value if isinstance(value, list) else [value]


def properties_of(node: object) -> Schema:
    found = node.get("properties") if isinstance(node, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def referred(path: object, root: Any) -> object:
    """What a `$ref` within the schema points to, or None."""
    start, *steps = unquote(str(path)).split("/")
    for step in steps:
        if isinstance(root, list):
            root = dict(enumerate(root)).get(int(step)) if re.fullmatch("[0-9]{1,9}", step) else None
        else:
            root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root if start == "#" else None


def parts(schema: object, root: object) -> Iterator[Schema]:
    """The schema, and those that it combines or refers to."""
    pending, seen = [schema], set[int]()
    while pending and len(seen) < _MOST_PARTS:
        if isinstance(node := pending.pop(), Mapping) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [part for group in _groups(node, root) for part in group][::-1]


def _groups(node: Schema, root: object) -> list[list[object]]:
    """A value must also fit one schema of each group."""
    single = [*listed(node, "allOf"), *(referred(path, root) for path in listed(node, "$ref"))]
    return [[part] for part in single] + [listed(node, key) for key in ("anyOf", "oneOf") if node.get(key)]


def constants(node: Schema) -> list[Any] | None:
    """The values that a schema lists, if it does."""
    return [node["const"]] if "const" in node else listed(node, "enum") if "enum" in node else None


def _own_types(node: Schema) -> frozenset[type]:
    named = frozenset(kind for name in listed(node, "type") for kind in TYPES.get(str(name), ()))
    return frozenset(map(type, constants(node) or ())) or named or _ANY_TYPE


def allowed_types(schema: object, root: object) -> frozenset[type]:
    """The Python types that a schema allows. Empty if it does not say."""
    known: dict[int, frozenset[type]] = {}

    def of(node: object, depth: int) -> frozenset[type]:
        if not isinstance(node, Mapping) or depth > _DEEPEST or len(known) > _MOST_PARTS:
            return frozenset() if node is False else _ANY_TYPE
        if id(node) not in known:
            known[id(node)] = frozenset()  # A cycle adds nothing.
            either = [[of(part, depth + 1) for part in group] for group in _groups(node, root)]
            known[id(node)] = _own_types(node).intersection(*(frozenset().union(*each) for each in either))
        return known[id(node)]

    return frozenset() if (types := of(schema, 0)) == _ANY_TYPE else types


def only_types(schema: object, root: object) -> bool:
    """Whether a schema restricts nothing but a value's type."""
    restricting = _OF_ANY_VALUE.union(*_RESTRICTING.values())
    return all(restricting.isdisjoint(node) for node in parts(schema, root))


def listed_strings(schema: object, root: object) -> list[str]:
    """The strings that fit a schema, if it lists them and sets no other condition."""
    nodes = list(parts(schema, root))
    lists = [values for node in nodes if (values := constants(node))]
    conditions = {"not", "if", *_RESTRICTING[str]}
    if any(conditions & node.keys() or (len(lists) > 1 and "allOf" in node) for node in nodes):
        return []
    return [value for values in lists for value in values if isinstance(value, str)]


def simplified(schema: Any) -> Any:
    """The schema without the keywords that rule nothing out, which would keep it from being compiled."""
    if isinstance(schema, list):
        return list(map(simplified, schema))
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for key in node.keys() & _IN_PLACE:
        node[key] = simplified(node[key])
    for key in node.keys() & _BY_NAME:
        if isinstance(node[key], Mapping):
            node[key] = {name: simplified(each) for name, each in node[key].items()}
    types = _own_types(node)
    idle = {key for kind, keys in _RESTRICTING.items() if kind not in types | {int} for key in keys}
    idle |= {key for key in node.keys() & _NEUTRAL if node[key] in _NEUTRAL[key]}
    idle |= {"$dynamicAnchor", *([] if node.get("format") in _FORMATS else ["format"])}
    if "if" not in node or (node.keys() - idle).isdisjoint(("then", "else")):
        idle |= {"if", "then", "else"}
    if node.get("maxItems") in (0, 1):
        idle.add("uniqueItems")
    if (
        "contains" not in node
        or "contains" in idle
        or (node.get("minContains") == 0 and "maxContains" not in node)
    ):
        idle |= {"contains", "minContains", "maxContains"}
    names = node.get("propertyNames", True)
    if names is not False and only_types(names, None) and str in (allowed_types(names, None) or {str}):
        idle |= set() if "$ref" in json.dumps(names, default=str) else {"propertyNames"}
    return {key: value for key, value in node.items() if key not in idle}


def standalone(schema: object, root: object) -> Schema:
    """A part of a schema, with its own copy of all that it refers to."""
    paths: list[str] = []
    numbers: dict[str, int] = {}

    def renamed(match: re.Match[str]) -> str:
        if numbers.setdefault(path := json.loads(f'"{match[1]}"'), len(paths)) == len(paths):
            paths.append(path)
        return f'"$ref": "#/$defs/{numbers[path]}"'

    def moved(node: object) -> Any:
        if isinstance(node, Mapping):
            node = {key: node[key] for key in node if key not in ("$defs", "definitions", "$id", "$schema")}
        return json.loads(_REFERENCE.sub(renamed, json.dumps(node)))

    own = moved(schema if isinstance(schema, Mapping) else {})
    definitions = {str(number): moved(referred(path, root)) for number, path in enumerate(paths)}
    return {**own, "$defs": definitions} if definitions else {**own}


@dataclass(frozen=True)
class Shape:
    """One form of an object. `others` is the schema of undeclared properties, or None if none is stated.

    It cannot have the `excluded` names. `unread` are keywords that restrict it further.
    """

    properties: Schema
    required: frozenset[str]
    others: object = None
    excluded: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()


class _TooManyParts(Exception):
    pass


class Parameters:
    """A tool's schema as the `shapes` that its arguments may have: one, or one for each branch of a union."""

    def __init__(self, schema: object) -> None:
        self.root: Schema = (
            simplified(schema) if isinstance(schema, Mapping) else {"additionalProperties": False}
        )
        self._visits = itertools.count()
        try:
            branches = self._branches(self.root, 0)
        except _TooManyParts:
            branches = [[{"properties": properties_of(self.root), "$ref": ""}]]
        shapes = [_shape(nodes) for nodes in branches if all(dict in _own_types(node) for node in nodes)]
        exclusive = any("oneOf" in node for nodes in branches for node in nodes)
        self.shapes = [_apart(shape, shapes) if exclusive else shape for shape in shapes] or [_shape([])]
        self.names = frozenset(name for shape in self.shapes for name in shape.properties)

    def schema_of(self, name: str, given: Mapping[str, object]) -> object:
        """An argument's schema, in the shapes that the arguments `given` so far leave possible."""
        possible = [
            shape
            for shape in self.shapes[: len(self.shapes) * (len(self.shapes) > 1)]
            if all(value in (_constants_of(shape, key) or [value]) for key, value in given.items())
        ] or self.shapes
        declared = [shape.properties[name] for shape in possible if name in shape.properties]
        found = declared or [shape.others for shape in possible if shape.others] or [{}]
        return found[0] if len(found) == 1 else {"anyOf": found}

    def _branches(self, node: object, depth: int) -> list[list[Schema]]:
        """The ways to fit a schema, each as schemas that must all hold."""
        if depth > _DEEPEST or next(self._visits) > _MOST_PARTS or node is None:
            raise _TooManyParts
        if not isinstance(node, Mapping):
            return [] if node is False else [[]]
        found: list[list[Schema]] = [[node]]
        for group in _groups(node, self.root):
            options = [branch for part in group for branch in self._branches(part, depth + 1)]
            if len(found) * len(options) > _DEEPEST:
                raise _TooManyParts
            found = [first + second for first in found for second in options]
        return found


def _all_of(schemas: list[object]) -> object:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _shape(nodes: list[Schema]) -> Shape:
    required = [name for node in nodes for name in listed(node, "required") if isinstance(name, str)]
    limiting = [node for node in nodes if "additionalProperties" in node]
    declared: dict[str, list[object]] = {}
    for name, schema in itertools.chain(*(properties_of(node).items() for node in nodes)):
        declared.setdefault(name, []).append(schema)
    properties, needed, excluded = {}, frozenset(required), set()
    for name in dict.fromkeys([*declared, *required]):
        others = [node["additionalProperties"] for node in limiting if name not in properties_of(node)]
        schemas = [*declared.get(name, ()), *others]
        if name not in needed and any(schema is False for schema in schemas):
            excluded.add(name)
        else:
            properties[name] = _all_of([schema for schema in schemas if isinstance(schema, Mapping)] or [{}])
    limits = [node["additionalProperties"] for node in limiting]
    closed = any(limit is False for limit in limits)
    unread = (_RESTRICTING[dict] | _OF_ANY_VALUE) - {"properties", "required", "additionalProperties"}
    return Shape(
        properties,
        needed,
        False if closed else _all_of(limits) if limits else None,
        frozenset(excluded),
        frozenset(key for node in nodes for key in node if key in unread or (key, node[key]) == ("$ref", "")),
    )


def _constants_of(shape: Shape, name: str) -> list[Any] | None:
    return constants(node) if isinstance(node := shape.properties.get(name), Mapping) else None


def _apart(shape: Shape, shapes: list[Shape]) -> Shape:
    """A branch of a `oneOf`, without the names that would make an object fit another branch too."""
    excluded = set(shape.excluded)
    for other in shapes:
        missing = other.required - shape.required
        refuses = other.others is False and not shape.required <= other.properties.keys()
        differs = any(
            _constants_of(shape, name) != _constants_of(other, name)
            for name in shape.required & other.required
        )
        if len(missing) == 1 and not (refuses or differs):
            excluded |= missing
    properties = {name: schema for name, schema in shape.properties.items() if name not in excluded}
    return replace(shape, properties=properties, excluded=frozenset(excluded))
