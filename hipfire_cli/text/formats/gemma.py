"""Gemma 4's channel for reasoning, and its calls. They are like JSON, with bare keys and unescaped strings:

<|channel>thought ... <channel|><|tool_call>call:read{path:<|"|>a<|"|>,lines:40}<tool_call|>
"""

import re
from collections.abc import Iterator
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
from hipfire_cli.text.formats.base import ChatFormat, Schema, literals, named_only, parameters
from hipfire_cli.text.formats.qwen import read_tagged
from hipfire_cli.text.grammar import json_rule
from hipfire_cli.text.reply import ReasoningTags
from hipfire_cli.text.tool_values import accepts_text, properties_of, typed

OPEN_CALL, CLOSE_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'

_TEXT = re.compile(rf"[^<{END}{CUT}]*")
_HEAD = regex.compile(rf"<\|tool_call>{GAP}(?:call)?:([^\s<>{{}}{END}{CUT}]{{1,256}}){GAP}\{{")
_QUOTE = regex.compile(regex.escape(QUOTE))
_KEY = regex.compile(
    rf'{GAP},?{GAP}(?:(?:<\|"\|>|")([^<"{END}{CUT}]{{0,256}})(?:<\|"\|>|")'
    rf'|([^\s:,<"{{}}\[\]{END}{CUT}][^:<{{}}\n{END}{CUT}]{{0,255}}))'
    rf"{GAP}:{GAP}(?=\S)"
)
_ITEM = regex.compile(rf"{GAP},?{GAP}(?=[^\s,\]])")
_LIST_END = regex.compile(rf"{GAP},?{GAP}\]")
_MISSING_BRACE = regex.compile(rf"{GAP}(?=<tool_call\|>)")
_LEFTOVER = regex.compile(r"\}|<tool_call\|>")
_DEEPEST = 64


class Gemma(ChatFormat):
    template_sign, vocabulary_sign = OPEN_CALL, "<channel|>"
    reasoning = ReasoningTags("<|channel>", "<|channel>thought", "<channel|>", "")
    call_tokens, between_calls = (OPEN_CALL, CLOSE_CALL, QUOTE), ""
    rules = f"quoted_text[lazy]: TEXT {literals(QUOTE)}"

    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        if head := (yield from parser.accept(_HEAD)):
            yield from _read_arguments(parser, parser.begin(head[1]))
        else:
            yield from read_tagged(parser, tag_optional=alone and not parser.use.constrained)

    def loosened(self, schema: Schema) -> Schema:
        return named_only(schema)

    def call_rule(self, name: str, schema: Schema, strict: bool, label: str) -> str:
        """A call's grammar. Parameters are sorted as in the template, and any but plain text is JSON."""
        rules, firsts, may_be_first = [], [], True
        ordered = sorted(parameters(name, schema, strict, '<>{}[]:,"\n'), key=lambda each: each[0].lower())
        for at, (key, own, required) in enumerate(ordered):
            value = f"{literals(QUOTE)} quoted_text" if own is None else json_rule(own, strict=strict)
            rules.append(f"{label}_is_{at}: {literals(f'{key}:')} {value}")
            rules.append(f'{label}_{at}: ("," {label}_is_{at}){"" if required else "?"} {label}_{at + 1}')
            firsts += [f"{label}_is_{at} {label}_{at + 1}"] * may_be_first
            may_be_first &= not required
        end = f"{label}_{len(ordered)}"
        head = f"{literals(f'call:{name}{{')} ({' | '.join(firsts + [end] * may_be_first)})"
        return "\n".join([head, *rules, f"{end}: {literals('}' + CLOSE_CALL)}"])


def _read_arguments(parser: CallParser, call: ToolCall) -> Reading[None]:
    root = parser.use.schemas.get(call.name)
    while key := (yield from parser.accept(_KEY)):
        name = key[1] or (key[2] or "").strip()
        if not (accepts_text(properties_of(root).get(name), root) and (yield from parser.accept(_QUOTE))):
            parser.json_argument(call, name, (yield from _value(parser, 0)))
        elif (text := (yield from parser.read_text_argument(call, name, 0, _string(parser)))) is not None:
            parser.json_argument(call, name, text)
    if not ((yield from parser.accept(JSON_CLOSE)) or (yield from parser.accept(_MISSING_BRACE))):
        raise Malformed
    parser.end(call)
    yield from parser.skip_leftovers(_LEFTOVER)


def _string(parser: CallParser) -> Iterator[str | None]:
    while not (yield from parser.accept(_QUOTE)):
        if (yield from parser.peek()) in (END, CUT):
            raise Malformed
        yield parser.take() + parser.run(_TEXT)


def _value(parser: CallParser, depth: int) -> Reading[Any]:
    first = yield from parser.peek()
    if (yield from parser.accept(_QUOTE)) or first == '"':
        return (yield from joined(parser.json_string() if first == '"' else _string(parser)))
    if first not in "[{":
        if not (word := (yield from parser.whole_run(JSON_SCALAR))):
            raise Malformed
        return typed(word, None, None)
    parser.take()
    entries = []
    while depth < _DEEPEST and (key := (yield from parser.accept(_KEY if first == "{" else _ITEM))):
        entries.append((key, (yield from _value(parser, depth + 1))))
    if not (yield from parser.accept(JSON_CLOSE if first == "{" else _LIST_END)):
        raise Malformed
    if first == "[":
        return [value for _, value in entries]
    return {key[1] or (key[2] or "").strip(): value for key, value in entries}
