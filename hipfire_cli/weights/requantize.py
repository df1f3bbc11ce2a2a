"""Narrowing a model's dense weights, so that a token reads fewer bytes.

The narrowed tensors are kept in an overlay: a GGUF that holds them alone, and is laid over the model.
"""

import ctypes
import hashlib
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.errors import ModelError
from hipfire_cli.kernel_files import host_library
from hipfire_cli.reporter import Reporter, format_size
from hipfire_cli.system.files import exclusive, read_at, replacing, require_space
from hipfire_cli.weights.checksum import matches_checksum, record_checksum
from hipfire_cli.weights.convert import new_gguf
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf
from hipfire_cli.weights.sidecar import block_of, head_block
from hipfire_cli.weights.tensor import BF16, F16, F32, Q4_K, Q5_0, Q6_K, Q8_0, Tensor, TensorType, placeholder

# Raise this when the output changes, and older overlays are made again.
FORMAT_VERSION = 1
OVERLAY_TYPE = "hipfire-overlay"  # its architecture, its `general.type`, and the start of its keys

# The second type is for rows that are no multiple of 256.
LEVELS = {"q6": (Q6_K, Q8_0), "q4": (Q4_K, Q5_0)}

# By name, without `blk.N.` and `.weight`. What none of these matches is left alone.
_DENSE = re.compile(r"output|attn_(q|k|v|qkv|gate|qkv_gate)|ssm_out|ffn_(gate|up|gate_up|down)")
_SENSITIVE = re.compile(
    r"attn_output|ffn_(gate|up|gate_up|down)_shexp|(hc_attn|hc_ffn|output_hc)_(down|down_inject|up)"
)
_ROUTER = "ffn_gate_inp"
_SOURCE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_1")

_WEIGHTS_AT_ONCE = 1 << 20
_SAMPLED_BYTES = 256


@dataclass(frozen=True)
class StoredOverlay:
    """A file in the overlays' folder. `source` and `level` are None if it does not open."""

    path: Path
    source: Path | None
    level: str | None

    @property
    def is_current(self) -> bool:
        try:
            source = self.source and open_gguf(self.source)
            return bool(source and self.level and _read(self.path, source, self.level, remember=False))
        except ModelError:
            return False


def requantize(
    model: GgufModel, level: str, home: Path, reporter: Reporter, *, threads: int, write: bool = True
) -> GgufModel:
    """`model` with its dense weights narrowed. Without `write`, the result may only be planned with."""
    path = _overlay_path(model, level, home)
    tensors = _read(path, model, level, remember=write)
    if not tensors:
        tensors = _plan(model, level)
        if not tensors:
            reporter.note(f"--requantize {level} changes nothing: the dense weights are that narrow already.")
            return model
        if write:
            tensors = _obtain(path, model, level, tensors, reporter, threads)
    return replace(model, tensors=model.tensors | tensors, requantized=level)


def stored_overlays(home: Path) -> Iterator[StoredOverlay]:
    """The files of narrowed weights, unfinished ones too."""
    for path in sorted(_folder(home).glob("*")):
        if path.suffix not in (".gguf", ".partial"):
            continue
        try:
            keys = open_gguf(path).metadata.scoped(OVERLAY_TYPE)
        except ModelError:
            yield StoredOverlay(path, None, None)
            continue
        with suppress(ModelError):  # The user may have put a model there.
            yield StoredOverlay(path, Path(os.fsdecode(bytes(keys.integers("source")))), keys.string("level"))


def overlay_lock(path: Path) -> Path:
    """One for the folder: a second narrowing would find no core free anyway."""
    return path.with_name(".lock")


def _folder(home: Path) -> Path:
    return home / "requantized"


def _overlay_path(model: GgufModel, level: str, home: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(model.path.resolve())).hexdigest()[:16]
    return _folder(home) / f"{digest}-{level}.gguf"


