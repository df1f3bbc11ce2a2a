"""`hipfire list`: the models on this machine."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.settings import Settings
from hipfire_cli.text.terminal import neutralise


@dataclass(frozen=True)
class Row:
    name: str
    state: Literal["built in", "ready", "incomplete", "not downloaded"]
    repository: str | None = None
    quant: str | None = None
    path: str | None = None
    bytes: int | None = None
    removable: bool = False


def list_models(
    everything: Annotated[
        bool, Option("-a", "--all", help="Also list the names that `hipfire pull` can fetch.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """List the models that are on this machine.

    Examples:
      hipfire list
      hipfire list --all
      hipfire list --json
    """
    from hipfire_cli.reporter import format_size

    rows = list(_rows(Settings.from_environment(note=Terminal().warn).data_directory, everything))
    if as_json:
        print_json({"models": list(map(asdict, rows))})
        return
    lines = [("NAME", "SIZE", "STATE", "REPOSITORY")]
    for row in rows:
        foreign = row.state in ("ready", "incomplete") and not row.removable
        state = f"{row.state} (not hipfire's)" if foreign else row.state
        lines.append(
            (row.name, "" if row.bytes is None else format_size(row.bytes), state, row.repository or "")
        )
    names, sizes, states, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, size, state, repository in lines:
        print(neutralise(f"{name:{names}}  {size:>{sizes}}  {state:{states}}  {repository}".rstrip()))


def _rows(home: Path, everything: bool) -> Iterator[Row]:
    from hipfire_cli.hub.cards import MODELS_FOLDER, cards
    from hipfire_cli.hub.inventory import stored_models
    from hipfire_cli.weights.disk_space import disk_size

    for card in cards().values():
        if file := card.source.file:
            size = disk_size(MODELS_FOLDER.glob(f"*{file}"))  # with its sidecar
            yield Row(card.name, "built in", path=str(MODELS_FOLDER / file), bytes=size)
    stored = stored_models(home)
    for model in stored:
        path = str(model.path) if model.path else None
        yield Row(
            model.name,
            "ready" if path else "incomplete",
            model.repository,
            model.quant,
            path,
            model.size,
            model.removable,
        )
    for card in cards().values() if everything else ():
        if card.source.repository and card.name not in {model.name for model in stored}:
            yield Row(card.name, "not downloaded", card.source.repository, card.source.quant)
