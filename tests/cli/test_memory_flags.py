"""`--expert-cache` and `--requantize`, with their environment variables."""

import pytest

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.loading.blueprint import HEADROOM_SHARE
from hipfire_cli.ops.expert_cache import ExpertCache
from hipfire_cli.system import machine
from tests.support.random_models import write_llama

MIB = 1 << 20
SHOW = "show", "-c", 256
RUN = "run", "Write close: Close the file.", "--no-think", "-c", 256, "-t", 0, "-n", 8, "--json"


@pytest.fixture
def card(monkeypatch):
    """The CPU is planned for as a discrete card. Call the result with the bytes that it has available."""
    monkeypatch.setattr(CpuBackend, "discrete", True)
    monkeypatch.setattr(ExpertCache, "refill", lambda _: None)  # It still reads every expert in place.
    monkeypatch.setattr(machine, "available_memory", lambda: 64 << 30)
    return lambda nbytes: monkeypatch.setattr(
        CpuBackend, "free_bytes", lambda _: nbytes / (1 - HEADROOM_SHARE)
    )


def memory(hipfire, *flags, **variables):
    return hipfire(*SHOW, "--json", *flags, **variables).json["memory"]


def total(plan):
    return sum(plan[part] for part in ("weights", "caches", "scratch", "expert_cache"))


def test_a_cache_is_the_default_only_when_experts_do_not_fit(hipfire, card):
    whole = memory(hipfire)
    assert (whole["device_layers"], whole["host_experts"], whole["expert_cache"]) == (4, 0, 0)

    card(total(whole) - MIB)
    cached, layers = memory(hipfire), memory(hipfire, "--expert-cache", 0)
    assert cached["expert_cache"] and total(cached) <= cached["available"]
    assert not layers["expert_cache"] and layers["device_layers"] > cached["device_layers"]


def test_the_flag_sizes_the_cache_and_beats_its_variable(hipfire, card):
    assert memory(hipfire, EXPERT_CACHE="2")["expert_cache"] == 2 * MIB
    assert memory(hipfire, "--expert-cache", 0, EXPERT_CACHE="2")["host_experts"] == 0
    plan = memory(hipfire, "--expert-cache", 1, EXPERT_CACHE="2")
    assert (plan["expert_cache"], plan["device_layers"]) == (MIB, 0)
    assert memory(hipfire, "--expert-cache", 1000)["expert_cache"] == plan["host_experts"]

    outcome = hipfire(*SHOW, "--expert-cache", 1)
    share = f"{MIB / plan['host_experts']:.0%}"
    assert f"for {share} of those on the host" in outcome.out and f"caches {share} of them" in outcome.err


@pytest.mark.parametrize(
    "name", ["QWEN4_EXPERT_VRAM_LAYERS", "DRAFT_CONFIDENCE", "NGRAM_LONG_COPIES", "OFFLOAD"]
)
def test_a_variable_that_is_gone_gets_a_warning_and_changes_nothing(hipfire, card, name):
    outcome = hipfire(*SHOW, **{name: "0"})
    assert (outcome.status, outcome.out) == (0, hipfire(*SHOW).out)
    assert f"HIPFIRE_{name} is not a setting" in outcome.err


def test_a_cache_changes_no_token(hipfire, card):
    resident, cached = hipfire(*RUN), hipfire(*RUN, "--expert-cache", 1)
    assert cached.json["token_ids"] == resident.json["token_ids"] and "the card caches" in cached.err
    assert resident.json["expert_miss_rate"] is None


def test_a_cache_that_does_not_fit_is_refused_with_a_size_that_does(hipfire, card):
    card(total(memory(hipfire)) - MIB)
    outcome = hipfire(*RUN, "--expert-cache", 1000)
    assert (outcome.status, outcome.json["error"]["code"]) == (1, "device_error")
    size = outcome.err.partition("--expert-cache ")[2].partition(" would fit")[0]
    assert hipfire(*RUN, "--expert-cache", size).status == 0


