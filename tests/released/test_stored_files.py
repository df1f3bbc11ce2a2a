"""Files that hipfire wrote, one for each version of each stored format. Never write them again.

The model is a one-layer `llama` with random weights, converted from `owner/dense` on the mock hub. The
download is the cache's folder after that model was pulled as `owner/dense-GGUF`. The overlay
is that model's at q4, and the pins say that the download was for the tag `v1`. The cached prefixes are
the converted model's, after `PREFIX` as raw text. The second names its build `released`. The checksum is
that model's too.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from hipfire_cli.backends.cpu import CpuBackend
from hipfire_cli.cli.chat.editor import InputHistory
from hipfire_cli.cli.chat.transcript import from_markdown
from hipfire_cli.engine import Engine, Options
from hipfire_cli.loading import placing
from hipfire_cli.settings import Settings
from hipfire_cli.weights.convert import FORMAT_VERSION_KEY
from hipfire_cli.weights.gguf_file import open_gguf
from tests.hub.test_list_and_rm import listed, removed
from tests.support.engines import answer, bits
from tests.support.systems import unless_windows

HERE = Path(__file__).parent
PREFIX = "the quick brown fox jumps over the lazy dog"


@pytest.fixture(autouse=True)
def _no_requests(hub):
    yield
    assert hub.requests == []


def test_a_converted_model_generates_without_being_converted_again(hipfire, tmp_path):
    released, path = HERE / "converted_model_1.gguf", tmp_path / "home/models/owner/dense-Q8_0.gguf"
    path.parent.mkdir(parents=True)
    shutil.copyfile(released, path)
    model = open_gguf(path)
    assert model.metadata.integer(FORMAT_VERSION_KEY) == 1 and len(model.tensors) == 11
    assert all(tensor.floats().any() for tensor in model.tensors.values())

    outcome = hipfire("run", "-m", "owner/dense", "-t", 0, "-n", 8, "--ignore-eos", "--json", "abc")
    assert outcome.json["token_ids"] == [48, 161, 15, 134, 36, 186, 78, 118], "as that release gave"
    assert "Converting" not in outcome.err and path.read_bytes() == released.read_bytes()
    assert listed(hipfire)["owner/dense:Q8_0"]["state"] == "ready"


def test_a_checksum_tells_its_file_from_a_damaged_one(hipfire, tmp_path):
    (path := tmp_path / "home/models/owner/dense-Q8_0.gguf").parent.mkdir(parents=True)
    shutil.copyfile(HERE / "checksum_1.json", path.with_name(f".{path.name}.checksum"))
    sound = (HERE / "converted_model_1.gguf").read_bytes()
    for content, state in (sound, "ready"), (sound[:-4096] + bytes(4096), "incomplete"):
        path.write_bytes(content)
        assert listed(hipfire)["owner/dense:Q8_0"]["state"] == state


@unless_windows("has no release yet, and this cache has links")
def test_a_download_record_lets_its_model_be_listed_and_removed(hipfire):
    folder, name = Path(constants.HF_HUB_CACHE, "models--owner--dense-GGUF"), "owner/dense-GGUF:Q8_0"
    shutil.copytree(HERE / "download_record_1", folder, symlinks=True)
    # Git keeps no modification times, and they are how the record knows its files.
    assert not listed(hipfire)[name]["removable"]
    for file, written_ns in json.loads((folder / ".hipfire/downloads-v1.json").read_text()).items():
        os.utime(folder / file, ns=(written_ns, written_ns), follow_symlinks=False)

    row = listed(hipfire)[name]
    assert (row["state"], row["removable"], row["bytes"]) == ("ready", True, 67168)
    assert hipfire("run", "-m", name, "-n", 1, "abc").status == 0
    assert removed(hipfire, name) == (67168, 0) and not folder.exists()


def test_pins_say_which_revision_a_download_is(hipfire):
    folder = Path(constants.HF_HUB_CACHE, "models--owner--dense-GGUF")
    shutil.copytree(HERE / "download_record_1", folder, symlinks=True)
    shutil.copyfile(HERE / "pins_1.json", folder / ".hipfire/pins-v1.json")
    assert list(listed(hipfire))[1:] == ["owner/dense-GGUF@v1:Q8_0"]
    assert hipfire("run", "-m", "owner/dense-GGUF@v1", "-n", 1, "abc").status == 0


def test_an_overlay_is_used_without_narrowing_again(hipfire, tmp_path):
    os.utime(model := shutil.copyfile(HERE / "converted_model_1.gguf", tmp_path / "m.gguf"), ns=(0, 0))
    digest = hashlib.sha256(bytes(model.resolve())).hexdigest()[:16]
    (tmp_path / "home/requantized").mkdir(parents=True)
    shutil.copyfile(HERE / "requantized_1.gguf", tmp_path / f"home/requantized/{digest}-q4.gguf")
    outcome = hipfire("run", "-m", model, "-n", 1, "abc", REQUANTIZE="q4")
    assert outcome.status == 0 and "Narrowing" not in outcome.err and "changes nothing" not in outcome.err


@pytest.fixture
def with_prefix(tmp_path, monkeypatch):
    """Gives a function that answers `PREFIX` with a released file in the cache, and then cold."""
    os.utime(model := shutil.copyfile(HERE / "converted_model_1.gguf", tmp_path / "m.gguf"), ns=(0, 0))
    (tmp_path / "cache").mkdir()
    backend = CpuBackend()
    backend.target = "avx2"
    monkeypatch.setattr(placing, "open_backend", lambda *_, **__: backend)
    options = Options(raw=True, temperature=0, max_tokens=8, ignore_eos=True, logprobs=2)

    def run(name):
        shutil.copyfile(HERE / name, tmp_path / "cache" / f"{1:016x}.prefix")
        with Engine(
            model, cache_dir=tmp_path / "cache", settings=Settings(home=tmp_path), note=pytest.fail
        ) as engine:
            return [answer(engine, options, PREFIX, reuse_prefix=reuse) for reuse in (True, False)]

    return run


@pytest.mark.parametrize("name", ["prefix_1.prefix", "prefix_2.prefix"])
def test_an_earlier_build_s_prefix_is_read_again_and_replaced(with_prefix, tmp_path, name):
    warm, cold = with_prefix(name)
    assert warm.cached_tokens == 0 and bits(warm) == bits(cold)
    (replacement,) = (tmp_path / "cache").iterdir()
    assert replacement.name != f"{1:016x}.prefix"


def test_a_prefix_is_reused_by_the_build_that_it_names(with_prefix, monkeypatch):
    monkeypatch.setattr("hipfire_cli.loading.model.build_digest", lambda _: "released")
    warm, cold = with_prefix("prefix_2.prefix")
    assert warm.cached_tokens == warm.prompt_tokens - 2 and warm.token_ids == cold.token_ids


def test_a_chat_history_is_recalled_and_continued(tmp_path):
    shutil.copyfile(HERE / "chat_history_1.jsonl", tmp_path / "chat-history.jsonl")
    history = InputHistory(tmp_path, pytest.fail)
    history.store_string("new")
    typed = ["Write close: Close the file.", "/set think off", "two lines,\ncafé 🙂", "new"]
    assert list(history.load_history_strings()) == typed[::-1]


def test_a_cost_table_is_used_with_the_rows_that_it_lacks_from_its_fit(tmp_path, monkeypatch):
    stored = json.loads((HERE / "cost_table_1.json").read_text())
    (tmp_path / "costs").mkdir()
    shutil.copyfile(
        HERE / "cost_table_1.json", tmp_path / "costs" / "flash-next-tiny-q8-0-gguf-181d17fa1bac.json"
    )
    backend, notes = CpuBackend(), []
    backend.name = stored["device"]
    monkeypatch.setattr(placing, "open_backend", lambda *_, **__: backend)
    with Engine("flash-next:tiny", settings=Settings(home=tmp_path), note=notes.append) as engine:
        table = engine.loaded.speculator.table
        assert answer(engine, mtp_k=15).speculation.cost_source == "calibrated" and not notes
    per_row_ms, base_ms = np.polyfit(range(8), stored["rows_ms"], 1)
    assert (list(table.rows_ms[:8]), table.draft_ms) == (stored["rows_ms"], stored["draft_ms"])
    assert table.rows_ms[8:] == pytest.approx(base_ms + per_row_ms * np.arange(8, 16))


def test_a_saved_conversation_is_read_whole():
    system, (turn,) = from_markdown((HERE / "saved_chat_1.md").read_text("utf-8"), "")
    assert (system, turn.question, turn.reasoning) == ("Be brief.", "Hva er dette?\n## User", "Hm.")
    assert turn.answer == "En fil på norsk."
