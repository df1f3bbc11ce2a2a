"""A Hugging Face repository as a source of one model or drafter: cached, downloaded, or converted."""

from collections.abc import Callable, Collection, Container, Mapping
from pathlib import Path
from urllib.parse import quote

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MAIN, ModelSource, card_of
from hipfire_cli.hub.download import Listing, download, fetch, is_intact, is_offline, list_files
from hipfire_cli.hub.file_names import (
    DEFAULT_QUANT,
    SIDECAR_QUANT,
    drafter_names,
    has_quant,
    model_names,
    names_a_drafter,
    quant_label,
    shard_names,
    sidecar_names,
    unshared_name,
)
from hipfire_cli.hub.hf_cache import HubCache, files_in
from hipfire_cli.hub.remote_headers import RemoteHeaders, planned_conversion
from hipfire_cli.hub.towers import tower_to_fetch
from hipfire_cli.reporter import Reporter
from hipfire_cli.system.files import scratch_folder
from hipfire_cli.weights import hf_checkpoint
from hipfire_cli.weights.convert import convert, converted_path, has_own_tower, is_converted, may_lack_tower
from hipfire_cli.weights.draft_checkpoint import check_files, holds_drafter, read_settings
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.hf_checkpoint import CONFIG_FILE
from hipfire_cli.weights.hf_pooling import POOLING_FILES, may_lack_pooling
from hipfire_cli.weights.sidecar import fitting_sidecar, holds_head
from hipfire_cli.weights.tower_file import names_a_tower

# Raises ModelError unless a model runs, with that sidecar if there is one. It reads only their headers.
Check = Callable[[GgufModel, GgufModel | None], None]


