"""`hipfire pull`, `list` and `rm`: managing the models that are stored on this machine."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import click

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.cli.forecast import print_forecast, warn_if_too_large
from hipfire_cli.cli.terminal import Terminal, print_json
from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import Reporter, format_size
from hipfire_cli.settings import Settings
from hipfire_cli.system.console import neutralise

State = Literal["built in", "ready", "incomplete", "unusable", "not downloaded", "requantized", "stale"]


@click.argument("model")
@flag("--dry-run", "Fetch nothing: list each quant, say whether it fits this machine, and recommend one.")
@flag("--force", "Fetch it even if hipfire cannot run it, and ask nothing.")
@flags.shared("device", "context", "expert_ram", "mmproj")
@flags.as_json
@flags.quiet
def pull(model: str, dry_run: bool, force: bool, as_json: bool, quiet: bool, **given: Any) -> None:
    """Download a model with its MTP sidecar and tower, or a drafter, or repair one.

    MODEL is a name from `hipfire list --all`, owner/repo[@REVISION][:QUANT], or a URL.
    After an interruption, the same command resumes. A safetensors checkpoint is converted.

    Examples:
      hipfire pull flash-next --dry-run
      hipfire pull flash-next
      hipfire pull flash-next:UD-IQ4_XS
      hipfire pull Qwen/Qwen3-8B-GGUF:Q4_K_M
      hipfire pull z-lab/Qwen3-8B-DFlash-b16
    """
    from hipfire_cli.hub.resolve import pull_model
    from hipfire_cli.hub.towers import tower_for
    from hipfire_cli.loading.files import check_runnable
    from hipfire_cli.loading.forecast import forecast
    from hipfire_cli.loading.inspection import examine
    from hipfire_cli.resident.registry import retire_all
    from hipfire_cli.system.files import disk_size
    from hipfire_cli.weights.gguf_file import open_gguf, shard_paths
    from hipfire_cli.weights.hf_checkpoint import CONFIG_FILE

    with Terminal(quiet=quiet) as terminal:
        settings = flags.settings(given, terminal)
        reporter = Reporter(terminal.inform, terminal.progress)
        if dry_run:
            found = forecast(model, settings, reporter)
            if as_json:
                print_json(asdict(found))
            else:
                print_forecast(found)
            return
        before = partial(warn_if_too_large, config=settings, terminal=terminal, ask=not force)
        name, path = pull_model(
            model,
            settings.data_directory,
            reporter,
            check=check_runnable,
            force=force,
            before=before,
            with_tower=settings.mmproj is None,
        )
        retire_all(settings)
        sidecar, problem = examine(path, settings.data_directory, Reporter(terminal.warn))
        may_see = not (problem or settings.mmproj) and path.is_file() and path.name != CONFIG_FILE
        found_tower = tower_for(open_gguf(path), Reporter(terminal.warn), remember=True) if may_see else None
    tower = found_tower.path if found_tower else None
    if problem and not force:
        raise ModelError(f"{name} is downloaded, but hipfire cannot run it: {problem}")
    size = disk_size(shard for file in filter(None, (path, sidecar, tower)) for shard in shard_paths(file))
    if path.name == CONFIG_FILE:
        path, size = path.parent, disk_size(path.parent.iterdir())
    if as_json:
        paths = {"path": str(path), "sidecar": str(sidecar) if sidecar else None}
        paths["tower"] = str(tower) if tower else None
        print_json({"name": name, **paths, "bytes": size, "problem": str(problem) if problem else None})
    elif problem:
        print(neutralise(f"{name} is downloaded ({format_size(size)}), but hipfire cannot run it: {problem}"))
    else:
        parts = " and ".join(["MTP sidecar"] * bool(sidecar) + ["vision tower"] * bool(tower))
        head = f" with its {parts}" if parts else ""
        print(neutralise(f"{name} is ready ({format_size(size)}{head}): {path}"))


@dataclass(frozen=True)
class ListedModel:
    """A line of `hipfire list`. Its fields are those of the JSON."""

    name: str
    state: State
    repository: str | None = None
    quant: str | None = None
    path: str | None = None
    bytes: int | None = None
    removable: bool = False
    problem: str | None = None


@flag("-a --all everything", "Also list the names that `hipfire pull` can fetch.")
@flags.as_json
def list_models(everything: bool, as_json: bool) -> None:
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
        foreign = row.state in ("ready", "incomplete", "unusable") and row.repository and not row.removable
        state = f"{row.state} (not hipfire's)" if foreign else row.state
        lines.append(
            (row.name, "" if row.bytes is None else format_size(row.bytes), state, row.repository or "")
        )
    names, sizes, states, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, size, state, repository in lines:
        print(
            neutralise(f"{name:{names}}  {size:>{sizes}}  {state:{states}}  {repository}".rstrip()).replace(
                "\n", "␊"
            )
        )
    for row in rows:
        if row.problem:
            Terminal().warn(f"{row.name}: {row.problem}")


def _listed_models(home: Path, everything: bool) -> Iterator[ListedModel]:
    from hipfire_cli.hub.cards import MODELS_FOLDER, cards, faulty_cards
    from hipfire_cli.hub.inventory import named_overlays, stored_models
    from hipfire_cli.hub.repository import Repository
    from hipfire_cli.loading.inspection import examine
    from hipfire_cli.system.files import disk_size
    from hipfire_cli.weights.gguf_header import TruncatedError

    faulty = faulty_cards(home)
    for name, fault in faulty.items():
        yield ListedModel(name, "unusable", problem=str(fault))
    sound = [card for card in cards(home).values() if card.name not in faulty]
    for card in sound:
        if (file := card.source.file) and Path(file).is_absolute():
            problem = examine(Path(file), home)[1] if not os.path.isdir(file) else None  # noqa: PTH112
            yield ListedModel(
                card.name,
                "unusable" if problem else "ready",
                path=file,
                problem=str(problem) if problem else None,
            )
        elif file:
            size = disk_size(MODELS_FOLDER.glob(f"*{file}"))  # with its sidecar
            yield ListedModel(card.name, "built in", path=str(MODELS_FOLDER / file), bytes=size)
    stored = stored_models(home)
    for model in stored:
        sidecar, problem = examine(model.path, home) if model.path else (None, None)
        if model.path and not (sidecar or problem):
            problem = model.short_sidecar()
        is_whole = model.path and not isinstance(problem, TruncatedError)
        yield ListedModel(
            model.name,
            ("unusable" if problem else "ready") if is_whole else "incomplete",
            model.repository,
            model.quant,
            str(model.path) if is_whole else None,
            model.size,
            model.removable,
            str(problem) if problem else None,
        )
    for name, overlay in named_overlays(home):
        state: State = "requantized" if overlay.is_current else "stale"
        yield ListedModel(
            name, state, path=str(overlay.path), bytes=disk_size([overlay.path]), removable=True
        )
    for card in sound if everything else ():
        if card.source.repository and card.name not in {model.name for model in stored}:
            state = "ready" if card.path and Repository(card.source, home).ready() else "not downloaded"
            yield ListedModel(card.name, state, card.source.repository, card.source.quant)
        for drafter in () if card.like else card.drafters.values():
            if drafter not in {model.repository for model in stored}:
                yield ListedModel(drafter, "not downloaded", drafter)


@click.argument("models", nargs=-1, required=True)
@flags.as_json
def remove(models: tuple[str, ...], as_json: bool) -> None:
    """Delete models that hipfire downloaded, converted or narrowed.

    MODELS are names from `hipfire list`, or owner/repo:QUANT.
    Files that another tool put in the Hugging Face cache are left alone.

    Examples:
      hipfire rm smollm2:360m
      hipfire rm smollm2:1.7b+q6
      hipfire rm flash-next:Q8_0 Qwen/Qwen3-8B-GGUF:Q4_K_M
    """
    from hipfire_cli.hub import inventory
    from hipfire_cli.resident.registry import retire_all
    from hipfire_cli.weights.requantize import StoredOverlay

    terminal = Terminal()
    settings = Settings.from_environment(note=terminal.warn)
    home = settings.data_directory
    # A mistake in any name is found before anything is deleted.
    found: dict[str, inventory.StoredModel | list[StoredOverlay]] = {}
    for name in models:
        named = inventory.find_overlays(name, home) or inventory.find_removable(name, home)
        found[name if isinstance(named, list) else named.name] = named
    retire_all(settings)  # or their open files would keep the space
    removed = []
    for name, model in found.items():
        if isinstance(model, list):
            freed, kept = inventory.remove_overlays(model), 0
        else:
            freed, kept = inventory.remove_model(model, home)
        removed.append({"name": name, "freed_bytes": freed, "kept_bytes": kept})
        if not as_json:
            print(
                neutralise(f"Removed {name}, which freed {format_size(freed) if freed else 'no space'}."),
                flush=True,
            )
        if kept and not isinstance(model, list):
            terminal.warn(
                f"{format_size(kept)} of it stays, which hipfire has no record of downloading, or which "
                f"another tool links to. {inventory.how_to_clear(model)}."
            )
    if as_json:
        print_json({"removed": removed})
