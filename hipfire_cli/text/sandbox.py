"""The child process that renders a model file's Jinja template, within limits on time, memory and output.

Jinja's own sandbox keeps Python out of reach. But one filter, method or comparison can take any time or
memory, even during compilation, so the system enforces those limits.
"""

import json
import re
import time
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hipfire_cli.system.child import Channel, limit_memory, limit_time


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
    """The `tojson` filter. Jinja's own sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


@cache
def _compile(source: str, marks: tuple[tuple[str, str], ...]) -> Template:
    """Compiles in the dialect that transformers gives chat templates, with its own strings marked."""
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


def serve(channel: Channel, max_bytes: int, seconds: float, max_length: int) -> None:
    limit_memory(max_bytes)
    while True:
        request = channel.receive()
        limit_time(seconds)
        try:
            source, marks, variables = json.loads(request)
            channel.send(_answer(source, marks, variables, max_length))
        except MemoryError:
            channel.send(("fault", f"it needs more than {max_bytes >> 20:,} MiB of memory"))
