"""Many conversations stay reusable: on the device, in host memory, and on disk across a restart."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import UsageError
from hipfire_cli.runtime import prefix_files
from hipfire_cli.settings import Settings
from tests.support import systems
from tests.support.accuracy import TINY, TINY_SIDECAR
from tests.support.engines import GREEDY, answer, code
from tests.support.random_models import write_llama
from tests.support.systems import is_private

REUSING = replace(GREEDY, reuse_prefix=True, max_tokens=12, ignore_eos=True)


@pytest.fixture
def start(tmp_path):
    def start(model=TINY, *, device="cpu", state_quant="f32", **arguments):
        notes, settings = [], Settings(home=tmp_path, state_quant=state_quant)

        def note(message):
            notes.extend([message] * ("ChatML" not in message))

        engine = Engine(model, device=device, context=2048, settings=settings, note=note, **arguments)
        engine.notes = notes
        return engine

    return start


@pytest.fixture(params=["recurrent", "dense"])
def model(request, tmp_path):
    return TINY if request.param == "recurrent" else write_llama(tmp_path / "llama.gguf")


def opening(number):
    text = "".join(f"x{number}_{line} = {line}\n" for line in range(45))
    return [{"role": "system", "content": "Write code."}, {"role": "user", "content": text}]


def converse(engine, number):
    """Has a first turn, and returns the messages of the second."""
    reply = answer(engine, REUSING, opening(number)).text
    return [*opening(number), {"role": "assistant", "content": reply[:4]}, {"role": "user", "content": "Go"}]


def reused(result):
    return result.cached_tokens / result.prompt_tokens


def entries(folder):
    return sorted(folder.glob("*.prefix"))


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_conversation_outlasts_eight_others_with_the_very_reply_that_it_would_have_had(
    start, model, device, parallel
):
    with start(model, device=device, parallel=parallel) as engine:
        expected = answer(engine, REUSING, converse(engine, 0), max_tokens=40, fixed_depth=True)
        engine.scheduler.pool.prefixes.clear()
        turns = [converse(engine, number) for number in range(9)]
        assert engine.scheduler.pool.prefixes.host_bytes
        results = [answer(engine, REUSING, turn, max_tokens=40, fixed_depth=True) for turn in turns]
        assert len(engine.scheduler.pool.prefixes) == 9, "a turn replaces the one before it"
    assert all(reused(result) > 0.9 for result in results)
    assert (results[0].token_ids, results[0].speculation) == (expected.token_ids, expected.speculation)


def test_a_side_request_does_not_cost_the_main_conversation_its_cache(start, model):
    with start(model) as engine:
        first, again, side, last = (answer(engine, REUSING, opening(number)) for number in (0, 0, 1, 0))
    assert first.cached_tokens == 0 < side.cached_tokens < 40 < again.cached_tokens == last.cached_tokens
    assert first.token_ids == last.token_ids


def test_a_conversation_that_is_still_running_lends_its_start(start, model):
    with start(model, parallel=2) as engine:
        expected = answer(engine, REUSING, opening(0), max_tokens=100).token_ids
        engine.scheduler.pool.prefixes.clear()
        running = engine.submit(opening(0), replace(REUSING, max_tokens=100))
        next(iter(running))
        second = engine.submit(opening(0), REUSING).result()
        assert not running.done and reused(second) > 0.9 and second.token_ids == expected[:12]
        assert running.result().token_ids == expected


def test_a_turn_that_outgrows_its_range_moves_with_its_conversation(start, model):
    with start(model, parallel=4) as engine:
        engine.scheduler.pool.budget = engine.loaded.pool.latest.device_bytes(2048)
        messages = converse(engine, 0)
        first = answer(engine, REUSING, messages)
        capacity = engine.loaded.pool.latest.capacity
        messages[-1:] = [messages[-1], messages[-2], opening(1)[1]]
        second = answer(engine, REUSING, messages)
        assert (
            engine.loaded.pool.latest.capacity > capacity and second.cached_tokens > 0.9 * first.prompt_tokens
        )
        assert second.token_ids == answer(engine, REUSING, messages, reuse_prefix=False).token_ids


def test_host_memory_is_bounded_and_the_least_recently_used_goes_first(start, model):
    with start(model) as engine:
        prefixes = engine.scheduler.pool.prefixes
        turns = [converse(engine, number) for number in range(3)]
        prefixes.most_bytes = prefixes.host_bytes * 1.25  # for two
        answer(engine, REUSING, turns[0])
        converse(engine, 3)
        assert prefixes.host_bytes <= prefixes.most_bytes
        assert (
            reused(answer(engine, REUSING, turns[0])) > 0.9 > 0.2 > reused(answer(engine, REUSING, turns[1]))
        )


def test_with_no_host_memory_only_the_device_keeps_conversations(start):
    with start(parallel=2, cache_ram=0) as engine:
        turns = [converse(engine, number) for number in range(3)]
        assert [reused(answer(engine, REUSING, turn)) > 0.9 for turn in turns[::-1]] == [True, True, False]


def test_conversations_outlive_a_restart_in_files_that_only_the_user_can_read(start, model, device, tmp_path):
    folder = tmp_path / "new" / "cache"
    with start(model, device=device) as engine:
        expected = answer(engine, REUSING, converse(engine, 0), fixed_depth=True)
    with start(model, device=device, parallel=4, cache_dir=folder) as engine:
        turns = [converse(engine, number) for number in range(9)]
    assert len(entries(folder)) == 9
    assert all(map(is_private, (folder, *folder.iterdir())))
    with start(model, device=device, cache_dir=folder) as engine:
        results = [answer(engine, REUSING, turn, fixed_depth=True) for turn in turns]
    assert all(reused(result) > 0.9 for result in results) and not engine.notes
    assert (results[0].token_ids, results[0].speculation) == (expected.token_ids, expected.speculation)
    assert len(entries(folder)) == 9, "a turn replaces the one before it"


KILLED = """
import json, os, signal, sys
from pathlib import Path
import numpy as np
from hipfire_cli.engine import Engine, Options
from hipfire_cli.settings import Settings

