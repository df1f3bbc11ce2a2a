"""Noticing that a loaded model's file was overwritten or cut short. Its weights are still read from there."""

import ctypes
import hashlib
import os
import threading
import weakref
from collections.abc import Collection, Generator
from contextlib import closing
from pathlib import Path
from typing import IO, TypeVar

from hipfire_cli.errors import ModelError
from hipfire_cli.kernel_files import host_library
from hipfire_cli.system.files import open_shared
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.tensor import Tensor

T = TypeVar("T")

_GUARDING = threading.Lock()
_SAMPLE_BYTES = 256


def paths_of(model: GgufModel) -> list[Path]:
    """A model's shards, and any file of narrowed tensors."""
    return sorted({model.path, *(tensor.path for tensor in model.tensors.values())})


def identity(model: GgufModel) -> str:
    """A digest that changes when the model does. It takes each file's size and time too."""
    return content_digest(
        model, sorted((status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths_of(model)))
    )


def content_digest(model: GgufModel, extra: object = None) -> str:
    """A digest of the settings and each tensor's start. Hashing all would take as long as loading it."""
    digest, settings = hashlib.sha256(), model.metadata.scoped(model.architecture)
    digest.update(repr([extra, [(key, settings.value(key)) for key in settings.keys()]]).encode())  # noqa: SIM118
    for name, tensor in sorted(model.tensors.items()):
        digest.update(f"{name} {tensor.type.name} {tensor.shape}".encode())
        digest.update(tensor.data.reshape(-1)[:_SAMPLE_BYTES].tobytes())
    return digest.hexdigest()


class FileWatch:
    """Notices if a loaded file changes. Renaming or deleting it is no harm: the open one stays whole."""

    def __init__(self, models: Collection[GgufModel]) -> None:
        self.paths = sorted({path.absolute() for model in models for path in paths_of(model)})
        tensors = sorted((t for model in models for t in model.tensors.values()), key=lambda t: t.offset)
        last_in_mapping = {_mapping_start(tensor): tensor for tensor in tensors}
        self._files = list(map(_WatchedFile, last_in_mapping.values()))

    def check(self) -> None:
        for file in self._files:
            file.check()

    def during(self, steps: Generator[T, None, None]) -> Generator[T, None, None]:
        """Yields `steps`, but none that came from a changed file, which is also any failure's cause."""
        with closing(steps):
            while True:
                self.check()
                try:
                    step = next(steps)
                except StopIteration:
                    return
                finally:
                    self.check()
                yield step


class _WatchedFile:
    """A mapped file. While this lives, reading a part that is gone gives zeros, and not SIGBUS."""

    def __init__(self, last: Tensor) -> None:
        self._last, self._end = last, last.offset + last.nbytes
        self._file = open_shared(last.path)
        self._opened, start = os.fstat(self._file.fileno()), _mapping_start(last)
        with _GUARDING:
            self._slot = host_library().guard_mapping(*map(ctypes.c_uint64, (start, start + self._end)))
        weakref.finalize(self, _release, self._file, self._slot, last)

    def check(self) -> None:
        if fault := self._fault():
            raise ModelError(
                f"{self._last.path} {fault} while it was in use. Start hipfire again once it is whole. "
                "To swap a model safely, write the new one under another name, and rename it"
            )

    def _fault(self) -> str | None:
        try:
            now = os.fstat(self._file.fileno())
        except OSError:  # a network disk's server may drop the file
            return "became unreadable"
        if now.st_size < self._end:
            return "was cut short"
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            return "was overwritten"
        return "became unreadable" if host_library().mapping_faulted(self._slot) else None


def _release(file: IO[bytes], slot: int, mapped: Tensor) -> None:
    """`mapped` keeps the addresses from being reused while they are guarded."""
    host_library().release_mapping(slot)
    file.close()


def _mapping_start(tensor: Tensor) -> int:
    return tensor.data.ctypes.data - tensor.offset
