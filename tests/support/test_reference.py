import numpy as np
import pytest

from tests.support import accuracy, gguf_edit
from tests.support.accuracy import REFERENCE_LIMIT, TINY, TINY_SIDECAR
from tests.support.reference import head_logits, trunk_logits


def test_trunk_matches_transformers():
    logits = trunk_logits(TINY, accuracy.golden_ids())
    assert (logits.shape, logits.dtype) == ((768, 2048), np.float32)
    assert accuracy.golden_errors(logits, "trunk").mean() < REFERENCE_LIMIT


def test_head_matches_transformers():
    logits = head_logits(TINY, TINY_SIDECAR, accuracy.golden_ids())
    assert logits.shape == (767, 2048)
    assert accuracy.golden_errors(logits, "mtp").mean() < REFERENCE_LIMIT


def test_limits_catch_a_hash_that_never_resets(tmp_path):
    faulty = gguf_edit.rewrite(TINY, tmp_path / "faulty.gguf", {"qwen4exp.ple.eos_token_id": 2047})
    with pytest.raises(AssertionError, match="is over"):
        accuracy.assert_within_limits(trunk_logits(faulty, accuracy.golden_ids()[:128]), "trunk")


def test_error_measure_weights_by_the_expected_probability():
    expected, logits = np.log([[0.75, 0.25]]), np.log([[0.5, 0.5]]) + 7
    assert accuracy.logit_error(logits, expected) == pytest.approx(0.75 * np.log(1.5) + 0.25 * np.log(2))
