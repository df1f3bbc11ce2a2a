"""Damage a GGUF header. Each function takes a seeded `random.Random`."""

import math
import mmap
import struct

import numpy as np

from hipfire_cli.backends.abi import FORMATS
from hipfire_cli.weights import gguf_header
from hipfire_cli.weights.tensor import F32, TYPES
from tests.support import gguf_edit
from tests.support.blocks import random_weights
from tests.support.gguf_edit import Packed

EDGES = [
    0,
    1,
    2,
    3,
    7,
    8,
    31,
    32,
    33,
    64,
    255,
    256,
    1024,
    2**16,
    2**24,
    2**31 - 1,
    2**31,
    2**32,
    2**63,
    2**64 - 1,
]
FLOATS = [
    0.0,
    -1.0,
    1e-45,
    1e-30,
    0.5,
    3.0,
    1e30,
    3e38,
    math.inf,
    math.nan,
    np.float64(5e-324),
    np.float64(1e308),
]
TEXTS = ["", " ", "\x1b[2J", "é" * 5000, "llama", "qwen35", "linear", "{{ 1 // 0 }}", "{{ 'a' * 10**10 }}"]
# Keys that the built-in model lacks, but that hipfire reads. A leading dot stands for the architecture.
OTHER_KEYS = {
    "general.alignment": 32,
    "general.sampling.min_p": 0.1,
    "general.sampling.temp": 1.0,
    "general.sampling.top_k": 20,
    "general.sampling.top_p": 0.9,
    "split.count": 1,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.ggml.eot_token_id": 2045,
    ".nextn_predict_layers": 1,
    ".rope.scaling.type": "linear",
    ".rope.scaling.factor": 2.0,
}


def mutate(random, path):
    """Returns what it changed. A link is replaced, and its target left alone."""
    metadata, tensors = gguf_edit.read(path)
    change = random.choice([_change_key] * 5 + [_change_tensor] * 2 + [None] * 2)
    changes = [change(random, metadata, tensors) for _ in range(random.choice([1, 1, 2, 3])) if change]
    gguf_edit.write(path, metadata, tensors)
    return changes or [_change_bytes(random, path)]


def requantise(random, path):
    """Give each matrix sound random blocks of a type that the kernels run."""
    metadata, tensors = gguf_edit.read(path)
    values = np.random.default_rng(random.getrandbits(32))
    for name, old in tensors.items():
        if old.type != F32:
            type_ = random.choice(
                [TYPES[id_] for id_ in FORMATS if old.shape[-1] % TYPES[id_].block_weights == 0]
            )
            row = random_weights(values, type_, old.shape[-1:], old.shape[-1] ** -0.5)
            tensors[name] = Packed(type_, old.shape, np.tile(row, math.prod(old.shape[:-1])))
    gguf_edit.write(path, metadata, tensors)


def _integer(random, old):
    near = [old - 1, old + 1, old // 2, old * 2, old + 32, random.randint(0, max(old, 1)), -1]
    return min(random.choice(near if random.random() < 0.6 else EDGES), EDGES[-1])


def _change_key(random, metadata, tensors):
    architecture = metadata.get("general.architecture")
    known = {f"{architecture}{key}" if key[0] == "." else key: value for key, value in OTHER_KEYS.items()}
    key = random.choice(list(known | metadata))
    old = metadata.pop(key, known.get(key))
    if random.random() < 0.08:
        return f"{key} removed"
    metadata[key] = _other_value(random, random.choice([1, 0.5, "", True]) if random.random() < 0.08 else old)
    return f"{key} = {metadata[key]!r:.80}"


def _other_value(random, old):
    if isinstance(old, str | bool | float):
        return random.choice({str: TEXTS, bool: [False, True]}.get(type(old), FLOATS))
    if isinstance(old, int):
        return _integer(random, old)
    items = old if isinstance(old, list) else old.tolist()
    if not items or random.random() < 0.3:
        items = (items * 2)[: random.choice([0, 1, len(items) - 1, len(items) + 1])]
    else:
        for at in random.choices(range(len(items)), k=random.choice([1, 1, len(items)])):
            items[at] = _other_value(random, items[at])
    if isinstance(old, list):
        return items
    # Ids and hash ranges keep their low 64 bits, read as signed or not.
    return np.array([int(item) % 2**64 for item in items], np.uint64).view(random.choice(["i8", "u8"]))


def _change_tensor(random, metadata, tensors):
    """The file stays well formed: the tensor's bytes are cut or repeated to fill its new size."""
    # Most of a model is layers, so the tables and the output would seldom be drawn.
    name = random.choice(list(tensors) + [name for name in tensors if not name.startswith("blk.")] * 4)
    old = tensors.pop(name)
    type_, shape, axis = old.type, list(old.shape), random.randrange(len(old.shape))
    match random.choice(["remove", "rename", "type", "type", "type", "length", "length", "reverse", "fold"]):
        case "remove":
            return f"{name} removed"
        case "rename":
            name = random.choice(
                [f"blk.{random.randint(0, 9)}.{name.split('.', 2)[-1]}", "blk.nextn.x", "blk."]
            )
        case "type":
            type_ = random.choice([type_ for type_ in TYPES.values() if shape[-1] % type_.block_weights == 0])
        case "length":
            shape[axis] = max(1, min(_integer(random, shape[axis]), 2 * shape[axis]))
        case "reverse":
            shape.reverse()
        case "fold":
            shape = random.choice([[math.prod(shape)], [1, *shape], [*shape, 1], shape[1:] or [1]])
    size = math.prod(shape[:-1]) * type_.row_bytes(shape[-1])
    tensors[name] = Packed(type_, tuple(shape), np.resize(old.data, size))
    return f"{name} is {type_.name} {shape}"


def _change_bytes(random, path):
    """A count, length, kind, dimension, type or offset, with no regard for the rest of the file."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        fields = _integer_fields(path)
        at, size = random.choice(fields[:3] if random.random() < 0.1 else fields)
        value = _integer(random, int.from_bytes(data[at : at + size], "little")) % 256**size
        data[at : at + size] = struct.pack("<Q", value)[:size]
    return f"{size} bytes at {at} = {value}"


def _integer_fields(path):
    fields = []

    class Noting(gguf_header._Header):
        def _unsigned(self, size):
            fields.append((self._at, size))
            return super()._unsigned(size)

        def _strings(self, count):
            fields.append((self._at, 8))
            return super()._strings(count)

    header = Noting(path, gguf_header._map(path))
    tensor_count, key_count = header.counts()
    header.values(key_count)
    for _ in range(tensor_count):
        header.tensor_entry()
    return fields
