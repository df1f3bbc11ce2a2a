"""The real command line on an emulated card, eagerly and by graph."""

import json
import re
from functools import cache, partial

import numpy as np
import pytest

from tests.amd.test_op_table import PYTEST, assert_all_passed
from tests.emulator.stand_in import Card, Machine
from tests.families.test_against_transformers import model_of
from tests.support import accuracy
from tests.support.random_drafters import write_drafter
from tests.support.random_models import write_flash_next, write_llama, write_qwen35
from tests.support.transformers_models import write

pytestmark = pytest.mark.emulated

HIPFIRE = ("-m", "hipfire_cli")
GREEDY = ("-t", "0", "-c", "64", "--ignore-eos", "--json")
PROMPT = "def close(self): return"
REPLY_TOKENS = 5
SCORED_TOKENS = 24
SPARSE_BUDGET = 16  # below the prompt's length and the scored text's, so that the indexer has to choose

both_targets = pytest.mark.parametrize("target", ["gfx1151", "gfx1201"])
both_ways = pytest.mark.parametrize(
    "graphs", [pytest.param("0", marks=pytest.mark.thorough), "1"], ids=["eager", "graph"]
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    layers = {"layers": 2, "attention_interval": 2, "indexer_budget": SPARSE_BUDGET}
    sizes = {"hidden": 64, "streams": 2, "delta_key_heads": 1, "delta_value_heads": 2, "delta_head_size": 64}
    return write_flash_next(tmp_path_factory.mktemp("model") / "small.gguf", **layers, **sizes)


@pytest.fixture(scope="module")
def generate(emulate, model):
    def run(machine, *flags, **environment):
        request = ("run", PROMPT, "--raw", "-m", model, "-n", REPLY_TOKENS, *GREEDY, "--device", "hip")
        return emulate(machine, *HIPFIRE, *request, *flags, **environment)

    return run


@pytest.fixture(scope="module")
def plain_ids(generate):
    return cache(lambda target: generate(target, "--spec", "off", HIPFIRE_GRAPHS="0").json()["token_ids"])


@pytest.fixture(scope="module")
def logits(emulate, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logits")
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, 256, SCORED_TOKENS))

    @cache
    def score(device, *flags, target="gfx1151", graphs="1"):
        request = (
            "score",
            "-m",
            model,
            "-c",
            "64",
            "--ids",
            folder / "ids.npy",
            "--logits",
            folder / "out.npy",
        )
        outcome = emulate(
            target, *HIPFIRE, *request, "--device", device, "--json", *flags, HIPFIRE_GRAPHS=graphs
        )
        assert outcome.json()["device"].startswith(device)
        return np.load(folder / "out.npy")

    return score


@both_targets
@both_ways
def test_greedy_mtp_rolls_back_and_gives_the_ids_of_plain_decoding(generate, plain_ids, target, graphs):
    outcome = generate(target, "--spec", "mtp", "--fixed-depth", HIPFIRE_GRAPHS=graphs)
    result = outcome.json()
    assert result["prompt_tokens"] > SPARSE_BUDGET
    assert result["speculation"]["accepted"] < result["speculation"]["drafted"]
    assert result["token_ids"] == plain_ids(target) and len(set(plain_ids(target))) > 1
    assert {"linear_prefill", "head_input", "rescore", "index_select"} <= set(outcome.all("kernel"))
    assert ("hipGraphLaunch" in outcome.all("call")) == (graphs == "1")
    assert "replay" not in outcome.stderr
    assert not any(outcome.all("pageable"))


@both_targets
@pytest.mark.parametrize(
    "kind", ["eagle3", *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("dflash2", "dspark"))]
)
def test_a_separate_drafter_drafts_as_on_the_cpu(generate, plain_ids, model, tmp_path, target, kind):
    flags = (
        "--draft",
        write_drafter(tmp_path, model, kind, layers=1),
        "--fixed-depth",
        "--mtp-k",
        "2",
        "--trace",
    )
    outcome, on_cpu = generate(target, *flags), generate(target, *flags, "--device", "cpu")
    assert outcome.json()["token_ids"] == plain_ids(target)
    ours, theirs = (re.findall(r" ms  (.*) ->", each.stderr) for each in (outcome, on_cpu))
    assert ours[0] == theirs[0] and "join_taps" in outcome.all("kernel")


@both_targets
@pytest.mark.parametrize(
    ("part", "flags"),
    [("trunk", ()), ("trunk", ("--rows", "4")), ("mtp", ("--head",)), ("mtp", ("--head", "--rows", "4"))],
    ids=["prefill", "decode", "head prefill", "head decode"],
)
def test_logits_match_the_cpu_s(logits, target, part, flags):
    error = accuracy.logit_error(logits("hip", *flags, target=target, graphs="0"), logits("cpu", *flags))
    assert error <= min(accuracy.LIMITS[part])


@both_targets
def test_graphs_and_wide_passes_give_the_same_bytes(logits, target):
    eager = logits("hip", "--rows", "4", target=target, graphs="0")
    assert logits("hip", "--rows", "13", target=target, graphs="1").tobytes() == eager.tobytes()


