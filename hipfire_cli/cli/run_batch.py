"""`hipfire run --batch`: a line of JSON for each outcome, then a summary."""

from collections.abc import Iterable

from typer import Exit

from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.engine import Result
from hipfire_cli.engine.batch import Outcome


def print_outcomes(outcomes: Iterable[Outcome], terminal: Terminal) -> None:
    """After the last line, exits as `run` would have for the first that failed."""
    answered, cut, failures = 0, 0, []
    for outcome in outcomes:
        print_json(outcome.as_json())
        if isinstance(outcome.result, Result):
            answered += 1
            cut += outcome.result.finish_reason == "length"
        else:
            failures.append(outcome.result.exit_code)
            terminal.warn(f"Line {outcome.line} failed. {outcome.result}")
    if not (answered or failures):
        terminal.warn("The batch holds no requests.")
    if cut:
        terminal.warn(f'Replies cut short, with a finish_reason of "length": {cut} of {answered}.')
    terminal.inform(f"{answered} answered | {len(failures)} failed")
    if failures:
        raise Exit(failures[0])
