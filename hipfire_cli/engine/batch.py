"""Many requests on one load: JSON Lines or an array in, and a result or an error for each."""

import difflib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

from hipfire_cli.engine.generation import Generation, Result
from hipfire_cli.engine.lookahead import Lookahead
from hipfire_cli.engine.options import (
    CONSTRAINTS,
    NAMES,
    OTHER_NAMES,
    UNSUPPORTED,
    Options,
    first_unsupported,
    override,
)
from hipfire_cli.engine.other_apis import FIELDS, translated
from hipfire_cli.errors import HipfireError, ModelError, UsageError
from hipfire_cli.text.messages import Message, checked_messages, from_openai
from hipfire_cli.text.prompt_file import MAX_BYTES, too_large

_EXAMPLE = 'Each line is one object, such as {"prompt": "Hello"}.'
_RAW_BY_URL = {"/v1/chat/completions": False, "/v1/completions": True}
_SERVER_ONLY = ("tools", "chat_template_kwargs", "reuse_prefix", "cache_prompt")
_SERVER_OBJECTS = ("thinking", "reasoning")  # as text or a list, each is a data set's column
_TEXT_OPTIONS = (
    "system",
    "reasoning_effort",
    "stop",
    "spec",
    *CONSTRAINTS,
    "guided_json",
    "guided_regex",
    "guided_grammar",
    "ebnf",
)
_NEAR_MISS = 0.82  # difflib's ratio: `topk` is 0.89 of top_k, and `step` 0.75 of stop
_MOST_NOTES = 32
_MOST_HELD = 64  # answers, for each that may run, that wait behind a long one


@dataclass(frozen=True)
class Outcome:
    """`line` counts lines, or an array's items, from 1. `names` is the line's `id` and any `custom_id`."""

    names: dict[str, object]
    line: int
    result: Result | HipfireError

    def as_json(self) -> dict[str, Any]:
        heading = self.names | {"line": self.line}
        if isinstance(self.result, Result):
            return heading | asdict(self.result)
        return heading | {"error": {"code": self.result.code, "message": str(self.result)}}


class BatchEngine(Protocol):
    """An `Engine`, or a resident model."""

    def submit(self, prompt: str | list[Message], options: Options) -> Generation: ...

    def step(self) -> object: ...


def run_batch(
    engine: BatchEngine,
    lines: Iterable[str | UsageError],
    defaults: Options,
    note: Callable[[str], None],
    parallel: int = 1,
) -> Iterator[Outcome]:
    """Outcomes keep the lines' order, and none waits for a later line. A failing device ends all."""
    entries = Lookahead(_entries(lines), parallel if parallel > 1 else 0)
    begun: deque[_Begun] = deque()
    note_once = _noting_once(note)
    while True:
        while begun and begun[0].done:
            yield begun.popleft().outcome()
        has_room = sum(not line.done for line in begun) < parallel and len(begun) < _MOST_HELD * parallel
        if begun and not (has_room and entries.ready()):
            with suppress(ModelError):  # Each line that was running has it too.
                engine.step()
        elif entry := next(entries, None):
            begun.append(_begin(engine, *entry, defaults, note_once))
        else:
            return


def read_requests(
    lines: Iterable[str | UsageError], defaults: Options, note: Callable[[str], None]
) -> Iterator[tuple[int, str | list[Message], Options]]:
    """Each line's number, prompt and options. The first bad line is an error."""
    note_once = _noting_once(note)
    for number, entry in _entries(lines):
        try:
            yield number, *_checked(entry, {}, defaults, note_once)
        except UsageError as error:
            raise UsageError(f"Line {number}: {error}") from error


def _noting_once(note: Callable[[str], None]) -> Callable[[str], None]:
    noted: set[str] = set()

    def note_once(key: str) -> None:
        if key not in noted and len(noted) < _MOST_NOTES:
            noted.add(key)
            note(f"The batch has the key {key!r:.60}, which is not a line's setting and is ignored.")

    return note_once


class _Begun(NamedTuple):
    names: dict[str, object]
    line: int
    work: Generation | HipfireError

    @property
    def done(self) -> bool:
        return isinstance(self.work, HipfireError) or self.work.done

    def outcome(self) -> Outcome:
        try:
            return Outcome(
                self.names,
                self.line,
                self.work if isinstance(self.work, HipfireError) else self.work.result(),
            )
        except (UsageError, ModelError) as error:
            return Outcome(self.names, self.line, error)


def _begin(
    engine: BatchEngine, number: int, entry: object, defaults: Options, ignored: Callable[[str], None]
) -> _Begun:
    names: dict[str, object] = {"id": None}
    try:
        return _Begun(names, number, engine.submit(*_checked(entry, names, defaults, ignored)))
    except (UsageError, ModelError) as error:
        return _Begun(names, number, error)


def _checked(
    entry: object, names: dict[str, object], defaults: Options, ignored: Callable[[str], None]
) -> tuple[str | list[Message], Options]:
    """The line's prompt and options. Its id goes into `names` first, for an error to carry."""
    if isinstance(entry, UsageError):
        raise entry
    if not isinstance(entry, dict):
        raise UsageError(f"The line is not a JSON object. {_EXAMPLE}")
    names |= _take_names(entry)
    prompt, options, extra = _request(_flattened(entry), defaults)
    for key in extra:
        ignored(key)
    return prompt, options


