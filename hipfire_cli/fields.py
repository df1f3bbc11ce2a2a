"""Dataclass fields that are declared once, with the values that they take and their names at every door.

Flags, `--help`, environment variables, cards and JSON requests are all read through these declarations.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hipfire_cli.errors import OptionError

_BOOLEANS = {
    **dict.fromkeys(("1", "on", "true", "yes"), True),
    **dict.fromkeys(("0", "off", "false", "no"), False),
}


@dataclass(frozen=True)
class Rule:
    """The values that a field takes, which `expected` says in words.

    `normal` returns a value in its usual form, or raises ValueError, with a complaint if it has a better one.
    `parse` reads one from a flag or a variable.
    """

    expected: str
    normal: Callable[[Any], Any]
    parse: Callable[[str], Any] = str
    metavar: str = "TEXT"
    choices: tuple[str, ...] = ()

    def checked(self, name: str, value: object) -> Any:
        try:
            return self.normal(value)
        except ValueError as error:
            raise OptionError(name, str(error) or f"must be {self.expected}, not {value!r:.80}") from None

    def read(self, text: str) -> object:
        """The value that a text spells, or else the text, for `checked` to refuse."""
        with suppress(ValueError, KeyError):
            return self.parse(text)
        return text


def only(holds: Callable[[Any], object], convert: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """A rule's `normal` that takes the values of which something holds."""

    def normal(value: object) -> Any:
        if not holds(value):
            raise ValueError
        return convert(value) if convert else value

    return normal


def number(kind: type[float], low: float, high: float = math.inf, metavar: str = "") -> Rule:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    holds = only(lambda x: isinstance(x, (int, kind)) and not isinstance(x, bool) and low <= x <= high)
    return Rule(f"{noun} {bounds}", holds, kind, metavar or ("N" if kind is int else "X"))


def one_of(*choices: str) -> Rule:
    return Rule(
        f"one of {', '.join(choices)}", only(choices.__contains__), str.lower, "|".join(choices), choices
    )


def path(metavar: str) -> Rule:
    holds = only(lambda x: isinstance(x, str | Path) and x, lambda x: Path(x).expanduser().absolute())
    return Rule("a path", holds, metavar=metavar)


TEXT = Rule("a string", only(lambda x: isinstance(x, str)))
SWITCH = Rule("true or false", only(lambda x: isinstance(x, bool)), lambda text: _BOOLEANS[text.lower()])


@dataclass(frozen=True)
class Declaration:
    """A field with a `help` is a flag too, shown under `section`, and named after it or as in `flags`.

    `variable` sets it from the environment, after HIPFIRE_. `aliases` are its other names in JSON.
    """

    rule: Rule
    default: object
    section: str = ""
    help: str = ""
    flags: str = ""
    variable: str = ""
    aliases: str = ""


def declared(rule: Rule, default: object = None, section: str = "", help: str = "", **names: str) -> Any:
    """A dataclass field. It takes None only if that is its default."""
    return field(default=default, metadata={Declaration: Declaration(rule, default, section, help, **names)})


def declarations(kind: Any) -> dict[str, Declaration]:
    return {each.name: each.metadata[Declaration] for each in fields(kind) if each.metadata}


def check_fields(instance: object) -> None:
    """Puts a frozen dataclass's values in their usual forms. Raises OptionError."""
    for name, declaration in declarations(instance).items():
        if (value := getattr(instance, name)) is not declaration.default:
            object.__setattr__(instance, name, declaration.rule.checked(name, value))
