"""Gemma 4's channel for reasoning, and its calls. They are like JSON, with bare keys and unescaped strings:

    <|channel>thought ... <channel|><|tool_call>call:read{path:<|"|>a<|"|>,lines:40}<tool_call|>

Deep in a context it drifts towards Python, as in `call:read(path='a', lines=40)`, which is read too.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import regex

from hipfire_cli.text.call_parser import (
    CUT,
    END,
    GAP,
    JSON_CLOSE,
    JSON_SCALAR,
    CallParser,
    Malformed,
    Reading,
    ToolCall,
    joined,
)
from hipfire_cli.text.formats.base import ChatFormat, Mark, either_of, literals
from hipfire_cli.text.formats.qwen import read_tagged
from hipfire_cli.text.messages import Message, merged_replies
from hipfire_cli.text.reply import ReasoningTags
from hipfire_cli.text.schemas import (
    TYPES,
    Parameters,
    Schema,
    allowed_types,
    listed,
    listed_strings,
    properties_of,
    referred,
)
from hipfire_cli.text.tool_values import as_json, is_free_text, typed

OPEN_CALL, CLOSE_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'

_TEXT = re.compile(rf"[^<{END}{CUT}]*")
_NAME = rf"([^\s<>{{}}(){END}{CUT}]{{1,256}}){GAP}[{{(]"
_HEAD = regex.compile(rf"<\|tool_call>{GAP}(?:call)?:{_NAME}")
_BARE_HEAD = regex.compile(f"call:{_NAME}")
_QUOTE = regex.compile(regex.escape(QUOTE))
_KEY = regex.compile(
    rf"""{GAP},?{GAP}(?:(<\|"\|>|"|')(?<key>[^<"'{END}{CUT}]{{0,256}})\1"""
    rf"""|(?<key>[^\s:=,<"'{{}}()\[\]{END}{CUT}][^:=<{{}}\n{END}{CUT}]{{0,255}})){GAP}[:=]{GAP}(?=\S)"""
)
_ITEM = regex.compile(rf"{GAP},?{GAP}(?=[^\s,\]])")
_LIST_END = regex.compile(rf"{GAP},?{GAP}\]")
_CALL_END = regex.compile(rf"{GAP},?{GAP}(?:[}})]|(?=<tool_call\|>))")
_LEFTOVER = regex.compile(r"[})]|<tool_call\|>")
_DEEPEST = 64

# The template skips a parameter that is named like a keyword. An ending that is removed later hides that.
_KEYWORDS, _DISGUISE = ("description", "type", "properties", "required", "nullable"), "\udc03"
_UNSHOWN = {"title", "$schema", "$id", "$comment", "$defs", "definitions"}
_MOST_REFERENCES = 1024  # that are written out in one tool, since each may double its size


class Gemma(ChatFormat):
    template_sign, vocabulary_sign = OPEN_CALL, "<channel|>"
    reasoning = ReasoningTags("<|channel>", "<|channel>thought", "<channel|>", "", reserved=True)
    call_tokens, call_starts, between_calls = (OPEN_CALL, CLOSE_CALL, QUOTE), "<{c", ""
    rules = f"quoted_text[lazy]: TEXT {literals(QUOTE)}"
    around_key, between_arguments, unfit_for_a_key = ("", ":"), ",", "<>{}[]:=,\"'\n"

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        tag_optional = alone and not parser.use.constrained
        head = yield from parser.find(_HEAD)
        if not head and tag_optional and (bare := (yield from parser.find(_BARE_HEAD))):
            head = bare if bare[1] in parser.use.tools else None
        if head:
            parser.take(head.end())
            yield from _read_arguments(parser, parser.begin(head[1]))
        else:
            yield from read_tagged(parser, tag_optional=tag_optional)

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{literals(f'call:{name}{{')} {arguments} {literals('}' + CLOSE_CALL)}"

    def value_rule(self, schema: object, root: Schema, strict: bool) -> str:
        """A string is in Gemma's quotes if it is free or listed. Any value may be JSON."""
        rules = [super().value_rule(schema, root, strict)]
        if is_free_text(schema, root):
            rules[allowed_types(schema, root) != {str} :] = [f"{literals(QUOTE)} quoted_text"]
        elif strings := listed_strings(schema, root):
            rules.append(either_of(QUOTE + string + QUOTE for string in strings))
        return " | ".join(rules)

    def render(
        self, messages: list[Message], tools: Sequence[Schema], render: Callable[..., str], mark: Mark
    ) -> str:
        """Shows all of each tool, and closes the turn that the template leaves open before the user's."""
        declared = [{**tool, "function": _declaration(tool["function"])} for tool in tools]
        text = render(merged_replies(messages), declared).replace(_DISGUISE, "")
        return text.replace(mark("<tool_response|><|turn>"), mark("<tool_response|><turn|>\n<|turn>"))


def _read_arguments(parser: CallParser, call: ToolCall) -> Reading[None]:
    while key := (yield from parser.accept(_KEY)):
        name = _name_of(key)
        if string := (yield from _string(parser)):
            yield from parser.read_string_argument(call, name, string)
        elif (yield from parser.peek()) in ",})":
            parser.json_argument(call, name, "")
        else:
            parser.json_argument(call, name, (yield from _value(parser, 0)))
    if not (yield from parser.accept(_CALL_END)):
        raise Malformed
    parser.end(call)
    yield from parser.skip_leftovers(_LEFTOVER)


def _name_of(key: "regex.Match[str]") -> str:
    return key["key"] if key[1] else key["key"].strip()


def _string(parser: CallParser) -> Reading[Iterator[str | None] | None]:
    """The pieces of the string that starts here, if one does."""
    if (yield from parser.accept(_QUOTE)):
        return _unescaped(parser)
    return parser.json_string() if (yield from parser.peek()) in "\"'" else None


def _unescaped(parser: CallParser) -> Iterator[str | None]:
    while not (yield from parser.accept(_QUOTE)):
        if (yield from parser.peek()) in (END, CUT):
            raise Malformed
        yield parser.take() + parser.run(_TEXT)


def _value(parser: CallParser, depth: int) -> Reading[Any]:
    if string := (yield from _string(parser)):
        return (yield from joined(string))
    if (first := (yield from parser.peek())) not in "[{":
        if not (word := (yield from parser.whole_run(JSON_SCALAR))):
            raise Malformed
        return typed(word, None, None)
    parser.take()
    entries = []
    while depth < _DEEPEST and (key := (yield from parser.accept(_KEY if first == "{" else _ITEM))):
        entries.append((key, (yield from _value(parser, depth + 1))))
    if not (yield from parser.accept(JSON_CLOSE if first == "{" else _LIST_END)):
        raise Malformed
    return (
        [value for _, value in entries] if first == "[" else {_name_of(key): value for key, value in entries}
    )


def _declaration(function: Schema) -> Schema:
    """A function in the few keywords that the template shows. The others join its descriptions, as JSON."""
    if not isinstance(root := function.get("parameters"), Mapping):
        return function
    written = _written_out(root, root, (id(root),), itertools.count())
    parameters = Parameters(written)
    if (
        len(parameters.shapes) > 1
    ):  # A union has no properties of its own, so it is given those of each branch.
        written["properties"] = {name: parameters.schema_of(name, {}) for name in sorted(parameters.names)}
    shown = _shown({"type": "object", **written})
    note = shown.pop("description", None)
    description = " ".join(filter(None, (str(function.get("description") or ""), note)))
    return {**function, "description": description, "parameters": shown}


def _written_out(node: Any, root: object, within: tuple[int, ...], count: Iterator[int]) -> Any:
    """A schema with each `$ref` replaced by its target. One that leads back, or is one too many, is cut."""
    if isinstance(node, list):
        return [_written_out(each, root, within, count) for each in node]
    if not isinstance(node, Mapping):
        return node
    own = {
        key: _written_out(value, root, within, count)
        for key, value in node.items()
        if not (key in ("$defs", "definitions") and id(node) == within[-1])
    }
    if not isinstance(target := referred(node.get("$ref"), root), Mapping):
        return own
    del own["$ref"]
    if id(target) in within or len(within) > _DEEPEST or next(count) >= _MOST_REFERENCES:
        return {"type": target.get("type", "object")} | own
    return _written_out(target, root, (*within, id(target)), count) | own


def _shown(schema: object) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    types, shown = allowed_types(rest, None), dict[str, Any]()
    for key in "anyOf", "oneOf":
        branches = [each for each in listed(rest, key) if isinstance(each, Mapping)]
        if len(branches := [each for each in branches if each.get("type") != "null"]) == 1:
            del rest[key]
            rest = {**branches[0], **rest}
    if "allOf" in rest and len(shapes := Parameters({"allOf": rest["allOf"]}).shapes) == 1:
        parts = [each for each in listed(rest, "allOf") if isinstance(each, Mapping)]
        if len(parts) == 1 or (shapes[0].properties and not shapes[0].unread):
            del rest["allOf"]
            required = [name for each in (*parts, rest) for name in listed(each, "required")]
            rest = {key: value for each in (*parts, rest) for key, value in each.items()} | {
                "properties": {**shapes[0].properties, **properties_of(rest)},
                "required": required,
            }
    names = [name for name, kinds in TYPES.items() if kinds[-1] in types and name != "null"]
    names = [name for name in names if name != "integer" or "number" not in names]
    shown["type"] = names[0] if names else "object" if "properties" in rest else "any"
    if len(names) == 1:
        rest.pop("type", None)
    if rest.pop("nullable", False) or type(None) in types:
        shown["nullable"] = True
    if shown["type"] == "object":
        properties = properties_of(rest).items()
        shown["properties"] = {
            name + _DISGUISE * (name in _KEYWORDS): _shown(each) for name, each in properties
        }
        shown["required"] = list(map(str, listed(rest, "required")))
    elif shown["type"] == "array" and isinstance(rest.get("items"), Mapping):
        shown["items"] = _shown(rest.pop("items"))
    elif shown["type"] == "string" and "enum" in rest:
        shown["enum"] = rest.pop("enum")
    description = str(rest.pop("description", None) or "")
    rest = {
        key: value
        for key, value in rest.items()
        if key not in (*_UNSHOWN, *shown.keys() - {"type"})
        and (key, value) not in (("additionalProperties", False), ("properties", {}), ("required", []))
    }
    description = " ".join(filter(None, (description, as_json(rest) if rest else "")))
    return {
        key: value for key, value in (shown | {"description": description}).items() if value not in ("", [])
    }