def test_a_cache_that_cannot_help_gets_a_note(hipfire, monkeypatch, tmp_path):
    outcome = hipfire(*RUN, "--expert-cache", 1)
    assert outcome.status == 0 and "--expert-cache has no effect" in outcome.err
    assert "uses the host's memory" in outcome.err

    monkeypatch.setattr(CpuBackend, "discrete", True)
    outcome = hipfire(*SHOW, write_llama(tmp_path / "dense.gguf"), "--json", EXPERT_CACHE="1")
    assert outcome.json["problem"] is None and "this model has no experts" in outcome.err


def test_show_plans_narrower_weights_without_writing_them(hipfire, tmp_path):
    off, q6, q4 = (memory(hipfire, "--requantize", level)["token_bytes"] for level in ("off", "q6", "q4"))
    assert memory(hipfire)["token_bytes"] == off > q6 > q4
    assert memory(hipfire, REQUANTIZE="Q4")["token_bytes"] == q4
    assert memory(hipfire, "--requantize", "off", REQUANTIZE="q4")["token_bytes"] == off
    assert "narrowed to q6" in hipfire(*SHOW, "--requantize", "q6").out
    assert not (tmp_path / "home" / "requantized").exists()


def test_narrowed_weights_are_made_once_reported_and_removed(hipfire):
    first, second = hipfire(*RUN, "--requantize", "q6"), hipfire(*RUN, REQUANTIZE="q6")
    assert "Narrowing" in first.err and "Narrowing" not in second.err
    assert first.json["token_ids"] == second.json["token_ids"]
    assert [one.json["settings"]["requantize"] for one in (first, hipfire(*RUN))] == ["q6", "off"]

    assert "flash-next:tiny+q6" in hipfire("list").out
    assert hipfire("rm", "flash-next:tiny+q6", "--json").json["removed"][0]["freed_bytes"]
    assert "+q6" not in hipfire("list").out


def test_score_shows_the_price_of_narrowing(hipfire, tmp_path):
    def score(*flags):
        text = b"def close(self):\n    if self.closed:\n        return\n    self.closed = True\n"
        return hipfire("score", "-c", 256, "--json", *flags, stdin=text).json

    score("--logits", saved := tmp_path / "whole.npy")
    off, q6, q4 = (score("--against", saved, "--requantize", level)["kl"] for level in ("off", "q6", "q4"))
    assert 0 == off < q6 < q4


@pytest.mark.parametrize("command", ["run hi", "chat", "serve --port 0", "show", "bench", "calibrate"])
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--expert-cache=-1", "--expert-cache must be a whole number from 0 to 16777216"),
        ("--expert-cache=16777217", "--expert-cache must be a whole number from 0 to 16777216"),
        ("--expert-cache=8G", "--expert-cache"),
        ("--requantize=q8", "q6"),
    ],
)
def test_a_bad_flag_is_refused(hipfire, command, flag, message):
    outcome = hipfire(*command.split(), flag)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("EXPERT_CACHE", "-1", "a whole number from 0 to 16777216"),
        ("EXPERT_CACHE", "8G", "a whole number from 0 to 16777216"),
        ("REQUANTIZE", "q8", "one of q6, q4, off"),
    ],
)
def test_a_bad_variable_is_refused(hipfire, name, value, advice):
    outcome = hipfire("run", "hi", **{name: value})
    assert outcome.status == 2 and f"HIPFIRE_{name}" in outcome.err and advice in outcome.err


@pytest.mark.parametrize(
    ("line", "flag"), [("requantize q4", "--requantize"), ("expert_cache 1", "--expert-cache")]
)
def test_a_chat_cannot_change_them(hipfire, line, flag):
    outcome = hipfire("chat", "-c", 256, stdin=f"/set {line}\n".encode())
    assert outcome.status == 2 and f"is fixed when the model loads. Use {flag} instead" in outcome.err
