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
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.cards import MAIN
from hipfire_cli.hub.hf_cache import HubCache, digest_of
from hipfire_cli.reporter import SILENT, Reporter, format_size
from hipfire_cli.system.files import is_plain_name, remove, require_space, scratch_folder, show_start
from hipfire_cli.weights.gguf_header import MAX_HEADER_BYTES, HeaderPendingError, read_file

_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NEEDS_TOKEN = "a gated or private repository needs HF_TOKEN, from an account that has access"

MAX_IMPLICIT_BYTES = 10_000_000_000  # which admits models of up to 14B weights at 4 bits
RANGE_BYTES = 1 << 28  # the hub refuses to send a very large file in one piece
RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
LONGEST_WAIT_SECONDS = 3600
_FIRST_HEADER_BYTES = 1 << 20
_HASHED_AT_ONCE = 1 << 24
_SHA256_DIGITS = 64


class HubError(ModelError):
    """The hub refused."""


class HubUnavailableError(HubError):
    """The hub could not be reached, or is busy. Trying again may help."""


class HubBusyError(HubUnavailableError):
    """The hub answered, but not now. `seconds` is the wait that it asked for, if any."""

    def __init__(self, message: str, seconds: int | None) -> None:
        super().__init__(message)
        self.seconds = seconds


# Raises ModelError unless the files in a folder are worth fetching. Some are only begun, and the mapping
# gives their whole sizes.
Vet = Callable[[Path, Mapping[Path, int], set[Path]], None]
"""Is given a folder with the files' starts, their whole sizes, and those that are still to be fetched."""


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
    """The files of a repository at one commit, by name."""

    repository: str
    revision: str
    files: Mapping[str, RemoteFile]

    def checked(self, name: str) -> RemoteFile:
        """The file `name`, once its revision, name and digest are known to be safe as parts of a path."""
        if name not in self.files:
            raise ModelError(f"{self.repository} is incomplete: it lacks {name}")
        if not _DIGEST.fullmatch(self.revision) or {"", ".", ".."} & set(name.split("/")):
            raise HubError(f"the hub's listing of {self.repository} is not valid, at {name!r}")
        if not all(map(is_plain_name, name.split("/"))):
            raise ModelError(f"{self.repository} has a file that this system cannot name: {name!r}")
        if not _DIGEST.fullmatch(self.files[name].digest):
            raise HubError(f"the hub withholds the checksums of {self.repository}: {_NEEDS_TOKEN}")
        return self.files[name]


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def list_files(repository: str, revision: str = MAIN, reporter: Reporter = SILENT) -> Listing:
    """A busy hub is waited for, but a machine without a network is told so at once."""
    failures = 0
    while True:
        try:
            return _list_files(repository, revision)
        except HubBusyError as error:
            if not _wait(error, failures, "The hub is busy", reporter):
                raise
            failures += 1


