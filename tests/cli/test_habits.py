"""Command lines as they are typed for llama.cpp and ollama."""

import shlex

import pytest

from tests.support.accuracy import TINY, TINY_SIDECAR

MODEL, HEAD = shlex.quote(str(TINY)), shlex.quote(str(TINY_SIDECAR))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("hi -ngl 99 -fa on -ctk f16 --jinja", "hi"),
        ("hi -ctk q8_0 -ctv q8_0", "hi --cache-type-k q8_0 --cache-type-v q8_0"),
        ("--n-gpu-layers=all -fa hi -c 0", "hi"),
        (f"-hf {MODEL} -md {HEAD} hi", f"-m {MODEL} --draft {HEAD} hi"),
        ("-sys -ngl hi", "--system=-ngl hi"),
        ("--system-prompt=Brief. -p hi -s 3 -r x", "--system Brief. hi --seed 3 --stop x"),
        (f"{MODEL} hi --think=false", f"-m {MODEL} hi --no-think"),
        (f"{MODEL} -qp -fa -no-cnv", f"-m {MODEL} --raw -- -fa"),
    ],
)
def test_a_form_that_has_an_equivalent_works(hipfire, theirs, ours):
    found, expected = (
        hipfire("run", "-n", 2, "-t", 0, "--json", *shlex.split(line)).json for line in (theirs, ours)
    )
    for field in "token_ids", "prompt_tokens", "model", "settings":
        assert found[field] == expected[field]


def test_no_gpu_layers_means_the_cpu(hipfire):
    assert (
        hipfire("run", "hi", "-ngl", 0, "-n", 1, "--json", DEVICE="hip:99").json["device"].startswith("cpu")
    )


@pytest.mark.parametrize("command", [["run", "flash-next:tiny"], ["chat", "flash-next:tiny"]])
def test_a_model_may_come_first_with_its_prompt_piped(hipfire, command):
    assert (
        hipfire(*command, "-n", 1, "--json", stdin=b"hi", MODEL="absent").json["model"] == "flash-next:tiny"
    )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run hi -ts 1,1", "--split"),
        ("run hi -ngl 0 --device hip", "only one of them"),
        ("run hi -ctk q4_0", "q8_0"),
        ("run hi -fa off", "always fused"),
        ("chat --parallel 4", "run --batch"),
        ("run hi -mg 1", "--device"),
        ("run -cnv", "hipfire chat"),
        ("run hi -hfv a/b", "No such option: -hfv"),
        ("run mistral hi", "-m before a model"),
        ("run -p a -p b", "-p was given twice"),
        ("score -f a -f b", "-f was given twice"),
    ],
)
def test_any_other_says_what_to_use(hipfire, line, advice):
    outcome = hipfire(*line.split())
    assert (outcome.status, outcome.out) == (2, "") and advice in outcome.err


@pytest.mark.parametrize("word", ["llama3.2", "llama3.2:3b", "phi4", "gpt-oss:latest", "deepseek-r1"])
def test_a_lone_word_with_a_version_or_a_tag_is_an_unknown_model(hipfire, word):
    for command in ["run", word], ["run", word, "hi"], ["chat", word]:
        outcome = hipfire(*command, "-n", 1, stdin=b"hi")
        assert (outcome.status, outcome.out) == (1, "") and "a known model" in outcome.err
    assert "put -p before it" in hipfire("run", word).err and hipfire("run", "-p", word, "-n", 1).status == 0


def test_a_lone_repository_or_gguf_is_the_model(hipfire, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "owner/Model3-8B is not downloaded" in hipfire("run", "owner/Model3-8B", stdin=b"hi").err
    assert "no such file" in hipfire("run", "~/absent.gguf", stdin=b"hi").err


@pytest.mark.parametrize(
    "word", ["Summarise", "Summarise.", "Translate:", "2+2", "12:30", "and/or", "H2O", "What is in m.gguf"]
)
def test_any_other_argument_is_a_prompt(hipfire, word):
    assert hipfire("run", word, "-n", 1, "--json", stdin=b"hi").json["model"] == "flash-next:tiny"
