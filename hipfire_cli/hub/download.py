"""A resumable downloader from huggingface.co into the Hugging Face cache.

The hub's own client discards a partial file when its process ends, and one shard can be 100 GB.
"""

import errno
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.files import require_space
from hipfire_cli.hub.hf_cache import HubCache
from hipfire_cli.reporter import SILENT, Reporter, format_size

_ANSWER_SECONDS = 15
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NEEDS_TOKEN = "a gated or private repository needs HF_TOKEN, from an account that has access"

MAX_IMPLICIT_BYTES = 5_000_000_000
RANGE_BYTES = 1 << 28  # the hub refuses to send a very large file in one piece
RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_HASHED_AT_ONCE = 1 << 24
_SHA256_DIGITS = 64


class HubError(ModelError):
    """The hub refused."""


class HubUnavailableError(HubError):
    """The hub could not be reached, or is busy. Trying again may help."""


@dataclass(frozen=True)
class RemoteFile:
    """A file on the hub. `digest` is a large file's SHA-256, or Git's SHA-1 of a small one."""

    repository: str
    revision: str
    name: str
    size: int
    digest: str


@dataclass(frozen=True)
class Listing:
    """The files of a repository's current revision, by name."""

    repository: str
    revision: str
    files: Mapping[str, RemoteFile]

    def checked(self, name: str) -> RemoteFile:
        """The file `name`, once its revision, name and digest are known to be safe as parts of a path."""
        if name not in self.files:
            raise ModelError(f"{self.repository} is incomplete: it lacks {name}")
        if not _DIGEST.fullmatch(self.revision) or {"", ".", ".."} & set(name.split("/")):
            raise HubError(f"the hub's listing of {self.repository} is not valid, at {name!r}")
        if not _DIGEST.fullmatch(self.files[name].digest):
            raise HubError(f"the hub withholds the checksums of {self.repository}: {_NEEDS_TOKEN}")
        return self.files[name]


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def list_files(repository: str) -> Listing:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    files = {}
    with _explained(repository):
        # The listing has no time limit and retries for long, so ask something that fails fast first.
        revision = str(HfApi().model_info(repository, timeout=_ANSWER_SECONDS).sha)
        for entry in HfApi().list_repo_tree(repository, recursive=True, revision=revision):
            if isinstance(entry, RepoFile):
                digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
                files[entry.path] = RemoteFile(repository, revision, entry.path, entry.size, digest)
    return Listing(repository, revision, files)


