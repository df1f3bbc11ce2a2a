"""The sandbox's subprocess, which renders templates: a line of JSON in, a line of JSON out.

It runs as a script, and imports nothing of hipfire's, so that it starts quickly.
"""

import json
import re
import resource
import signal
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _RefusalError(Exception):
    pass


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training; its body renders as it is."""

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


@cache
def _compile(source: str, marks: tuple[tuple[str, str], ...]) -> Template:
    """Use the dialect that transformers gives chat templates, and mark the template's own strings."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": time.strftime}
    tree = environment.parse(source)
    for pattern, mark in marks:
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = re.sub(pattern, rf"{mark}\g<0>", constant.value)
        for text in tree.find_all(nodes.TemplateData):
            text.data = re.sub(pattern, rf"{mark}\g<0>", text.data)
    return environment.from_string(tree)


def _answer(
    source: str, marks: list[list[str]], variables: dict[str, object], max_length: int
) -> tuple[str, str]:
    """The outcome, and the text or the message."""
    try:
        pieces, length = [], 0
        for piece in _compile(source, tuple(map(tuple, marks))).generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > max_length:
                return "fault", f"it builds more than {max_length:,} characters"
        return "text", "".join(pieces)
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        outcome = "refusal" if isinstance(error, _RefusalError) else "fault"
        return outcome, str(error)[:max_length] or type(error).__name__


def _serve(max_bytes: int, seconds: float, max_length: int) -> None:
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    # The timer's signal ends the process even inside a native call, unless the parent had it set aside.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            source, marks, variables = json.loads(line)
            answer = json.dumps(_answer(source, marks, variables, max_length))
        except MemoryError:
            answer = json.dumps(("fault", f"it needs more than {max_bytes >> 20:,} MiB of memory"))
        print(answer, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