def save_half(file, **arrays):
    real(file, **arrays)
    file.truncate(file.tell() // 2)
    os.kill(os.getpid(), 9)

home, folder, model, turns = sys.argv[1:]
settings = Settings(home=Path(home))
with Engine(model, device="cpu", context=2048, cache_dir=folder, settings=settings) as engine:
    *whole, last = json.loads(turns)
    options = Options(temperature=0, think=False, reuse_prefix=True, max_tokens=12, ignore_eos=True)
    for messages in whole:
        engine.generate(messages, options).result()
        engine.scheduler.pool.prefixes._files.wait()
    real, np.savez = np.savez, save_half
    engine.generate(last, options).result()
"""


def test_a_kill_during_a_write_loses_only_that_write(start, model, tmp_path):
    folder = tmp_path / "cache"
    with start(model) as engine:
        second = converse(engine, 0)
    longer = [*second[:-1], opening(9)[1]]
    turns = json.dumps([*map(opening, range(9)), longer])
    assert (
        subprocess.run([sys.executable, "-c", KILLED, tmp_path, folder, model, turns]).returncode
        == systems.KILLED
    )
    assert len(list(folder.glob(".*.partial"))) == 1
    with start(model, cache_dir=folder) as engine:
        assert reused(answer(engine, REUSING, second)) > 0.9 and not engine.notes
    assert not list(folder.glob(".*.partial"))


def test_the_folder_is_bounded_and_only_its_own_files_are_removed(start, tmp_path):
    folder = tmp_path / "cache"
    with start(cache_dir=folder) as engine:
        converse(engine, 0)
    limit_mib = int(2.9 * entries(folder)[0].stat().st_size) >> 20
    (folder / "notes.prefix.txt").write_text("mine")
    with start(cache_dir=folder, cache_disk=limit_mib) as engine:
        turns = [converse(engine, number) for number in range(1, 5)]
    assert len(entries(folder)) == 2 and (folder / "notes.prefix.txt").exists()
    with start(cache_dir=folder, cache_disk=limit_mib) as engine:
        assert reused(answer(engine, REUSING, turns[-1])) > 0.9 > reused(answer(engine, REUSING, turns[0]))


def test_a_conversation_that_is_over_the_bound_is_noted(start, tmp_path):
    with start(cache_dir=tmp_path / "cache", cache_disk=1) as engine:
        converse(engine, 0)
    assert "over --cache-disk" in engine.notes[0] and not entries(tmp_path / "cache")


def test_a_turn_that_adds_little_is_written_only_at_the_end(start, tmp_path):
    raw = Options(raw=True, temperature=0, reuse_prefix=True, max_tokens=4, ignore_eos=True)
    with start(cache_dir=tmp_path / "cache") as engine:
        prompt, seen = code(engine, 900), set()
        for _ in range(4):
            prompt += answer(engine, raw, prompt).text + "\nx = 1\n"
            engine.scheduler.pool.prefixes._files.wait()
            seen.update(entries(tmp_path / "cache"))
    assert len(seen) == 1 and not seen & set(entries(tmp_path / "cache"))


def test_damage_anywhere_is_noted_and_never_changes_a_reply(start, tmp_path):
    folder, pick = tmp_path / "cache", random.Random(0)
    with start(cache_dir=folder) as engine:
        second = converse(engine, 0)
        expected = answer(engine, REUSING, second, reuse_prefix=False).token_ids
    (path,) = entries(folder)
    sound = path.read_bytes()
    places = [
        *range(40, 1500, 97),
        *pick.sample(range(len(sound)), 6),
        *range(len(sound) - 700, len(sound), 140),
    ]
    flipped = [sound[:at] + bytes([sound[at] ^ 1 << pick.randrange(8)]) + sound[at + 1 :] for at in places]
    noted = 0
    with start(cache_dir=folder) as engine:
        prefixes = engine.scheduler.pool.prefixes
        prefixes._files.save = lambda snapshot: None
        for index, damaged in enumerate([b"", b"PK", sound[: len(sound) // 2], sound[:-1], *flipped]):
            path.unlink()
            (path := folder / f"{index:016x}.prefix").write_bytes(damaged)
            for stale in prefixes, prefixes._files._noted, engine.notes:
                stale.clear()
            result = answer(engine, REUSING, second)
            assert result.token_ids == expected and bool(engine.notes) == (result.cached_tokens == 0)
            noted += any(str(path) in note for note in engine.notes)
    assert noted > 15


def other_weights(tmp_path):
    shutil.copy2(TINY_SIDECAR, tmp_path)
    changed = bytearray(TINY.read_bytes())
    changed[-5000] ^= 1
    (tmp_path / TINY.name).write_bytes(changed)
    return {"model": tmp_path / TINY.name}


@pytest.mark.parametrize(
    "change",
    [
        other_weights,
        lambda _: {"state_quant": "q8"},
        lambda _: {"spec": "off"},
        lambda _: {"requantize": "q4"},
    ],
    ids=["weights", "state", "drafter", "narrowed"],
)
def test_another_model_s_entries_are_ignored_with_a_note_and_kept(start, tmp_path, change):
    folder = tmp_path / "cache"
    with start(cache_dir=folder) as engine:
        second = converse(engine, 0)
    with start(cache_dir=folder, **change(tmp_path)) as engine:
        assert answer(engine, REUSING, second).cached_tokens == 0
    assert sum("saved with another model" in note for note in engine.notes) == 1 and len(entries(folder)) == 2


def test_a_later_format_or_another_user_s_file_is_ignored_with_a_note(start, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setattr(prefix_files, "FORMAT", prefix_files.FORMAT + 1)
        with start(cache_dir=folder) as engine:
            second = converse(engine, 0)
    getattr(os, "mkfifo", os.mkdir)(folder / f"{0:016x}.prefix")
    with start(cache_dir=folder) as engine:
        assert answer(engine, REUSING, second).cached_tokens == 0
    assert sorted("in a format" in note for note in engine.notes) == [False, True]
    monkeypatch.setattr(
        "hipfire_cli.system.windows.api.owner_of" if systems.WINDOWS else "os.geteuid", lambda *_: 12345
    )
    with start(cache_dir=folder) as engine:
        assert answer(engine, REUSING, second).cached_tokens == 0 and "another user" in engine.notes[0]


def test_a_file_from_other_kernels_is_read_again_and_replaced_without_a_note(start, tmp_path, monkeypatch):
    folder, kernels = tmp_path / "cache", tmp_path / "kernels" / prefix_files.CPU_FOLDER
    kernels.mkdir(parents=True)
    monkeypatch.setattr(prefix_files, "FOLDER", kernels.parent)
    (kernels / "portable.so").write_bytes(b"one sum")
    with start(cache_dir=folder) as engine:
        second = converse(engine, 0)
    (old,) = entries(folder)
    (kernels / "portable.so").write_bytes(b"another")
    for is_reused in False, True:
        with start(cache_dir=folder) as engine:
            assert bool(answer(engine, REUSING, second).cached_tokens) == is_reused and not engine.notes
        assert len(entries(folder)) == 1 and not old.exists()


def test_a_full_disk_is_noted_and_replies_go_on(start, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(prefix_files.np, "savez", full)
    with start(cache_dir=tmp_path / "cache") as engine:
        assert reused(answer(engine, REUSING, converse(engine, 0))) > 0.9
    assert (
        len(engine.notes) == 1 and "No space" in engine.notes[0] and not list((tmp_path / "cache").iterdir())
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cache_dir": TINY}, "cannot be made a folder"),
        ({"cache_dir": ""}, "--cache-dir must be a path"),
        ({"cache_disk": 5}, "--cache-dir, which is not given"),
        ({"cache_ram": -1}, "--cache-ram must be"),
    ],
)
def test_bad_arguments_are_refused(start, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        start(**arguments)
