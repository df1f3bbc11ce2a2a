import numpy as np
import pytest

from hipfire_cli.runtime.runner import Output, Runner
from tests.support.accuracy import GOLDEN, assert_within_limits, golden_ids, log_softmax
from tests.support.random_models import write_llama


@pytest.fixture
def score(hipfire, tmp_path):
    """Scores token ids, and returns the JSON and the logits."""

    def run(ids, *flags):
        np.save(tmp_path / "ids.npy", ids)
        outcome = hipfire(
            "score", "--ids", tmp_path / "ids.npy", "--logits", tmp_path / "out.npy", "--json", *flags
        )
        return outcome.json, np.load(tmp_path / "out.npy") if outcome.status == 0 else None

    return run


@pytest.mark.parametrize("rows", [[], ["--rows", 4], ["--rows", 50]], ids=["prefill", "4 rows", "50 rows"])
@pytest.mark.parametrize("part", ["trunk", "mtp"])
def test_logits_match_the_reference_and_give_the_perplexity(score, device, part, rows):
    ids, ahead = golden_ids(), 2 if part == "mtp" else 1
    result, logits = score(ids, "--device", device, *rows, *["--head"] * (part == "mtp"))
    assert logits.dtype == np.float32 and len(logits) == len(ids) - ahead + 1
    assert_within_limits(logits, part)
    chosen = np.take_along_axis(log_softmax(logits[:-1]), ids[ahead:, None].astype(int), -1)
    assert result["perplexity"] == pytest.approx(np.exp(-chosen.mean()), rel=1e-5)


def test_rows_2_to_8_give_the_bytes_of_1(score, device):
    saved = {
        score(golden_ids()[:150], "--device", device, "--rows", rows)[1].tobytes() for rows in range(1, 17)
    }
    assert len(saved) == 1


def test_text_from_a_file_or_a_pipe(hipfire, tmp_path):
    (file := tmp_path / "text.py").write_text("def close(self):\n    self.closed = True\n")
    outcome = hipfire("score", "-f", file)
    assert outcome.out.startswith("perplexity ")
    assert outcome.out == hipfire("score", stdin=file.read_bytes()).out


@pytest.mark.parametrize(
    ("ids", "flags", "cause"),
    [
        ([5], [], "at least 2"),
        ([5, 6], ["--head"], "at least 3"),
        ([5, -1], [], "Token id -1"),
        ([5, 10**9], [], "outside"),
        ([5.0, 6.0], [], "float64"),
        ([[1, 2], [3, 4]], [], "(2, 2)"),
        ([5] * 9, ["-c", 8], "9 tokens, but the context holds 8"),
        ([5, 6], ["--rows", 0], "--rows"),
        ([5, 6], ["--rows", 10**6], "--rows"),
        ([5, 6], ["-f", "text"], "not both"),
    ],
)
def test_refusals(score, ids, flags, cause):
    assert cause in score(ids, *flags)[0]["error"]["message"]


def test_input_that_is_missing_or_not_npy(hipfire, tmp_path):
    (tmp_path / "empty.npy").touch()
    assert "nothing to score" in hipfire("score").err
    for path in (GOLDEN, tmp_path / "empty.npy"):
        outcome = hipfire("score", "--ids", path)
        assert outcome.status == 2 and "not a sound .npy" in outcome.err


@pytest.mark.parametrize("flags", [[], ["--head"]])
def test_against_gives_the_kl_divergence_from_the_saved_logits(score, hipfire, tmp_path, flags):
    ids, saved = golden_ids()[:300], tmp_path / "saved.npy"
    plain, now = score(ids, *flags)
    same, _ = score(ids, *flags, "--against", tmp_path / "out.npy")
    assert "kl" not in plain and (same["kl"], same["top1_agreement"]) == (0, 1)

    before = now + np.random.default_rng(0).normal(size=now.shape).astype(np.float32)
    np.save(saved, before)
    result, _ = score(ids, *flags, "--against", saved)
    p, q = log_softmax(before), log_softmax(now)
    assert result["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=1e-5)
    assert result["top1_agreement"] == pytest.approx((before.argmax(1) == now.argmax(1)).mean())
    printed = hipfire("score", "--ids", tmp_path / "ids.npy", *flags, "--against", saved).out
    assert f"KL divergence {result['kl']:.6f}" in printed


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (np.zeros((5, 2048), np.float32), "(5, 2048), but these will have (4, 2048)"),
        (np.zeros((4, 2048), np.float16), "float16"),
        (np.zeros((4, 2048), np.float32, order="F"), "column order"),
        (np.full((4, 2048), np.nan, np.float32), "not finite"),
    ],
)
def test_against_refuses_other_logits(score, tmp_path, saved, cause):
    np.save(tmp_path / "saved.npy", saved)
    result, _ = score([1, 2, 3, 4], "--against", tmp_path / "saved.npy")
    assert cause in result["error"]["message"] and not list(tmp_path.glob("*out.npy*"))


def test_a_large_vocabulary_is_scored_without_a_whole_chunk_of_logits(hipfire, tmp_path, monkeypatch):
    model = write_llama(tmp_path / "model.gguf", vocabulary=70_000, layers=1)
    recorded, sizes = Runner._recorded, []

    def noting(runner, rows, output, *lane, **options):
        if output is not Output.STATE:  # which makes no logits
            sizes.append(rows * runner.vocabulary * 4)
        return recorded(runner, rows, output, *lane, **options)

    monkeypatch.setattr(Runner, "_recorded", noting)
    assert hipfire("score", "-m", model, "--json", stdin=b"a b " * 100).json["tokens"] > 256
    assert 0 < max(sizes) <= 64 << 20
