"""`hipfire ps` and `stop`: the models that --keep-alive has left loaded, and those of a server."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import ModelError
from hipfire_cli.settings import Settings
from hipfire_cli.system.console import neutralise

if TYPE_CHECKING:
    from hipfire_cli.resident.registry import Status


@flags.as_json
def ps(as_json: bool) -> None:
    """List the resident models, which `serve` holds or `run --keep-alive` leaves loaded.

    Examples:
      hipfire ps
      hipfire ps --json
    """
    from hipfire_cli.resident.registry import running

    found = running(Settings.from_environment(note=Terminal().warn)).values()
    if as_json:
        print_json({"models": list(map(asdict, found))})
        return
    lines = [("NAME", "PID", "CONTEXT", "STATE", "DEVICE")]
    lines += [(s.model, str(s.pid), str(s.context or ""), _state(s), s.device or "") for s in found]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(neutralise("  ".join(map(str.ljust, line, widths)).rstrip()).replace("\n", "␊"))


def _state(status: "Status") -> str:
    if status.callers:
        return f"{status.state}, {status.callers} caller{'s' * (status.callers > 1)}"
    if status.expires_in_s is None:
        return status.state
    minutes, seconds = divmod(math.ceil(status.expires_in_s), 60)
    return f"{status.state}, stops in {minutes}:{seconds:02}"


@click.argument("models", nargs=-1)
@flags.as_json
def stop(models: tuple[str, ...], as_json: bool) -> None:
    """Unload resident models, and end any replies that they are writing.

    MODELS are names or process ids from `hipfire ps`. By default, all are stopped.

    Examples:
      hipfire stop
      hipfire stop smollm2:360m
    """
    from hipfire_cli.resident.registry import give_order, running

    found = running(Settings.from_environment(note=Terminal().warn))
    names = {path: {status.model.lower(), str(status.pid)} for path, status in found.items()}
    for name in models:
        if not any(name.lower() in known for known in names.values()):
            raise ModelError(f"{name} is not resident. `hipfire ps` lists those that are.")
    chosen = [path for path in found if not models or names[path] & {name.lower() for name in models}]
    stopped = [found[path] for path in chosen if give_order(path, "stop")]
    if as_json:
        print_json({"stopped": [{"model": status.model, "pid": status.pid} for status in stopped]})
    else:
        print(neutralise("\n".join(f"Stopped {s.model}." for s in stopped) or "No model is resident."))
