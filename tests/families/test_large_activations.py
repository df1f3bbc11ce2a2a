"""Models whose activations pass a half's range give the right logits, or an error."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from hipfire_cli.errors import ModelError
from hipfire_cli.runtime.feed import Span
from hipfire_cli.weights.tensor import F32
from tests.support import gguf_edit
from tests.support.accuracy import logit_errors
from tests.support.engines import LONG, answer
from tests.support.passes import load, score
from tests.support.random_models import write_flash_next, write_llama, write_qwen35

IDS = [5, 70, 300, 41, 8]
HYBRID = {"layers": 2, "attention_interval": 2, "head": None}


def scaled(path, factors):
    """The model with every tensor whose name has one of these parts multiplied by its factor."""
    changes = {
        name: partial(np.multiply, factor)
        for name in gguf_edit.read(path)[1]
        for part, factor in factors.items()
        if part in name
    }
    return gguf_edit.rewrite(
        path, path.with_stem(f"scaled by {max(factors.values())}, {min(factors.values())}"), {}, changes
    )


@pytest.mark.parametrize("prefill", [True, False])
def test_a_product_of_a_million_adds_what_it_should(backend, tmp_path, prefill):
    path = write_llama(tmp_path / "model.gguf", layers=1, feed_forward=32, weight_type=F32)
    raising, down = np.zeros((32, 128)), np.zeros((128, 32))
    raising[0, 0], down[:, 0] = 1000, 2e-6
    tensors = {
        "token_embd.weight": np.ones_like,
        "blk.0.attn_output.weight": np.zeros_like,
        "blk.0.ffn_norm.weight": np.ones_like,
        "blk.0.ffn_gate.weight": raising,
        "blk.0.ffn_up.weight": raising,
        "blk.0.ffn_down.weight": down,
    }
    runner = load(backend, gguf_edit.rewrite(path, path, {}, tensors), context=16).runner
    runner.expose([runner.last_tap])
    sequence = runner.new_sequence()
    (runner.prefill if prefill else runner.logits)(Span(sequence, [7]))
    # A GPU rounds weights to halves, and the nearest to this one is 2.03e-6.
    weight = float(np.float16(2e-6)) if backend.is_gpu else 2e-6
    np.testing.assert_allclose(backend.download(sequence.taps)[0] - 1, 1e6 * weight, rtol=0.002)


@pytest.mark.parametrize(
    "write",
    [
        write_llama,
        partial(write_qwen35, experts=0, **HYBRID),
        partial(write_qwen35, experts=4, **HYBRID),
        partial(write_flash_next, **HYBRID),
    ],
    ids=["llama", "qwen35", "qwen35moe", "flash-next"],
)
def test_moving_a_factor_from_down_to_up_changes_no_logit(backend, tmp_path, write):
    path = write(tmp_path / "model.gguf", weight_type=F32)
    usual, large = (
        load(backend, scaled(path, {".ffn_up": up, ".ffn_down": 2**10 / up}), context=16)
        for up in (2**6, 2**16)
    )
    for rows in None, len(IDS):
        assert logit_errors(score(large, IDS, rows)[0], score(usual, IDS, rows)[0]).max() < 0.01


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    "factors", [{"attn_v": 2**16}, {"attn_k": 2**16}, {"ffn_gate": 2**12, "ffn_up": 2**12}], ids="+".join
)
def test_what_still_overflows_is_an_error(open_engine, device, tmp_path, factors, cache_type):
    path = scaled(write_llama(tmp_path / "model.gguf", layers=1, weight_type=F32), factors)
    engine = open_engine(path, device, context=16, cache_type_k=cache_type, cache_type_v=cache_type)
    with pytest.raises(ModelError, match="activation may be too large"):
        answer(engine, replace(LONG, raw=True, think=None, max_tokens=1), "ab", spec="off")
