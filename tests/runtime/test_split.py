"""A model on several devices. One device named twice must give the bytes that it gives alone."""

import itertools
import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.devices import open_backend
from hipfire_cli.engine import Engine
from hipfire_cli.errors import DeviceError, UsageError
from hipfire_cli.loading import placing
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.runtime.memory_plan import HOST_RESERVE_BYTES
from hipfire_cli.runtime.runner import Output
from hipfire_cli.runtime.stage import Stage
from hipfire_cli.settings import Settings
from tests.families.test_against_transformers import MODELS, model_of
from tests.families.test_gemma4 import with_assistant
from tests.support import accuracy, passes
from tests.support.accuracy import TINY, TINY_SIDECAR, golden_ids
from tests.support.engines import LONG, answer, code
from tests.support.random_drafters import KINDS, write_drafter
from tests.support.random_models import sidecar_path, write_llama, write_qwen35
from tests.support.transformers_models import FULL, SLIDING, build, write

RAW = replace(LONG, raw=True, think=None, max_tokens=12, fixed_depth=True)
TINY_LAYERS = 4


@pytest.fixture
def open_(tmp_path):
    with ExitStack() as stack:

        def engine(device, model=TINY, **arguments):
            arguments = {"context": 1024, "threads": 1, "settings": Settings(home=tmp_path)} | arguments
            return stack.enter_context(Engine(model, device=device, **arguments))

        yield engine


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(CpuBackend, "chunk_rows", 32)


def logit_bytes(device, counts, path, sidecar=None):
    """Of the trunk and the head, by prefill and by decode."""
    with ExitStack() as stack:
        last, *others = (stack.enter_context(closing(open_backend(device, threads=1))) for _ in (0, *counts))
        model = passes.load(last, path, sidecar, earlier=list(zip(others, counts, strict=True)), context=64)
        ids = (golden_ids()[: 10 if device == "hip" else 40] % 256).tolist()
        return [
            each.tobytes()
            for rows in (None, 9)
            for each in passes.score(model, ids, rows)
            if each is not None
        ]


@cache
def unsplit(device):
    return logit_bytes(device, (), TINY, TINY_SIDECAR)


@pytest.mark.parametrize("counts", [*((cut,) for cut in range(1, TINY_LAYERS)), (1, 1, 1)], ids=str)
def test_every_split_of_the_built_in_model_gives_the_same_bytes(device, counts):
    assert logit_bytes(device, counts, TINY, TINY_SIDECAR) == unsplit(device)


@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma experts", "granite", "granitemoe", "smollm3"])
def test_the_other_families_give_the_same_bytes(device, tmp_path, family):
    path = tmp_path / "model.gguf"
    {"llama": write_llama, "qwen35": write_qwen35}.get(family, lambda to: write(model_of(family), to))(path)
    sidecar = sidecar_path(path) if family == "qwen35" else None
    assert logit_bytes(device, (1,), path, sidecar) == logit_bytes(device, (), path, sidecar)


def test_gemma_splits_only_before_the_caches_that_later_layers_read(device, open_, tmp_path):
    kind, sizes = MODELS["gemma sharing"]
    longer = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3}
    path = write(build(kind, **sizes | longer), tmp_path / "model.gguf")
    whole = logit_bytes(device, (), path)
    assert all(logit_bytes(device, counts, path) == whole for counts in [(1,), (2,), (1, 1)])
    for cut in 3, 4, 5:
        with pytest.raises(UsageError, match=f"at layer {cut}: .* of layer 2. .* at least 4 layers"):
            logit_bytes(device, (cut,), path)
    assert open_("cpu,cpu", path, context=64).device.endswith("layers 2 to 5)")


def test_gemmas_assistant_needs_the_caches_that_it_reads_on_its_own_device(open_, tmp_path):
    path = with_assistant(tmp_path, "gemma experts")
    with pytest.raises(UsageError, match="its assistant read the cache of layer 0"):
        open_("cpu,cpu", path, split="1,1", context=64)


