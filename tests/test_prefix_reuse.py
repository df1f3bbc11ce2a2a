"""A request that reuses a prefix reads only its new tokens, and comes to a cold one's state, bit for bit."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.decoding import loop
from hipfire_cli.decoding.loop import TurnTokens, turn_boundaries
from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import DeviceError, UsageError
from hipfire_cli.runtime import snapshot
from hipfire_cli.runtime.sequence import MOST_CHECKPOINTS
from hipfire_cli.settings import Settings
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR, golden_ids
from tests.support.engines import CLOSE, GREEDY, answer, bits, catch_up, code, shared_engines
from tests.support.passes import Reader
from tests.support.random_models import write_llama

REUSING = replace(GREEDY, reuse_prefix=True, max_tokens=60)
RAW = Options(raw=True, temperature=0, reuse_prefix=True, max_tokens=12, ignore_eos=True)
OPENING = "<|im_start|>assistant\n<think>\n\n</think>\n\n"
SPLIT = "Write split: Split a path into its parts."


@pytest.fixture(scope="module")
def open_engine(tmp_path_factory):
    with shared_engines(tmp_path_factory.mktemp("home")) as open_:

        def forgetful(*arguments, **keywords):
            engine = open_(*arguments, **keywords)
            engine.scheduler.pool.prefixes.clear()
            return engine

        yield forgetful


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama") / "llama.gguf")


def said(role, content):
    return {"role": role, "content": content}


def turn(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n{OPENING}"


def length(engine, text):
    return len(engine.loaded.tokenizer.encode(text))


def positions_read(runner, monkeypatch):
    """A list that gets the position of each later pass."""
    read, real = [], runner._checked_rows

    def checked(spans, *more):
        read.append(spans[0].sequence.position)
        return real(spans, *more)

    monkeypatch.setattr(runner, "_checked_rows", checked)
    return read


def next_logits(engine, prompt, options):
    """A request's cached tokens, and the trunk's and head's logits for 64 tokens after its prompt."""
    model, request = Reader.of(engine), engine.request(prompt, options)
    generation = engine.generate(prompt, replace(options, max_tokens=1))
    cached = generation.result().cached_tokens
    assert model.position == len(request.prompt.ids)
    ids, trunk, head = golden_ids()[100:165].tolist(), [], []
    model.mtp.observe(model.sequence)
    ids[0] = generation.result().token_ids[0]
    for start in range(0, 64, 8):
        trunk.append(model.logits(ids[start : start + 8]))
        model.commit(8)
        head.append(model.head_logits(ids[start + 8]))
    return cached, np.concatenate(trunk), np.concatenate(head)


def assert_as_cold(engine, prompt, options, warm=None):
    """Returns the cached tokens."""
    cached, trunk, head = warm or next_logits(engine, prompt, options)
    _, cold_trunk, cold_head = next_logits(engine, prompt, replace(options, reuse_prefix=False))
    assert trunk.tobytes() == cold_trunk.tobytes()
    assert head.tobytes() == cold_head.tobytes()
    return cached


def test_the_second_turn_of_2000_tokens_reads_only_what_is_new(open_engine, device, monkeypatch):
    engine = open_engine(device=device, context=4096)
    messages = [said("system", code(engine, 1000)), said("user", f"{code(engine, 1000)}\n{CLOSE}")]
    first = answer(engine, REUSING, messages)
    assert first.prompt_tokens > 2000 and first.cached_tokens == 0

    read = positions_read(engine.loaded.runner, monkeypatch)
    # The template drops the reply's empty reasoning, so the reply is new text from its opening on.
    messages += [said("assistant", first.text), said("user", SPLIT)]
    warm = next_logits(engine, messages, REUSING)
    assert min(read) == warm[0] == first.prompt_tokens - length(engine, f"<|im_end|>\n{OPENING}")
    assert_as_cold(engine, messages, REUSING, warm)


SPECULATION = {
    "off": {"spec": "off"},
    "auto": {},
    "deep": {"mtp_k": 7, "fixed_depth": True},
    "wide": {"mtp_k": 15, "fixed_depth": True},
}


@pytest.mark.parametrize("state_quant", ["f32", "q8"])
def test_a_reply_is_reused_to_its_end_with_the_same_bits_however_it_was_drafted(
    open_engine, device, state_quant
):
    outcomes = []
    for flags in SPECULATION.values():
        engine = open_engine(device=device, state_quant=state_quant)
        options = replace(RAW, ignore_eos=False, max_tokens=200, **flags)
        first = answer(engine, options, turn(CLOSE))
        catch_up(engine)
        prompt = f"{turn(CLOSE)}{first.text}<|im_end|>\n{turn(SPLIT)}"
        cached, trunk, head = next_logits(engine, prompt, options)
        assert first.finish_reason == "stop" and cached == first.prompt_tokens + len(first.token_ids)
        outcomes.append((trunk.tobytes(), head.tobytes()))
    assert len(set(outcomes)) == 1
    assert_as_cold(engine, prompt, options, (cached, trunk, head))


