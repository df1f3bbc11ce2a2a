"""With pictures in a prompt, drafts, reuse, chunks, company and placement still change no bit."""

from dataclasses import replace

import numpy as np
import pytest

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.backends.gpu import GpuBackend
from hipfire_cli.engine import Options
from hipfire_cli.errors import DeviceError, ModelError
from hipfire_cli.families.loader import Loader, Placement
from hipfire_cli.families.pictures import Frame, Pictures
from hipfire_cli.loading.inspection import inspect_model
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.ops.vision import PatchGrid
from hipfire_cli.runtime import lanes, memory_plan
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.memory_plan import MemoryPlan
from hipfire_cli.settings import LoadConfig
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support.engines import CLOSE, answer, bits, catch_up
from tests.support.passes import Reader
from tests.support.random_drafters import write_drafter
from tests.support.random_models import write_qwen35
from tests.support.seeing_models import KINDS, picture, with_a_head

ONE, TWIN, TALL = picture(70, 100), picture(70, 100, seed=1), picture(135, 66, seed=2)
ASKED = Options(temperature=0, ignore_eos=True, max_tokens=8, logprobs=2, spec="off", images=[ONE, TALL])
REUSING = replace(ASKED, reuse_prefix=True)
QUESTION = "ab cd ab cd ab"


@pytest.fixture
def flash_next(model_of, tmp_path):
    return with_a_head(model_of("flash-next"), tmp_path)


@pytest.fixture
def any_model(model_of, tmp_path):
    def written(kind):
        model = model_of(kind)
        return with_a_head(model, tmp_path) if kind == "flash-next" else model.write(tmp_path), model.flags

    return written


@pytest.mark.parametrize("kind", ["mtp", "ngram", "eagle3", "dflash", "dspark", "model"])
def test_each_drafter_gives_ars_ids(open_, model_of, tmp_path, device, kind):
    path = with_a_head(model_of("flash-next"), tmp_path, layers=4, head="inside" if kind == "mtp" else None)
    draft = {"mtp": None, "ngram": None, "model": path}.get(kind, kind)
    draft = write_drafter(tmp_path / "drafter", path, kind) if draft == kind else draft
    engine, greedy = open_(path, device, draft=draft), replace(ASKED, max_tokens=24, logprobs=None)
    looping = replace(greedy, logit_bias={5: 100}) if kind == "ngram" else greedy
    held = replace(greedy, frequency_penalty=0.5, penalty_window=40, regex="[a-c ]{99}", ignore_eos=False)
    for options in looping, held:
        result = answer(engine, options, QUESTION, spec=kind, mtp_k=3, fixed_depth=kind != "ngram")
        assert result.token_ids == answer(engine, options, QUESTION).token_ids
        assert result.speculation.drafted or (kind, options) == ("ngram", held)


def test_lookup_never_drafts_a_picture_s_row(open_, flash_next):
    """After the second picture's opening, the first one's rows would follow."""
    engine = open_(flash_next)
    ids = engine.request("", replace(ASKED, images=[ONE])).prompt.ids
    sequence = engine.scheduler.claim()
    sequence.tokens = ids + ids[: next(at for at, token in enumerate(ids) if token < 0) - 1]
    drafts = engine.loaded.speculator.free_drafter.propose(sequence, 4, None)
    assert [draft.token for draft in drafts] == [engine.loaded.tokenizer.id_of("<|vision_start|>")]


