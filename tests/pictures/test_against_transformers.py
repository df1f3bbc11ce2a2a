"""Logits after one picture and after two, from the picture's file on, against transformers."""

import numpy as np
import pytest

from hipfire_cli.families import rope
from hipfire_cli.families.gemma4 import LayerInputs
from hipfire_cli.families.pictures import Pictures
from hipfire_cli.families.towers import gemma
from hipfire_cli.runtime.feed import Span
from hipfire_cli.weights.tensor import BF16, F16, Q8_0
from tests.support import gguf_edit
from tests.support.accuracy import logit_errors
from tests.support.engines import GREEDY
from tests.support.seeing_models import KINDS, logits_of, picture

# Rounding gives up to 0.0014, and the planted mistakes 0.019 or more.
LIMIT = 0.005
FILES = picture(70, 100), picture(135, 66, seed=1)
_LAST = 14  # rows, which are all that follow the last picture


def error(engine, model, count=2):
    parts = [part for file in FILES[:count] for part in ("ab", {"type": "image", "image": file})]
    prompt = engine.request([{"role": "user", "content": parts}], GREEDY).prompt
    ids, pictures = prompt.ids[: prompt.frames[-1].end + 1], Pictures(prompt.frames, prompt.picture_token)
    ids += np.random.default_rng(0).integers(2, 480, _LAST - 1).tolist()
    runner, sequence = engine.loaded.runner, engine.scheduler.claim()
    sequence.show(pictures)
    sequence.resume(ids)
    while sequence.position < len(ids) - _LAST:
        list(runner.read(Span(sequence, ids[sequence.position : -_LAST]), lambda: None))
    expected = logits_of(model.model, pictures.plain(ids), FILES[:count])[-_LAST:]
    return logit_errors(runner.logits(Span(sequence, ids[-_LAST:])), expected).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match(open_, model_of, device, tmp_path, kind):
    model = model_of(kind)
    engine = open_(model.write(tmp_path), device, **model.flags)
    assert error(engine, model, 1) < LIMIT and error(engine, model, 2) < LIMIT


@pytest.mark.parametrize(
    ("type_", "limit"), [(F16, LIMIT), (BF16, 0.012), (Q8_0, 0.03)], ids=["F16", "BF16", "Q8_0"]
)
def test_towers_of_each_type_are_as_close_as_their_weights(open_, model_of, tmp_path, type_, limit):
    model = model_of("smolvlm")
    assert error(open_(model.write(tmp_path, type_)), model) < limit


def test_older_files_names_of_the_feed_forward(open_, model_of, tmp_path):
    path, swap = (model := model_of("smolvlm")).write(tmp_path), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    keys, tensors = gguf_edit.read(tower := tmp_path / "mmproj-model.gguf")
    renamed = {".".join(swap.get(part, part) for part in name.split(".")): x for name, x in tensors.items()}
    assert (
        error(open_(path, mmproj=gguf_edit.write(tower.with_name("old.gguf"), keys, renamed)), model) < LIMIT
    )


def _in_the_tower(name, change):
    def plant(folder, _):
        gguf_edit.rewrite(folder / "mmproj-model.gguf", folder / "mmproj-model.gguf", {}, {name: change})

    return plant


def _in_the_code(owner, name, value):
    return lambda _, monkeypatch: monkeypatch.setattr(owner, name, value)


def _in_the_model(key, value):
    return lambda folder, _: gguf_edit.rewrite(folder / "model.gguf", folder / "model.gguf", {key: value})


def _own_position_only(positions):
    """As if a block's first token were always a fixed distance behind its last."""
    return lambda self, at: positions(self, at[:, :1]) + (at - at[:, :1])[..., None]


MISTAKES = {
    "plain positions": ("qwen3.5", _in_the_code(rope, "_axes", lambda _, pairs: np.zeros(pairs, int))),
    "y for x": ("qwen3.5", _in_the_code(rope, "_axes", lambda _, pairs: -np.arange(pairs) % 3)),
    "one frame": ("qwen3.5", _in_the_tower("v.patch_embd.weight.1", np.zeros_like)),
    "places upside down": ("qwen3.5", _in_the_tower("v.position_embd.weight", lambda x: x[::-1])),
    "another id in the table": ("flash-next", _in_the_model("qwen4exp.ple.image_token_id", 1)),
    "blocks' positions": (
        "flash-next",
        _in_the_code(Pictures, "positions", _own_position_only(Pictures.positions)),
    ),
    "no patch bias": ("smolvlm", _in_the_tower("v.patch_embd.bias", None)),
    "a causal mask": ("gemma 31b", _in_the_code(gemma, "_CAUSAL_WIDTHS", (64,))),
    "another base": ("gemma 31b", _in_the_code(gemma, "_ROPE_BASE", 10000.0)),
    "x for y": ("gemma 31b", _in_the_tower("v.position_embd.weight", lambda x: x[::-1])),
    "no standard scale": ("gemma 31b", _in_the_tower("v.std_scale", np.ones_like)),
    "a two-way mask": ("gemma e2b", _in_the_code(gemma, "_CAUSAL_WIDTHS", ())),
    "the placeholder's inputs": ("gemma e2b", _in_the_code(LayerInputs, "picture_token", None)),
    "no clamp": ("gemma e2b", _in_the_tower("v.blk.0.ffn_down.input_max", None)),
    "no first norm": ("gemma 12b", _in_the_tower("v.patch_norm.1.weight", np.ones_like)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_exceeds_the_limit(open_, model_of, tmp_path, monkeypatch, mistake):
    kind, plant = MISTAKES[mistake]
    path = (model := model_of(kind)).write(tmp_path)
    plant(tmp_path, monkeypatch)
    assert error(open_(path, **model.flags), model) > LIMIT
