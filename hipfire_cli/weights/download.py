"""Download files into the Hugging Face cache, going on from wherever an earlier attempt stopped.

The hub's own client discards a partial file when its process ends, and one shard can be 100 GB.
"""

import errno
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.weights import hub
from hipfire_cli.weights.hub import RemoteFile
from hipfire_cli.weights.hub_cache import HubCache
from hipfire_cli.weights.reporter import SILENT, Reporter, format_size

MAX_IMPLICIT_BYTES = 5_000_000_000
RANGE_BYTES = 1 << 28  # the hub refuses to send a very large file in one piece
RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_HASHED_AT_ONCE = 1 << 24
_SHA256_DIGITS = 64


def download(files: Sequence[RemoteFile], reporter: Reporter, *, unasked: str | None) -> Path:
    """Fetch, in order, those of one revision's files that the cache lacks. Returns their folder.

    `unasked` is the model's name if the user did not ask for a download, which is then limited in size.
    """
    repository, revision = files[0].repository, files[0].revision
    cache = HubCache(repository)
    snapshot = cache.snapshot(revision)
    if all(_size(snapshot / file.name) == file.size for file in files):
        return snapshot
    if unasked and (size := sum(_bytes_to_come(cache, file) for file in files)) > MAX_IMPLICIT_BYTES:
        raise ModelError(
            f"{unasked} is a download of {format_size(size)}, and one over {format_size(MAX_IMPLICIT_BYTES)} "
            f"is never started unasked. Fetch it with: hipfire pull {unasked}"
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
    failures = 0
    while at < file.size:
        try:
            for piece in hub.read(file, at, min(at + RANGE_BYTES, file.size)):
                at, failures = at + len(piece), 0
                yield piece
        except hub.HubUnavailableError as error:
            if failures == len(RETRY_SECONDS):
                raise hub.HubError(
                    f"{error}. What has arrived is kept, and the same command resumes"
                ) from error
            reporter.note(f"{file.name} broke off; trying again in {RETRY_SECONDS[failures]} s.")
            time.sleep(RETRY_SECONDS[failures])
            failures += 1


def _announce(cache: HubCache, files: Sequence[RemoteFile], reporter: Reporter) -> Callable[[int], None]:
    """Check the free space and state the size. Returns what moves the progress bar."""
    label = f"Downloading {files[0].repository}"
    total, to_come = sum(file.size for file in files), sum(_bytes_to_come(cache, file) for file in files)
    hub.require_space(cache.folder, to_come)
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
