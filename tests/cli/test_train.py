"""`hipfire train`, briefly, for the built-in model."""

import itertools
import json
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.accuracy import TINY, golden_ids
from tests.support.engines import shared_engines
from tests.support.prompts import write_prompts
from tests.support.random_drafters import write_drafter
from tests.support.systems import is_private

pytest.importorskip("torch")

FLAGS = (
    "-m",
    "flash-next:tiny",
    "--device",
    "cpu",
    "--threads",
    1,
    "--no-think",
    "-t",
    0,
    "-n",
    24,
    "--layers",
    1,
)
BRIEF = *FLAGS, "--epochs", 3, "--vocabulary", 384, "--json"


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", 100)


def untrained(hipfire, prompts, folder, kind):
    """Tokens a window, on the prompts that the training held out among others."""
    draft = write_drafter(folder, TINY, kind)
    lines = hipfire(
        "run", "--batch", prompts, "--draft", draft, "--no-think", "-t", 0, "-n", 8, "--fixed-depth"
    ).out
    counts = [json.loads(line)["speculation"] for line in lines.splitlines()]
    return 1 + sum(each["accepted"] for each in counts) / sum(each["windows"] for each in counts)


@pytest.mark.parametrize(
    ("kind", "states"), [("eagle3", "offline"), ("dflash", "online"), ("dspark", "hybrid")]
)
def test_a_trained_drafter_is_accepted_and_speculators_runs_it(hipfire, prompts, tmp_path, kind, states):
    from tests.drafters.test_against_speculators import LIMIT, worst_error

    folder, block = tmp_path / "drafter", ("--block", 5) * (kind != "eagle3")
    outcome = hipfire(
        "train", "--kind", kind, "--prompts", prompts, "-o", folder, "--states", states, *BRIEF, *block
    )
    report = outcome.json
    assert "of disk" in outcome.err and not list(folder.rglob("*.states"))
    assert (report["replies"], report["held_out"]["prompts"]) == (95, 5)
    assert (
        report["held_out"]["tokens_per_window"]
        > 1.3
        > 1.1
        > untrained(hipfire, prompts, tmp_path / "new", kind)
    )
    with shared_engines(tmp_path / "home") as open_engine:
        assert worst_error(open_engine(TINY, draft=folder), folder, TINY) < LIMIT


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark"])
def test_the_training_s_own_pass_is_the_one_that_speculators_runs(tmp_path, kind):
    import torch

    from hipfire_cli.training.folder import Folder
    from hipfire_cli.training.modules import MODULES, Batch
    from hipfire_cli.training.recipe import Recipe, Shape
    from tests.support.random_drafters import matrix_of, output_matrix
    from tests.support.speculators_reference import Reference

    torch.manual_seed(0)
    shape, ids = Shape.of(Recipe(kind, tmp_path, layers=2), 256, 4, 2048), golden_ids()[:40].tolist()
    module = MODULES[kind](
        shape, torch.from_numpy(matrix_of(TINY, "token_embd.weight")), torch.from_numpy(output_matrix(TINY))
    )
    states = (
        torch.randn(1, len(ids), len(shape.taps) + 1, 256)
        * torch.linspace(1, 30, len(shape.taps) + 1)[:, None]
    )
    module.requires_grad_(False).fit_scales(states[0])
    Folder(tmp_path).export(module, torch.arange(2048), None)
    batch, anchor = Batch(torch.tensor([ids]), states, None, None), 20
    if kind == "eagle3":
        hidden = torch.stack(module.unrolled(batch))[:, 0, anchor - 1]
    else:
        hidden = module.blocks(batch, torch.tensor([[7, anchor, 21]]))[0, 1, :3]
    ours = (
        module.heads(hidden, batch.ids[0, anchor:][:3])[0] if kind == "dspark" else hidden @ module.output.T
    )
    theirs, _ = Reference(tmp_path, TINY).rows(
        states[0, :anchor, :-1].numpy(), ids[: anchor + 1], ids[anchor + 1 :][:3]
    )
    assert np.abs(ours.numpy() - theirs).max() < 0.05 * theirs.std()  # The files are bfloat16.