def _list_files(repository: str, revision: str) -> Listing:
    from huggingface_hub import HfApi, constants
    from huggingface_hub.hf_api import RepoFile

    files, asked = {}, None if revision == MAIN else revision
    with _explained(repository):
        # The listing has no time limit and retries for long, so ask something that fails fast first.
        commit = str(
            HfApi().model_info(repository, revision=asked, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        )
        for entry in HfApi().list_repo_tree(repository, recursive=True, revision=commit):
            if isinstance(entry, RepoFile):
                digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
                files[entry.path] = RemoteFile(repository, commit, entry.path, entry.size, digest)
    return Listing(repository, commit, files)


def _wait(error: HubUnavailableError, failures: int, what: str, reporter: Reporter) -> bool:
    """Sleep before another try. Returns False if there should be none."""
    asked = error.seconds if isinstance(error, HubBusyError) else None
    if failures == len(RETRY_SECONDS) or (asked or 0) > LONGEST_WAIT_SECONDS:
        return False
    seconds = RETRY_SECONDS[failures] if asked is None else asked + 1  # the hub rounds down
    reporter.note(f"{what}; trying again in {seconds} s.")
    time.sleep(seconds)
    return True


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
        reason = " ".join(str(error.server_message or "").split())[:300].rstrip(".")
        answer = f"cannot get {repository}: the hub answered {status}{f' ({reason})' if reason else ''}"
        if status >= HTTPStatus.TOO_MANY_REQUESTS or status == HTTPStatus.REQUEST_TIMEOUT:
            seconds = _asked_wait(error.response.headers)
            when = f"in {seconds} s" if seconds else "later"
            raise HubBusyError(f"{answer}. Try again {when}", seconds) from error
        if isinstance(error, errors.GatedRepoError):
            answer += ". Ask for access on its page, and set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError) or not reason:
            answer += f". Check the name; {_NEEDS_TOKEN}"
        elif status == HTTPStatus.UNAUTHORIZED:
            answer += ". Renew or unset HF_TOKEN, or run `hf auth login`"
        raise HubError(answer) from error
    except errors.HFValidationError as error:
        raise HubError(f"{repository} is not a valid name for a repository") from error
    except Exception as error:  # the client's transport and its exceptions change between releases
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise HubUnavailableError(
            f"cannot download {repository}: {cause}. Check the network, or pass a GGUF file with -m; "
            "flash-next:tiny needs no download"
        ) from error


def _asked_wait(headers: Mapping[str, str]) -> int | None:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return int(limit.reset_in_seconds)
    delay = headers.get("Retry-After", "")
    return int(delay) if re.fullmatch("[0-9]{1,9}", delay) else None


def download(
    files: Sequence[RemoteFile],
    reporter: Reporter,
    *,
    implicit: str | None,
    revision: str = MAIN,
    vet: Vet | None = None,
) -> Path:
    """Fetch, in order, those of one commit's files that are missing or damaged. Returns their folder.

    `implicit` is the model's name if the user did not ask for a download, which is then limited in size.
    `vet` sees the headers of GGUF files before any weights are fetched.
    """
    repository, commit = files[0].repository, files[0].revision
    cache, reporter = HubCache(repository), _with_hub_settings(reporter)
    snapshot = cache.snapshot(commit)
    absent = [file for file in files if not stored_path(cache, file)]
    if implicit and (size := _bytes_to_come(cache, absent)) > MAX_IMPLICIT_BYTES:
        raise ModelError(
            f"{implicit} is a download of {format_size(size)}, which is too large to start unasked. "
            f"Fetch it with: hipfire pull {implicit}"
        )
    damaged = [
        file
        for file in files
        if (path := stored_path(cache, file)) and not is_intact(path, reporter, file.digest)
    ]
    held = cache.copies(revision)
    if not (absent or damaged) and all(stored_path(cache, file) in held.get(file.name, ()) for file in files):
        return snapshot
    for file in damaged:
        reporter.note(f"{file.name} is damaged, and is fetched again.")
    with cache.locked(lambda: reporter.note(f"Waiting for another download from {repository} to end.")):
        missing = [file for file in files if file in damaged or not stored_path(cache, file)]
        for file in files:
            cache.drop_stale_partials(file.name, file.digest, revision)
        require_space(cache.folder, to_come := _bytes_to_come(cache, missing))
        # All are begun at once, so that the model is listed, and can be removed, from the start.
        partials = {file: cache.partial(file.name, file.digest) for file in missing}
        for partial in partials.values():
            cache.begin(partial, revision)
        if vet:
            for file, partial in partials.items():
                _fetch_header(file, partial, reporter)
            _show_headers(vet, cache, files, partials)
        advance = _announce(files, to_come, reporter)
        if begun := to_come - _bytes_to_come(cache, missing):
            advance(begun)
        for file in files:
            path, blob = snapshot / file.name, cache.blob(file.digest)
            if file in partials:
                fetch(file, partials[file], reporter, advance)
                cache.keep(partials[file], file.digest)
            cache.hold(path, revision)
            if _size(path) != file.size or (file in partials and not path.samefile(blob)):
                cache.link(commit, file.name, file.digest)
    return snapshot


def is_intact(path: Path, reporter: Reporter, digest: str | None = None) -> bool:
    """Whether a cached file has its checksum. By default that is its blob's name, if it has such a one."""
    digest = digest or digest_of(path) or ""
    if not _DIGEST.fullmatch(digest):
        return True
    with path.open("rb") as stream:
        return _checksum(stream, digest, path.stat().st_size, reporter).hexdigest() == digest


def fetch(
    file: RemoteFile, path: Path, reporter: Reporter = SILENT, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Append what `path` lacks of `file`, and check the whole. `advance` is told each piece's size."""
    with _appending(path) as stream:
        checksum = _checksum(stream, file.digest, file.size, reporter)
        for piece in _pieces(file, stream.tell(), file.size, reporter):
            stream.write(piece)
            checksum.update(piece)
            advance(len(piece))
        stream.flush()
        os.fsync(stream.fileno())
    if checksum.hexdigest() != file.digest:
        remove(path)
        raise ModelError(f"{file.name} arrived with the wrong checksum, and was discarded. Try again")


def _fetch_header(file: RemoteFile, path: Path, reporter: Reporter) -> None:
    """A header does not state its length, so ever more is fetched until it can be read."""
    wanted = min(_FIRST_HEADER_BYTES, RANGE_BYTES)
    while True:
        with _appending(path) as stream:
            for piece in _pieces(file, stream.tell(), min(wanted, file.size), reporter):
                stream.write(piece)
        try:
            read_file(path, file.size)
        except HeaderPendingError:
            wanted *= 2
            continue
        except ModelError:  # The vetting meets it again, and knows whether it matters.
            pass
        return


def _show_headers(
    vet: Vet, cache: HubCache, files: Sequence[RemoteFile], partials: dict[RemoteFile, Path]
) -> None:
    """Lay the files out under their own names for `vet`. If it refuses, nothing new stays."""
    with scratch_folder() as scratch:
        folder = Path(scratch)
        for file in files:
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            source = partials.get(file) or stored_path(cache, file) or cache.blob(file.digest)
            show_start(source, folder / file.name, MAX_HEADER_BYTES)
        try:
            vet(
                folder,
                {folder / file.name: file.size for file in files},
                {folder / file.name for file in partials},
            )
        except ModelError as error:
            cache.delete(path for path in partials.values() if path.stat().st_size <= MAX_HEADER_BYTES)
            raise ModelError(str(error).replace(f"{folder}{os.sep}", "")) from None


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("a+b") as stream:
            yield stream
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ModelError(
            f"the disk filled up while {path} was being written. Make room, and the same command resumes"
        ) from error


def _checksum(stream: BinaryIO, digest: str, whole_size: int, reporter: Reporter) -> "hashlib._Hash":
    """The checksum of what `stream` holds, of the same kind as `digest`."""
    is_large = len(digest) == _SHA256_DIGITS
    checksum = (
        hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % whole_size, usedforsecurity=False)
    )
    present = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    while piece := stream.read(_HASHED_AT_ONCE):
        checksum.update(piece)
        if present > _HASHED_AT_ONCE:
            reporter.progress(f"Checking {Path(stream.name).name}", stream.tell(), present)
    return checksum


def read_bytes(file: RemoteFile, start: int, end: int, reporter: Reporter) -> bytes:
    """The file's bytes from `start` to `end`, or to its own end."""
    return b"".join(_pieces(file, start, min(end, file.size), reporter, kept=False))[: end - start]


def _pieces(file: RemoteFile, at: int, end: int, reporter: Reporter, *, kept: bool = True) -> Iterator[bytes]:
    """The file's bytes from `at` to at least `end`, in ranges that are retried when they break off."""
    failures = 0
    while at < end:
        try:
            for piece in _read_range(file, at, min(at + RANGE_BYTES, end)):
                at, failures = at + len(piece), 0
                yield piece
                if at > end:  # from a mirror that ignores ranges
                    return
        except HubUnavailableError as error:
            what = "The hub is busy" if isinstance(error, HubBusyError) else f"{file.name} broke off"
            if not _wait(error, failures, what, reporter):
                resumes = ". What has arrived is kept, and the same command resumes" * kept
                raise HubError(f"{error}{resumes}") from error
            failures += 1


def _with_hub_settings(reporter: Reporter) -> Reporter:
    from huggingface_hub import constants

    return replace(reporter, progress=SILENT.progress) if constants.HF_HUB_DISABLE_PROGRESS_BARS else reporter


def _announce(files: Sequence[RemoteFile], to_come: int, reporter: Reporter) -> Callable[[int], None]:
    """State the size. Returns what moves the progress bar."""
    from huggingface_hub import constants

    label = f"Downloading {files[0].repository}"
    total = sum(file.size for file in files)
    if to_come:
        rest = f" of {format_size(total)} to go" if to_come < total else ""
        reporter.note(f"{label} ({format_size(to_come)}{rest}) from {urlsplit(constants.ENDPOINT).hostname}.")
    done = total - to_come

    def advance(size: int) -> None:
        nonlocal done
        done += size
        reporter.progress(label, done, total)

    return advance


def bytes_to_fetch(files: Sequence[RemoteFile]) -> int:
    """What the cache lacks of these files, which may be of several repositories."""
    absent = (file for file in files if not stored_path(HubCache(file.repository), file))
    return sum(_bytes_to_come(HubCache(file.repository), [file]) for file in absent)


def _bytes_to_come(cache: HubCache, files: Sequence[RemoteFile]) -> int:
    return sum(max(file.size - (_size(cache.partial(file.name, file.digest)) or 0), 0) for file in files)


def stored_path(cache: HubCache, file: RemoteFile) -> Path | None:
    """Where the cache has the file at its full size."""
    paths = cache.snapshot(file.revision) / file.name, cache.blob(file.digest)
    return next((path for path in paths if _size(path) == file.size), None)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
