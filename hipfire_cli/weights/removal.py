"""Delete what hipfire downloaded or converted of a model, and nothing else."""

from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.file_names import has_quant, model_names
from hipfire_cli.weights.hub_cache import HubCache, exclusive
from hipfire_cli.weights.inventory import Stored, disk_size, stored_in
from hipfire_cli.weights.names import parse_name, unknown_name


def find_removable(name: str, home: Path) -> Stored:
    named = parse_name(name)
    if not named:
        raise unknown_name(name)
    source = named.source
    if not source.repository:
        raise ModelError(f"{name} is built in, and cannot be removed")
    here = list(stored_in(source.repository, home))
    for quant in (source.quant, *source.former_quants):
        exact = [model for model in here if quant is None or model.quant.lower() == quant.lower()]
        matching = exact or [model for model in here if has_quant(model.quant, quant or "")]
        if len(matching) > 1:
            raise ModelError(f"{name} could be {' or '.join(model.name for model in matching)}. Name one")
        for model in matching:
            if not model.removable:
                raise ModelError(f"hipfire has no record of downloading {name}. {how_to_clear(model)}")
            return model
    raise ModelError(f"{name} is not downloaded. `hipfire list` shows what is")


def remove_model(model: Stored) -> tuple[int, int]:
    """The bytes freed, and those kept. A sidecar goes with the last model of its repository."""
    cache = HubCache(model.repository)

    def refuse() -> NoReturn:
        raise ModelError(f"{model.repository} is being downloaded or converted. Stop that first, or wait")

    with ExitStack() as locks:
        if model.cached:
            locks.enter_context(cache.locked(refuse))
        if model.converted:
            locks.enter_context(exclusive(model.converted[0].with_suffix(".lock"), refuse))
        freed = disk_size(model.converted)
        for path in model.converted:
            path.unlink(missing_ok=True)
        if model.cached:
            freed += cache.delete(model.cached)
            freed += cache.delete([] if model_names(cache.copies()) else model.sidecars)
    return freed, disk_size(model.cached)


def how_to_clear(model: Stored) -> str:
    return f"`hf cache rm model/{model.repository}` deletes that whole repository from the cache"
