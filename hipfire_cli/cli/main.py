"""The `hipfire` command: its subcommands, their help, and the one place where a failure becomes a message."""

import contextlib
import inspect
import io
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from hipfire_cli import __version__
from hipfire_cli.cli import (
    bench,
    calibrate,
    chat,
    completion,
    doctor,
    habits,
    manage_models,
    ps,
    run,
    score,
    serve,
    show,
    train,
)
from hipfire_cli.cli.flags import expand_groups
from hipfire_cli.cli.quick_values import take_plain_values
from hipfire_cli.cli.terminal import print_json, report_error
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.settings import Settings

INTERRUPTED = 130
_VALUE_WORDS = {r"\bint\b": "N", r"\bfloat\b": "X", r"\bPath\b": "FILE"}  # by an option's type

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "chat": chat.chat,
    "serve": serve.serve,
    "ps": ps.ps,
    "stop": ps.stop,
    "pull": manage_models.pull,
    "list": manage_models.list_models,
    "show": show.show,
    "rm": manage_models.remove,
    "score": score.score,
    "bench": bench.bench,
    "calibrate": calibrate.calibrate,
    "train": train.train,
    "doctor": doctor.doctor,
    "completion": completion.completion,
}


class CommandWithExamples(TyperCommand):
    """A command that also takes other engines' flags, and whose `--help` ends with examples.

    Its docstring's last paragraph is `Examples:`, and then a shell command on each line.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        prose, _, examples = inspect.cleandoc(self.help or "").partition("\n\nExamples:\n")
        # Typer would keep the source's line breaks, and add its own.
        self.help = "\n\n".join(" ".join(paragraph.split()) for paragraph in prose.split("\n\n"))
        self.examples = [line.strip() for line in examples.splitlines()]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        take_plain_values(self, ctx)
        return super().parse_args(ctx, habits.rewritten(args, self.get_params(ctx)))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer's own tables cut long flags short, and name Python's types."""
        sections: dict[str, list[tuple[str, str]]] = {}
        parameters: list[Any] = self.get_params(ctx)
        annotations = self.callback.__annotations__
        for parameter in parameters:
            is_argument = parameter.param_type_name == "argument"
            title = "Arguments" if is_argument else getattr(parameter, "rich_help_panel", None) or "Options"
            sections.setdefault(title, []).append(_help_row(parameter, annotations.get(parameter.name)))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The examples get no line breaks, so that they can be copied."""
        if self.examples:
            formatter.write("\nExamples:\n" + "".join(f"  {example}\n" for example in self.examples))


def _help_row(parameter: Any, annotation: object) -> tuple[str, str]:
    text = parameter.help or ""
    choices = "|".join(item.value for item in parameter.shell_complete(None, ""))
    if parameter.param_type_name == "argument":
        return choices or (parameter.metavar or parameter.name.upper()).strip("[]"), text
    names = ", ".join([*sorted(parameter.opts, key=lambda name: name[1] == "-"), *parameter.secondary_opts])
    if parameter.is_flag:
        return names, text
    kind = next((word for name, word in _VALUE_WORDS.items() if re.search(name, repr(annotation))), "TEXT")
    default = "" if parameter.default is None else f" Default: {parameter.default}."
    return f"{names} {parameter.metavar or choices or kind}", text + default


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        take_plain_values(self, ctx)
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=Commands,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in _COMMANDS.items():
    summary = inspect.cleandoc(command.__doc__ or "").partition("\n")[0]  # which Typer would cut to fit
    app.command(name, cls=CommandWithExamples, short_help=summary)(expand_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        from hipfire_cli.kernel_files import built_targets

        print(f"hipfire {__version__} (kernels: {', '.join(built_targets()) or 'none'})")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and kernel targets."
        ),
    ] = False,
) -> None:
    """Run language models locally, with speculation that never changes the answer."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    _prepare_streams()
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_unwritable_output()
        return 0


def _run(arguments: list[str]) -> int:
    command = typer.main.get_command(app)
    try:
        # Not `app()`, which would give a closed pipe status 1 and print usage errors past `--json`.
        with command.make_context("hipfire", list(arguments)) as context:
            command.invoke(context)
        sys.stdout.flush()
    except typer.Exit as done:
        return done.exit_code
    except BrokenPipeError:
        raise
    except Exception as error:
        if _debugging():
            traceback.print_exc()
        code, message, status = _explain(error)
        report_error(message)
        if "--json" in itertools.takewhile(lambda word: word != "--", arguments):
            with contextlib.suppress(OSError):  # Stdout may be what failed.
                print_json({"error": {"code": code, "message": message}})
        _discard_unwritable_output()
        return status
    return 0


def _explain(error: Exception) -> tuple[str, str, int]:
    # The parser's errors are known by this method, as their base class differs between Typer's versions.
    if format_message := getattr(error, "format_message", None):
        complaint = format_message()
        stop = "" if complaint.endswith((".", "?")) else "."
        extra = "extra argument" in complaint
        remedy = "Put quotes around a prompt, and -m before a model." if extra else "See --help."
        error = UsageError(f"{complaint}{stop} {remedy}")
    if isinstance(error, HipfireError):
        return error.code, str(error), error.exit_code
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return "io_error", f"{error.filename}: {cause}" if error.filename else cause, 1
    if isinstance(error, MemoryError):
        return "device_error", "Out of memory. Try a smaller model, or a shorter context with -c.", 1
    return "internal_error", f"{error!r}. This is a bug in hipfire; HIPFIRE_DEBUG=1 shows where.", 1


def _debugging() -> bool:
    """Reads the one variable alone, since a bad value in another may be the very error at hand."""
    try:
        return Settings.from_environment({"HIPFIRE_DEBUG": os.environ.get("HIPFIRE_DEBUG", "")}).debug
    except UsageError:
        return False


def _prepare_streams() -> None:
    """Output is UTF-8 whatever the locale, and a stream that the caller closed swallows what it is sent."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def _discard_unwritable_output() -> None:
    """Otherwise Python would try again on the way out, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
