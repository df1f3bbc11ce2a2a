"""Constraints that are very wide or very deep."""

from collections.abc import Callable

Schema = dict[str, object]


def optional_properties(count: int) -> Schema:
    return {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(count)}}


def _chain(count: int, link: Callable[[Schema], Schema]) -> Schema:
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": {"type": "integer"}}}


def chained_references(count: int) -> Schema:
    return _chain(count, lambda following: following)


def nested_objects(count: int) -> Schema:
    return _chain(
        count, lambda following: {"type": "object", "properties": {"a": following}, "required": ["a"]}
    )


def chained_rules(count: int) -> str:
    return "start: r0\n" + "".join(f"r{at}: r{at + 1}\n" for at in range(count)) + f'r{count}: "a"'