@both_targets
def test_an_expert_cache_gives_the_bytes_of_resident_experts(logits, target):
    resident = logits("hip", "--rows", "4", target=target, graphs="0")
    assert logits("hip", "--rows", "4", "--expert-cache", "1", target=target).tobytes() == resident.tobytes()


@pytest.mark.parametrize("target", [pytest.param("gfx1151", marks=pytest.mark.thorough), "gfx1201"])
def test_the_built_in_model_keeps_part_of_a_window_as_the_cpu_does(emulate, target):
    request = (
        "run",
        "Write close: Close the file.",
        "-m",
        "flash-next:tiny",
        "--no-think",
        "-n",
        "8",
        *GREEDY,
    )
    plain = emulate(target, *HIPFIRE, *request, "--device", "cpu", "--spec", "off").json()
    drafted = emulate(target, *HIPFIRE, *request, "--device", "hip", "--fixed-depth").json()
    assert drafted["token_ids"] == plain["token_ids"]
    first, *_, last = drafted["speculation"]["acceptance_by_depth"]
    assert first > last > 0


@both_targets
def test_requests_that_share_passes_give_the_ids_that_they_give_alone(
    emulate, model, plain_ids, target, tmp_path
):
    seeded = {"temperature": 1, "seed": 2, "repeat_penalty": 1.3, "max_tokens": 3}
    lines = [
        {"prompt": PROMPT, "spec": "off"},
        {"prompt": 7},
        {"prompt": "if", **seeded, "mtp_k": 2, "fixed_depth": True},
    ]
    (tmp_path / "both").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "one").write_text(json.dumps({"prompt": "if", **seeded, "spec": "off"}))
    request = "run", "--raw", "-m", model, "-n", REPLY_TOKENS, *GREEDY, "--device", "hip", "--batch"
    together = emulate(target, *HIPFIRE, *request, tmp_path / "both", "--parallel", "2")
    first, invalid, last = map(json.loads, together.stdout.splitlines())
    assert (
        first["token_ids"] == plain_ids(target)
        and invalid["error"]
        and last["timings"]["queue_s"] < first["timings"]["decode_s"]
    )
    assert last["token_ids"] == emulate(target, *HIPFIRE, *request, tmp_path / "one").json()["token_ids"]


@both_targets
def test_a_request_that_moves_to_the_host_and_back_gives_the_same_ids(emulate, model, plain_ids, target):
    code = f"""
from hipfire_cli.engine import Engine, Options
with Engine({str(model)!r}, device="hip", context=64, parallel=2, spec="off") as engine:
    options = Options(raw=True, temperature=0, max_tokens={REPLY_TOKENS}, ignore_eos=True)
    generation = engine.submit({PROMPT!r}, options)
    engine.step(), engine.step()
    (own,) = engine.scheduler.claim().memories
    for memory in own.state, own.cache:
        engine.loaded.runner.backend.write(engine.loaded.runner.backend.download(memory) | 0x55, memory)
    print(generation.result().token_ids)
"""
    assert emulate(target, "-c", code).json() == plain_ids(target)


@pytest.mark.parametrize(
    "fault",
    [{"broken_graphs": True}, {"failures": {"hipGraphInstantiateWithFlags": "hipErrorNotSupported"}}],
    ids=["wrong replay", "no graphs"],
)
def test_a_runtime_with_bad_graphs_gets_a_warning_and_eager_launches(generate, plain_ids, fault):
    outcome = generate(Machine([Card("gfx1201")], **fault), "--spec", "off")
    assert outcome.json()["token_ids"] == plain_ids("gfx1201")
    assert outcome.stderr.count("does not replay graphs correctly") == 1


