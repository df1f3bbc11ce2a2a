import contextlib
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.tensor import BF16, F16, F32, Q4_0, Q8_0, TYPES
from tests.support import gguf_edit
from tests.support.accuracy import TINY
from tests.support.gguf_edit import Packed, pack
from tests.support.systems import unless_windows

VALUES = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
KEYS = {
    "general.architecture": "toy",
    "toy.count": 3,
    "toy.scale": 0.5,
    "toy.on": True,
    "toy.flags": [True, False],
    "toy.wide": np.array([2**63 + 1], np.uint64),
    "toy.words": ["é", ""],
}
TENSORS = {name: pack(VALUES, type_) for name, type_ in zip("abcd", (F32, F16, BF16, Q8_0), strict=True)}


@pytest.fixture
def toy(tmp_path):
    return gguf_edit.write(tmp_path / "toy.gguf", KEYS, TENSORS)


def test_index_equals_the_gguf_packages():
    model, theirs = open_gguf(TINY), gguf.GGUFReader(TINY)
    assert model.architecture == "qwen4exp"
    assert list(model.tensors) == [tensor.name for tensor in theirs.tensors]
    for expected in theirs.tensors:
        tensor = model.tensors[expected.name]
        assert tensor.shape == tuple(expected.shape[::-1])
        assert (tensor.offset, tensor.nbytes) == (expected.data_offset, expected.n_bytes)
        assert not tensor.data.flags.writeable
        assert np.array_equal(tensor.floats(), gguf.dequantize(expected.data, expected.tensor_type))
    assert (
        model.metadata.strings("tokenizer.ggml.merges") == theirs.fields["tokenizer.ggml.merges"].contents()
    )


def test_block_sizes_equal_the_gguf_packages():
    for known, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = TYPES[known.value]
        if known.name != "Q8_1":  # the package still has its size from when the scales were float32
            assert (ours.name, (ours.block_weights, ours.block_bytes)) == (known.name, sizes)


def test_floats(toy):
    for tensor in open_gguf(toy).tensors.values():
        assert tensor.floats().dtype == np.float32
        np.testing.assert_allclose(tensor.floats(), VALUES, atol=0.02)
    with pytest.raises(ModelError, match="tensor d is Q4_0"):
        replace(tensor, type=Q4_0).floats()


def test_metadata_getters(toy):
    m = open_gguf(toy).metadata.scoped("toy")
    assert (m.integer("count"), m.number("count"), m.number("scale"), m.flag("on")) == (3, 3.0, 0.5, True)
    assert (m.integers("flags"), m.integers("wide"), m.strings("words")) == ([1, 0], [2**63 + 1], ["é", ""])
    assert (m.integer("absent", 0), m.integers("absent", []), m.flag("absent", False)) == (0, [], False)
    assert "count" in m and "toy.count" not in m
    with pytest.raises(ModelError, match=r"toy\.gguf.*toy\.absent is missing"):
        m.integer("absent")
    wrong = {
        m.integer: "on",
        m.number: "on",
        m.string: "words",
        m.flag: "count",
        m.integers: "words",
        m.strings: "flags",
    }
    for getter, key in wrong.items():
        with pytest.raises(ModelError, match=rf"toy\.{key} must be"):
            getter(key)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (bytes(8) + b'{"a"', "safetensors"),
        (b"PK\3\4", "not a GGUF file"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors; the limit"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "x.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=rf"x\.gguf .*{cause}"):
        open_gguf(tmp_path / "x.gguf")


