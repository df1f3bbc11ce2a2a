"""Flags that travel together. A command takes a group as one parameter, and `expanded` shows Typer each."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import OUTPUT, PROMPT, SPECULATION
from hipfire_cli.cli.terminal import Terminal
from hipfire_cli.settings import Settings, Spec

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine, Options


@dataclass(frozen=True)
class Loading:
    model: flags.Model = None
    device: flags.Device = None
    context: flags.Context = None
    threads: flags.Threads = None
    draft: flags.Draft = None

    def open(self, spec: Spec | None, settings: Settings, terminal: Terminal) -> "Engine":
        from hipfire_cli.engine import Engine

        engine = Engine(
            **asdict(self), spec=spec, settings=settings, note=terminal.warn, progress=terminal.progress
        )
        terminal.inform(f"{engine.model} on {engine.device}")
        return engine


@dataclass(frozen=True)
class Sampling:
    temperature: flags.Temperature = None
    top_k: flags.TopK = None
    top_p: flags.TopP = None
    min_p: flags.MinP = None
    seed: flags.Seed = None
    repeat_penalty: flags.RepeatPenalty = None
    presence_penalty: flags.PresencePenalty = None
    frequency_penalty: flags.FrequencyPenalty = None
    penalty_window: flags.PenaltyWindow = None

    def options(self, **more: Any) -> "Options":
        from hipfire_cli.engine import Options
        from hipfire_cli.engine.overrides import override

        return override(Options(), asdict(self) | more)


@dataclass(frozen=True)
class Replying(Sampling):
    """Sampling, and the rest of what shapes a reply."""

    system: Annotated[str | None, Option(help="The system message.", rich_help_panel=PROMPT)] = None
    think: Annotated[
        bool | None, Option("--think/--no-think", help="Reason before answering.", rich_help_panel=PROMPT)
    ] = None
    reasoning_effort: Annotated[
        str | None, Option(help="Flash-Next takes xhigh, medium or low.", rich_help_panel=PROMPT)
    ] = None
    spec: flags.Drafter = None
    mtp_k: flags.MtpK = None
    fixed_depth: Annotated[
        bool, Option("--fixed-depth", help=flags.FIXED_DEPTH_HELP, rich_help_panel=SPECULATION)
    ] = False
    max_tokens: Annotated[
        int | None,
        Option(
            "-n", "--max-tokens", "--n-predict", help="Stop after this many tokens.", rich_help_panel=OUTPUT
        ),
    ] = None
    stop: Annotated[
        list[str] | None, Option(help="End the answer before this text. Repeatable.", rich_help_panel=OUTPUT)
    ] = None
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Treat stop tokens as ordinary ones.", rich_help_panel=OUTPUT)
    ] = False


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """The same command, taking the fields of each dataclass parameter in that parameter's place."""
    groups: dict[str, Any] = {}
    flat: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat |= dict(inspect.signature(groups[name]).parameters)
        else:
            flat[name] = parameter

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in group.__dataclass_fields__})
        command(**values)

    call.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    call.__dict__["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat.values()]
    )
    return call