def test_a_card_with_the_cpu_is_within_the_limits(device, cpu):
    if device == "cpu":
        pytest.skip("this needs a card")
    with closing(open_backend(device)) as card:
        for first, last in (card, cpu), (cpu, card):
            model = passes.load(last, TINY, TINY_SIDECAR, earlier=[(first, 2)])
            trunk, head = passes.score(model, golden_ids().tolist(), 8)
            accuracy.assert_within_limits(trunk, "trunk")
            accuracy.assert_within_limits(head, "mtp")
            assert passes.score(model, golden_ids()[:40].tolist(), 1)[0].tobytes() == trunk[:40].tobytes()


@pytest.mark.parametrize("order", ["{},cpu", "cpu,{}", "{0},{0}"])
def test_speculation_on_a_split_gives_its_own_plain_ids(device, open_, order):
    engine = open_(order.format(device), split=(2, 2))
    prompt = code(engine, 100)
    plain, drafted = (answer(engine, RAW, prompt, max_tokens=40, spec=spec) for spec in ("off", "mtp"))
    assert drafted.token_ids == plain.token_ids and drafted.speculation.accepted


@pytest.mark.parametrize("kind", ["mtp", "model", *KINDS])
def test_every_drafter_drafts_as_on_one_device(open_, short_chunks, tmp_path, kind):
    draft = (
        {"mtp": None, "model": TINY}[kind] if kind not in KINDS else write_drafter(tmp_path / "d", TINY, kind)
    )
    engines = open_("cpu", draft=draft), open_("cpu,cpu,cpu", draft=draft, split=(1, 2, 1))
    prompt, seen = code(engines[0], 300), []
    for engine in engines:
        result = answer(engine, RAW, prompt, mtp_k=3)
        loaded = engine.loaded
        followers = [each.snapshot().cache.tobytes() for each in loaded.pool.latest.followers.values()]
        seen.append((result.token_ids, result.speculation.drafted, result.speculation.accepted, followers))
    assert seen[0] == seen[1] and seen[0][1] and seen[0][3]


def test_devices_read_different_chunks_at_once(open_, short_chunks, monkeypatch):
    engine, events = open_("cpu,cpu", spec="off"), []
    real = CpuBackend.compile

    def compile_(backend, steps, *, graph):
        program, name = real(backend, steps, graph=graph), "ab"[engine.loaded.runner.backends.index(backend)]
        return lambda tokens=1: (events.append(name * (tokens > 1)), program(tokens))

    monkeypatch.setattr(CpuBackend, "compile", compile_)
    monkeypatch.setattr(CpuBackend, "wait", lambda _: events.append("|"))
    engine.loaded.runner._passes.clear()
    answer(engine, RAW, code(engine, 90), max_tokens=1)
    assert ["".join(sorted(set(turn))) for turn in "".join(events).split("|") if turn] == [
        "a",
        "ab",
        "ab",
        "b",
    ]


def test_shared_passes_reuse_and_constraints_give_the_ids_of_one_device(open_, short_chunks, tmp_path):
    whole = open_("cpu")
    sampled = replace(RAW, temperature=1, max_tokens=150)
    asked = [(code(whole, 150 + seed), replace(sampled, seed=seed)) for seed in range(3)]
    asked.append(("x", replace(RAW, regex="[a-f]{9}", ignore_eos=False)))
    split = open_("cpu,cpu", context=512, parallel=3, cache_dir=tmp_path / "cache")
    split.scheduler.pool.budget = 2 * split.loaded.pool.latest.device_bytes(256)
    together = [split.submit(*each) for each in asked]
    assert [each.result().token_ids for each in together] == [answer(whole, o, p).token_ids for p, o in asked]
    assert split.scheduler.suspensions

    prompt = asked[0][0]
    answer(split, RAW, prompt, reuse_prefix=True)
    split.close()
    for counts, reuses in ("2,2", True), ("1,3", False):
        again = answer(
            open_("cpu,cpu", split=counts, cache_dir=tmp_path / "cache"), RAW, prompt, reuse_prefix=True
        )
        assert (again.token_ids, again.cached_tokens > 100) == (answer(whole, RAW, prompt).token_ids, reuses)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, DeviceError])