@pytest.mark.parametrize("state_quant", ["f32", "q8"])
@pytest.mark.parametrize("tokens", range(150, 154))
def test_a_checkpoint_anywhere_in_an_indexer_block_restores_every_bit(
    open_engine, device, tokens, state_quant
):
    engine = open_engine(device=device, state_quant=state_quant)
    (_, *made), (cached, *restored) = (next_logits(engine, code(engine, tokens), RAW) for _ in range(2))
    assert cached == length(engine, code(engine, tokens)) - 9
    assert np.array_equal(made, restored)


def test_rows_accepted_past_a_stop_string_are_taken_back(open_engine, device):
    engine = open_engine(device=device)
    options = replace(RAW, max_tokens=60, **SPECULATION["deep"])
    first = answer(engine, options, turn(CLOSE), stop="self")
    catch_up(engine)
    prompt = f"{turn(CLOSE)}{first.text}self, path):\n    return path"
    assert assert_as_cold(engine, prompt, options) == first.prompt_tokens + len(first.token_ids) - 1


def test_a_retired_head_keeps_its_cache_whole(open_engine, tmp_path):
    shuffled = {"blk.4.nextn.eh_proj.weight": np.random.default_rng(0).permuted}
    engine = open_engine(draft=gguf_edit.rewrite(TINY_SIDECAR, tmp_path / "mtp.gguf", tensors=shuffled))
    first = answer(engine, RAW, turn(CLOSE), max_tokens=30)
    assert first.speculation.mtp_retired
    catch_up(engine)
    assert assert_as_cold(engine, turn(CLOSE) + first.text + turn(SPLIT), RAW) > first.prompt_tokens


def test_a_new_conversation_reuses_the_system_prompt_and_then_a_shared_document(open_engine, device):
    engine = open_engine(device=device)
    system, document = code(engine, 50), code(engine, 120)

    def ask(question):
        return [said("system", system), said("user", f"{document}\n{question}")]

    answer(engine, REUSING, ask(CLOSE), max_tokens=2)
    second = answer(engine, REUSING, ask("Read a line."), max_tokens=2)
    assert second.cached_tokens == length(engine, f"<|im_start|>system\n{system}")
    assert assert_as_cold(engine, ask("Copy a list."), REUSING) >= second.cached_tokens + 120


def test_the_second_question_about_a_long_document_reuses_it(open_engine, device):
    engine = open_engine(device=device)
    document = code(engine, 600)
    first = answer(engine, REUSING, f"{document}\n\n{CLOSE}", max_tokens=2)
    assert assert_as_cold(engine, f"{document}\n\nRead a line.", REUSING) == first.prompt_tokens - 129
    for question in "Copy a list.", "Open a file.":  # Each cold run has sent the conversation to the host.
        assert assert_as_cold(engine, f"{document}\n\n{question}", REUSING) >= length(engine, document)


def test_a_seeded_request_sent_twice_gets_the_same_reply(open_engine, device, llama):
    for engine in open_engine(device=device), open_engine(llama, device):
        first, second = (answer(engine, REUSING, temperature=1.0, seed=4) for _ in range(2))
        assert first.cached_tokens == 0 < second.cached_tokens and first.token_ids == second.token_ids


def test_without_the_option_nothing_is_reused_or_allocated(tmp_path):
    with Engine("flash-next:tiny", device="cpu", settings=Settings(home=tmp_path)) as engine:
        assert [answer(engine, max_tokens=3).cached_tokens for _ in range(2)] == [0, 0]
        assert not engine.loaded.pool.latest.checkpoints
        answer(engine, REUSING, max_tokens=3)
        assert answer(engine, max_tokens=3).cached_tokens == 0
        assert answer(engine, REUSING, max_tokens=3).cached_tokens > 0, (
            "a cold request leaves the cache alone"
        )


def test_a_model_without_recurrent_state_rewinds_to_any_token(open_engine, device, llama):
    engine = open_engine(llama, device)
    answer(engine, RAW, "0123456789" * 4)
    second = answer(engine, RAW, "0123456789" * 2 + "9876")
    assert second.cached_tokens == 19 and not engine.loaded.pool.latest.checkpoints
    assert second.token_ids == answer(engine, RAW, "0123456789" * 2 + "9876", reuse_prefix=False).token_ids


@pytest.mark.parametrize("family", ["recurrent", "dense"])
def test_a_draft_model_resumes_too(open_engine, llama, family, monkeypatch):
    path = TINY if family == "recurrent" else llama
    engine, options = open_engine(path, draft=path), replace(REUSING, max_tokens=12, fixed_depth=True)
    messages = [said("user", "0123456789" * 10)]
    messages += [said("assistant", answer(engine, options, messages).text), said("user", SPLIT)]
    read = positions_read(engine.loaded.speculator.drafter.runner, monkeypatch)
    second = answer(engine, options, messages)
    assert second.cached_tokens - 8 <= min(read) and second.cached_tokens > 100
    assert second.speculation.accepted == second.speculation.drafted > 0, "it is the target's twin"