class Repository:
    """One quantisation of one revision of a repository. Conversions are kept under `home`.

    A model that fails `check` is not fetched, unless by `force`, and never takes another's place.
    `before` sees the headers of one that is about to be downloaded, and may raise to stop that.
    `with_tower` fetches a GGUF's vision tower too.
    """

    def __init__(
        self,
        source: ModelSource,
        home: Path,
        check: Check | None = None,
        force: bool = False,
        before: Check | None = None,
        *,
        with_tower: bool = False,
    ) -> None:
        assert source.repository
        self.name, self._revision, self._path = source.repository, source.revision, source.path
        self._cache, self._check, self._force = HubCache(self.name), check, force
        self._before, self._with_tower = before, with_tower
        self._converted = conversion_of(self.name, self._revision, home)
        self._quant = next(filter(self._cached, (source.quant, *source.former_quants)), source.quant)
        self._may_convert = not self._path and (self._quant or DEFAULT_QUANT).upper() == DEFAULT_QUANT

    def ready(self, *, remember: bool = False) -> Path | None:
        """The model, if it needs neither a download nor a conversion. `remember` is `is_converted`'s."""
        if found := self._cached(self._quant):
            return found[0] / found[1]
        for snapshot, names in self._cache.contents(self._revision) if self._may_convert else ():
            if CONFIG_FILE in names and hf_checkpoint.weight_files(names) and holds_drafter(snapshot):
                return snapshot / CONFIG_FILE
        is_ready = self._may_convert and is_converted(self._converted, remember=remember)
        return self._converted if is_ready else None

    def obtain(self, reporter: Reporter, *, implicit: str | None) -> Path:
        """The model's path, after fetching and converting what is missing. `implicit` is `download`'s."""
        if path := self.ready(remember=True):
            return path
        if self._may_convert and self._converted.exists():
            reporter.note(f"{self._converted} is damaged or in an older format, so it is made again.")
        return self._from_sources(reporter, implicit)

    def _from_sources(self, reporter: Reporter, implicit: str | None) -> Path:
        for snapshot, names in self._cache.contents(self._revision) if self._may_convert else ():
            sources = _checkpoint_files(names)
            if sources and all(is_intact(snapshot / name, reporter) for name in sources):
                config = hf_checkpoint.read_config(snapshot / CONFIG_FILE, self.name)
                if not may_lack_pooling(config, self.name, names):
                    return self._convert(snapshot, reporter)
        return self._fetch(reporter, implicit)

    def check_changed(self, model: Path, reporter: Reporter) -> None:
        """Raises if a file of that downloaded model was written to later, and has lost its checksum."""
        snapshot = next((each for each in self._cache.snapshots() if model.is_relative_to(each)), None)
        if not snapshot:
            return
        name, names = model.relative_to(snapshot).as_posix(), files_in(snapshot)
        own = hf_checkpoint.weight_files(names) if name == CONFIG_FILE else _with_sidecar(name, names)
        for path in filter(self._cache.has_changed, (snapshot / each for each in own)):
            if not is_intact(path, reporter):
                raise ModelError(f"{path} has changed since it was downloaded")
            self._cache.note_checked(path)

    def _fetch(self, reporter: Reporter, implicit: str | None) -> Path:
        listing = list_files(self.name, self._revision, reporter)
        sources, drafts = self.vetted_checkpoint(listing, reporter)
        if not sources:
            return self._download(listing, self.choose(listing.files), reporter, implicit)
        if not drafts and hf_checkpoint.PREPROCESSOR_FILE not in sources and self._is_text_only():
            return self._converted
        wanted = [listing.checked(name) for name in sources]
        if self._before and not drafts:
            with scratch_folder() as folder:
                self._before(planned_conversion(wanted, Path(folder), reporter)[0], None)
        snapshot = download(wanted, reporter, implicit=implicit, revision=self._revision)
        self._adopt(snapshot, [], reporter)
        return snapshot / CONFIG_FILE if drafts else self._convert(snapshot, reporter)

    def _is_text_only(self) -> bool:
        """Whether there is a sound conversion, with which no tower was written."""
        return is_converted(self._converted) and not has_own_tower(open_gguf(self._converted))

    def vetted_checkpoint(self, listing: Listing, reporter: Reporter) -> tuple[list[str], bool]:
        """A checkpoint's files, unless a GGUF is wanted, and whether it is a drafter."""
        offered = model_names(listing.files) or model_names(listing.files, self._quant)
        if self._path or offered or _is_sidecar_quant(self._quant):
            return [], False
        sources, drafts = self._read_config(listing, reporter)
        if sources and not self._may_convert:
            raise ModelError(
                f"{self.name} holds safetensors, which convert to Q8_0 only. Leave out ':{self._quant}'"
            )
        return sources, drafts

    def _read_config(self, listing: Listing, reporter: Reporter) -> tuple[list[str], bool]:
        """An unusable checkpoint is refused by its config, before the big files come."""
        if CONFIG_FILE not in listing.files:
            return [], False
        with scratch_folder() as folder:
            fetch(listing.checked(CONFIG_FILE), config := Path(folder, CONFIG_FILE), reporter)
            if holds_drafter(config.parent):
                check_files(listing.files, self.name)
                read_settings(config, self.name)
                return [CONFIG_FILE, *hf_checkpoint.weight_files(listing.files)], True
            if sources := _checkpoint_files(listing.files):
                hf_checkpoint.read_config(config, self.name)
            return sources, False

    def pull(self, reporter: Reporter) -> Path:
        """Like `obtain`, but of any size, and a GGUF that is here is checked and brought up to date."""
        found = self._cached(self._quant)
        if not found:
            ready = self.ready()
            if ready == self._converted and self._with_tower and may_lack_tower(ready):
                try:
                    self._from_sources(reporter, None)
                except ModelError as error:  # The model still runs on text.
                    reporter.note(f"No vision tower was converted: {str(error).rstrip('.')}.")
            has_drafter = ready and ready.name == CONFIG_FILE and not is_offline()
            return self._fetch(reporter, None) if has_drafter else self.obtain(reporter, implicit=None)
        snapshot, model = found
        if is_offline():
            reporter.note("HF_HUB_OFFLINE is set, so the hub was not asked for a newer upload.")
            for path in (snapshot / name for name in _with_sidecar(model, files_in(snapshot))):
                if path.exists() and not is_intact(path, reporter):
                    raise ModelError(f"{path} is damaged. Pull it again without HF_HUB_OFFLINE")
            return snapshot / model
        listing = list_files(self.name, self._revision, reporter)
        if self._quant or model not in listing.files:  # uploads get renamed, and split differently
            model = self.choose(listing.files)
        return self._download(listing, model, reporter, None)

    def models_among(self, names: Collection[str], quant: str | None) -> list[str]:
        """The models that the source's path leaves. Any shard names its model."""
        first_shard = shard_names(self._path)[0] if self._path else None
        models = model_names(names, quant) or (sidecar_names(names) if _is_sidecar_quant(quant) else [])
        return [
            name
            for name in (*models, *(drafter_names(names) if self._path else ()))
            if first_shard in (None, name) or name.startswith(f"{self._path}/")
        ]

    def _cached(self, quant: str | None) -> tuple[Path, str] | None:
        """The snapshot and name of a GGUF whose shards are all in the cache."""
        for snapshot, files in self._cache.contents(self._revision):
            for name in self.models_among(files, quant):
                if set(shard_names(name)) <= set(files):
                    return snapshot, name
        return None

    def _convert(self, snapshot: Path, reporter: Reporter) -> Path:
        convert(snapshot, self._converted, self.name.partition("/")[2], reporter)
        return self._converted

    def _download(self, listing: Listing, model: str, reporter: Reporter, implicit: str | None) -> Path:
        head = sidecar_to_fetch(listing)
        if head and model in sidecar_names(listing.files):
            model, head = head, None
        # The sidecar goes first: once the model's shards are there, the download counts as done.
        names = [*(shard_names(head) if head and not names_a_drafter(model) else ()), *shard_names(model)]
        before = self._cached(self._quant)
        earlier = before[0] if before and before[0].name != listing.revision else None

        def refusal(error: ModelError) -> ModelError:
            cause = str(error).removesuffix(". Download it again").rstrip(".")
            kept = "The copy that is here stays. " if earlier else ""
            return ModelError(
                f"hipfire cannot run this upload of {self.name}: {cause}. "
                f"{kept}`hipfire pull --force` fetches it anyway"
            )

        def vet(folder: Path, whole_sizes: Mapping[Path, int], new: Container[Path]) -> None:
            try:
                opened = self._open(folder, model, names[0], whole_sizes)
            except ModelError as error:
                if self._force:
                    return
                raise refusal(error) from error
            if self._before and any(folder / name in new for name in shard_names(model)):
                self._before(*opened)

        files, revision = [listing.checked(name) for name in names], self._revision
        snapshot = download(files, reporter, implicit=implicit, revision=revision, vet=vet)
        try:
            trunk, sidecar = self._open(snapshot, model, names[0], {})
        except ModelError as error:
            if earlier:
                self._set_aside([snapshot / name for name in shard_names(model)], snapshot.name, reporter)
            else:
                self._adopt(snapshot, [], reporter)
            if self._force:
                return snapshot / model
            raise refusal(error) from error
        if names[0] != model and not (sidecar or holds_head(trunk)):
            reporter.note(f"{names[0]} is damaged or another model's, so it is not used.")
        self._adopt(snapshot, self._replaced(snapshot, model, trunk, sidecar), reporter)
        if self._with_tower and model in model_names(listing.files):
            self._fetch_tower(listing, trunk, reporter, implicit)
        return snapshot / model

    def _fetch_tower(
        self, listing: Listing, trunk: GgufModel, reporter: Reporter, implicit: str | None
    ) -> None:
        """Downloads, repairs or updates it. The model runs on text without, so a failure is only noted."""
        try:
            with scratch_folder() as folder:
                file = tower_to_fetch(listing, trunk, RemoteHeaders(Path(folder), reporter))
            if file:
                snapshot = download([file], reporter, implicit=implicit, revision=self._revision)
                copies = filter(Path.exists, self._cache.copies(self._revision)[file.name])
                earlier = [path for path in copies if not path.samefile(snapshot / file.name)]
                self._adopt(snapshot, earlier, reporter, "vision tower")
        except ModelError as error:
            reporter.note(f"The vision tower was not fetched: {str(error).rstrip('.')}.")

    def _open(
        self, folder: Path, model: str, sidecar: str, whole_sizes: Mapping[Path, int]
    ) -> tuple[GgufModel, GgufModel | None]:
        """The checked model, and the sidecar if it is one that fits."""
        trunk = open_gguf(folder / model, whole_sizes)
        head = fitting_sidecar(folder / sidecar, trunk, whole_sizes)
        if self._check:
            self._check(trunk, head)
        return trunk, head

    def _replaced(self, snapshot: Path, model: str, trunk: GgufModel, head: GgufModel | None) -> list[Path]:
        """Earlier uploads. One with the same contents stays, so that a known path survives a new commit."""
        copies = self._cache.copies(self._revision)

        def differing(names: list[str]) -> list[Path]:
            earlier = {path: snapshot / name for name in names for path in copies.get(name, ())}
            earlier = {path: current for path, current in earlier.items() if path != current}
            same = all(current.exists() and path.samefile(current) for path, current in earlier.items())
            return [] if same else list(earlier)

        replaced = differing(shard_names(model))
        for name in sidecar_names(copies):
            # A sidecar under another name may be another model's.
            fits = any(fitting_sidecar(path, trunk) for path in copies.get(name, ()))
            if head and (fits or snapshot / name == head.path):
                replaced += differing(shard_names(name))
        return replaced

    def _adopt(self, snapshot: Path, replaced: list[Path], reporter: Reporter, what: str = "model") -> None:
        if replaced or not self._cache.is_at(snapshot, self._revision):
            with self._cache.locked(lambda: None):
                self._cache.set_ref(self._revision, snapshot.name)
                if replaced and self._cache.delete(self._cache.release(replaced, self._revision)):
                    reporter.note(f"The earlier upload of this {what} is deleted.")

    def _set_aside(self, paths: list[Path], commit: str, reporter: Reporter) -> None:
        """Leave the model's name to the earlier upload."""
        with self._cache.locked(lambda: None):
            for path in paths:
                self._cache.hold(path, commit)
            self._cache.release(paths, self._revision)
        reporter.note(f"The earlier upload keeps its name. The new one is {self.name}@{commit}.")

    def choose(self, names: Collection[str]) -> str:
        """The model that a download takes. If there is none, the error lists what there is."""
        card = card_of(self.name)
        quant = self._quant or (card.source.quant if card and not self._path else None)
        offered, matching = [*model_names(names), *drafter_names(names)], self.models_among(names, quant)
        if self._path and names_a_tower(self._path):
            raise ModelError(
                f"{self._path} is a vision projector (mmproj), not a language model. "
                f"Name a model of {self.name}, and its projector comes with it"
            )
        if self._path and not matching:
            raise ModelError(f"{self.name} has no GGUF model at {self._path}")
        if _is_sidecar_quant(quant) and not matching:
            raise ModelError(f"{self.name} has no MTP sidecar")
        if not (offered or matching):
            raise ModelError(f"{self.name} holds neither a GGUF model nor a whole safetensors checkpoint")
        if matching and (quant or len(matching) == 1 or has_quant(matching[0], DEFAULT_QUANT)):
            return matching[0]
        fault = (
            f"has no {quant} file" if quant else "holds several models" if matching else "holds only drafters"
        )
        labels = ", ".join(sorted(quant_label(name, offered) for name in offered))
        raise ModelError(f"{self.name} {fault}. Choose with {self.name}:QUANT from {labels}")


