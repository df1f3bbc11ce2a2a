"""`hipfire pull`, `list` and `rm`: managing the models that are stored on this machine."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.reporter import Reporter, format_size
from hipfire_cli.settings import Settings
from hipfire_cli.text.control_characters import neutralise


def pull(
    model: Annotated[
        str, Argument(help="A name from `hipfire list --all`, or owner/repo. Either may end in :QUANT.")
    ],
    as_json: flags.JsonFlag = False,
    quiet: flags.QuietFlag = False,
) -> None:
    """Download a model and its MTP sidecar, or bring one up to date.

    After an interruption, the same command resumes. A safetensors checkpoint is converted.

    Examples:
      hipfire pull flash-next
      hipfire pull flash-next:UD-IQ4_XS
      hipfire pull Qwen/Qwen3-8B-GGUF:Q4_K_M
    """
    from hipfire_cli.files import disk_size
    from hipfire_cli.hub.resolve import pull_model
    from hipfire_cli.weights.gguf_file import shard_paths
    from hipfire_cli.weights.sidecar import find_sidecar

    with Terminal(quiet=quiet) as terminal:
        home = Settings.from_environment(note=terminal.warn).data_directory
        pulled = pull_model(model, home, Reporter(terminal.inform, terminal.progress))
        sidecar = find_sidecar(pulled.model, Reporter(terminal.warn))
    files = [pulled.model, sidecar] if sidecar else [pulled.model]
    size = disk_size(shard for file in files for shard in shard_paths(file.path))
    if as_json:
        sidecar_path = str(sidecar.path) if sidecar else None
        print_json(
            {"name": pulled.name, "path": str(pulled.model.path), "sidecar": sidecar_path, "bytes": size}
        )
    else:
        head = " with its MTP sidecar" if sidecar else ""
        print(neutralise(f"{pulled.name} is ready ({format_size(size)}{head}): {pulled.model.path}"))


@dataclass(frozen=True)
class ListedModel:
    """A line of `hipfire list`. Its fields are those of the JSON."""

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
    as_json: flags.JsonFlag = False,
) -> None:
    """List the models that are on this machine.

    Examples:
      hipfire list
      hipfire list --all
      hipfire list --json
    """

    rows = list(_listed_models(Settings.from_environment(note=Terminal().warn).data_directory, everything))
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


def _listed_models(home: Path, everything: bool) -> Iterator[ListedModel]:
    from hipfire_cli.files import disk_size
    from hipfire_cli.hub.cards import MODELS_FOLDER, cards
    from hipfire_cli.hub.inventory import stored_models

    for card in cards().values():
        if file := card.source.file:
            size = disk_size(MODELS_FOLDER.glob(f"*{file}"))  # with its sidecar
            yield ListedModel(card.name, "built in", path=str(MODELS_FOLDER / file), bytes=size)
    stored = stored_models(home)
    for model in stored:
        path = str(model.path) if model.path else None
        yield ListedModel(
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
            yield ListedModel(card.name, "not downloaded", card.source.repository, card.source.quant)


def remove(
    models: Annotated[list[str], Argument(help="Names from `hipfire list`, or owner/repo:QUANT.")],
    as_json: flags.JsonFlag = False,
) -> None:
    """Delete models that hipfire downloaded or converted.

    Files that another tool put in the Hugging Face cache are left alone.

    Examples:
      hipfire rm smollm2:360m
      hipfire rm flash-next:Q8_0 Qwen/Qwen3-8B-GGUF:Q4_K_M
    """
    from hipfire_cli.hub.inventory import find_removable, how_to_clear, remove_model

    terminal = Terminal()
    home = Settings.from_environment(note=terminal.warn).data_directory
    # A mistake in any name is found before anything is deleted.
    found = {model.name: model for model in (find_removable(name, home) for name in models)}
    removed = []
    for name, model in found.items():
        freed, kept = remove_model(model)
        removed.append({"name": name, "freed_bytes": freed, "kept_bytes": kept})
        if not as_json:
            print(
                neutralise(f"Removed {name}, which freed {format_size(freed) if freed else 'no space'}."),
                flush=True,
            )
        if kept:
            terminal.warn(
                f"{format_size(kept)} of it stays, which hipfire has no record of downloading, or which "
                f"another tool links to. {how_to_clear(model)}."
            )
    if as_json:
        print_json({"removed": removed})
