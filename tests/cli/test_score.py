import numpy as np
import pytest

from tests.support.accuracy import GOLDEN, assert_within_limits, golden_ids, log_softmax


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
