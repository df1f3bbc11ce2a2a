"""Finds the tool calls in a reply as it streams. A chat format reads each one, with the steps given here."""

import json
import math
import re
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import regex

from hipfire_cli.text.reply import TokenLogprob
from hipfire_cli.text.schemas import Parameters
from hipfire_cli.text.tool_values import (
    accepts_text,
    as_json,
    coerced,
    strict_json,
)

T = TypeVar("T")
Reading = Generator[None, None, T]  # It yields whenever it needs more text.

_UNDECLARED = Parameters({})


@dataclass(frozen=True)
class ToolUse:
    """How a reply may call tools. `tools` has each one's parameters, by its name."""

    tools: Mapping[str, Parameters]
    strict: frozenset[str] = frozenset()
    required: bool = False
    only: str | None = None  # the tool that must be called
    single: bool = False  # the reply ends with its first call
    constrained: bool = False  # a grammar enforces the calls

    @property
    def callable(self) -> Mapping[str, Parameters]:
        return {self.only: self.tools[self.only]} if self.only else self.tools

    def parameters(self, tool: str) -> Parameters:
        return self.tools.get(tool) or _UNDECLARED


@dataclass(frozen=True, kw_only=True)
class CallPart:
    """A part of a streamed call, with the `logprobs` of the tokens since the part before, as a piece has."""

    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class CallStart(CallPart):
    name: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class Arguments(CallPart):
    """The next part of the open call's arguments, as JSON."""

    text: str


