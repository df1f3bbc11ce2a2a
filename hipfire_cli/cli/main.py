"""The `hipfire` command: its subcommands, their help, and the one place where a failure becomes a message."""

import contextlib
import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import click
from click.exceptions import Exit

from hipfire_cli import __version__
from hipfire_cli.cli import (
    bench,
    calibrate,
    chat,
    completion,
    doctor,
    embed,
    habits,
    manage_models,
    ps,
    run,
    score,
    serve,
    show,
    train,
)
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.terminal import print_json, report_error
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.kernel_files import built_targets
from hipfire_cli.settings import Settings
from hipfire_cli.system.console import prepare_streams

INTERRUPTED = 130
_VALUE_WORDS = {"integer": "N", "float": "X", "Path": "FILE"}  # by an option's type

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "chat": chat.chat,
    "embed": embed.embed,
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


class Command(click.Command):
    """A command that also takes other engines' flags, and whose `--help` has sections and ends with examples.

    Its function's docstring ends with `Examples:`, and then a shell command on each line.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.help, _, examples = inspect.cleandoc(self.help or "").partition("\n\nExamples:\n")
        self.short_help = self.help.partition("\n")[0]  # which Click would cut to fit
        self.examples = [line.strip() for line in examples.splitlines()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, habits.rewritten(args, self.get_params(ctx)))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option):
                sections.setdefault(getattr(option, "section", "Options"), []).append(_help_row(option))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Writes the examples without line breaks, so that they can be copied."""
        formatter.write("\nExamples:\n" + "".join(f"  {example}\n" for example in self.examples))


def _help_row(option: click.Option) -> tuple[str, str]:
    names = ", ".join([*sorted(option.opts, key=lambda name: name[1] == "-"), *option.secondary_opts])
    if option.is_flag:
        return names, option.help or ""
    kind = "|".join(getattr(option, "choices", ())) or _VALUE_WORDS.get(option.type.name.split()[0], "TEXT")
    default = f" Default: {option.default}." * isinstance(option.default, str | int)
    return f"{names} {option.metavar or kind}", f"{option.help}{default}"


def _print_version(context: click.Context, _: object, asked: bool) -> None:
    if asked:
        print(f"hipfire {__version__} (kernels: {', '.join(built_targets()) or 'none'})")
        context.exit()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@flag(
    "--version",
    "Show the version and kernel targets.",
    callback=_print_version,
    is_eager=True,
    expose_value=False,
)
def app() -> None:
    """Run language models locally, with speculation that never changes the answer."""


for name, function in _COMMANDS.items():
    app.command(name, cls=Command)(function)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    prepare_streams()
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_unwritable_output()
        return 0


def _run(arguments: list[str]) -> int:
    try:
        # Not `app()`, which would give a closed pipe status 1 and print usage errors past `--json`.
        with app.make_context("hipfire", list(arguments)) as context:
            app.invoke(context)
        sys.stdout.flush()
    except Exit as done:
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
    if isinstance(error, click.ClickException):
        complaint = error.format_message()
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


def _discard_unwritable_output() -> None:
    """Drops what a stream cannot take, or Python would try again on the way out, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
