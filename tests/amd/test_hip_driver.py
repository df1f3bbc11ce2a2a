"""The HIP back end and the real hip-python, against stand-in machines and a real runtime with no card."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.backends.gpu import STAGE_BYTES
from hipfire_cli.backends.hip import choose_card
from hipfire_cli.backends.hip_runtime import AmdGpu
from hipfire_cli.errors import DeviceError
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.system import graphics
from tests.emulator import stand_in
from tests.emulator.stand_in import Machine
from tests.support.systems import WINDOWS

EXERCISE = Path(__file__).with_name("exercise.py")
REAL_ROCM = "TEST_ROCM_PATH"
GIB = 1 << 30

SMALL_INTEGRATED = ("Radeon 780M", "gfx1151", 64 * GIB, 6, True)
STRIX_HALO = ("Radeon 8060S", "gfx1151", 120 * GIB, 20, True)
R9700 = ("Radeon AI PRO R9700", "gfx1201", 32 * GIB, 32, False)
RDNA2 = ("Radeon RX 6900 XT", "gfx1030", 16 * GIB, 40, False)


def cards(*rows):
    return [AmdGpu(index, *row) for index, row in enumerate(rows)]


def machine(*rows, **options):
    return Machine([stand_in.Card(target, name, *rest) for name, target, *rest in rows], **options)


@pytest.mark.parametrize(
    ("rows", "chosen"),
    [
        ((SMALL_INTEGRATED, R9700), 1),
        ((R9700, SMALL_INTEGRATED), 0),
        (((*SMALL_INTEGRATED[:-1], False), R9700), 1),  # a runtime that does not flag it as integrated
        ((RDNA2, STRIX_HALO), 1),
        ((R9700, R9700), 0),
    ],
)
def test_the_best_supported_card_is_chosen(monkeypatch, rows, chosen):
    monkeypatch.setattr("hipfire_cli.backends.hip_runtime.built_targets", lambda: ["gfx1151", "gfx1201"])
    assert choose_card(cards(*rows), None).index == chosen


@pytest.mark.parametrize(
    ("rows", "index", "message"),
    [
        ((RDNA2,), None, r"6900 XT \(gfx1030\) is not supported: the kernels need RDNA3 or RDNA4"),
        ((R9700, RDNA2), 1, "is not supported"),
        (
            (("RX 7600", "gfx1102", GIB, 1, False),),
            None,
            "no kernels for RX 7600 .*"
            + ('"local gfx1102"' if WINDOWS else "`make kernels TARGETS=gfx1102`"),
        ),
        ((R9700,), 1, r"no device hip:1, only hip:0 \(Radeon AI PRO R9700\)"),
    ],
)
def test_a_card_that_cannot_be_used_is_named(monkeypatch, rows, index, message):
    monkeypatch.setattr("hipfire_cli.backends.hip_runtime.built_targets", lambda: ["gfx1201"])
    with pytest.raises(DeviceError, match=message):
        choose_card(cards(*rows), index)


@pytest.mark.parametrize(("device", "row"), [("auto", R9700), ("hip:0", SMALL_INTEGRATED)])
def test_kernels_run_on_the_chosen_card(emulate, device, row):
    outcome = emulate(machine(SMALL_INTEGRATED, R9700), EXERCISE, device)
    assert outcome.json() == {"name": row[0], "notes": [], "right": True}
    assert set(outcome.all("kernel")) == {"norm"}


def test_auto_says_why_it_passes_over_an_unsupported_card(emulate):
    found = emulate(machine(RDNA2), EXERCISE, "auto").json()
    assert found["right"] and "gfx1030" in found["notes"][0]


@pytest.mark.parametrize("name", ["libamdhip64.so.7", "libamdhip64.so.6"])
def test_a_runtime_with_only_a_versioned_name_is_found(emulate, tmp_path, name):
    rocm = stand_in.build(tmp_path, name)
    assert emulate("gfx1151:xnack-", EXERCISE, "hip", ROCM_PATH=str(rocm)).json()["right"]
    if not Path("/opt/rocm").exists():
        by_loader = emulate("gfx1151", EXERCISE, "hip", ROCM_PATH="", LD_LIBRARY_PATH=str(rocm / "lib"))
        assert by_loader.json()["right"]


def test_a_damaged_runtime_is_named(emulate, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_text("not a library")
    error = emulate("gfx1151", EXERCISE, "hip", ROCM_PATH=str(tmp_path)).json()["error"]
    assert f"{tmp_path}/lib/libamdhip64.so does not load" in error


def test_uploads_go_through_bounded_pinned_memory(emulate):
    size = 3 * STAGE_BYTES + 4
    outcome = emulate("gfx1151", EXERCISE, "hip", "--round-trip", size)
    assert outcome.json()["right"]
    assert sum(outcome.all("copied")) >= 2 * size
    assert not any(outcome.all("pageable"))
    assert sum(outcome.all("pinned")) <= 2 * STAGE_BYTES


def copy_aside():
    """What the main queue sees of a copy that runs aside. It needs a process with the stand-in runtime."""
    with closing(open_backend("hip")) as backend:
        (pinned, sent), (returned, seen) = (backend.allocate_shared((4,), np.int32) for _ in range(2))
        landing, landed, found = backend.allocate((4,), np.int32, zeroed=True), backend.marker(), []
        plan = Plan(Workspace(backend))
        copy(plan, landing, returned)
        read, finished = plan.compile(graph=False, wait=False), backend.marker()
        backend.wait()
        sent[:] = 7
        backend.copy_aside(pinned.address, landing.address, pinned.nbytes)
        landed.set(aside=True)
        for before in lambda: None, landed.hold:
            before()
            read()
            finished.set()
            finished.wait()
            found.append(int(seen[0]))
        sent[:] = 8
        backend.copy_aside(pinned.address, landing.address, pinned.nbytes)
        backend.wait()
        print(json.dumps([*found, int(backend.download(landing)[0])]))


def test_a_copy_on_the_second_stream_is_seen_only_after_a_wait_for_it(emulate):
    outcome = emulate("gfx1151", "-c", "from tests.amd.test_hip_driver import copy_aside; copy_aside()")
    at_once, after_holding, after_waiting = outcome.json()
    assert (at_once, after_holding, after_waiting) == (0, 7, 8)
    assert outcome.all("call").count("hipStreamWaitEvent") == 1


def test_a_full_card_gets_a_remedy(emulate):
    small = Machine([stand_in.Card("gfx1151", memory=1 << 20)])
    assert (
        "hipErrorOutOfMemory in hipMalloc: use a smaller" in emulate(small, EXERCISE, "hip").json()["error"]
    )


def test_a_failure_of_any_call_is_reported_and_all_is_released(emulate):
    outcome = emulate("gfx1151", EXERCISE, "hip", "--fail-each-call").json()
    assert {"hipGetDeviceCount", "hipModuleLaunchKernel", "hipGraphLaunch"} <= outcome["errors"].keys()
    for call, error in outcome["errors"].items():
        assert f"hipErrorUnknown in {call.removesuffix('R0600')}" in error
    assert outcome["left_behind"] == 0


@pytest.fixture
def real_runtime():
    """Runs Python against a real ROCm. A conda build needs its own C++ library ahead of the system's."""
    if not (rocm := os.environ.get(REAL_ROCM)):
        pytest.skip(f"{REAL_ROCM} does not name a ROCm runtime, such as conda-forge's hip-runtime-amd")
    if graphics.has_card(graphics.AMD):
        pytest.skip("this machine has an AMD GPU")
    environment = os.environ | {
        "ROCM_PATH": rocm,
        "LD_LIBRARY_PATH": f"{rocm}/lib",
        "CUDA_VISIBLE_DEVICES": "",
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def test_a_real_runtime_without_a_card_is_an_error_for_hip_and_not_for_auto(real_runtime):
    command = ["-m", "hipfire_cli", "run", "Write close", "-m", "flash-next:tiny", "-n", "4", "--json"]
    named = real_runtime(*command, "--device", "hip")
    assert named.returncode == 1
    assert "no HIP device: the HIP runtime reported hipErrorNoDevice" in named.stderr
    assert "Traceback" not in named.stderr

    automatic = real_runtime(*command, "--device", "auto")
    assert automatic.returncode == 0, automatic.stderr
    assert json.loads(automatic.stdout)["device"].startswith("cpu")


def test_a_real_runtime_exports_every_function_of_the_stand_in(real_runtime):
    names = stand_in.exported_functions()
    script = (
        f"import ctypes; hip = ctypes.CDLL('libamdhip64.so'); print(sum(hasattr(hip, n) for n in {names}))"
    )
    assert int(real_runtime("-c", script).stdout) == len(names) > 0