def test_checkpoints_are_bounded_and_the_turn_boundaries_outlast_the_rest(open_engine):
    engine = open_engine()
    start = f"<|im_start|>system\n{SPLIT}<|im_end|>\n<|im_start|>user\n{CLOSE}"
    prompt = f"{start}<|im_end|>\n{OPENING}"
    for step in range(2 * MOST_CHECKPOINTS):
        prompt += f"{answer(engine, RAW, prompt, max_tokens=2).text}<|im_end|>\n{turn(step)}"
    assert len(engine.loaded.pool.latest.checkpoints) == MOST_CHECKPOINTS
    rewritten = f"{start}<|im_end|>\n<|im_start|>assistant\npass<|im_end|>\n{turn(SPLIT)}"
    assert assert_as_cold(engine, rewritten, RAW) == length(engine, start)


@pytest.mark.parametrize("lack", ["little memory", "no pinned memory"])
def test_without_memory_for_checkpoints_requests_run_cold(tmp_path, monkeypatch, lack):
    def refuse(*_):
        raise DeviceError("no memory")

    with Engine("flash-next:tiny", device="cpu", settings=Settings(home=tmp_path)) as engine:
        expected = answer(engine, max_tokens=8, mtp_k=7).token_ids  # which also records every plan
        if lack == "little memory":
            monkeypatch.setattr(snapshot, "available_memory", lambda: 1 << 20)
        else:
            monkeypatch.setattr(engine.loaded.runner.backend, "allocate_shared", refuse)
        results = [answer(engine, REUSING, max_tokens=8) for _ in range(2)]
    assert [(result.cached_tokens, result.token_ids) for result in results] == [(0, expected)] * 2


def test_a_long_prompt_that_is_given_up_is_not_all_lost(tmp_path, monkeypatch):
    def interrupt(label, done, total):
        if label == "Reading the prompt" and done == 200 and total > 300:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_STRIDE", 100)
    monkeypatch.setattr(CpuBackend, "chunk_rows", 75)
    settings = Settings(home=tmp_path)
    with Engine("flash-next:tiny", device="cpu", settings=settings, progress=interrupt) as engine:
        with pytest.raises(KeyboardInterrupt):
            answer(engine, RAW, code(engine, 400))
        assert assert_as_cold(engine, code(engine, 400), RAW) == 200


@pytest.mark.parametrize("family", ["recurrent", "dense", "drafted"])
def test_an_interrupt_after_any_pass_or_copy_leaves_the_engine_sound(open_engine, llama, family, monkeypatch):
    engine = open_engine(llama if family == "dense" else TINY, draft=TINY if family == "drafted" else None)
    shared = f"<|im_start|>system\n{SPLIT}<|im_end|>\n"
    prompts = [shared + turn(text) for text in (CLOSE, "Write read: Read a line.")]
    options = replace(RAW, max_tokens=4, fixed_depth=True, logprobs=2)
    expected = [answer(engine, options, prompt, reuse_prefix=False) for prompt in prompts]
    library, countdown = engine.loaded.runner.backend._library, [-1]
    real = library.pool_run

    def run_then_interrupt(*arguments):
        done = real(*arguments)
        countdown[0] -= 1
        if countdown[0] == 0:
            raise KeyboardInterrupt
        return done

    answer(engine, options, prompts[0])
    monkeypatch.setattr(library, "pool_run", run_then_interrupt)
    pick, which = random.Random(0), 0
    for calls in itertools.count(1):
        countdown[0] = calls
        try:
            answer(engine, options, prompts[1 - which])
            catch_up(engine)
            break
        except KeyboardInterrupt:
            which = pick.randrange(2)
            result = answer(engine, options, prompts[which])
            assert result.cached_tokens and bits(result) == bits(expected[which])
            assert result.speculation == expected[which].speculation
    assert calls > 4


def test_a_closed_generation_has_no_result_and_its_prompt_is_kept(open_engine):
    engine = open_engine()
    generation = engine.generate(CLOSE, REUSING)
    next(iter(generation))
    generation.close()
    assert list(generation) == []
    with pytest.raises(UsageError, match="no result"):
        generation.result()
    again = answer(engine, REUSING)
    assert again.cached_tokens and again.token_ids == answer(engine, max_tokens=60).token_ids


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("ss|uu|aa|uu|a<", {2, 11}),
        ("ss|uu|a<a|tt|a<a|tt|a<", {2, 5, 19}),
        ("uu|aa|uu|a", {2, 8}),
        ("r" * 20, {11}),
        ("ss|" + "r" * 40, {2, 34}),
    ],
)
def test_turn_boundaries(prompt, expected):
    assert turn_boundaries(prompt.encode(), TurnTokens(b"|", ord("<"))) == expected
