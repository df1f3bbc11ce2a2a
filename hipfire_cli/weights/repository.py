"""From `owner/repo[:quant]` to a GGUF on disk, using the network only for what is not there yet."""

from collections.abc import Mapping
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.weights import checkpoint, hub
from hipfire_cli.weights.convert import convert, converted_path, is_converted
from hipfire_cli.weights.file_names import DEFAULT_QUANT, has_quant, model_names, shard_names, sidecar_names
from hipfire_cli.weights.reporter import Reporter

_NAMES_SHOWN = 8


def cached_gguf(repository: str, quant: str | None) -> Path | None:
    """A GGUF of this repository whose shards are all in the cache."""
    for snapshot in hub.cached_snapshots(repository):
        files = hub.files_in(snapshot)
        for name in model_names(files, quant):
            if set(shard_names(name)) <= set(files):
                return snapshot / name
    return None


def ready(repository: str, quant: str | None, home: Path) -> Path | None:
    """The model, if it needs neither a download nor a conversion."""
    target = converted_path(home, repository)
    converted = (quant or "Q8_0").upper() == "Q8_0" and is_converted(target)
    return cached_gguf(repository, quant) or (target if converted else None)


def obtain(repository: str, quant: str | None, home: Path, reporter: Reporter) -> Path:
    if path := ready(repository, quant, home):
        return path
    may_convert = quant is None or quant.upper() == "Q8_0"
    target, name = converted_path(home, repository), repository.partition("/")[2]
    if may_convert:
        for snapshot in hub.cached_snapshots(repository):
            if checkpoint.is_checkpoint(hub.files_in(snapshot)):
                convert(snapshot, target, name, reporter)
                return target
    listing = hub.list_files(repository)
    if model_names(listing.sizes) or not checkpoint.is_checkpoint(listing.sizes):
        return _download_gguf(listing, quant, reporter)
    if not may_convert:
        raise ModelError(f"{repository} holds safetensors, which convert to Q8_0 only. Leave out ':{quant}'")
    checkpoint.read_config(hub.fetch(repository, "config.json"), repository)  # refuse before the big file
    wanted = [*checkpoint.DESCRIPTION_FILES, checkpoint.WEIGHTS_FILE]
    convert(hub.download(listing, wanted, reporter), target, name, reporter)
    return target


def _download_gguf(listing: hub.Listing, quant: str | None, reporter: Reporter) -> Path:
    repository, sizes = listing.repository, listing.sizes
    model = _choose(repository, quant, sizes)
    # The sidecar goes first: once the model's shards are there, the download counts as done.
    wanted = [shard for name in (*sidecar_names(sizes)[:1], model) for shard in shard_names(name)]
    if absent := [name for name in wanted if name not in sizes]:
        raise ModelError(f"{repository} is incomplete: it lacks the shard {absent[0]}")
    return hub.download(listing, wanted, reporter) / model


def _choose(repository: str, quant: str | None, sizes: Mapping[str, int]) -> str:
    offered, matching = model_names(sizes), model_names(sizes, quant)
    if not offered:
        raise ModelError(f"{repository} holds neither a GGUF model nor a single-file safetensors checkpoint")
    if matching and (quant or len(matching) == 1 or has_quant(matching[0], DEFAULT_QUANT)):
        return matching[0]
    fault = f"has no {quant} file" if quant else "holds several models"
    listing = ", ".join(Path(name).name for name in offered[:_NAMES_SHOWN])
    more = f" and {len(offered) - _NAMES_SHOWN} more" if len(offered) > _NAMES_SHOWN else ""
    raise ModelError(f"{repository} {fault}. Choose with {repository}:QUANT from {listing}{more}")
