"""Run a template that came in a model file: no access to Python, and limits on time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0
MAX_LENGTH = 1 << 26
_MAX_INTEGER_BITS = 1 << 12
_DEADLINE = "the deadline"  # not an identifier, so a template cannot assign it


class Refusal(TemplateError):
    """The template called `raise_exception`: it does not accept these messages or options."""


@lru_cache(maxsize=4)
def compile_template(source: str) -> Template:
    """Use the dialect that transformers gives chat templates."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters |= {"tojson": _to_json, "timed": _timed, "bounded": _bounded}
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": time.strftime}
    tree = _AddLimits().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def render(template: Template, variables: Mapping[str, object]) -> str:
    pieces, length = [], 0
    for piece in template.generate({**variables, _DEADLINE: time.monotonic() + MAX_SECONDS}):
        pieces.append(piece)
        length += len(piece)
        _check_length(length)
    return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise SecurityError("it computes too large a number")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    _check_length(len(sequence) * count)
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)
        return _bounded(super().call(context, function, *args, **kwargs))


class _AddLimits(NodeTransformer):
    """The sandbox has no hook for loops or for `~`, so pass both through a filter."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "bounded", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training; its body renders as it is."""

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@pass_context
def _timed(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _check_time(context)
        yield item


def _bounded(value: object) -> object:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_time(context: Context) -> None:
    if time.monotonic() > context[_DEADLINE]:
        raise SecurityError(f"it ran for more than {MAX_SECONDS:g} s")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise SecurityError(f"it builds more than {MAX_LENGTH:,} characters")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(str(message))
