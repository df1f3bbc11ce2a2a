"""Write and rewrite GGUF files. Nothing is checked, so that tests can make faulty ones too."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hipfire_cli.system.files import move
from hipfire_cli.weights.gguf_header import read_file
from hipfire_cli.weights.tensor import BF16, F16, F32, Q8_0, Q8_0_BLOCK, TensorType
from tests.support.systems import WINDOWS

_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_KINDS = {
    "u1": 0,
    "i1": 1,
    "u2": 2,
    "i2": 3,
    "u4": 4,
    "i4": 5,
    "f4": 6,
    "b1": 7,
    "u8": 10,
    "i8": 11,
    "f8": 12,
}


@dataclass(frozen=True)
class Packed:
    """A tensor as stored. An opened model's `Tensor` serves wherever this does."""

    type: TensorType
    shape: tuple[int, ...]
    data: np.ndarray


def pack(values: np.ndarray, type_: TensorType = F32) -> Packed:
    """Round to F32, F16, BF16 or Q8_0."""
    values = np.ascontiguousarray(values, np.float32)
    if type_ == Q8_0:
        groups = values.reshape(-1, Q8_0.block_weights)
        scales = np.abs(groups).max(1, keepdims=True) / 127
        data = np.empty(len(groups), Q8_0_BLOCK)
        data["scale"], data["quants"] = scales[:, 0], np.rint(groups / np.where(scales, scales, 1))
    elif type_ == BF16:
        data = ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    else:
        data = values.astype({F32: np.float32, F16: np.float16}[type_])
    return Packed(type_, values.shape, data.view(np.uint8).reshape(*values.shape[:-1], -1))


def read(path) -> tuple[dict, dict]:
    """One file's metadata and tensors, as `write` takes them."""
    whole_size = Path(path).stat().st_size if WINDOWS else None  # for a copy, which keeps no file in use
    metadata, tensors = read_file(Path(path), whole_size)
    return {key: metadata.value(key) for key in metadata.keys()}, tensors  # noqa: SIM118


def write(path, metadata: dict, tensors: dict) -> Path:
    """A Python int is stored as UINT32 and a list of them as INT32; use NumPy types for any other."""
    header = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    header += [_string(key) + _value(value) for key, value in metadata.items()]
    body, offset = [], 0
    for name, tensor in tensors.items():
        layout = f"<I{len(tensor.shape)}QIQ"
        header += [
            _string(name),
            struct.pack(layout, len(tensor.shape), *tensor.shape[::-1], tensor.type.id, offset),
        ]
        body.append(_padded(tensor.data.tobytes()))
        offset += len(body[-1])
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (new := path.with_name(".new")).write_bytes(b"".join([_padded(b"".join(header)), *body]))
    move(new, path)  # whoever has the old file mapped keeps it
    return path


def rewrite(source, target, metadata: dict | None = None, tensors: dict | None = None) -> Path:
    """Copy `source` with these entries changed, by full name. None removes one.

    A new tensor is a `Packed`, an array to store as F32, or a function of the old values (same type).
    """
    all_metadata, all_tensors = read(source)
    for name, change in (tensors or {}).items():
        if callable(change):
            change = pack(change(all_tensors[name].floats()), all_tensors[name].type)
        all_tensors[name] = pack(change) if isinstance(change, np.ndarray) else change
    return write(target, _present(all_metadata | (metadata or {})), _present(all_tensors))


def write_shards(source, folder, count: int, stem: str = "model") -> list[Path]:
    """Split as large uploads are: the first shard has the metadata and no tensors."""
    metadata, tensors = read(source)
    groups = [[], *np.array_split(list(tensors), count - 1)]
    paths = []
    for number, names in enumerate(groups):
        split = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }
        path = Path(folder) / f"{stem}-{number + 1:05}-of-{count:05}.gguf"
        paths.append(
            write(path, split if number else metadata | split, {name: tensors[name] for name in names})
        )
    return paths


def _present(entries: dict) -> dict:
    return {name: value for name, value in entries.items() if value is not None}


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    array = np.asarray(value)
    if type(value) is float:
        array = array.astype(np.float32)
    elif type(value) in (int, list) and array.dtype.kind == "i" and np.all(np.abs(array) < 2**31):
        array = array.astype(np.uint32 if array.ndim == 0 and value >= 0 else np.int32)
    kind = _KINDS[array.dtype.str[1:]]
    start = struct.pack("<IIQ", _ARRAY, kind, len(array)) if array.ndim else struct.pack("<I", kind)
    return start + array.tobytes()