def test_a_failure_on_either_device_at_any_point_leaves_the_engine_sound(
    open_, short_chunks, monkeypatch, failure
):
    engine, countdown, pick = open_("cpu,cpu"), [-1], random.Random(0)
    options = replace(RAW, max_tokens=2, reuse_prefix=True)
    prompts = [code(engine, 110), code(engine, 20) + "x" + code(engine, 90)]
    expected = [answer(engine, options, prompt, reuse_prefix=False).token_ids for prompt in prompts]
    real = Stage.hand_over

    def hand_over(stage, rows):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise failure("lost")
        real(stage, rows)

    monkeypatch.setattr(Stage, "hand_over", hand_over)
    for calls in itertools.count(1):
        countdown[0], which = calls, pick.randrange(2)
        try:
            answer(engine, options, f"{calls} {prompts[which]}")
            break
        except failure:
            again = f"{calls} {prompts[which]}"
            warm = answer(engine, options, again).token_ids
            assert warm == answer(engine, options, again, reuse_prefix=False).token_ids
            assert answer(engine, options, prompts[which]).token_ids == expected[which]
    assert calls > 6


class Card(CpuBackend):
    kind, discrete, ram_backed = "hip", True, False

    def __init__(self, name, free):
        super().__init__(1)
        self.id = self.name = name
        self.free_bytes = lambda: free


@pytest.fixture
def machine(open_, tmp_path, monkeypatch):
    """Opens 8 dense layers on cards that each have room for so many. Returns the split and the notes."""
    path = write_llama(tmp_path / "dense.gguf", layers=8, hidden=256, feed_forward=4096)

    def load(rooms, device, **arguments):
        def needed(layers):
            with closing(CpuBackend(1)) as cpu, closing(Card("roomy", 1 << 40)) as card:
                earlier = [(cpu, 8 - layers)] * (layers < 8)
                plan = Blueprint(card, passes.open_gguf(path), earlier=earlier, context=64).plan
                return int(plan.total / 0.96) + 1000

        cards = {f"hip:{index}": needed(room) for index, room in enumerate(rooms)}

        def open_card(name, **_):
            name = "hip:0" if name == "auto" else name
            return CpuBackend(1) if name == "cpu" else Card(name, cards[name])

        notes = []
        with monkeypatch.context() as patch:
            patch.setattr(placing, "open_backend", open_card)
            patch.setattr(placing, "open_others", lambda *_, **__: list(map(open_card, [*cards, "cpu"][1:])))
            engine = open_(device, path, context=64, note=notes.append, **arguments)
        assert np.isfinite(engine.loaded.runner.logits(passes.Span(engine.scheduler.claim(), [1]))).all()
        return [(stage.backend.id, len(stage.layers)) for stage in engine.loaded.runner._stages], notes

    return load


@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma dense", "granite"])
def test_a_card_does_the_products_of_the_cpus_prefill(device, cpu, tmp_path, family):
    path = tmp_path / "model.gguf"
    {"llama": write_llama, "qwen35": write_qwen35}.get(family, lambda to: write(model_of(family), to))(path)
    ids, found = (golden_ids()[:9] % 256).tolist(), {}
    with closing(Card("hip:0", 1 << 30) if device == "cpu" else open_backend(device)) as card:
        for on in True, False:
            model = passes.load(card, path, earlier=[(cpu, 1)], context=64, use_head=False, offload=on)
            found[on] = [passes.score(model, ids[:count])[0] for count in (9, 4)]
            steps = [
                step
                for part in model.runner.run_prefill(model.span(ids), Output.STATE).passes
                for step in part.steps
            ]
            assert on != any(backend is cpu and step.op in ("linear", "swiglu") for backend, step in steps)
    (long, short), (long_alone, _) = found.values()
    assert short.tobytes() == long[:4].tobytes()
    if device == "cpu":
        assert long.tobytes() == long_alone.tobytes()
    else:
        assert 0 < accuracy.logit_error(long, long_alone) < accuracy.LIMITS["trunk"][0]


