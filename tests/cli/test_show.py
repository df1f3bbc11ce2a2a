import numpy as np

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.weights.tensor import TYPES
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.gguf_edit import Packed, rewrite


def test_it_describes_the_model_without_loading_it(hipfire, monkeypatch):
    monkeypatch.setattr(CpuBackend, "upload_matrix", None)
    shown = hipfire("show", "flash-next:tiny", "-c", 4096, "--json").json
    assert (shown["architecture"], shown["head"], shown["problem"]) == ("qwen4exp", str(TINY_SIDECAR), None)
    assert shown["metadata"]["qwen4exp.expert_count"] == 12
    assert shown["types"][0]["type"] == "Q8_0"
    assert 0.95 < sum(share["bytes"] for share in shown["types"]) / TINY.stat().st_size < 1
    # The trunk's attention layer and the head's each keep 2 KV heads of 256 halves, twice, and a block key.
    longer = hipfire("show", "-c", 8192, "--json").json
    assert longer["memory"]["caches"] - shown["memory"]["caches"] == 4096 * 2 * (2048 + 64)

    text = hipfire("show", "-m", TINY, "-c", 4096).out
    assert "for a context of 4096 tokens" in text and "qwen4exp.block_count" in text


def test_a_model_that_cannot_load_is_still_described(hipfire, monkeypatch, tmp_path):
    unknown = {"blk.3.attn_k.weight": Packed(TYPES[34], (512, 256), np.zeros((512, 54), np.uint8))}
    path = rewrite(TINY, tmp_path / "model.gguf", {"note": "\x1b[2J", "odd": float("nan")}, unknown)
    outcome = hipfire("show", path)
    assert outcome.status == 0 and "\x1b" not in outcome.out
    assert "attn_k.weight has the type TQ1_0" in outcome.out
    assert hipfire("show", path, "--json").json["metadata"]["odd"] == "nan"

    monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: 2e8)
    assert "would fit" in hipfire("show", "-c", 262144, "--json").json["problem"]


def test_it_downloads_nothing(hipfire):
    outcome = hipfire("show", "someone/something:Q4_0")
    assert outcome.status == 1 and "hipfire pull someone/something:Q4_0" in outcome.err
