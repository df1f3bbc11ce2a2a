"""Checksums of the weights that hipfire derives and stores, so that a damaged file is made again.

Each is in a hidden JSON record beside its file, with the file's status when it last matched. The file is read
again only if that has changed, or after a day, since a failing disk changes no status.
"""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path

from hipfire_cli.system.files import replacing

FORMAT = 1
_TRUSTED_NS = 24 * 3600 * 10**9


def record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.checksum")


def record_checksum(path: Path, written: Path) -> None:
    """Records the checksum of `written`, which is about to become `path`."""
    _write(path, _checksum(written), None)


def matches_checksum(path: Path, *, remember: bool) -> bool:
    """Whether the file is as it was written. With `remember`, the next call need not read it.

    A file from a release that kept no checksums is taken as it is, and checked from then on.
    """
    try:
        status = path.stat()
        stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        expected, matched_stamp, matched_ns = _read(path)
        # A write within the clock's tick of the record may have left the status as it was.
        is_recent = max(status.st_ctime_ns, time.time_ns() - _TRUSTED_NS) < matched_ns
        if (stamp == matched_stamp and is_recent) or not (expected or remember):
            return True
        found = _checksum(path)
    except (KeyError, OSError, RecursionError, TypeError, ValueError):
        return False
    if expected not in (None, found):
        return False
    if remember:
        with suppress(OSError):  # A folder that cannot be written still serves.
            _write(path, found, stamp)
    return True


def _read(path: Path) -> tuple[str | None, object, int]:
    """The checksum, the status when the file last matched it, and when that was."""
    try:
        record = json.loads(record_path(path).read_bytes())
    except FileNotFoundError:
        return None, None, 0
    if record["format"] != FORMAT:
        return None, None, 0
    return str(record["xxh3_128"]), record["status"], record_path(path).stat().st_mtime_ns


def _write(path: Path, checksum: str, stamp: list[int] | None) -> None:
    with replacing(record_path(path)) as partial:
        partial.write_text(json.dumps({"format": FORMAT, "xxh3_128": checksum, "status": stamp}) + "\n")


def _checksum(path: Path) -> str:
    from xxhash import xxh3_128

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
