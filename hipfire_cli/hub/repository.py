"""A Hugging Face repository as a source of one GGUF: found in the cache, downloaded, or converted."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import ModelSource, card_of
from hipfire_cli.hub.download import Listing, download, fetch, is_offline, list_files
from hipfire_cli.hub.file_names import (
    DEFAULT_QUANT,
    has_quant,
    model_names,
    quant_label,
    shard_names,
    sidecar_names,
)
from hipfire_cli.hub.hf_cache import HubCache, files_in
from hipfire_cli.reporter import Reporter
from hipfire_cli.weights import hf_checkpoint
from hipfire_cli.weights.convert import convert, converted_path, is_converted


class Repository:
    """One quantisation of one repository. Conversions are kept under `home`."""

    def __init__(self, source: ModelSource, home: Path) -> None:
        assert source.repository
        self.name = source.repository
        self._cache = HubCache(self.name)
        self._converted = converted_path(home, self.name)
        self._quant = next(filter(self._cached, (source.quant, *source.former_quants)), source.quant)
        self._may_convert = (self._quant or DEFAULT_QUANT).upper() == DEFAULT_QUANT

    def ready(self) -> Path | None:
        """The model, if it needs neither a download nor a conversion."""
        if found := self._cached(self._quant):
            return found[0] / found[1]
        return self._converted if self._may_convert and is_converted(self._converted) else None

    def obtain(self, reporter: Reporter, *, implicit: str | None) -> Path:
        """The model's path, after fetching and converting what is missing. `implicit` is `download`'s."""
        if path := self.ready():
            return path
        for snapshot in self._cache.snapshots() if self._may_convert else ():
            if _checkpoint_files(files_in(snapshot)):
                return self._convert(snapshot, reporter)
        listing = list_files(self.name)
        sources = _checkpoint_files(listing.files)
        if model_names(listing.files) or not sources:
            return self._download(listing, self._choose(listing.files), reporter, implicit)
        if not self._may_convert:
            raise ModelError(
                f"{self.name} holds safetensors, which convert to Q8_0 only. Leave out ':{self._quant}'"
            )
        with tempfile.TemporaryDirectory() as folder:  # refuse before the big file
            fetch(listing.checked("config.json"), Path(folder, "config.json"))
            hf_checkpoint.read_config(Path(folder, "config.json"), self.name)
        wanted = [listing.checked(name) for name in sources]
        return self._convert(download(wanted, reporter, implicit=implicit), reporter)

    def pull(self, reporter: Reporter) -> Path:
        """Like `obtain`, but of any size, and a GGUF that is here is brought up to date."""
        found = self._cached(self._quant)
        if not found:
            return self.obtain(reporter, implicit=None)
        snapshot, model = found
        if is_offline():
            reporter.note("HF_HUB_OFFLINE is set, so the hub was not asked for a newer upload.")
            return snapshot / model
        listing = list_files(self.name)
        if self._quant or model not in listing.files:  # uploads get renamed, and split differently
            model = self._choose(listing.files)
        return self._download(listing, model, reporter, None)

    def _cached(self, quant: str | None) -> tuple[Path, str] | None:
        """The snapshot and name of a GGUF whose shards are all in the cache."""
        for snapshot in self._cache.snapshots():
            files = files_in(snapshot)
            for name in model_names(files, quant):
                if set(shard_names(name)) <= set(files):
                    return snapshot, name
        return None

    def _convert(self, snapshot: Path, reporter: Reporter) -> Path:
        convert(snapshot, self._converted, self.name.partition("/")[2], reporter)
        return self._converted

    def _download(self, listing: Listing, model: str, reporter: Reporter, implicit: str | None) -> Path:
        # The sidecar goes first: once the model's shards are there, the download counts as done.
        names = [shard for name in (*sidecar_names(listing.files)[:1], model) for shard in shard_names(name)]
        snapshot = download([listing.checked(name) for name in names], reporter, implicit=implicit)
        self._drop_earlier_upload(snapshot, shard_names(model), reporter)
        return snapshot / model

    def _drop_earlier_upload(self, snapshot: Path, shards: list[str], reporter: Reporter) -> None:
        """Delete it only if its contents differ, so that a known path survives a mere new revision."""
        copies = self._cache.copies()
        earlier = {
            path: snapshot / name for name in shards for path in copies[name] if path != snapshot / name
        }
        if not all(path.samefile(current) for path, current in earlier.items()):
            with self._cache.locked(lambda: None):
                if self._cache.delete(earlier):
                    reporter.note("The earlier upload of this model is deleted.")

    def _choose(self, names: Collection[str]) -> str:
        card = card_of(self.name)
        quant = self._quant or (card.source.quant if card else None)
        offered, matching = model_names(names), model_names(names, quant)
        if not offered:
            raise ModelError(f"{self.name} holds neither a GGUF model nor a whole safetensors checkpoint")
        if matching and (quant or len(matching) == 1 or has_quant(matching[0], DEFAULT_QUANT)):
            return matching[0]
        fault = f"has no {quant} file" if quant else "holds several models"
        labels = ", ".join(sorted(quant_label(name, offered) for name in offered))
        raise ModelError(f"{self.name} {fault}. Choose with {self.name}:QUANT from {labels}")


def _checkpoint_files(names: Collection[str]) -> list[str]:
    """What a conversion reads, or nothing if any is absent. The weights go last, as they complete it."""
    weights = hf_checkpoint.weight_files(names)
    template = [hf_checkpoint.TEMPLATE_FILE] if hf_checkpoint.TEMPLATE_FILE in names else []
    is_whole = weights and all(name in names for name in hf_checkpoint.DESCRIPTION_FILES)
    return [*hf_checkpoint.DESCRIPTION_FILES, *template, *weights] if is_whole else []