@both_targets
@pytest.mark.parametrize(
    "cases",
    [
        "test_the_assistant_gives and whole",
        pytest.param(
            "test_logits_match or 8_bit or drafts_match or million or (gives and centroids)",
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["the assistant", "every form"],
)
def test_gemma(emulate, target, cases):
    files = "tests/families/test_gemma4.py", "tests/families/test_against_transformers.py"
    assert_all_passed(emulate(target, *PYTEST, *files, "-k", f"hip and ({cases})"))


def test_two_different_cards_and_the_cpu_share_a_model(emulate, tmp_path):
    layers = {"layers": 3, "attention_interval": 2, "indexer_budget": SPARSE_BUDGET}
    sizes = {"hidden": 64, "streams": 2, "delta_key_heads": 1, "delta_value_heads": 2, "delta_head_size": 64}
    path = write_flash_next(tmp_path / "three.gguf", **layers, **sizes)
    code = f"""
import json
from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.engine import Engine, Options
from tests.support import accuracy, passes
CpuBackend.chunk_rows = 10
ids, found = list(range(40, 44)), {{}}
with Engine({str(path)!r}, device="cpu", context=64) as engine:
    expected = passes.score(passes.Reader.of(engine), ids, 4)[0]
with Engine({str(path)!r}, device="hip:0,cpu,hip:1", split="1,1,1", context=64) as engine:
    for spec in "off", "mtp":
        drafting = dict(spec=spec, mtp_k=1, fixed_depth=spec == "mtp")
        options = Options(raw=True, temperature=0, max_tokens=3, ignore_eos=True, **drafting)
        found[spec] = engine.generate({PROMPT[:21]!r}, options).result().token_ids
    model = passes.Reader(engine.loaded.runner, None, engine.scheduler.claim())
    prefill, wide, single = (passes.score(model, ids, rows)[0] for rows in (None, 4, 1))
found["errors"] = [accuracy.logit_error(logits, expected) for logits in (prefill, wide)]
print(json.dumps(found | {{"exact": wide.tobytes() == single.tobytes()}}))
"""
    found = emulate(Machine([Card("gfx1151", integrated=True), Card("gfx1201")]), "-c", code).json()
    assert found["exact"] and found["off"] == found["mtp"]
    assert max(found["errors"]) < accuracy.LIMITS["trunk"][1]


@pytest.mark.parametrize(
    "cases",
    ["same_bytes and llama", pytest.param("same_bytes or gemma_splits", marks=pytest.mark.thorough)],
    ids=["folded norms", "every family"],
)
def test_a_card_that_is_named_twice_gives_the_same_bytes(emulate, cases):
    assert_all_passed(emulate("gfx1201", *PYTEST, "tests/runtime/test_split.py", "-k", f"hip and ({cases})"))


@pytest.mark.parametrize(
    "cases", ["llama", pytest.param("not llama", marks=pytest.mark.thorough)], ids=["llama", "other families"]
)
def test_a_card_does_the_products_of_the_cpus_prefill(emulate, cases):
    tests = "tests/runtime/test_split.py", "-k", f"hip and products and {cases}"
    assert_all_passed(emulate("gfx1201", *PYTEST, *tests))


CHUNKS, BORROWED = "chunks_of_any_size", "borrowed_chunk"


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        pytest.param("gfx1151", f"{CHUNKS} and llama", id="chunks"),
        pytest.param("gfx1201", BORROWED, id="borrowed room", marks=pytest.mark.thorough),
        pytest.param("gfx1151", f"{CHUNKS} and not llama", id="other families", marks=pytest.mark.thorough),
        pytest.param("gfx1201", f"not {BORROWED}", id="all the rest", marks=pytest.mark.thorough),
    ],
)
def test_long_prompts(emulate, target, cases):
    tests = "tests/runtime/test_long_prompts.py", "-k", f"hip and {cases}"
    assert_all_passed(emulate(target, *PYTEST, *tests))


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        pytest.param("gfx1201", "logits_match and flash-next", id="Flash-Next"),
        pytest.param("gfx1151", "logits_match", id="every tower", marks=pytest.mark.thorough),
        pytest.param("gfx1201", "not logits_match", id="all the rest", marks=pytest.mark.thorough),
    ],
)
def test_pictures(emulate, target, cases):
    assert_all_passed(emulate(target, *PYTEST, "tests/pictures", "-k", f"hip and {cases}"))


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        pytest.param("gfx1151", "vectors_match and bert and mean", id="BERT"),
        pytest.param("gfx1201", "hip", id="all", marks=pytest.mark.thorough),
    ],
)
def test_embedders(emulate, target, cases):
    assert_all_passed(emulate(target, *PYTEST, "tests/texts", "-k", f"hip and {cases}"))


SMALLEST_CACHES = "any_sizes and 1-1-True"


@pytest.mark.parametrize(
    ("card", "cases"),
    [
        pytest.param(Card("gfx1151", integrated=True), SMALLEST_CACHES, id="integrated"),
        pytest.param(Card("gfx1151", integrated=True), "others_run", id="long", marks=pytest.mark.thorough),
        pytest.param(Card("gfx1201"), "hip", id="discrete", marks=pytest.mark.thorough),
    ],
)
def test_the_disk_tier(emulate, card, cases):
    tests = "tests/runtime/test_disk_tier.py", "-k", f"hip and {cases}"
    assert_all_passed(emulate(Machine([card]), *PYTEST, *tests))


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3moe", "qwen35moe", "granite", "gemma dense"])
def test_score_gives_the_same_bytes_for_any_rows(emulate, tmp_path, family):
    """For the families that test_long_prompts leaves out."""
    writers = {
        "qwen3": partial(write_llama, architecture="qwen3"),
        "qwen35moe": partial(write_qwen35, layers=2, attention_interval=2, experts=4, head=None),
    }
    path = writers.get(family, lambda to: write(model_of(family), to))(tmp_path / "model.gguf")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 256, 70))

    def logits(rows):
        files = "-m", path, "--ids", tmp_path / "ids.npy", "--logits", tmp_path / "out.npy"
        flags = "-c", 256, "--rows", rows, "--device", "hip", "--json"
        assert emulate("gfx1201", *HIPFIRE, "score", *files, *flags).json()["device"].startswith("hip")
        return np.load(tmp_path / "out.npy")

    whole = logits(200)
    assert whole.std() > 0 and logits(19).tobytes() == logits(45).tobytes() == whole.tobytes()
