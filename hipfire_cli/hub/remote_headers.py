"""The headers of files on the hub, read by ranges into a scratch folder, where they open as models."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.hub.download import RemoteFile, fetch, read_bytes, stored_path
from hipfire_cli.hub.hf_cache import HubCache
from hipfire_cli.reporter import Reporter
from hipfire_cli.system.files import show_start
from hipfire_cli.weights.convert import tower_path, write_headers
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.gguf_header import MAX_HEADER_BYTES, HeaderPendingError, read_file, vocabulary_bytes

FIRST_BYTES = 1 << 17  # which hold the index of a thousand tensors
_LONGEST_STEP = 1 << 22
_OVERLAP_BYTES = 1 << 12
_CONNECTIONS = 8


class RemoteHeaders:
    """GGUF files whose starts are laid out in `folder`. `sizes` has their whole sizes, for `open_gguf`.

    Nearly all of a header is its vocabulary, which a repository's files share, so that is fetched once.
    """

    def __init__(self, folder: Path, reporter: Reporter) -> None:
        self._folder, self._reporter, self._vocabulary = folder, reporter, b""
        self.sizes: dict[Path, int] = {}

    def path(self, file: RemoteFile) -> Path:
        return self._folder / file.repository / file.name

    def read(self, files: Sequence[RemoteFile]) -> None:
        """The first of `files` should have the vocabulary."""
        files = [file for file in files if self.path(file) not in self.sizes]
        if files and not self._vocabulary:
            self._read(first := files.pop(0))
            with suppress(ModelError):
                self._vocabulary = vocabulary_bytes(self.path(first))
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            for done, _ in enumerate(pool.map(self._read, files), 1):
                self._reporter.progress("Reading headers", done, len(files))

    def _read(self, file: RemoteFile) -> None:
        """A header does not state its length, so ever more is fetched until it can be read."""
        path, step = self.path(file), FIRST_BYTES
        path.parent.mkdir(parents=True, exist_ok=True)
        self.sizes[path] = file.size
        if stored := stored_path(HubCache(file.repository), file):
            show_start(stored, path, MAX_HEADER_BYTES)
            return
        path.write_bytes(self._start_of(file))
        while _is_pending(path, file.size):
            step = min(4 * step, _LONGEST_STEP)
            with path.open("ab") as stream:
                stream.write(read_bytes(file, stream.tell(), stream.tell() + step, self._reporter))

    def _start_of(self, file: RemoteFile) -> bytes:
        """It goes on past a vocabulary that begins and ends as the known one does, and is as long."""
        start, known = read_bytes(file, 0, FIRST_BYTES, self._reporter), self._vocabulary
        at = start.find(known[:_OVERLAP_BYTES])
        if len(known) <= FIRST_BYTES or at < 0 or not known.startswith(start[at:]):
            return start
        rest = read_bytes(
            file, at + len(known) - _OVERLAP_BYTES, at + len(known) + FIRST_BYTES, self._reporter
        )
        return (
            start[:at] + known[:-_OVERLAP_BYTES] + rest if rest.startswith(known[-_OVERLAP_BYTES:]) else start
        )


def _is_pending(path: Path, whole_size: int) -> bool:
    try:
        read_file(path, whole_size)
    except ModelError as error:  # Any other is met again when the model is opened.
        return isinstance(error, HeaderPendingError)
    return False


def planned_conversion(
    files: Sequence[RemoteFile], folder: Path, reporter: Reporter
) -> tuple[GgufModel, int, int]:
    """The model that a checkpoint would be converted to, without its weights; its size; and its tower's."""
    repository = files[0].repository
    weights = [file for file in files if file.name.endswith(".safetensors")]
    for file in files:
        if file not in weights:
            (folder / file.name).parent.mkdir(exist_ok=True)
            fetch(file, folder / file.name, reporter)
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        indexes = pool.map(lambda file: _tensor_shapes(file, reporter), weights)
        shapes = {name: shape for index in indexes for name, shape in index.items()}
    path = folder / "converted.gguf"
    try:
        sizes = write_headers(folder, shapes, path, repository.partition("/")[2])
        return open_gguf(path, sizes), sizes[path], sizes.get(tower_path(path), 0)
    except ModelError as error:
        raise ModelError(str(error).replace(str(folder), repository)) from None


def _tensor_shapes(file: RemoteFile, reporter: Reporter) -> dict[str, tuple[int, ...]]:
    """A safetensors file begins with the length of its index, which is JSON."""
    length = int.from_bytes(read_bytes(file, 0, 8, reporter), "little")
    if length <= min(file.size, MAX_HEADER_BYTES):
        text = read_bytes(file, 8, 8 + length, reporter)
        with suppress(ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
            entries = json.loads(text).items()
            return {name: tuple(map(int, each["shape"])) for name, each in entries if name != "__metadata__"}
    raise ModelError(f"cannot convert {file.repository}: {file.name} is not a safetensors file")