def test_the_head_takes_the_next_token_s_row(open_, model_of, tmp_path):
    """Pictures of one token each, whose rows are tokens' embeddings, must read as that text does."""
    path = with_a_head(model_of("qwen3.5"), tmp_path, write_qwen35)
    reader, ids = Reader.of(open_(path)), list(range(40, 52))
    frames = [Frame(None, 0, at, 1, 1) for at in (3, 4, 8)]
    pictures, embedding = Pictures(frames, 7), open_gguf(path).tensors["token_embd.weight"].floats()
    pictures.rows = {frame: embedding[ids[frame.start]][None] for frame in frames}
    found = []
    for own, shown in (
        (ids, Pictures()),
        ([-1 if at in (3, 4, 8) else x for at, x in enumerate(ids)], pictures),
    ):
        reader.reset()
        reader.sequence.show(shown)
        trunk = reader.runner.prefill_logits(Span(reader.sequence, own))
        found.append(np.concatenate([trunk, reader.head_logits(9, prefill=True)]))
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("kind", ["flash-next", "smolvlm", "gemma 31b", "gemma e2b"])
def test_a_cached_turn_has_a_cold_one_s_bits_and_needs_no_tower(open_, any_model, device, kind):
    path, flags = any_model(kind)
    engine, parts = open_(path, device, **flags), [{"type": "image", "image": ONE}, "ab" * 9]
    encoder, messages = engine.loaded.runner.encoder, [{"role": "user", "content": parts}]
    options = replace(REUSING, images=())
    first = answer(engine, options, messages)
    catch_up(engine)
    turn = [*messages, {"role": "assistant", "content": "ab"}, {"role": "user", "content": "cd"}]
    passes, other = encoder.passes, [{"role": "user", "content": [parts[0], "ef"]}]
    warm = [answer(engine, options, each) for each in (turn, other)]
    assert encoder.passes == passes and warm[0].cached_tokens >= first.prompt_tokens - 12
    assert list(map(bits, warm)) == [
        bits(answer(engine, options, each, reuse_prefix=False)) for each in (turn, other)
    ]


@pytest.mark.parametrize("place", ["device", "host", "disk"])
@pytest.mark.parametrize("kind", ["flash-next", "smolvlm"])
def test_two_pictures_of_one_size_share_nothing(open_, any_model, tmp_path, kind, place):
    flags = {"cache_dir": tmp_path / "cache"} if place == "disk" else {}
    engine, question = open_(path := any_model(kind)[0], **flags), QUESTION * 8

    def ask(file):
        nonlocal engine
        if place == "host":
            answer(engine, replace(REUSING, images=(), raw=True), "z" * 99)
        if place == "disk":
            engine.close()
            engine = open_(path, **flags)
        return answer(engine, replace(REUSING, images=[file]), question)

    first, twin, again = ask(ONE), ask(TWIN), ask(ONE)
    start = engine.request(question, replace(ASKED, images=[ONE])).prompt.frames[0].start
    assert twin.cached_tokens < start < again.cached_tokens and bits(again) == bits(first) != bits(twin)
    assert bits(twin) == bits(answer(engine, ASKED, question, images=[TWIN]))


@pytest.mark.parametrize("kind", ["flash-next", "smolvlm", "gemma 31b"])
def test_chunks_pauses_and_company_change_no_bit(open_, any_model, device, monkeypatch, kind):
    path, flags = any_model(kind)
    asked = [replace(ASKED, images=files) for files in ([ONE, TALL], [TWIN], (), [TALL])]
    roomy = open_(path, device, **flags)
    alone = [bits(answer(roomy, each, QUESTION)) for each in asked]
    for backend in CpuBackend, GpuBackend:
        monkeypatch.setattr(backend, "chunk_rows", 5 if device == "cpu" else 16)
    monkeypatch.setattr(memory_plan, "CHUNK_SHARE", 0)
    monkeypatch.setattr(lanes, "SLICE_S", 0)
    engine = open_(path, device, parallel=4, **flags)
    dropped, *together = [engine.submit(QUESTION, each) for each in (asked[3], *asked)]
    engine.step()
    dropped.close()
    assert [bits(each.result()) for each in together] == alone


@pytest.mark.parametrize("kind", ["flash-next", "gemma e2b"])
def test_a_split_changes_no_bit(open_, any_model, device, kind):
    path, flags = any_model(kind)
    split = open_(path, f"{device},{device}", split="1,1" if kind == "flash-next" else "1,2", **flags)
    assert bits(answer(split, ASKED, QUESTION)) == bits(answer(open_(path, device, **flags), ASKED, QUESTION))