def _read(path: Path, model: GgufModel, level: str, *, remember: bool) -> dict[str, Tensor]:
    """The overlay's tensors, or nothing unless it is undamaged, in this format, and of this very model."""
    with suppress(ModelError):
        overlay = open_gguf(path)
        keys = overlay.metadata.scoped(OVERLAY_TYPE)
        if path.suffix == ".gguf" and keys.integer("version") == FORMAT_VERSION:
            current = (keys.string("level"), keys.string("fingerprint")) == (level, _fingerprint(model))
            return overlay.tensors if current and matches_checksum(path, remember=remember) else {}
    return {}


def _fingerprint(model: GgufModel) -> str:
    """A checksum would take minutes. Some stores give all files one time, so matrices are sampled too."""
    digest = hashlib.sha256()
    for path in dict.fromkeys(tensor.path for tensor in model.tensors.values()):
        status = path.stat()
        digest.update(repr((status.st_size, status.st_mtime_ns)).encode())
    for name, tensor in model.tensors.items():
        digest.update(repr((name, tensor.type.id, tensor.shape)).encode())
        if _DENSE.fullmatch(_role(name)):
            digest.update(tensor.data.reshape(-1)[:_SAMPLED_BYTES].data)
    return digest.hexdigest()


def _role(name: str) -> str:
    return (name if block_of(name) is None else name.split(".", 2)[2]).removesuffix(".weight")


def _sources(model: GgufModel) -> dict[str, Tensor]:
    """A tied output matrix becomes a tensor of its own, so that the embedding keeps its precision."""
    tensors, embedding = model.tensors, model.tensors.get("token_embd.weight")
    is_tied = embedding and "output" not in map(_role, tensors)
    return tensors | {"output.weight": embedding} if embedding and is_tied else tensors


def _plan(model: GgufModel, level: str) -> dict[str, Tensor]:
    """The tensors to replace, without their values. A head only drafts, and is left as it is."""
    head = head_block(model)
    planned = {}
    for name, source in _sources(model).items():
        of_head = head is not None and (block_of(name) or 0) >= head
        if not of_head and (type_ := _narrower_type(_role(name), source, level)):
            data = placeholder(type_, source.shape)
            planned[name] = replace(source, name=name, type=type_, data=data)
    return planned


def _narrower_type(role: str, tensor: Tensor, level: str) -> TensorType | None:
    if role == _ROUTER:
        is_exact = tensor.type == F32 and not tensor.data.view("<u2")[..., ::2].any()
        return BF16 if is_exact else None
    types = LEVELS[level] if _DENSE.fullmatch(role) else (Q8_0,) if _SENSITIVE.fullmatch(role) else ()
    width = tensor.shape[-1]
    type_ = next((type_ for type_ in types if width % type_.block_weights == 0), None)
    if type_ and tensor.type.name in _SOURCE_TYPES and type_.row_bytes(width) < tensor.type.row_bytes(width):
        return type_
    return None


def _obtain(
    path: Path, model: GgufModel, level: str, planned: dict[str, Tensor], reporter: Reporter, threads: int
) -> dict[str, Tensor]:
    """A second process waits for the first, and reuses its work."""
    size = sum(tensor.nbytes for tensor in planned.values())
    try:
        with exclusive(overlay_lock(path), lambda: reporter.note("Waiting for another --requantize to end.")):
            if tensors := _read(path, model, level, remember=True):
                return tensors
            for useless in (path, *path.parent.glob(".*.partial")):  # stale, or left by a killed process
                useless.unlink(missing_ok=True)
            require_space(path.parent, size)
            reporter.note(f"Narrowing the dense weights to {level}, once: {format_size(size)} in {path}.")
            with replacing(path) as partial:
                _fill(_lay_out(partial, model, level, planned), model, reporter, threads)
                record_checksum(path, partial)
            return open_gguf(path).tensors
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ModelError(
            f"cannot write {path}: {error.strerror or error}. HIPFIRE_HOME chooses another folder"
        ) from error


