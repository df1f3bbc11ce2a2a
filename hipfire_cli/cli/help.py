"""A command's `--help`, which ends with the examples in its docstring."""

import inspect
import sys
from typing import Any

from typer.core import TyperCommand

from hipfire_cli.cli.terminal import console


class CommandWithExamples(TyperCommand):
    """The docstring's last paragraph is `Examples:`, and then a shell command on each line."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        prose, _, examples = inspect.cleandoc(self.help or "").partition("\n\nExamples:\n")
        # Typer would keep the source's line breaks, and add its own.
        self.help = "\n\n".join(" ".join(paragraph.split()) for paragraph in prose.split("\n\n"))
        self.examples = [line.strip() for line in examples.splitlines()]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """The examples get no box and no line breaks, so that they can be copied."""
        super().format_help(ctx, formatter)
        if self.examples:
            out = console(sys.stdout)
            out.print("\n Examples:", style="bold")
            for example in self.examples:
                out.print(f"   {example}", soft_wrap=True)