@unless_windows("has no such files")
def test_missing_files_and_pipes(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    for name, cause in {"absent": "no such file", "pipe": "not a regular file", "link": "is gone"}.items():
        with pytest.raises(ModelError, match=cause):
            open_gguf(tmp_path / name)


def test_truncation_anywhere(toy):
    last = open_gguf(toy).tensors["d"]
    for length in range(last.offset + last.nbytes - 1, 3, -7):
        (cut := toy.with_name(f"{length}.gguf")).write_bytes(toy.read_bytes()[:length])
        with pytest.raises(ModelError, match=rf"{length}\.gguf is truncated"):
            open_gguf(cut)


@pytest.mark.parametrize(
    ("keys", "tensor", "cause"),
    [
        ({}, Packed(replace(F32, id=99), (1,), VALUES), "tensor x has the unknown type id 99"),
        ({}, Packed(Q8_0, (2, 33), VALUES), "Q8_0 cannot hold"),
        ({}, Packed(F32, (0, 2**63), VALUES), "cannot hold"),
        ({}, Packed(F32, (2**40, 2**40), VALUES), "truncated"),
        ({"general.alignment": 0}, None, "alignment"),
        ({"general.architecture": None}, None, "general.architecture is missing"),
        ({"\x1b[2J": 1}, None, "control characters"),
    ],
)
def test_faulty_headers(toy, keys, tensor, cause):
    with pytest.raises(ModelError, match=cause):
        open_gguf(gguf_edit.rewrite(toy, toy, keys, {"x": tensor}))


def test_a_mutated_header_loads_within_the_file_or_is_refused(toy):
    original, header_bytes = toy.read_bytes(), open_gguf(toy).tensors["a"].offset

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, header_bytes - 1), st.integers(0, 255), min_size=1, max_size=3))
    def check(changes):
        toy.unlink()
        toy.write_bytes(bytes(changes.get(at, byte) for at, byte in enumerate(original)))
        with contextlib.suppress(ModelError):
            model = open_gguf(toy)
            assert all(model.metadata.value(key) is not None for key in model.metadata.keys())  # noqa: SIM118
            assert all(tensor.offset + tensor.nbytes <= len(original) for tensor in model.tensors.values())

    check()


def test_any_shard_opens_the_whole_model(toy, tmp_path):
    shards = gguf_edit.write_shards(toy, tmp_path / "split", 3)
    (tmp_path / "lone-link").symlink_to(shards[1])
    for path in (*shards, tmp_path / "lone-link"):
        model = open_gguf(path)
        assert (model.path, model.architecture) == (shards[0], "toy")
        assert [tensor.path for tensor in model.tensors.values()] == [shards[1]] * 2 + [shards[2]] * 2
        assert np.array_equal(model.tensors["d"].data, TENSORS["d"].data)


def test_shards_that_link_to_nameless_blobs(toy, tmp_path):
    shards = gguf_edit.write_shards(toy, tmp_path / "snapshot", 3)
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / f"blob{number}"))
    assert list(open_gguf(shards[2]).tensors) == list(TENSORS)
    with pytest.raises(ModelError, match="one of 3 shards"):
        open_gguf(tmp_path / "blob0")


def test_faulty_shards_are_named(toy, tmp_path):
    first, second, third = gguf_edit.write_shards(toy, tmp_path / "split", 3)
    other = gguf_edit.rewrite(toy, tmp_path / "other.gguf", tensors={"e": VALUES})
    faults = {
        "is truncated": lambda: os.truncate(third, 300),
        "is missing": third.unlink,
        "is not shard 3": lambda: shutil.copy(second, third),
        "is not .* another model": lambda: shutil.copy(gguf_edit.write_shards(other, tmp_path, 3)[2], third),
    }
    for cause, damage in faults.items():
        damage()
        with pytest.raises(ModelError, match=f"{third.name} {cause}"):
            open_gguf(first)


def test_opening_a_model_imports_no_heavy_package():
    code = (
        "import sys, pathlib\n"
        "from hipfire_cli.text.tokenizer import Tokenizer\n"
        "from hipfire_cli.hub.resolve import resolve_model\n"
        "Tokenizer.from_metadata(resolve_model('flash-next:tiny', pathlib.Path()).model.metadata)\n"
        "print({'gguf', 'huggingface_hub', 'safetensors', 'ml_dtypes', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
