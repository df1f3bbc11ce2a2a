"""Log-probabilities against `score`'s logits, and the other fields that evaluation harnesses use."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support.accuracy import log_softmax
from tests.support.engines import CLOSE, code
from tests.support.servers import CHAT, COMPLETIONS, serving, user, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PROMPT = "def close(self):\n    # Fermé.\n    self."
ASK = {"model": "", "messages": user(CLOSE), "max_tokens": 12, "extra_body": {"think": False}}
TOLERANCE = 0.05  # `score` reads by prefill what a reply reads by decode.


@pytest.fixture(scope="module")
def served(open_engine):
    with serving(open_engine()) as served:
        yield served


@pytest.fixture
def score(tmp_path):
    def run(ids):
        np.save(tmp_path / "ids.npy", ids)
        files = ["--ids", str(tmp_path / "ids.npy"), "--logits", str(tmp_path / "logits.npy")]
        command = [sys.executable, "-m", "hipfire_cli", "score", "-m", "flash-next:tiny", "--device", "cpu"]
        subprocess.run([*command, *files], stdin=subprocess.DEVNULL, check=True)
        return log_softmax(np.load(tmp_path / "logits.npy"))

    return run


def test_a_sampled_reply_has_the_model_s_own_logprobs(served, open_engine, score):
    chat, tokenizer = served.client().chat.completions, open_engine().loaded.tokenizer
    ask = ASK | {"temperature": 1.5, "presence_penalty": 1, "seed": 3, "logprobs": True, "top_logprobs": 3}
    choice = chat.create(**ask).choices[0]
    chunks = [chunk.choices[0].logprobs for chunk in chat.create(**ask, stream=True)]
    entries, prompt = choice.logprobs.content, served.requests[-1].prompt.ids
    assert [each.token for chunk in chunks if chunk for each in chunk.content] == [e.token for e in entries]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    by_bytes = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
    ids = [by_bytes[bytes(entry.bytes)] for entry in entries]
    for entry, token, row in zip(entries, ids, score(prompt + ids)[len(prompt) - 1 :], strict=False):
        assert entry.logprob == pytest.approx(row[token], abs=TOLERANCE)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            np.sort(row)[:-4:-1], abs=TOLERANCE
        )


@pytest.mark.parametrize("spec", ["auto", "off"], ids=["head", "no head"])
def test_each_turn_of_a_chat_has_the_same_logprobs_with_the_cache_as_without(open_engine, device, spec):
    engine, least = open_engine(device=device, parallel=2, spec=spec), 0
    messages = [{"role": "system", "content": code(engine, 200)}]
    ask = {
        "temperature": 0.8,
        "seed": 1,
        "max_tokens": 40,
        "logprobs": True,
        "top_logprobs": 5,
        "think": False,
    }
    with serving(engine) as served:
        for question in CLOSE, "Write read: Read a line.", "Write copy: Copy a list.":
            messages += user(question)
            cold, warm = (
                served.ask(CHAT, ask | {"messages": messages, "cache_prompt": cache})[1]
                for cache in (False, True)
            )
            assert warm["choices"] == cold["choices"] and warm["choices"][0]["logprobs"]["content"]
            assert warm["timings"]["cache_n"] >= least and cold["timings"]["cache_n"] == 0
            least = warm["usage"]["prompt_tokens"] - 12  # The template rewrites the reply's opening.
            messages.append(warm["choices"][0]["message"])


def test_an_idle_server_reads_a_reply_again_for_the_next_turn(open_engine, device):
    engine = open_engine(device=device, parallel=2)
    ask = {
        "prompt": "def read(self, size):\n" * 30,
        "temperature": 0,
        "max_tokens": 40,
        "logprobs": 3,
        "ignore_eos": True,
    }
    with serving(engine) as served:
        first = served.ask(COMPLETIONS, ask)[1]
        wait_until(lambda: not engine.scheduler.can_catch_up)
        ask["prompt"] += f"{first['choices'][0]['text']}<|im_end|>def close(self):\n"
        warm, cold = (served.ask(COMPLETIONS, ask | {"cache_prompt": cache})[1] for cache in (True, False))
    assert (
        warm["choices"] == cold["choices"]
        and warm["timings"]["cache_n"] == first["usage"]["total_tokens"] - 1
    )


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(served, score, max_tokens):
    ask = {"model": "", "prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    for _ in range(2):  # The second time, the prompt is in the cache.
        reply = served.client().completions.create(**ask, temperature=0)
        ids, choice = served.requests[-1].prompt.ids, reply.choices[0]
        logprobs, rows = choice.logprobs, score(ids)
        assert choice.text.startswith(PROMPT) and len(logprobs.tokens) == len(ids) + max_tokens
        assert logprobs.token_logprobs[0] is None and reply.usage.completion_tokens == max_tokens
        expected = rows[np.arange(len(ids) - 1), ids[1:]]
        assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=TOLERANCE)
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert "\ufffd" in token or choice.text[offset:].startswith(token)


def test_responses_give_logprobs_when_they_are_included(served):
    ask = {"model": "", "input": CLOSE, "max_output_tokens": 5, "reasoning": {"effort": "none"}}
    reply = served.client().responses.create(**ask, include=["message.output_text.logprobs"], top_logprobs=2)
    entries = reply.output[0].content[0].logprobs
    assert "".join(entry.token for entry in entries) == reply.output_text
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_bias_can_force_a_token_from_far_down_and_ban_the_likeliest(served):
    chat = served.client().chat.completions
    (rare,), (usual,) = (served.ask("/tokenize", {"content": text})[1]["tokens"] for text in ("~", "def"))
    assert chat.create(**ASK, logit_bias={rare: 100}).choices[0].message.content == "~" * 12
    assert chat.create(**ASK, temperature=0).choices[0].message.content.startswith("def")
    banned = chat.create(**ASK, temperature=0, logit_bias={usual: -100}, logprobs=True).choices[0]
    assert banned.logprobs.content[0].token != "def"
    assert (
        served.ask(CHAT, {"messages": user("a"), "logit_bias": {"99999": 1}})[1]["error"]["param"]
        == "logit_bias"
    )


def test_choices_are_the_replies_of_successive_seeds(served):
    chat, ask = served.client().chat.completions, ASK | {"temperature": 1.5}
    reply = chat.create(**ask, n=3, seed=7)
    alone = [chat.create(**ask, seed=seed).choices[0].message.content for seed in (7, 8, 9)]
    assert [choice.message.content for choice in reply.choices] == alone and len(set(alone)) == 3
    assert reply.usage.prompt_tokens == len(served.requests[-1].prompt.ids)
    with chat.stream(**ask | {"max_tokens": 500, "stop": "("}, n=20, seed=7) as stream:
        assert len(stream.get_final_completion().choices) == 20


def test_several_prompts_keep_their_order(served):
    prompts = ["def close", "import os"]
    _, reply = served.ask(COMPLETIONS, {"prompt": prompts, "n": 2, "echo": True, "max_tokens": 1})
    assert [choice["text"][:9] for choice in reply["choices"]] == [each for each in prompts for _ in "12"]


def test_tokenize_and_detokenize(served):
    text = "é<|im_end|>"
    ids = served.ask("/tokenize", {"content": text})[1]["tokens"]
    assert served.ask("/detokenize", {"tokens": ids})[1]["content"] == text
    assert served.ask("/tokenize", {"content": text, "parse_special": False})[1]["count"] > len(ids)
    pieces = served.ask("/tokenize", {"prompt": text, "with_pieces": True})[1]["tokens"]
    assert pieces[-1] == {"id": ids[-1], "piece": "<|im_end|>"}
    served.ask(CHAT, {"messages": user("a"), "max_tokens": 1})
    assert served.ask("/tokenize", {"messages": user("a")})[1]["tokens"] == served.requests[-1].prompt.ids
    for path, bad in [("/detokenize", {"tokens": [-1]}), ("/detokenize", {}), ("/tokenize", {"content": 1})]:
        assert served.ask(path, bad)[0] == 400
