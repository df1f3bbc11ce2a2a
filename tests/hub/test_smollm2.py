"""The real checkpoint, from the download to its tokens and logits."""

import os
import pydoc_data.topics
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from huggingface_hub import errors
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.engine import Engine, Options
from hipfire_cli.hub.download import HubError
from hipfire_cli.hub.hf_cache import HubCache
from hipfire_cli.hub.resolve import resolve_model
from hipfire_cli.runtime.feed import Span
from hipfire_cli.settings import Settings
from hipfire_cli.text.chat_template import ChatTemplate
from hipfire_cli.text.tokenizer import Tokenizer
from tests.support.engines import answer, bits, catch_up
from tests.support.reference import trunk_logits
from tests.support.schemas import SCHEMAS, check_replies

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    try:
        resolved = resolve_model("smollm2:135m", tmp_path_factory.mktemp("home"))
    except HubError as error:
        if os.environ.get("CI") == "true" and isinstance(error.__cause__, errors.HfHubHTTPError):
            raise
        pytest.skip(f"needs huggingface.co: {error}")
    yield resolved
    resolved.model.path.unlink()


@pytest.fixture(scope="module")
def tokenizer(resolved):
    return Tokenizer.from_metadata(resolved.model.metadata)


def test_tokens_equal_hugging_faces(resolved, tokenizer):
    snapshot = HubCache(resolved.card.source.repository).snapshots()[0]
    theirs = tokenizers.Tokenizer.from_file(str(snapshot / "tokenizer.json"))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    manual = "".join(pydoc_data.topics.topics.values())[:100_000]
    assert tokenizer.encode(manual) == theirs.encode(manual).ids

    awkward = st.sampled_from([" ", "  ", "\n", "\r\n", "\t", "'s", "12", "½", "\x1c", "\x85", "<|im_end|>"])
    assigned = st.text(st.characters(exclude_categories=["Cs", "Cn"]), max_size=4)

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.lists(awkward | assigned).map("".join))
    def check(text):
        assert tokenizer.encode(text) == theirs.encode(text).ids

    check()


def test_the_converted_model_knows_a_fact(resolved, tokenizer):
    template = ChatTemplate.from_metadata(resolved.model.metadata, tokenizer)
    prompt = template.render([{"role": "user", "content": "What is the capital of France?"}])
    ids, reply = tokenizer.encode(prompt), tokenizer.encode("The capital of France is Paris.")
    logits = trunk_logits(resolved.model.path, ids + reply[:-1])
    assert logits[len(ids) - 1 :].argmax(1).tolist() == reply


def test_the_engine_answers_sensibly_and_drafts_change_nothing(resolved, tmp_path):
    question, options = "What is the capital of France?", Options(temperature=0, max_tokens=16)
    path = resolved.model.path
    with Engine(path, draft=path, device="cpu", settings=Settings(home=tmp_path)) as engine:
        plain = engine.generate(question, replace(options, spec="off")).result()
        drafted = engine.generate(question, replace(options, fixed_depth=True)).result()
    assert "Paris" in plain.text
    assert drafted.token_ids == plain.token_ids and drafted.speculation.accepted > 0


@pytest.mark.parametrize("idle", [False, True], ids=["busy", "idle"])
def test_each_turn_of_a_chat_has_a_cold_run_s_logprobs(resolved, tmp_path, device, idle):
    system = "Answer at length, and plainly. " * 20  # The CPU's decode rounds as prefill in a short context.
    options, messages, least = Options(system=system, temperature=0, max_tokens=24, logprobs=5), [], 0
    with Engine(resolved.model.path, device=device, context=512, settings=Settings(home=tmp_path)) as engine:
        for question in "Name three planets.", "Which is the largest?", "Why is that?":
            messages.append({"role": "user", "content": question})
            cold = answer(engine, options, messages)
            warm = answer(engine, options, messages, reuse_prefix=True)
            assert bits(warm) == bits(cold) and warm.cached_tokens >= least
            if idle:
                catch_up(engine)
            least = warm.prompt_tokens - 1 + idle * (len(warm.token_ids) - 1)
            messages.append({"role": "assistant", "content": warm.text})


def test_taps_are_transformers_hidden_states(resolved, tokenizer, tmp_path, device):
    import torch
    from transformers import AutoModel

    snapshot = HubCache(resolved.card.source.repository).snapshots()[0]
    ids, layers = tokenizer.encode(pydoc_data.topics.topics["assert"])[:48], [0, 2, 15, 27]
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(snapshot, dtype=torch.float32)(
            torch.tensor([ids]), output_hidden_states=True
        )
    expected = np.stack([theirs.hidden_states[layer][0] for layer in (*layers, -1)], 1)
    with Engine(resolved.model.path, device=device, context=64, settings=Settings(home=tmp_path)) as engine:
        engine.loaded.runner.expose(layers)
        from hipfire_cli.training.states import prefill_states

        ours = prefill_states(engine.loaded.runner, Span(engine.scheduler.claim(), ids), layers)

    def error(states):
        return (
            np.linalg.norm(ours[:, : states.shape[1]] - states, axis=2) / np.linalg.norm(states, axis=2)
        ).mean(0)

    one_layer_later = np.stack([theirs.hidden_states[layer + 1][0] for layer in layers], 1)
    print(error(expected), error(one_layer_later), np.abs(ours).max())
    assert error(expected).max() < 0.1 < error(one_layer_later).min() and np.abs(ours).max() > 20_000


def test_constrained_replies_validate(resolved, tmp_path):
    """One for each schema, unless TEST_REPLIES asks for more."""
    count = int(os.environ.get("TEST_REPLIES", len(SCHEMAS)))
    with Engine(resolved.model.path, context=2048, parallel=8, settings=Settings(home=tmp_path)) as engine:
        assert check_replies(engine, Options(temperature=1.0, max_tokens=48), count) > 0.8 * count