def conversion_of(repository: str, revision: str, home: Path) -> Path:
    return converted_path(home, repository if revision == MAIN else pinned_name(repository, revision))


def pinned_name(repository: str, revision: str) -> str:
    return f"{repository}@{quote(revision, safe='')}"


def sidecar_to_fetch(listing: Listing) -> str | None:
    """The best sidecar. In place of a shared one, the whole one serves as well if it is here already."""
    for name in sidecar_names(listing.files):
        whole, cache = unshared_name(name), HubCache(listing.repository)
        return (
            whole if whole in listing.files and cache.blob(listing.checked(whole).digest).exists() else name
        )
    return None


def _is_sidecar_quant(quant: str | None) -> bool:
    return (quant or "").lower() == SIDECAR_QUANT


def _with_sidecar(model: str, names: Collection[str]) -> list[str]:
    sidecars = [] if names_a_drafter(model) else sidecar_names(names)[:1]
    return [shard for name in dict.fromkeys((*sidecars, model)) for shard in shard_names(name)]


def _checkpoint_files(names: Collection[str]) -> list[str]:
    """What a conversion reads, or nothing if any is absent. The weights go last, as they complete it."""
    weights = hf_checkpoint.weight_files(names)
    optional = [name for name in (*hf_checkpoint.OPTIONAL_FILES, *POOLING_FILES) if name in names]
    is_whole = weights and all(name in names for name in hf_checkpoint.DESCRIPTION_FILES)
    return [*hf_checkpoint.DESCRIPTION_FILES, *optional, *weights] if is_whole else []
