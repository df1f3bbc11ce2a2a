"""List and download a repository's files through the Hugging Face cache."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.reporter import Reporter, format_size

MAX_IMPLICIT_BYTES = 5_000_000_000
_ANSWER_SECONDS = 15


class HubError(ModelError):
    """The hub could not be reached, or refused."""


@dataclass(frozen=True)
class Listing:
    """A repository's current revision, and the size of each file by its path."""

    repository: str
    revision: str | None
    sizes: Mapping[str, int]


def cached_snapshots(repository: str) -> list[Path]:
    """The folders of this repository's downloaded revisions, newest first. Uses no network."""
    snapshots = (_cache_folder() / f"models--{repository.replace('/', '--')}").glob("snapshots/*/")
    return sorted(snapshots, key=lambda folder: folder.stat().st_mtime, reverse=True)


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def list_files(repository: str) -> Listing:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with _explained(repository):
        # The listing has no time limit and retries for long, so ask something that fails fast first.
        revision = HfApi().model_info(repository, timeout=_ANSWER_SECONDS).sha
        entries = HfApi().list_repo_tree(repository, recursive=True)
        sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    return Listing(repository, revision, sizes)


def download(listing: Listing, names: Sequence[str], reporter: Reporter) -> Path:
    """Fetch those of the files that the cache lacks, their size stated first. Returns their folder."""
    repository = listing.repository
    current = [folder for folder in cached_snapshots(repository) if folder.name == listing.revision]
    cached = files_in(current[0]) if current else []
    missing = {name: listing.sizes[name] for name in names if name not in cached}
    total = sum(missing.values())
    if total > MAX_IMPLICIT_BYTES:
        raise ModelError(
            f"{repository} is a download of {format_size(total)}, and one over "
            f"{format_size(MAX_IMPLICIT_BYTES)} is never started unasked. Fetch it, then run this again:\n"
            f"  {shlex.join(['hf', 'download', repository, *names])}"
        )
    require_space(_cache_folder(), total)
    reporter.note(f"Downloading {repository} ({format_size(total)}) from huggingface.co.")
    label, done, revision = f"Downloading {repository}", 0, None
    for name in names:
        path = fetch(repository, name, revision, _progress_bar(reporter, label, done, total))
        folder = path.parents[name.count("/")]
        revision = folder.name  # an upload meanwhile must not mix two versions
        done += missing.get(name, 0)
        reporter.progress(label, done, total)
    return folder


def fetch(repository: str, name: str, revision: str | None = None, bar: type | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    with _explained(repository):
        bar = bar or _progress_bar(Reporter(), name, 0, 0)
        return Path(hf_hub_download(repository, name, revision=revision, tqdm_class=bar))


def require_space(folder: Path, size: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise ModelError(f"{folder} has {format_size(free)} free, but the model needs {format_size(size)}")


def _cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _progress_bar(reporter: Reporter, label: str, before: int, total: int) -> type:
    """The hub client reports through a tqdm class; this one draws nothing and calls the reporter."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            reporter.progress(label, min(before + self.n, total), total)

    return Bar


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise HubError(f"{repository} is not downloaded, and HF_HUB_OFFLINE is set") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        remedy = (
            "Check the name; a gated or private one needs HF_TOKEN" if status < 429 else "Try again later"
        )
        raise HubError(f"cannot get {repository}: the hub answered {status}. {remedy}") from error
    except Exception as error:  # the client's transport and its exceptions change between releases
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise HubError(
            f"cannot download {repository}: {cause}. Check the network, or pass a GGUF file with -m; "
            "flash-next:tiny needs no download"
        ) from error