def test_text_pays_nothing_for_a_tower(open_, flash_next, device):
    found, off = (
        inspect_model(LoadConfig().with_flags(model=flash_next, device=device, mmproj=each), print)
        for each in (None, "off")
    )
    assert (
        found.tower.weights
        and not off.tower
        and found.memory.total - off.memory.total < 1e-3 * off.memory.total
    )
    engine, text = open_(flash_next, device), replace(ASKED, images=())
    assert bits(answer(engine, text)) == bits(answer(open_(flash_next, device, mmproj="off"), text))
    assert "backend" not in vars(engine.loaded.runner.encoder)


@pytest.mark.parametrize("room", ["borrowed", "host"])
def test_a_full_card_lends_the_tower_its_expert_cache_or_leaves_it_to_the_cpu(
    open_, model_of, tmp_path, device, monkeypatch, room
):
    if device == "cpu":
        pytest.skip("the CPU reads the tower in place")
    path = with_a_head(model_of("flash-next"), tmp_path, experts=48, expert_width=256)
    flags, notes = {"image_max_tokens": 8, "spec": "off", "context": 128}, []
    monkeypatch.setattr(GpuBackend, "chunk_rows", 16)
    expected = answer(open_(path, device, **flags), ASKED, QUESTION)
    monkeypatch.setattr(MemoryPlan, "spare", 0)
    engine = open_(path, device, note=notes.append, expert_cache=4 * (room == "borrowed"), **flags)
    if not engine.loaded.runner.backend.discrete:
        pytest.skip("this GPU has no expert cache")
    result, encoder = answer(engine, ASKED, QUESTION), engine.loaded.runner.encoder
    assert encoder.backend.is_gpu == (room == "borrowed") != any("the CPU runs it" in note for note in notes)
    assert (
        bits(result) == bits(expected) if room == "borrowed" else result.token_ids[0] == expected.token_ids[0]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_takes_no_more_scratch_than_was_planned(open_, model_of, tmp_path, kind):
    model = model_of(kind)
    tower = open_(model.write(tmp_path), **model.flags).loaded.runner.encoder.tower
    gpu = CpuBackend(1)
    gpu.is_gpu = True
    dry_run = DryRun(gpu)
    encode = tower.load(Loader(dry_run, tower.file, Placement(dry_run)), streamed=True)
    for tokens in 1, tower.most_tokens:
        plan = Plan(Workspace(dry_run, arena=lanes._BOUNDLESS), tokens, lanes._BOUNDLESS, prefill=True)
        grid = PatchGrid(tower.merge, tokens * tower.merge, tower.merge)
        encode(plan, plan.buffer((grid.height * tower.side, grid.width * tower.side, 3), np.uint8), grid)
        assert plan.arena_bytes <= tower.scratch_bytes(tokens)


def test_a_tower_that_finds_no_memory_fails_only_its_request(open_, flash_next, monkeypatch):
    def refuse(*_):
        raise DeviceError("out of memory")

    engine, text = open_(flash_next, parallel=2), replace(ASKED, images=())
    expected = [bits(answer(open_(flash_next), each)) for each in (ASKED, text)]
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "upload_matrix", refuse)
        failing, other = engine.submit(CLOSE, ASKED), engine.submit(CLOSE, text)
        with pytest.raises(ModelError, match="tower could not be loaded: out of memory"):
            failing.result()
    assert [bits(answer(engine, ASKED)), bits(other.result())] == expected


def test_sequences_give_way_to_a_tower_that_takes_spare_memory(open_, flash_next):
    engine, text = open_(flash_next, parallel=3), replace(ASKED, images=(), reuse_prefix=True)
    pool, asked = engine.loaded.pool, [text, text, ASKED, text]
    alone, least = [bits(answer(engine, each)) for each in asked], pool.latest.device_bytes(engine.context)
    engine.loaded.runner.encoder.device_bytes = pool.budget - least
    together = [engine.submit(CLOSE, each) for each in asked]
    assert [bits(each.result()) for each in together] == alone and pool.used_bytes <= pool.budget == least
