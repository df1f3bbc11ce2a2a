"""Makes the flags that commands share from the declarations of `LoadConfig` and `Options`, and reads them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hipfire_cli.cli.prompt_input import STDIN, read_text
from hipfire_cli.cli.terminal import Terminal
from hipfire_cli.errors import UsageError
from hipfire_cli.fields import SWITCH, Declaration, declarations
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.options import DECLARED, FLAGS, OUTPUT, Options, override
from hipfire_cli.settings import Settings
from hipfire_cli.system.console import QUOTING_ADVICE

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine
    from hipfire_cli.resident.client import ResidentEngine

F = TypeVar("F", bound=Callable[..., Any])

_SETTINGS = declarations(Settings)
_SHARED = {name: each for name, each in (_SETTINGS | DECLARED).items() if each.help}
_REPEATABLE = ("stop", "logit_bias")

REPLY = tuple(name for name in FLAGS if name != "raw")


class Flag(click.Option):
    """An option that `--help` shows under a `section`, and whose `choices` Tab offers."""

    def __init__(
        self, *arguments: Any, section: str = "Options", choices: Iterable[str] = (), **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section
        self.choices = tuple(self.type.choices if isinstance(self.type, click.Choice) else choices)


def flag(names: str, help: str, section: str = "Options", **keywords: Any) -> Callable[[F], F]:
    """Adds a flag of a command's own. One with no `type` is a switch."""
    switch = {} if "type" in keywords else {"is_flag": True}
    return click.option(*names.split(), cls=Flag, help=help, section=section, **switch | keywords)


def shared(*wanted: str, but: Iterable[str] = ()) -> Callable[[F], F]:
    """Adds the declared flags that have these names or sections. Their values come as keywords."""
    names = [name for each in wanted for name, one in _SHARED.items() if each in (name, one.section)]

    def add(command: F) -> F:
        for name in (name for name in reversed(names) if name not in but):
            command = _declared(name, _SHARED[name])(command)
        return command

    return add


def _declared(name: str, declaration: Declaration) -> Callable[[F], F]:
    rule, usual = declaration.rule, declaration.default
    names = f"{declaration.flags or '--' + name.replace('_', '-')} {name}"
    if rule is SWITCH:
        return flag(names, declaration.help, declaration.section, default=None)
    help = declaration.help + f" Default: {usual}." * bool(usual)
    return flag(
        names,
        help,
        declaration.section,
        type=str,
        metavar=rule.metavar,
        choices=rule.choices,
        multiple=name in _REPEATABLE,
    )


as_json = flag("--json as_json", "Print one line of JSON.", OUTPUT)
quiet = flag("-q --quiet", "Hide reasoning, progress and statistics.", OUTPUT)
plot = flag("--plot", "Also draw the chart to this .svg file.", OUTPUT, type=Path)


def _values(given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    found = {name: given[name] for name in names if given.get(name) not in (None, ())}
    return {
        name: _SHARED[name].rule.read(value) if isinstance(value, str) else value
        for name, value in found.items()
    }


def settings(given: Mapping[str, Any], terminal: Terminal) -> Settings:
    """The environment, under the load flags among a command's keywords. `--mtp-k` is a request's."""
    own = _values(given, (name for name in _SETTINGS if name in _SHARED and name != "mtp_k"))
    return Settings.from_environment(note=terminal.warn).with_flags(**own)


def options(given: Mapping[str, Any]) -> Options:
    """The request's flags among a command's keywords."""
    values = _values(given, FLAGS)
    for name, like_text in ("json_schema", r"\s*(\{|true|false)"), ("grammar", r"(?s).*(::=|start\s*:)"):
        if name in values:
            values[name] = _text_or_file(f"--{name.replace('_', '-')}", values[name], like_text)
    if "logit_bias" in values:
        values["logit_bias"] = dict(map(_bias, values["logit_bias"]))
    return override(Options(), values)


def _text_or_file(flag: str, given: str, like_text: str) -> str:
    if re.match(like_text, given) and not os.path.lexists(given):
        if QUOTING_ADVICE and re.match(r"\s*\{\s*[^\s\"}]", given):
            raise UsageError(f"{flag} is not JSON. {QUOTING_ADVICE}")
        return given
    if not os.path.lexists(path := os.path.expanduser(given)) and given != str(STDIN):  # noqa: PTH111
        raise UsageError(f"{flag} {given!r:.60} is neither a file nor the text of one.")
    return read_text(Path(path), warn=Terminal().warn)


def _bias(text: str) -> tuple[str, float]:
    """Reads ID=N, or llama.cpp's ID+N, ID-N and ID-inf."""
    if not (match := re.fullmatch(r"(\d+)(?:=|(?=[+-]))([+-]?(?:\d+\.?\d*|\.\d+)|-inf)", text.strip())):
        raise UsageError(f"--logit-bias takes a token id and a number, as in 15043=-5, not {text!r:.40}.")
    return match[1], -100.0 if match[2] == "-inf" else float(match[2])


def open_engine(settings: Settings, terminal: Terminal) -> "Engine":
    """Loads the model in this process. Idle resident models give way if memory is short."""
    from hipfire_cli.engine import Engine
    from hipfire_cli.resident.registry import IDLE_RESIDENTS

    engine = Engine(
        settings=settings, note=terminal.warn, progress=terminal.progress, neighbours=IDLE_RESIDENTS
    )
    terminal.inform(f"{engine.model} on {engine.device}")
    return engine


def attach_or_open(settings: Settings, terminal: Terminal) -> "Engine | ResidentEngine":
    """The resident model, if there is one or the settings ask for one."""
    from hipfire_cli.resident.client import attach

    reporter = Reporter(terminal.warn, terminal.progress)
    if settings.keep_alive == 0 or not (engine := attach(replace(settings, api_key=None), reporter)):
        return open_engine(settings, terminal)
    terminal.inform(f"{engine.model} on {engine.device}")
    return engine