@dataclass(frozen=True)
class ToolCall(CallPart):
    """Ends the open call."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Abandoned:
    """The open call was cut short, or is malformed. Its arguments stay unfinished; this was its text."""

    text: str


Part = str | CallStart | Arguments | ToolCall | Abandoned

# Each ends the text, and can be in none: they are halves of surrogate pairs.
END, CUT = "\ud800", "\ud801"
GAP = r"\s{0,64}"  # Bounded, since an undecided match is tried again with each piece.
_STRING = rf'"(?:[^"\\{END}{CUT}]|\\.){{0,256}}"'

_FENCE = regex.compile(r"[ \t]{0,8}```")
SPACE = re.compile(r"\s*")

_JSON_HEAD = regex.compile(
    rf'\{{{GAP}(?:"type"{GAP}:{GAP}"function"{GAP},{GAP})?"name"{GAP}:{GAP}({_STRING}){GAP},{GAP}'
    rf'"(?:arguments|parameters)"{GAP}:{GAP}\{{(?={GAP}["}}])'
)
_JSON_KEY = regex.compile(rf"{GAP},?{GAP}({_STRING}){GAP}:{GAP}(?=\S)")
JSON_CLOSE = regex.compile(rf"{GAP},?{GAP}\}}")
_JSON_OUTSIDE = re.compile(r"[\w\s+\-.,:]*")
JSON_SCALAR = re.compile(r"[\w+\-.]*")
_QUOTED_TEXT = {quote: re.compile(rf"[^{quote}\\{END}{CUT}]*") for quote in "\"'"}
_PYTHON_QUOTE = regex.compile(r"\\'")
_LIST_START = regex.compile(rf"\[{GAP}")
_AFTER_AN_ITEM = regex.compile(rf'\}}|,{GAP}"id"{GAP}:{GAP}{_STRING}|,(?={GAP}[{{\]])')
_AFTER_A_LIST = regex.compile(r"\]|</tool_call>|<\|/tool_call\|>")
_JSON_ESCAPE = regex.compile(
    r'\\(?:u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2}|u(?![dD][89a-fA-F])\p{AHex}{4}|["\\/bfnrt])'
)


class Malformed(Exception):
    """The text is not a call, or no longer a sound one."""


class CallParser:
    """Splits an answer into text and calls: `push` it, then `finish`. Where it was cut never matters.

    `read_call` is tried at each of the characters `starts`. A call starts once its name is certain. Until
    then, whatever turns out to be none is given as text. The white space around calls is dropped.
    """

    def __init__(self, use: ToolUse, starts: str, read_call: Callable[..., Reading[None]]) -> None:
        self.use, self._starts, self._read_call = use, starts, read_call
        self._plain = re.compile(rf"[^{re.escape(starts)}\n{END}{CUT}]*")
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
        return self.push(CUT if cut_short else END)

    def take(self, end: int | None = None) -> str:
        """Moves on to the `end` of a match, or by one character. Returns what it passed."""
        end = self._at + 1 if end is None else end
        self._taken.append(text := self._text[self._at : end])
        self._at, self._position = end, self._position + len(text)
        return text

    def peek(self) -> Reading[str]:
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def find(self, pattern: "regex.Pattern[str]") -> "Reading[regex.Match[str] | None]":
        """Matches here without moving on, once there is enough text to tell."""
        while (match := pattern.match(self._text, self._at, partial=True)) and match.partial:
            if self._text.endswith((END, CUT)):
                return None
            yield
        return match

    def accept(self, pattern: "regex.Pattern[str]") -> "Reading[regex.Match[str] | None]":
        if match := (yield from self.find(pattern)):
            self.take(match.end())
        return match

    def run(self, pattern: re.Pattern[str]) -> str:
        """Takes as much as has come of a pattern that may match nothing."""
        match = pattern.match(self._text, self._at)
        return self.take(match.end() if match else self._at)

    def whole_run(self, pattern: re.Pattern[str]) -> Reading[str]:
        runs = [self.run(pattern)]
        while self._at == len(self._text):
            yield
            runs.append(self.run(pattern))
        return "".join(runs)

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            said = "".join([*self._space, words])
            self._parts.append(said.lstrip() if self._after_call else said)
            self._space, self._after_call = [], False
            self.text_length = self._position - (len(text) - len(words))
        self._space.append(text[len(words) :])

    def _read_answer(self) -> Reading[None]:
        fenced, line_start = False, True
        while not (self.use.single and self.calls):
            self._say((yield from self.whole_run(SPACE)) if self._after_call or not self._position else "")
            if line_start and (yield from self.find(_FENCE)):
                fenced = not fenced
            self._taken = []
            if (next_ := (yield from self.peek())) in (END, CUT):
                break
            alone = not fenced and (line_start or self._after_call)
            if next_ in self._starts and (yield from self._try_call(alone)):
                continue
            self._say(said := self.take() + ("" if next_ == "\n" else self.run(self._plain)))
            line_start = said == "\n"
        if not (self._after_call or (self.use.single and self.calls)) and any(self._space):
            self._parts.append("".join(self._space))
        while True:
            self._at = len(self._text)
            yield

    def _try_call(self, alone: bool) -> Reading[bool]:
        """Reads the call that starts here. If none does, it returns False and has read nothing."""
        try:
            yield from self._read_call(self, alone=alone)
        except Malformed:
            taken = "".join(self._taken)
            if not self._call:
                if taken:
                    self._text, self._at = taken + self._text[self._at :], 0
                self._taken, self._position = [], self._position - len(taken)
                return False
            self._parts.append(Abandoned("".join([*self._space * (not self._after_call), taken])))
            self._call, self._space, self._after_call, self.text_length = None, [], False, self._position
        return True

    def skip_leftovers(self, pattern: "regex.Pattern[str]") -> Reading[None]:
        self._space = []
        while (yield from self.whole_run(SPACE)) or (yield from self.accept(pattern)):
            self._taken = []

    def begin(self, name: str) -> ToolCall:
        self._call = ToolCall(name, {})
        self._parts += CallStart(name), Arguments("{")
        return self._call

    def _key(self, call: ToolCall, name: str) -> None:
        self._parts.append(Arguments(f"{', ' * bool(call.arguments)}{as_json(name)}: "))

    def schema_of(self, call: ToolCall, name: str) -> tuple[object, object]:
        """An argument's schema, and the one that its references start at."""
        parameters = self.use.parameters(call.name)
        return parameters.schema_of(name, call.arguments), parameters.root

    def argument(self, call: ToolCall, name: str, value: object) -> None:
        """Adds an argument, unless it is blank and cannot be a string."""
        if isinstance(value, str) and not (value.strip() or accepts_text(*self.schema_of(call, name))):
            return
        if name not in call.arguments:
            self._key(call, name)
            self._parts.append(Arguments(as_json(value)))
        elif call.arguments[name] != value:
            raise Malformed
        call.arguments[name] = value

    def end(self, call: ToolCall) -> None:
        self._parts += Arguments("}"), call
        self._call, self._after_call, self.calls, self._taken = None, True, self.calls + 1, []

    def read_text_argument(
        self, call: ToolCall, name: str, least: float, pieces: Iterator[str | None]
    ) -> Reading[str | None]:
        """Streams a value once it has `least` characters, and so must be a string. Else it is returned."""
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

    def read_json(self, *, tagged: bool) -> Reading[None]:
        """Reads {"name": ..., "arguments": ...}, or a list of them. Unless `tagged`, the tool must exist."""
        if head := (yield from self.find(_JSON_HEAD)):
            name = _decoded(head[1])
            if not (name and (tagged or name in self.use.tools)):
                raise Malformed
            self.take(head.end())
            yield from self.read_json_arguments(self.begin(name))
        else:
            parsed = yield from self.json_value()
            calls = [_whole_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
            if not calls or not (
                tagged or all(call.name in self.use.tools and len(parsed) > 1 for call in calls)
            ):
                raise Malformed
            for whole in calls[: 1 if self.use.single else None]:
                call = self.begin(whole.name)
                for key, value in whole.arguments.items():
                    self.json_argument(call, key, value)
                self.end(call)

    def read_json_arguments(self, call: ToolCall) -> Reading[None]:
        while key := (yield from self.accept(_JSON_KEY)):
            name = _decoded(key[1])
            if (yield from self.peek()) == '"':
                yield from self.read_string_argument(call, name, self.json_string())
            else:
                self.json_argument(call, name, (yield from self.json_value()))
        if not (yield from self.accept(JSON_CLOSE)):
            raise Malformed
        self.end(call)

    def read_json_list(self) -> Reading[None]:
        """Reads the list of calls after a tag, one by one. Its brackets may be missing."""
        yield from self.accept(_LIST_START)
        while True:
            yield from self.read_json(tagged=True)
            yield from self.skip_leftovers(_AFTER_AN_ITEM)
            if self.use.single or (yield from self.peek()) != "{":
                break
        yield from self.skip_leftovers(_AFTER_A_LIST)

    def read_string_argument(self, call: ToolCall, name: str, pieces: Iterator[str | None]) -> Reading[None]:
        least = 0 if accepts_text(*self.schema_of(call, name)) else math.inf
        if (text := (yield from self.read_text_argument(call, name, least, pieces))) is not None:
            self.json_argument(call, name, text)

    def json_argument(self, call: ToolCall, name: str, value: object) -> None:
        self.argument(call, name, coerced(value, *self.schema_of(call, name)))

    def json_string(self) -> Iterator[str | None]:
        """Reads a string in either quotes. It may hold line breaks, and a backslash that escapes nothing."""
        quote = self.take()
        while True:
            yield self.run(_QUOTED_TEXT[quote])
            if (next_ := (yield from self.peek())) in (END, CUT):
                raise Malformed
            if next_ == quote:
                self.take()
                return
            if next_ == "\\" and quote == "'" and (yield from self.accept(_PYTHON_QUOTE)):
                yield quote
            elif next_ == "\\":
                escape = yield from self.accept(_JSON_ESCAPE)
                yield json.loads(f'"{escape[0]}"') if escape else self.take()

    def json_value(self) -> Reading[Any]:
        """Reads any value. It gives up at the first character that cannot be, which keeps retries linear."""
        spelt, depth = [(yield from self.whole_run(JSON_SCALAR))], 0
        while depth or not any(spelt):
            if (next_ := (yield from self.peek())) == '"':
                spelt.append(as_json((yield from joined(self.json_string()))))
            elif next_ in "{[" or (depth and next_ in "]}"):
                depth += 1 if next_ in "{[" else -1
                spelt.append(self.take())
            else:
                raise Malformed
            if depth:
                spelt.append((yield from self.whole_run(_JSON_OUTSIDE)))
        return _decoded("".join(spelt))


def joined(pieces: Iterator[str | None]) -> Reading[str]:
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
        raise Malformed from None


def _whole_call(call: object) -> ToolCall:
    if isinstance(call, dict) and isinstance(name := call.get("name"), str) and name:
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return ToolCall(name, arguments)
    raise Malformed