def _read_range(file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
    """The file's bytes from `start` to at least `end`, as they arrive."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    with (
        _explained(file.repository),
        get_session().stream(
            "GET",
            hf_hub_url(file.repository, file.name, revision=file.revision),
            headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        ) as response,
    ):
        hf_raise_for_status(response)
        # Some mirrors ignore the range, and send the whole file.
        at = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for piece in response.iter_bytes():
            if wanted := piece[max(start - at, 0) : file.size - at]:
                yield wanted
            at += len(piece)
            if at > file.size:
                break
        if at < end:
            raise EOFError(f"{file.name} ended early")


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """Turn the hub client's exceptions into errors that say what to do."""
    from huggingface_hub import errors

    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise HubError(f"{repository} is not downloaded, and HF_HUB_OFFLINE is set") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        answer = f"cannot get {repository}: the hub answered {status}"
        if status >= HTTPStatus.TOO_MANY_REQUESTS or status == HTTPStatus.REQUEST_TIMEOUT:
            raise HubUnavailableError(f"{answer}. Try again later") from error
        raise HubError(f"{answer}. Check the name; {_NEEDS_TOKEN}") from error
    except errors.HFValidationError as error:
        raise HubError(f"{repository} is not a valid name for a repository") from error
    except Exception as error:  # the client's transport and its exceptions change between releases
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise HubUnavailableError(
            f"cannot download {repository}: {cause}. Check the network, or pass a GGUF file with -m; "
            "flash-next:tiny needs no download"
        ) from error


def download(files: Sequence[RemoteFile], reporter: Reporter, *, implicit: str | None) -> Path:
    """Fetch, in order, those of one revision's files that the cache lacks. Returns their folder.

    `implicit` is the model's name if the user did not ask for a download, which is then limited in size.
    """
    repository, revision = files[0].repository, files[0].revision
    cache = HubCache(repository)
    snapshot = cache.snapshot(revision)
    if all(_size(snapshot / file.name) == file.size for file in files):
        return snapshot
    if implicit and (size := sum(_bytes_to_come(cache, file) for file in files)) > MAX_IMPLICIT_BYTES:
        raise ModelError(
            f"{implicit} is a download of {format_size(size)}, and one over "
            f"{format_size(MAX_IMPLICIT_BYTES)} is never started unasked. "
            f"Fetch it with: hipfire pull {implicit}"
        )
    with cache.locked(lambda: reporter.note(f"Waiting for another download from {repository} to end.")):
        for file in files:
            cache.drop_stale_partials(file.name, file.digest)
        advance = _announce(cache, files, reporter)
        # All are begun at once, so that the model is listed, and can be removed, from the start.
        partials = {
            file: cache.partial(file.name, file.digest) for file in files if not _is_stored(cache, file)
        }
        for partial in partials.values():
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        for file in files:
            if file in partials:
                fetch(file, partials[file], reporter, advance)
                cache.keep(partials[file], file.digest)
            if _size(snapshot / file.name) != file.size:
                cache.link(revision, file.name, file.digest)
        cache.set_main(revision)
    return snapshot


def fetch(
    file: RemoteFile, path: Path, reporter: Reporter = SILENT, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Append what `path` lacks of `file`, and check the whole. `advance` is told each piece's size."""
    is_large = len(file.digest) == _SHA256_DIGITS
    checksum = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    try:
        with path.open("a+b") as stream:
            present = stream.tell()
            stream.seek(0)
            while piece := stream.read(_HASHED_AT_ONCE):
                checksum.update(piece)
                reporter.progress(f"Checking {path.name}", stream.tell(), present)
            for piece in _pieces(file, present, reporter):
                stream.write(piece)
                checksum.update(piece)
                advance(len(piece))
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ModelError(
            f"the disk filled up while {path} was being written. Make room, and the same command resumes"
        ) from error
    if checksum.hexdigest() != file.digest:
        path.unlink()
        raise ModelError(f"{file.name} arrived with the wrong checksum, and was discarded. Try again")


def _pieces(file: RemoteFile, at: int, reporter: Reporter) -> Iterator[bytes]:
    """The file's bytes from `at` on, in ranges that are retried when they break off."""
    failures = 0
    while at < file.size:
        try:
            for piece in _read_range(file, at, min(at + RANGE_BYTES, file.size)):
                at, failures = at + len(piece), 0
                yield piece
        except HubUnavailableError as error:
            if failures == len(RETRY_SECONDS):
                raise HubError(f"{error}. What has arrived is kept, and the same command resumes") from error
            reporter.note(f"{file.name} broke off; trying again in {RETRY_SECONDS[failures]} s.")
            time.sleep(RETRY_SECONDS[failures])
            failures += 1


def _announce(cache: HubCache, files: Sequence[RemoteFile], reporter: Reporter) -> Callable[[int], None]:
    """Check the free space and state the size. Returns what moves the progress bar."""
    label = f"Downloading {files[0].repository}"
    total, to_come = sum(file.size for file in files), sum(_bytes_to_come(cache, file) for file in files)
    require_space(cache.folder, to_come)
    if to_come:
        rest = f" of {format_size(total)} to go" if to_come < total else ""
        reporter.note(f"{label} ({format_size(to_come)}{rest}) from huggingface.co.")
    done = total - to_come

    def advance(size: int) -> None:
        nonlocal done
        done += size
        reporter.progress(label, done, total)

    return advance


def _bytes_to_come(cache: HubCache, file: RemoteFile) -> int:
    arrived = _size(cache.partial(file.name, file.digest)) or 0
    return 0 if _is_stored(cache, file) else max(file.size - arrived, 0)


def _is_stored(cache: HubCache, file: RemoteFile) -> bool:
    return file.size in (_size(cache.blob(file.digest)), _size(cache.snapshot(file.revision) / file.name))


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