@pytest.mark.parametrize("drafted", [True, False], ids=["taps", "per-layer inputs"])
def test_a_helped_prefill_of_many_chunks_gives_the_same_reply(
    open_, short_chunks, tmp_path, monkeypatch, drafted
):
    path, (kind, sizes) = tmp_path / "model.gguf", MODELS["gemma sharing"]
    longer = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3}
    write_llama(path, layers=6) if drafted else write(build(kind, **sizes | longer), path)
    arguments = {"draft": write_drafter(tmp_path / "d", path, "dflash") if drafted else None, "split": (2, 4)}
    alone = open_("cpu,cpu", path, **arguments)
    monkeypatch.setattr(
        placing, "open_backend", lambda name, **_: CpuBackend(1) if name == "cpu" else Card(name, 1 << 30)
    )
    helped = open_("cpu,hip:0", path, **arguments)
    assert helped.loaded.runner.lanes.own.stages[0].offload
    for prompt in "def close(self): " * 9, "def close(self): " * 9 + "x = y + 1; " * 9:
        one, other = (answer(each, RAW, prompt, reuse_prefix=True, logprobs=0) for each in (alone, helped))
        assert one.prompt_tokens > 65 and one.logprobs == other.logprobs


def test_the_pinned_copy_is_planned_and_left_out_if_the_host_has_no_room(cpu, tmp_path, monkeypatch):
    file, notes = passes.open_gguf(write_llama(tmp_path / "model.gguf", feed_forward=4096)), []
    with closing(Card("hip:0", 1 << 30)) as card:
        plan = partial(Blueprint, card, file, earlier=[(cpu, 1)], context=2, note=notes.append)
        pinned, alone = (plan(offload=on).plans[0] for on in (True, False))
        assert pinned.scratch - alone.scratch > 0.99 * alone.weights and not notes
        monkeypatch.setattr(
            "hipfire_cli.system.machine.available_memory", lambda: HOST_RESERVE_BYTES + alone.weights
        )
        assert plan().plans[0].scratch == alone.scratch and "no room to pin" in notes[0]


def test_auto_takes_more_devices_only_when_it_must_and_says_so(machine):
    assert machine([8, 8], "auto") == ([("hip:0", 8)], [])
    assert machine([5, 5], "auto")[0] == [("hip:1", 4), ("hip:0", 4)]
    split, (note,) = machine([5], "auto")
    assert split == [("cpu", 3), ("hip:0", 5)]
    assert note.startswith("The model does not fit hip:0, so it runs on cpu (") and "layers 3 to 7" in note


def test_named_devices_are_filled_fastest_first_and_keep_their_order(machine):
    assert machine([3], "cpu,hip:0") == ([("cpu", 5), ("hip:0", 3)], [])
    assert machine([8], "hip:0,cpu") == ([("hip:0", 8)], ["cpu gets no layers. --split gives it some."])
    assert machine([8, 8], "hip:1,hip:0")[0] == [("hip:1", 4), ("hip:0", 4)]
    assert machine([2, 2], "cpu,hip:0,hip:1")[0] == [("cpu", 4), ("hip:0", 2), ("hip:1", 2)]


def test_gpu_layers_puts_the_last_layers_on_the_card(machine):
    assert machine([8], "auto", gpu_layers=3) == ([("cpu", 5), ("hip:0", 3)], [])
    assert machine([8], "auto", gpu_layers=9) == ([("hip:0", 8)], [])


@pytest.mark.parametrize(
    ("device", "arguments"), [("auto", {"gpu_layers": 6}), ("cpu,hip:0", {"split": "2,6"})]
)
def test_a_split_that_does_not_fit_is_refused_with_the_numbers(machine, device, arguments):
    with pytest.raises(DeviceError, match=r"layers 2 to 7 cannot go on hip:0: .* needs \d.* too much"):
        machine([3], device, **arguments)


def test_a_card_that_is_named_twice_is_not_counted_twice(machine):
    with pytest.raises(DeviceError, match="too much"):
        machine([5], "hip:0,hip:0")
