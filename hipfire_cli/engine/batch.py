"""Many requests on one load: JSON Lines in, and a result or an error for each."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from hipfire_cli.engine.generation import Generation, Result
from hipfire_cli.engine.options import Options, override
from hipfire_cli.errors import HipfireError, ModelError, UsageError
from hipfire_cli.text.messages import Message, checked_messages
from hipfire_cli.text.prompt_file import check_decoded

_EXAMPLE = 'Each line is one object, such as {"prompt": "Hello"}.'


@dataclass(frozen=True)
class Outcome:
    """`line` counts from 1, blank lines included. `id` is the line's own, if it has one that can be read."""

    id: object
    line: int
    result: Result | HipfireError

    def as_json(self) -> dict[str, Any]:
        heading = {"id": self.id, "line": self.line}
        if isinstance(self.result, Result):
            return heading | asdict(self.result)
        return heading | {"error": {"code": self.result.code, "message": str(self.result)}}


def run_batch(
    generate: Callable[[str | list[Message], Options], Generation], lines: Iterable[str], defaults: Options
) -> Iterator[Outcome]:
    """`generate` is an engine's. A line is read only once the last is answered; a failing device ends all."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        identifier = None
        try:
            request = _parse(line)
            identifier = request.pop("id", None)
            check_decoded(line)
            yield Outcome(identifier, number, generate(*_request(request, defaults)).result())
        except (UsageError, ModelError) as error:
            yield Outcome(identifier, number, error)


def _parse(line: str) -> dict[str, Any]:
    try:
        request = json.loads(line.rstrip())
        if not isinstance(request, dict):
            raise UsageError(f"The line is not a JSON object. {_EXAMPLE}")
        json.dumps(request.get("id"), allow_nan=False)
    except json.JSONDecodeError as error:
        check_decoded(line)
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UsageError(f"The line is not JSON: {fault}. {_EXAMPLE}") from None
    except ValueError:
        raise UsageError("The line's id is NaN, or one of its numbers is too large.") from None
    except RecursionError:
        raise UsageError("The line is nested too deeply.") from None
    return request


def _request(request: dict[str, Any], defaults: Options) -> tuple[str | list[Message], Options]:
    prompt, messages = request.pop("prompt", None), request.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise UsageError(f'The line needs "prompt" or "messages", and not both. {_EXAMPLE}')
    if messages is None:
        if not (isinstance(prompt, str) and prompt.strip()):
            raise UsageError('"prompt" must be a string that is not blank.')
        return prompt, override(defaults, request)
    checked = checked_messages(messages)
    if any(message["role"] == "system" for message in checked):
        defaults = replace(defaults, system=None)
    return checked, override(defaults, request)