def _entries(lines: Iterable[str | UsageError]) -> Iterator[tuple[int, object]]:
    """Each JSON value with its number, or the error in its place."""
    numbered, first = enumerate(lines, 1), True
    for number, line in numbered:
        if isinstance(line, UsageError):
            yield number, line
        elif not line.strip():
            continue
        elif first and (line.lstrip().startswith("[") or line.strip() == "{"):
            yield from _document(number, line, (later for _, later in numbered))
        else:
            yield number, _parse(line)
        first = False


def _document(number: int, first: str, rest: Iterable[str | UsageError]) -> Iterator[tuple[int, object]]:
    """An array, or an object over several lines, which can be read only as a whole."""
    lines, size = [first], len(first)
    for line in rest:
        if isinstance(line, UsageError):
            raise line
        lines.append(line)
        if (size := size + len(line)) > MAX_BYTES:
            raise too_large("The batch, which is not JSON Lines and so must be read whole,")
    whole = _parse("\n" * (number - 1) + "".join(lines), "The batch")
    if isinstance(whole, UsageError) and len(lines) > 1 and not isinstance(_parse(first), UsageError):
        yield from ((at, _parse(line)) for at, line in enumerate(lines, number) if line.strip())
    else:
        yield from enumerate(whole if isinstance(whole, list) else [whole], 1)


def _parse(text: str, subject: str = "The line") -> object:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        return UsageError(f"{subject} is not JSON: {error.msg.removesuffix(' at')} at {place}. {_EXAMPLE}")
    except ValueError:
        return UsageError(f"{subject} has a number that is too large.")
    except RecursionError:
        return UsageError(f"{subject} is nested too deeply.")


def _take_names(entry: dict[str, Any]) -> dict[str, object]:
    names = {"id": entry.pop("id", entry.get("custom_id"))}
    if "custom_id" in entry:
        names["custom_id"] = entry.pop("custom_id")
    try:
        json.dumps(names, allow_nan=False)
    except (ValueError, RecursionError):
        raise UsageError("The line's id is NaN, or cannot be written as JSON again.") from None
    return names


def _flattened(entry: dict[str, Any]) -> dict[str, Any]:
    """A line of OpenAI's batch format as one of ours. Any other is left as it is."""
    if not isinstance(entry.get("body"), dict) or "prompt" in entry or "messages" in entry:
        return entry
    request, url = entry.pop("body"), str(entry.pop("url", "/v1/chat/completions"))
    entry.pop("method", None)
    if url not in _RAW_BY_URL:
        raise UsageError(f"The url {url!r:.60} is not supported, only {' and '.join(_RAW_BY_URL)}.")
    if "messages" in request:
        request["messages"] = from_openai(checked_messages(request["messages"]))
    if request.get("reasoning_effort") == "none":
        request |= {"reasoning_effort": None, "think": False}
    return {"raw": _RAW_BY_URL[url], **entry, **request}


def _request(request: dict[str, Any], defaults: Options) -> tuple[str | list[Message], Options, list[str]]:
    """The prompt, its options, and the keys that mean nothing here."""
    prompt, messages = request.pop("prompt", None), request.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise UsageError(f'The line needs "prompt" or "messages", and not both. {_EXAMPLE}')
    if messages is not None:
        prompt = checked_messages(messages)
        if any(message["role"] == "system" for message in prompt):
            defaults = replace(defaults, system=None)
    elif not (isinstance(prompt, str) and prompt.strip()):
        raise UsageError('"prompt" must be a string that is not blank.')
    if unsupported := first_unsupported(request):
        raise UsageError("{!r} is not supported, and would change the result. {}".format(*unsupported))
    known = {
        key: _typed(key, value) for key, value in request.items() if key in (*NAMES, *OTHER_NAMES, *FIELDS)
    }
    settings = {key: value for key, value in known.items() if key not in FIELDS} | translated(known)[0]
    extra = [key for key in request if key not in known and key not in UNSUPPORTED]
    for key in extra:
        _check_extra(key, request[key])
    return prompt, override(defaults, settings), extra


def _typed(key: str, value: object) -> object:
    """A table that was saved as JSON has its numbers and switches as text, and empty cells."""
    if isinstance(value, str) and OTHER_NAMES.get(key, key) not in _TEXT_OPTIONS:
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower()) if value.strip() else None
    return value


def _check_extra(key: str, value: object) -> None:
    asks = (key in _SERVER_ONLY and value) or (key in _SERVER_OBJECTS and isinstance(value, dict))
    if asks:
        raise UsageError(f"{key!r} is not a setting of a batch, and would change the result. Leave it out.")
    if nearest := difflib.get_close_matches(key[:64].lower(), [*NAMES, *OTHER_NAMES], 1, _NEAR_MISS):
        raise UsageError(f"{key!r:.60} is not a setting. Did you mean {nearest[0]}?")