def test_two_processes_share_the_work_under_torchrun(prompts, tmp_path):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    command = (
        *launcher,
        "--nproc-per-node",
        2,
        "-m",
        "--",
        "hipfire_cli",
        "train",
        "--prompts",
        prompts,
        "-o",
        tmp_path / "d",
    )
    done = subprocess.run(
        list(map(str, (*command, *BRIEF, "--epochs", 6))), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["replies"] == 95 and report["held_out"]["tokens_per_window"] > 1.3
    assert [len(path.read_text().splitlines()) for path in sorted(tmp_path.rglob("replies-*"))] == [48, 47]


def test_a_killed_job_resumes_and_a_finished_one_goes_on(hipfire, tmp_path):
    prompts, folder = write_prompts(tmp_path / "prompts.jsonl", 21), tmp_path / "drafter"
    command = "train", "--prompts", prompts, "-o", folder, *BRIEF, "--epochs", 10
    with subprocess.Popen([sys.executable, "-m", "hipfire_cli", *map(str, command)]) as process:
        while not (folder / "training/checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        assert "Another" in hipfire(*command).err
        process.kill()
    replies = folder / "training/replies-0.jsonl"
    replies.write_text((before := replies.read_text()) + '{"key": "cut sh')
    resumed = hipfire(*command)
    assert "Going on from step" in resumed.err and resumed.json["replies"] == 20

    write_prompts(prompts, 25)
    further = hipfire(*command, "--epochs", 1).json
    assert further["replies"] == 24 and further["steps"] > resumed.json["steps"]
    assert replies.read_text().startswith(before) and len(replies.read_text().splitlines()) == 25
    assert "was begun with kind eagle3, not dflash" in hipfire(*command, "--kind", "dflash").err


def test_minutes_end_the_replies_and_the_training(hipfire, prompts, tmp_path, monkeypatch):
    """On a clock that advances whenever it is read."""
    from hipfire_cli.cli import train
    from hipfire_cli.training import evaluation, job, replies, trainer

    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    for module in train, evaluation, job, replies, trainer:
        monkeypatch.setattr(module, "time", clock)
    report = hipfire(
        "train",
        "--prompts",
        prompts,
        "-o",
        tmp_path / "d",
        *BRIEF,
        "-n",
        4,
        "--epochs",
        10**6,
        "--minutes",
        1.5,
    ).json
    assert 0 < report["replies"] < 95 and report["steps"] > 5 and clock.monotonic() <= 90


@pytest.mark.parametrize(
    ("lines", "flags", "complaint"),
    [
        ('{"prompt": "a"}\n{"prompt": "a"}', (), "at least two different prompts"),
        ('{"prompt": "a"}\n{"question": "b"}', (), 'Line 2: The line needs "prompt"'),
        (None, ("--minutes", 0), "--minutes must be"),
        (None, ("--block", 4), "--block is for dflash"),
        (None, ("-c", 4), "no reply to train on"),
    ],
)
def test_bad_input_is_named(hipfire, prompts, tmp_path, lines, flags, complaint):
    source = "-" if lines else prompts
    outcome = hipfire(
        "train", "--prompts", source, "-o", tmp_path / "d", *BRIEF, *flags, stdin=(lines or "").encode()
    )
    assert outcome.status == 2 and complaint in outcome.err


def test_a_folder_of_other_files_is_refused_and_a_full_disk_keeps_no_states(hipfire, tmp_path, monkeypatch):
    prompts = write_prompts(tmp_path / "prompts.jsonl", 3)
    assert "holds other files" in hipfire("train", "--prompts", prompts, "-o", tmp_path, *BRIEF).err
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    command = "train", "--prompts", prompts, "-o", tmp_path / "d", *BRIEF
    assert "Leave out --states offline" in hipfire(*command, "--states", "offline").err
    outcome = hipfire(*command)
    assert outcome.json["steps"] and "made for each batch instead" in outcome.err


@pytest.fixture
def short_job(tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl", 4)
    return "train", "--prompts", prompts, "-o", tmp_path / "d", *FLAGS, "-n", 16, "--epochs", 1


def test_only_the_owner_can_read_what_a_job_keeps(hipfire, short_job, tmp_path):
    (work := tmp_path / "d/training").mkdir(parents=True)
    work.chmod(0o755)
    assert hipfire(*short_job).status == 0
    for path in work, *(work / name for name in ("replies-0.jsonl", "job.json", "checkpoint.pt")):
        assert is_private(path)


@pytest.mark.parametrize(("room", "file"), [(2_000_000, "checkpoint.pt"), (4000, ".states")])
def test_a_file_that_does_not_fit_is_named(hipfire, short_job, room, file, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep bytecode that is cut short.
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        outcome = hipfire(*short_job, "--json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    error = outcome.json["error"]
    assert error["code"] == "io_error" and error["message"].endswith(f"{file}: File too large")


def test_damaged_states_are_made_again_and_a_damaged_checkpoint_is_named(
    hipfire, short_job, tmp_path, monkeypatch
):
    def zero_middle(path):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(bytes(4096))

    monkeypatch.setattr("hipfire_cli.training.states.States.delete", lambda _: None)  # as a kill leaves them
    hipfire(*short_job)
    sound = (path := next(tmp_path.rglob("*.states"))).read_bytes()
    zero_middle(path)
    assert hipfire(*short_job, "--states", "offline").status == 0 and path.read_bytes() == sound
    zero_middle(tmp_path / "d/training/checkpoint.pt")
    assert "checkpoint.pt is damaged" in hipfire(*short_job).err
