"""Finds tool calls in a reply as it streams.

Qwen writes them as XML or as JSON inside one tag, Llama 3 as bare JSON, and Gemma in a notation of its own.
A call whose meaning is plain is taken even if a tag is missing, extra or misplaced.
"""

import json
import math
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import regex

from hipfire_cli.text.reply_tags import GEMMA_QUOTE
from hipfire_cli.text.tool_values import (
    accepts_text,
    as_json,
    coerced,
    is_free_text,
    properties_of,
    strict_json,
    text_from,
    typed,
)
from hipfire_cli.text.tools import ToolUse

T = TypeVar("T")
Reading = Generator[None, None, T]  # It yields whenever it needs more text.


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next part of the open call's arguments, as JSON."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """Ends the open call."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Abandoned:
    """The open call was cut short, or is malformed. Its arguments stay unfinished; this was its text."""

    text: str


Part = str | CallStart | Arguments | ToolCall | Abandoned

# Each ends the text, and can be in none: they are halves of surrogate pairs.
_END, _CUT = "\ud800", "\ud801"
_GAP = r"\s{0,64}"  # Bounded, since an undecided match is tried again with each piece.
_NAME = rf"[^<>\n{_END}{_CUT}]{{1,256}}"
_STRING = rf'"(?:[^"\\{_END}{_CUT}]|\\.){{0,256}}"'
_CALL_OR_END = rf"{_GAP}(?:<tool_call>|{_END})"

_TEXT = re.compile(rf"[^<\n{_END}{_CUT}]*")
_FENCE = regex.compile(r"[ \t]{0,8}```")
_OPEN = regex.compile("<tool_call>")
_MOST_OPENINGS = 4
_SPACE = re.compile(r"\s*")
_FUNCTION = regex.compile(rf"<function=({_NAME})>(?={_GAP}(?:<parameter=|</function>|</tool_call>))")
_PARAMETER = regex.compile(rf"{_GAP}<parameter=({_NAME})>")
_BREAK = regex.compile(r"\n")
_LEFTOVER = regex.compile(r"</(?:parameter|function|tool_call)>")
_FUNCTION_END = regex.compile(rf"{_GAP}(?:</function>|</tool_call>|(?=<tool_call>|<function=|{_END}))")
_VALUE = re.compile(rf"(?:[^<\n{_END}{_CUT}]|\n(?=[^<]))*")
_EXACT_VALUE_END = regex.compile(r"\n</parameter>\n")
_VALUE_END = regex.compile(
    rf"\n?</parameter>(?:{_GAP}</parameter>){{0,4}}(?={_GAP}(?:<parameter=|</function>|</tool_call>)|{_CALL_OR_END})"
    # The rest are for a closing tag that is missing.
    rf"|\n?(?=(?:</function>{_GAP}){{1,4}}(?:</tool_call>|<tool_call>|<function=|{_END}))"
    rf"|\n(?=</tool_call>{_CALL_OR_END}|<tool_call>{_GAP}<function=)"
)
_NEXT_PARAMETER = regex.compile(rf"\n(?=<parameter=({_NAME})>)")

_JSON_START = regex.compile(rf"(?=\{{|\[{_GAP}\{{)")
_JSON_HEAD = regex.compile(
    rf'\{{{_GAP}(?:"type"{_GAP}:{_GAP}"function"{_GAP},{_GAP})?"name"{_GAP}:{_GAP}({_STRING}){_GAP},{_GAP}'
    rf'"(?:arguments|parameters)"{_GAP}:{_GAP}\{{(?={_GAP}["}}])'
)
_JSON_KEY = regex.compile(rf"{_GAP},?{_GAP}({_STRING}){_GAP}:{_GAP}(?=\S)")
_JSON_CLOSE = regex.compile(rf"{_GAP},?{_GAP}\}}")
_JSON_LEFTOVER = regex.compile(r"\}|</tool_call>")
_JSON_OUTSIDE = re.compile(r"[\w\s+\-.,:]*")
_JSON_SCALAR = re.compile(r"[\w+\-.]*")
_JSON_TEXT = re.compile(rf'[^"\\{_END}{_CUT}]*')
_JSON_ESCAPE = regex.compile(
    r'\\(?:u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2}|u(?![dD][89a-fA-F])\p{AHex}{4}|["\\/bfnrt])'
)

