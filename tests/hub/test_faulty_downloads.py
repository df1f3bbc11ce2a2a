"""What `hipfire run` makes of the files that people end up with."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.weights.tensor import F32, TYPES
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import CLOSE
from tests.support.gguf_edit import Packed
from tests.support.random_models import sidecar_path, write_flash_next

NORM, KEYS = "blk.3.attn_k_norm.weight", "blk.3.attn_k.weight"


@pytest.fixture
def shards(tmp_path):
    """The first holds no tensor, and the sidecar lies one folder up."""
    (tmp_path / TINY_SIDECAR.name).symlink_to(TINY_SIDECAR)
    return gguf_edit.write_shards(TINY, tmp_path / "Q8_0", 3)


def run(hipfire, model, *flags):
    return hipfire("run", "-m", model, "-c", 256, "-t", 0, "-n", 12, "--fixed-depth", "--json", *flags, CLOSE)


def refusal(outcome):
    assert (outcome.status, outcome.json["error"]["code"]) == (1, "model_error")
    return outcome.json["error"]["message"]


def test_any_shard_and_links_to_blobs_give_the_whole_file_s_answer(hipfire, shards, tmp_path):
    whole = run(hipfire, TINY).json
    (tmp_path / "blobs").mkdir()
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / "blobs" / str(number)))
    for model in (shards[0], shards[1], shards[0].parent):
        split = run(hipfire, model).json
        assert (split["token_ids"], split["speculation"]) == (whole["token_ids"], whole["speculation"])


def changed(metadata=None, tensors=None):
    return lambda shard: gguf_edit.rewrite(shard, shard, metadata, tensors)


def of_a_narrower_model(shard):
    """With the same numbers and the same names, only its shapes give it away."""
    metadata, tensors = gguf_edit.read(shard)
    narrower = {name: gguf_edit.pack(np.ones((*tensor.shape[:-1], 128))) for name, tensor in tensors.items()}
    gguf_edit.write(shard, metadata, narrower)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.unlink, "is missing"),
        (lambda shard: os.truncate(shard, shard.stat().st_size // 2), "is truncated"),
        (lambda shard: shutil.copy(min(shard.parent.iterdir()), shard), "another model"),
        (changed({"split.tensors.count": 7}), "another model"),
        (changed({"general.name": "a fine-tune"}), "another model"),
        (changed({}, {NORM: None, "blk.40.attn_k_norm.weight": np.ones(256)}), "another model"),
        (of_a_narrower_model, "but the metadata implies"),
        (
            changed({}, {NORM: Packed(replace(F32, id=99), (256,), np.ones(256))}),
            f"{NORM} has the unknown type id 99",
        ),
        (
            changed({}, {KEYS: Packed(TYPES[34], (512, 256), np.zeros(512 * 54, "u1"))}),
            f"{KEYS} has the type TQ1_0",
        ),
    ],
    ids=["missing", "cut", "number", "count", "name", "layer", "shapes", "type id", "type"],
)
def test_a_faulty_shard_is_named_with_the_cause(hipfire, shards, damage, cause):
    damage(shards[2])
    message = refusal(run(hipfire, shards[0]))
    assert shards[2].name in message and cause in message


def test_shards_may_repeat_the_model_s_own_keys(hipfire, shards):
    changed({"general.name": "flash-next-tiny", "general.file_type": 1})(shards[2])
    assert run(hipfire, shards[0]).status == 0


def test_the_wrong_file_is_named_for_what_it_is(hipfire, tmp_path):
    projector = gguf_edit.write(tmp_path / "mmproj-F16.gguf", {"general.architecture": "clip"}, {})
    foreign = sidecar_path(write_flash_next(tmp_path / "other.gguf"))
    assert "is an MTP sidecar" in refusal(run(hipfire, TINY_SIDECAR))
    assert "is a vision projector" in refusal(run(hipfire, projector))
    assert "head of another model" in refusal(run(hipfire, TINY, "--draft", foreign))