def _lay_out(path: Path, model: GgufModel, level: str, planned: dict[str, Tensor]) -> GgufModel:
    """Write the header, and leave room for the tensors."""
    keys = {
        "version": FORMAT_VERSION,
        "level": level,
        "source": list(os.fsencode(model.path.resolve())),  # a path need not be UTF-8
        "fingerprint": _fingerprint(model),
    }
    metadata = {"general.type": OVERLAY_TYPE} | {f"{OVERLAY_TYPE}.{key}": keys[key] for key in keys}
    entries = [(name, tensor.type, tensor.shape) for name, tensor in planned.items()]
    with new_gguf(path, OVERLAY_TYPE, metadata, entries) as writer:
        sizes = path.stat().st_size, *(tensor.nbytes for tensor in planned.values())
        os.truncate(path, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    return open_gguf(path)


def _fill(overlay: GgufModel, model: GgufModel, reporter: Reporter, threads: int) -> None:
    """Writes the tensors in pieces, without mapping them, so that memory stays small for any model."""
    sources = _sources(model)
    counts = {tensor: math.prod(tensor.shape) for tensor in overlay.tensors.values()}
    with ExitStack() as stack:
        paths = {sources[name].path for name in overlay.tensors}
        inputs = {path: stack.enter_context(path.open("rb")) for path in paths}

        def narrow(piece: tuple[Tensor, int]) -> int:
            target, start = piece
            source, count = sources[target.name], min(_WEIGHTS_AT_ONCE, counts[target] - start)
            size, offset = source.type.row_bytes(count), source.offset + source.type.row_bytes(start)
            if read_at(inputs[source.path], stored := bytearray(size), offset) < size:
                raise ModelError(f"{source.path} was cut short while it was being read")
            if (blocks := quantize(bytes(stored), source.type, target.type)) is None:
                raise ModelError(f"{source.path} is damaged: {source.name} holds a NaN or an infinity")
            with overlay.path.open("r+b") as file:
                file.seek(target.offset + target.type.row_bytes(start))
                file.write(blocks)
            return count

        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        pieces = [(tensor, at) for tensor in counts for at in range(0, counts[tensor], _WEIGHTS_AT_ONCE)]
        done, total = 0, sum(counts.values())
        for count in pool.map(narrow, pieces):
            done += count
            reporter.progress("Narrowing the dense weights", done, total)


def as_q8_0(tensor: Tensor, threads: int) -> Tensor:
    """A copy in memory."""
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    data = np.empty((len(rows), Q8_0.row_bytes(tensor.shape[-1])), np.uint8)
    step = max(_WEIGHTS_AT_ONCE // tensor.shape[-1], 1)

    def narrow(start: int) -> None:
        if (blocks := quantize(rows[start : start + step].tobytes(), tensor.type, Q8_0)) is None:
            raise ModelError(f"{tensor.path} is damaged: {tensor.name} holds a NaN or an infinity")
        data[start : start + step].reshape(-1)[:] = np.frombuffer(blocks, np.uint8)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(narrow, range(0, len(rows), step)))
    return replace(tensor, type=Q8_0, data=data.reshape(*tensor.shape[:-1], -1))


def float_rows(tensor: Tensor, indices: NDArray[np.integer]) -> NDArray[np.float32]:
    """Those rows of a matrix. The narrower types come by way of Q8_0."""
    rows = replace(tensor, shape=(*indices.shape, tensor.shape[-1]), data=tensor.data[indices])
    return (rows if rows.type in (F32, F16, BF16, Q8_0) else as_q8_0(rows, 1)).floats()


def quantize(stored: bytes, source: TensorType, target: TensorType) -> bytes | None:
    """Whole blocks of one type as those of another. None if a weight is not finite."""
    if target == BF16:
        return np.frombuffer(stored, "<u2")[1::2].tobytes()
    count = len(stored) // source.block_bytes * source.block_weights
    blocks = ctypes.create_string_buffer(target.row_bytes(count))
    return blocks.raw if host_library().quantize(stored, source.id, blocks, target.id, count) else None
