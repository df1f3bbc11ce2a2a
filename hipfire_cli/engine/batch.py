"""Many requests on one load: JSON Lines or an array in, and a result or an error for each."""

import json
import os
import queue
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from hipfire_cli.engine.generation import Generation, Result
from hipfire_cli.errors import HipfireError, ModelError, UsageError
from hipfire_cli.fields import TEXT
from hipfire_cli.reporter import once
from hipfire_cli.request.chat_request import FIELDS, Content, parse_request
from hipfire_cli.request.options import CONSTRAINTS, DECLARED, NAMES, Options
from hipfire_cli.text.messages import checked_messages, from_openai, has_pictures
from hipfire_cli.text.prompt_file import MAX_BYTES, too_large

Entry = tuple[int, object]  # a line's number, and its JSON value or the error in its place

_EXAMPLE = 'Each line is one object, such as {"prompt": "Hello"}.'
_RAW_BY_URL = {"/v1/chat/completions": False, "/v1/completions": True}
_URL = re.compile(r"data:|https?://", re.IGNORECASE)
_MOST_HELD = 64  # answers, for each that may run, that wait behind a long one


@dataclass(frozen=True)
class Outcome:
    """What became of a line or an array's item, counted from 1. `names` is its `id` and any `custom_id`."""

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

    def submit(self, prompt: Content, options: Options) -> Generation: ...

    def step(self) -> object: ...


def run_batch(
    engine: BatchEngine,
    lines: Iterable[str | UsageError],
    defaults: Options,
    note: Callable[[str], None],
    parallel: int = 1,
) -> Iterator[Outcome]:
    """Answers the lines, in their order. None waits for a later line, and a failing device ends all."""
    entries = _Lookahead(_entries(lines), parallel if parallel > 1 else 0)
    begun: deque[_Begun] = deque()
    note_once = once(note)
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
) -> Iterator[tuple[int, Content, Options]]:
    """Each line's number, prompt and options. The first bad line is an error."""
    note_once = once(note)
    for number, entry in _entries(lines):
        try:
            yield number, *_checked(entry, {}, defaults, note_once)
        except UsageError as error:
            raise UsageError(f"Line {number}: {error}") from error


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
    engine: BatchEngine, number: int, entry: object, defaults: Options, note: Callable[[str], None]
) -> _Begun:
    names: dict[str, object] = {"id": None}
    try:
        return _Begun(names, number, engine.submit(*_checked(entry, names, defaults, note)))
    except (UsageError, ModelError) as error:
        return _Begun(names, number, error)


def _checked(
    entry: object, names: dict[str, object], defaults: Options, note: Callable[[str], None]
) -> tuple[Content, Options]:
    """The line's prompt and options. Its id goes into `names` first, for an error to carry."""
    if isinstance(entry, UsageError):
        raise entry
    if not isinstance(entry, dict):
        raise UsageError(f"The line is not a JSON object. {_EXAMPLE}")
    names |= _take_names(entry)
    for fields in entry, entry.get("body"):
        _locate_parts(fields.get("messages") if isinstance(fields, dict) else None)
    sent = _flattened(entry)
    if (sent.get("prompt") is None) == (sent.get("messages") is None):
        raise UsageError(f'The line needs "prompt" or "messages", and not both. {_EXAMPLE}')
    if isinstance(sent.get("prompt"), str) and not sent["prompt"].strip():
        raise UsageError('"prompt" must be a string that is not blank.')
    columns = [key for key, value in sent.items() if _is_column(key, value)]
    fields = {key: _typed(key, sent[key]) for key in sent if key not in columns}
    if isinstance(fields.get("images"), list):
        fields["images"] = [*defaults.images, *map(_located, fields["images"])]
    request = parse_request(fields, defaults)
    for key in *request.ignored, *columns:
        if key != "stream":
            note(f"The batch has the key {key!r:.60}, which is not a line's setting and is ignored.")
    return request.content, request.options


def _locate_parts(messages: object) -> None:
    """Turns the file names in these messages' image parts into paths."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image"):
                key = "image" if part["type"] == "image" else "image_url"
                holder, key = (part[key], "url") if isinstance(part.get(key), dict) else (part, key)
                if key in holder:
                    holder[key] = _located(holder[key])


def _located(picture: object) -> object:
    """A file's name as its path, which is absolute since a resident model works in another folder."""
    if not isinstance(picture, str) or _URL.match(picture):
        return picture
    if not picture or "\0" in picture:
        raise UsageError(f"The picture {picture!r:.60} is neither a file's name nor a data: URL.")
    return Path(os.path.expanduser(picture)).absolute()  # noqa: PTH111 - Path.expanduser raises on an unknown user


def _is_column(key: str, value: object) -> bool:
    """Whether it is a data set's own column, whose name a request has for something else."""
    shared_name = key in ("thinking", "reasoning", "options", "format")
    return shared_name and not (isinstance(value, dict) or (key, value) == ("format", "json"))


def _typed(key: str, value: object) -> object:
    """A cell's value, where a table that was saved as JSON has numbers, switches and lists as text."""
    if not (isinstance(value, str) and key in FIELDS):
        return value
    if key in NAMES and (NAMES[key] in ("stop", "spec", *CONSTRAINTS) or DECLARED[NAMES[key]].rule is TEXT):
        return value
    for spelling in value, value.lower():
        with suppress(ValueError, RecursionError):
            return json.loads(spelling) if value.strip() else None
    return value


def _entries(lines: Iterable[str | UsageError]) -> Iterator[Entry]:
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


def _document(number: int, first: str, rest: Iterable[str | UsageError]) -> Iterator[Entry]:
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
    if "messages" in request:  # A training folder knows its prompts in this form.
        messages = request["messages"] = checked_messages(request["messages"])
        if not any(has_pictures(message["content"]) for message in messages):
            request["messages"] = from_openai(messages)
    return {"raw": _RAW_BY_URL[url], **entry, **request}


class _Lookahead:
    """Entries that a thread reads up to `depth` ahead. With 0 there is no thread, and none is `ready`."""

    def __init__(self, items: Iterator[Entry], depth: int) -> None:
        self._items, self._depth = items, depth
        self._arrived: queue.Queue[Entry] = queue.Queue(depth)
        self._ready = threading.Semaphore(0)
        self._end: BaseException | None = None
        if depth:
            threading.Thread(target=self._read, daemon=True).start()

    def ready(self) -> bool:
        """Whether an entry has arrived. The end, or an error, is met only by waiting."""
        return not self._arrived.empty()

    def __iter__(self) -> Iterator[Entry]:
        return self

    def __next__(self) -> Entry:
        if not self._depth:
            return next(self._items)
        while not self._ready.acquire(timeout=0.25):  # On Windows, Ctrl-C does not end a wait.
            pass
        if self._end and not self.ready():
            self._ready.release()
            raise self._end
        return self._arrived.get()

    def _read(self) -> None:
        try:
            while True:
                self._arrived.put(next(self._items))
                self._ready.release()
        except Exception as end:
            self._end = end
            self._ready.release()
