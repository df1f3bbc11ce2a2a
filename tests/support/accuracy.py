"""The error measure for logits, and the limits that every back end is held to."""

from typing import Literal

import numpy as np

from hipfire_cli.hub.cards import MODELS_FOLDER

TINY = MODELS_FOLDER / "flash-next-tiny-Q8_0.gguf"
TINY_SIDECAR = MODELS_FOLDER / "mtp-flash-next-tiny-Q8_0.gguf"
GOLDEN = MODELS_FOLDER / "flash-next-tiny.golden.npz"

Part = Literal["trunk", "mtp"]

# Over all positions, and over the first EARLY, where attention is still dense.
LIMITS = {"trunk": (0.040, 0.030), "mtp": (0.055, 0.025)}
EARLY = 128
REFERENCE_LIMIT = 0.001
Q8_STATE_ALLOWANCE = 0.015


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def logit_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Per position, the sum of p * |difference in log p| over the vocabulary; p is the expected one."""
    assert logits.shape == expected.shape
    return _weighted(log_softmax(logits), log_softmax(expected))


def logit_error(logits: np.ndarray, expected: np.ndarray) -> float:
    return float(logit_errors(logits, expected).mean())


def golden_ids(golden=GOLDEN) -> np.ndarray:
    with np.load(golden) as stored:
        return stored["ids"]


def golden_errors(logits: np.ndarray, part: Part, golden=GOLDEN) -> np.ndarray:
    """The same measure over transformers' 32 likeliest tokens, for as many positions as `logits` has."""
    with np.load(golden) as stored:
        tokens, expected = (stored[f"{part}_{name}"][: len(logits)] for name in ("ids", "logprobs"))
    return _weighted(np.take_along_axis(log_softmax(logits), tokens.astype(int), -1), expected)


def assert_within_limits(logits: np.ndarray, part: Part, allowance: float = 0.0, golden=GOLDEN) -> None:
    errors = golden_errors(logits, part, golden)
    limit, early_limit = (limit + allowance for limit in LIMITS[part])
    assert errors.mean() <= limit, f"{part}: {errors.mean():.4f} is over {limit}"
    early = errors[:EARLY].mean()
    assert early <= early_limit, f"{part}, first {EARLY}: {early:.4f} is over {early_limit}"


def _weighted(logprobs: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (np.exp(expected) * np.abs(logprobs - expected)).sum(-1)