_GEMMA_HEAD = regex.compile(rf"<\|tool_call>{_GAP}(?:call)?:([^\s<>{{}}{_END}{_CUT}]{{1,256}}){_GAP}\{{")
_GEMMA_QUOTE = regex.compile(regex.escape(GEMMA_QUOTE))
_GEMMA_KEY = regex.compile(
    rf'{_GAP},?{_GAP}(?:(?:<\|"\|>|")([^<"{_END}{_CUT}]{{0,256}})(?:<\|"\|>|")'
    rf'|([^\s:,<"{{}}\[\]{_END}{_CUT}][^:<{{}}\n{_END}{_CUT}]{{0,255}}))'
    rf"{_GAP}:{_GAP}(?=\S)"
)
_GEMMA_ITEM = regex.compile(rf"{_GAP},?{_GAP}(?=[^\s,\]])")
_GEMMA_LIST_END = regex.compile(rf"{_GAP},?{_GAP}\]")
_GEMMA_MISSING_BRACE = regex.compile(rf"{_GAP}(?=<tool_call\|>)")
_GEMMA_LEFTOVER = regex.compile(r"\}|<tool_call\|>")
_DEEPEST = 64


class _MalformedError(Exception):
    pass


class ToolCallParser:
    """`push` the answer's text, then `finish`. The outcome never depends on where the text was cut.

    A call starts once its name is certain. Until then, whatever turns out to be none is given as text. The
    white space around calls is dropped.
    """

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._text, self._at = "", 0
        self._parts: list[Part] = []
        self._taken: list[str] = []  # since the last call or text
        self._space: list[str] = []  # that is text only if text follows
        self._call: ToolCall | None = None
        self._after_call = False
        self.calls = 0
        self.text_length = 0  # of what was pushed, up to the end of the last text
        self._position = 0
        self._reading = self._read_answer()

    def push(self, text: str) -> list[Part]:
        self._text, self._at = self._text[self._at :] + text, 0
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, cut_short: bool = False) -> list[Part]:
        return self.push(_CUT if cut_short else _END)

    def _take(self, end: int) -> str:
        self._taken.append(text := self._text[self._at : end])
        self._at, self._position = end, self._position + len(text)
        return text

    def _peek(self) -> Reading[str]:
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def _find(self, pattern: "regex.Pattern[str]") -> "Reading[regex.Match[str] | None]":
        while (match := pattern.match(self._text, self._at, partial=True)) and match.partial:
            if self._text.endswith((_END, _CUT)):
                return None
            yield
        return match

    def _accept(self, pattern: "regex.Pattern[str]") -> "Reading[regex.Match[str] | None]":
        if match := (yield from self._find(pattern)):
            self._take(match.end())
        return match

    def _run(self, pattern: re.Pattern[str]) -> str:
        """As much as is here of a pattern that may match nothing."""
        match = pattern.match(self._text, self._at)
        return self._take(match.end() if match else self._at)

    def _whole_run(self, pattern: re.Pattern[str]) -> Reading[str]:
        runs = [self._run(pattern)]
        while self._at == len(self._text):
            yield
            runs.append(self._run(pattern))
        return "".join(runs)

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            said = "".join([*self._space, words])
            self._parts.append(said.lstrip() if self._after_call else said)
            self._space, self._after_call = [], False
            self.text_length = self._position - (len(text) - len(words))
        self._space.append(text[len(words) :])

    def _read_answer(self) -> Reading[None]:
        bare, fenced, line_start = not self._use.constrained or self._use.form == "bare", False, True
        while not (self._use.single and self.calls):
            self._say((yield from self._whole_run(_SPACE)) if self._after_call or not self._position else "")
            if line_start and (yield from self._find(_FENCE)):
                fenced = not fenced
            self._taken = []
            if (next_ := (yield from self._peek())) in (_END, _CUT):
                break
            untagged = bare and not fenced and (line_start or self._after_call)
            first = not self.text_length
            if (next_ == "<" or (next_ == "{" and untagged and first)) and (
                yield from self._read_call(untagged)
            ):
                continue
            self._say(said := self._take(self._at + 1) + ("" if next_ == "\n" else self._run(_TEXT)))
            line_start = said == "\n"
        if not (self._after_call or (self._use.single and self.calls)) and any(self._space):
            self._parts.append("".join(self._space))
        while True:
            self._at = len(self._text)
            yield

    def _read_call(self, untagged: bool) -> Reading[bool]:
        """False if none starts here. Then nothing has been read."""
        try:
            if self._use.form == "gemma" and (head := (yield from self._accept(_GEMMA_HEAD))):
                yield from self._read_gemma(self._begin(head[1]))
                return True
            tagged = 0
            while tagged < _MOST_OPENINGS and (yield from self._accept(_OPEN)):
                tagged += 1
                yield from self._whole_run(_SPACE)
            function = yield from self._find(_FUNCTION)
            if function and (tagged or (untagged and function[1].strip() in self._use.schemas)):
                self._take(function.end())
                yield from self._read_xml(function[1].strip())
            elif (tagged or untagged) and (yield from self._find(_JSON_START)):
                yield from self._read_json(tagged=bool(tagged))
            else:
                raise _MalformedError
        except _MalformedError:
            taken = "".join(self._taken)
            if not self._call:
                self._text, self._at = taken + self._text[self._at :], 0
                self._taken, self._position = [], self._position - len(taken)
                return False
            self._parts.append(Abandoned("".join([*self._space * (not self._after_call), taken])))
            self._call, self._space, self._after_call, self.text_length = None, [], False, self._position
        return True

    def _skip_leftovers(self, pattern: "regex.Pattern[str]") -> Reading[None]:
        self._space = []
        while (yield from self._whole_run(_SPACE)) or (yield from self._accept(pattern)):
            self._taken = []

    def _begin(self, name: str) -> ToolCall:
        self._call = ToolCall(name, {})
        self._parts += CallStart(name), Arguments("{")
        return self._call

    def _key(self, call: ToolCall, name: str) -> None:
        self._parts.append(Arguments(f"{', ' * bool(call.arguments)}{as_json(name)}: "))

    def _argument(self, call: ToolCall, name: str, value: object) -> None:
        if name not in call.arguments:
            self._key(call, name)
            self._parts.append(Arguments(as_json(value)))
        elif call.arguments[name] != value:
            raise _MalformedError
        call.arguments[name] = value

    def _end(self, call: ToolCall) -> None:
        self._parts += Arguments("}"), call
        self._call, self._after_call, self.calls = None, True, self.calls + 1

    def _read_text_argument(
        self, call: ToolCall, name: str, least: float, pieces: Iterator[str | None]
    ) -> Reading[str | None]:
        """Streams it once it has `least` characters, and so must be a string. Else it is returned."""
        held: list[str] = []
        length, streaming = 0, False
        for piece in pieces:
            if piece is None:
                yield
                continue
            held.append(piece)
            length += len("".join(piece.split()))
            if not streaming and length >= least and name not in call.arguments:
                self._key(call, name)
                self._parts.append(Arguments('"'))
                streaming, piece = True, "".join(held)
            if streaming and piece:
                self._parts.append(Arguments(as_json(piece)[1:-1]))
        if not streaming:
            return "".join(held)
        self._parts.append(Arguments('"'))
        call.arguments[name] = "".join(held)
        return None

    def _read_xml(self, name: str) -> Reading[None]:
        call, root = self._begin(name), self._use.schemas.get(name)
        while parameter := (yield from self._accept(_PARAMETER)):
            key = parameter[1].strip()
            schema = properties_of(root).get(key)
            quoted = self._use.constrained and not is_free_text(schema, root)
            pieces = self._xml_value({*properties_of(root)} - {*call.arguments, key})
            text = yield from self._read_text_argument(
                call, key, math.inf if quoted else text_from(schema, root), pieces
            )
            if text is not None:
                self._argument(call, key, typed(text, schema, root, quoted=quoted))
        if not (yield from self._accept(_FUNCTION_END)):
            raise _MalformedError
        self._end(call)
        yield from self._skip_leftovers(_LEFTOVER)

    def _xml_value(self, unseen: set[str]) -> Iterator[str | None]:
        """Only the line breaks that set a value apart are dropped: code needs the rest of its white space."""
        exact = self._use.constrained
        yield from self._accept(_BREAK)
        while True:
            yield self._run(_VALUE)
            if (next_ := (yield from self._peek())) in (_END, _CUT):
                raise _MalformedError
            if next_ not in "\n<":
                continue
            if (yield from self._accept(_EXACT_VALUE_END if exact else _VALUE_END)):
                return
            following = None if exact else (yield from self._find(_NEXT_PARAMETER))
            if following and following[1].strip() in unseen:
                return
            yield self._take(self._at + 1)

    def _read_gemma(self, call: ToolCall) -> Reading[None]:
        """As JSON, but keys are bare, and strings lie unescaped between two tokens."""
        root = self._use.schemas.get(call.name)
        while key := (yield from self._accept(_GEMMA_KEY)):
            name = key[1] or (key[2] or "").strip()
            if not (
                accepts_text(properties_of(root).get(name), root) and (yield from self._accept(_GEMMA_QUOTE))
            ):
                self._json_argument(call, name, (yield from self._gemma_value(0)))
            elif (
                text := (yield from self._read_text_argument(call, name, 0, self._gemma_string()))
            ) is not None:
                self._json_argument(call, name, text)
        if not ((yield from self._accept(_JSON_CLOSE)) or (yield from self._accept(_GEMMA_MISSING_BRACE))):
            raise _MalformedError
        self._end(call)
        yield from self._skip_leftovers(_GEMMA_LEFTOVER)

    def _gemma_string(self) -> Iterator[str | None]:
        while not (yield from self._accept(_GEMMA_QUOTE)):
            if (yield from self._peek()) in (_END, _CUT):
                raise _MalformedError
            yield self._take(self._at + 1) + self._run(_TEXT)

    def _gemma_value(self, depth: int) -> Reading[Any]:
        first = yield from self._peek()
        if (yield from self._accept(_GEMMA_QUOTE)) or first == '"':
            return (yield from _joined(self._json_string() if first == '"' else self._gemma_string()))
        if first not in "[{":
            if not (word := (yield from self._whole_run(_JSON_SCALAR))):
                raise _MalformedError
            return typed(word, None, None)
        self._take(self._at + 1)
        entries = []
        while depth < _DEEPEST and (
            key := (yield from self._accept(_GEMMA_KEY if first == "{" else _GEMMA_ITEM))
        ):
            entries.append((key, (yield from self._gemma_value(depth + 1))))
        if not (yield from self._accept(_JSON_CLOSE if first == "{" else _GEMMA_LIST_END)):
            raise _MalformedError
        if first == "[":
            return [value for _, value in entries]
        return {key[1] or (key[2] or "").strip(): value for key, value in entries}

    def _read_json(self, *, tagged: bool) -> Reading[None]:
        if head := (yield from self._find(_JSON_HEAD)):
            name = _decoded(head[1])
            if not (name and (tagged or name in self._use.schemas)):
                raise _MalformedError
            self._take(head.end())
            yield from self._read_json_arguments(self._begin(name))
        else:
            parsed = yield from self._json_value()
            calls = [_whole_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
            if not (tagged or all(call.name in self._use.schemas and len(parsed) > 1 for call in calls)):
                raise _MalformedError
            for whole in calls[: 1 if self._use.single else None]:
                call = self._begin(whole.name)
                for key, value in whole.arguments.items():
                    self._json_argument(call, key, value)
                self._end(call)
        yield from self._skip_leftovers(_JSON_LEFTOVER)

    def _read_json_arguments(self, call: ToolCall) -> Reading[None]:
        while key := (yield from self._accept(_JSON_KEY)):
            name = _decoded(key[1])
            if (yield from self._peek()) != '"':
                self._json_argument(call, name, (yield from self._json_value()))
                continue
            root = self._use.schemas.get(call.name)
            least = 0 if accepts_text(properties_of(root).get(name), root) else math.inf
            text = yield from self._read_text_argument(call, name, least, self._json_string())
            if text is not None:
                self._json_argument(call, name, text)
        if not (yield from self._accept(_JSON_CLOSE)):
            raise _MalformedError
        self._end(call)

    def _json_argument(self, call: ToolCall, name: str, value: object) -> None:
        root = self._use.schemas.get(call.name)
        self._argument(call, name, coerced(value, properties_of(root).get(name), root))

    def _json_string(self) -> Iterator[str | None]:
        """Line breaks may be as they are, and so may a backslash that escapes nothing."""
        self._take(self._at + 1)
        while True:
            yield self._run(_JSON_TEXT)
            if (next_ := (yield from self._peek())) in (_END, _CUT):
                raise _MalformedError
            if next_ == '"':
                self._take(self._at + 1)
                return
            if next_ == "\\":
                escape = yield from self._accept(_JSON_ESCAPE)
                yield json.loads(f'"{escape[0]}"') if escape else self._take(self._at + 1)

    def _json_value(self) -> Reading[Any]:
        """It gives up at the first character that JSON cannot have, which keeps retries linear."""
        spelt, depth = [(yield from self._whole_run(_JSON_SCALAR))], 0
        while depth or not any(spelt):
            if (next_ := (yield from self._peek())) == '"':
                spelt.append(as_json((yield from _joined(self._json_string()))))
            elif next_ in "{[" or (depth and next_ in "]}"):
                depth += 1 if next_ in "{[" else -1
                spelt.append(self._take(self._at + 1))
            else:
                raise _MalformedError
            if depth:
                spelt.append((yield from self._whole_run(_JSON_OUTSIDE)))
        return _decoded("".join(spelt))


def _joined(pieces: Iterator[str | None]) -> Reading[str]:
    read = []
    for piece in pieces:
        if piece is None:
            yield
        else:
            read.append(piece)
    return "".join(read)


def _decoded(text: str) -> Any:
    try:
        return strict_json(text)
    except ValueError:
        raise _MalformedError from None


def _whole_call(call: object) -> ToolCall:
    if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    raise _MalformedError
