"""The child process that renders a model file's Jinja template, within limits on time, memory and output.

Jinja's own sandbox keeps Python out of reach. But one filter, method or comparison can take any time or
memory, even during compilation, so the system enforces those limits.
"""

import json
import re
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hipfire_cli.system.child import Channel, answer_within
from hipfire_cli.text.messages import TOKEN_MARK

_GUARD = "\udc01"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("role", "content", "name", "id", "type", "function", "tool_calls", "arguments", "parameters")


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
def _compile(source: str, markup: str | None) -> Template:
    """Compiles in the dialect that transformers gives chat templates, with its own strings marked."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": time.strftime}
    tree = environment.parse(source)
    if markup:
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = re.sub(markup, rf"{TOKEN_MARK}\g<0>", constant.value)
        for text in tree.find_all(nodes.TemplateData):
            text.data = re.sub(markup, rf"{TOKEN_MARK}\g<0>", text.data)
    return environment.from_string(tree)


def _render(template: Template, variables: Any, max_length: int) -> str:
    pieces, length = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        if (length := length + len(piece)) > max_length:
            raise ValueError(f"it builds more than {max_length:,} characters")
    return "".join(pieces)


def _with_built_tokens(text: str, render: Callable[[Any], str], variables: Any, markup: str) -> str:
    """Marks the tokens that the template built from pieces, as in `'<|' + role + '|>'`.

    It renders again, with a guard wherever a caller's text could be part of one. Those left whole are real.
    """
    any_markup = re.compile(f"{TOKEN_MARK}?(?:{markup})")
    loose = {spelling for spelling in any_markup.findall(text) if spelling[0] != TOKEN_MARK and spelling[1:]}
    if not loose:
        return text
    ends = re.escape("".join({spelling[at] for spelling in loose for at in (0, -1)}))
    edges = re.compile(f"({TOKEN_MARK}(?:{markup}))|[{ends}]")
    spelt = "\0".join(loose).lower()

    def guarded(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key if key in _KEYS else guarded(key): each
                if key == "role" and each in _ROLES
                else guarded(each)
                for key, each in value.items()
            }
        if not isinstance(value, str):
            return list(map(guarded, value)) if isinstance(value, list) else value
        if (core := value.strip()) and core.lower() in spelt:
            value = value.replace(core, _GUARD + core + _GUARD)
        return edges.sub(lambda edge: edge[1] or _GUARD + edge[0] + _GUARD, value)

    try:
        again = render({name: guarded(value) for name, value in variables.items()})
    except Exception:  # The guards changed its course, so all of them stay text.
        return text
    if again.replace(_GUARD, "") != text:
        return text
    return any_markup.sub(lambda found: TOKEN_MARK * (found[0] in loose) + found[0], again).replace(
        _GUARD, ""
    )


def _answer(request: str, max_length: int) -> tuple[str, str]:
    """The outcome, and the text or the message."""
    try:
        source, markup, variables = json.loads(request)
        render = partial(_render, _compile(source, markup), max_length=2 * max_length)
        text = render(variables, max_length=max_length)
        return "text", _with_built_tokens(text, render, variables, markup) if markup else text
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        outcome = "refusal" if isinstance(error, _RefusalError) else "fault"
        return outcome, str(error)[:max_length] or type(error).__name__


def serve(channel: Channel, max_bytes: int, seconds: float, max_length: int) -> None:
    answer_within(channel, partial(_answer, max_length=max_length), max_bytes, seconds)
