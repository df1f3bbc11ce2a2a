"""Mocked machines: WSL2, sound and broken in each way, and Linux with a card that has no driver."""

import json
from pathlib import Path

import pytest

from hipfire_cli.system import graphics
from scripts import build_kernels
from tests.emulator.stand_in import Card, Machine

GIB = 1 << 30
HALO = Card("gfx1151", "Radeon 8060S", 60 * GIB, 20, integrated=True)
AMD_DRIVER = "usr/lib/wsl/drivers/u0123456.inf_amd64_0a1b/B012345/amdxc64.so"
SOUND = {"dev/dxg", AMD_DRIVER, "rocm/lib/librocdxg.so"}
# A runtime sees the card only if all is in place.
MOCKED = """
import os, pathlib, sys
from hipfire_cli.system import graphics
from tests.emulator import runtime
graphics.ROOT = root = pathlib.Path(sys.argv.pop(1))
count = runtime.Runtime.hipGetDeviceCount
def checked(self, output):
    is_sound = (root / "dev/dxg").exists() and (root / "rocm/lib/librocdxg.so").exists()
    runtime.require(is_sound and os.environ.get("HSA_ENABLE_DXG_DETECTION") == "1", "hipErrorNoDevice")
    count(self, output)
runtime.Runtime.hipGetDeviceCount = checked
"""
COMMAND = "from hipfire_cli.cli.main import main; sys.exit(main())"
DESCRIBE = """
import dataclasses, json
from hipfire_cli.measure.system import describe
print(json.dumps(dataclasses.asdict(describe())))
"""
SHOW = "show", "flash-next:tiny", "--json"


def lay_out(root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def wsl(emulate, rocm, tmp_path):
    def run(code, *arguments, files=SOUND, has_runtime=True, machine=None, **environment):
        lay_out(tmp_path, {*files, "rocm/lib/version", "usr/lib/wsl/drivers/other.inf/other.dll"})
        if has_runtime and not (link := tmp_path / "rocm/lib/libamdhip64.so").exists():
            link.symlink_to(rocm / "lib/libamdhip64.so")
        environment["ROCM_PATH"] = str(tmp_path / "rocm")
        return emulate(machine or Machine([HALO]), "-c", MOCKED + code, tmp_path, *arguments, **environment)

    return run


def test_a_sound_machine_needs_no_variable_and_plans_within_the_vm_s_memory(wsl):
    small_vm = "from hipfire_cli.backends import amd_memory; amd_memory.available_memory = lambda: 10 << 30\n"
    outcome = wsl(small_vm + COMMAND, *SHOW)
    assert outcome.json()["device"] == "hip (Radeon 8060S)" and not outcome.stderr
    assert 9 * GIB < outcome.json()["memory"]["available"] <= 10 * GIB
    advice = " ".join(wsl(DESCRIBE).json()["advice"])
    assert ".wslconfig" in advice and "pages_limit" not in advice and "Linux 6" not in advice


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"files": SOUND - {"dev/dxg"}}, "wsl --update"),
        ({"files": SOUND - {"rocm/lib/librocdxg.so"}}, "needs librocdxg"),
        ({"has_runtime": False}, "Install it and librocdxg"),
        ({"HSA_ENABLE_DXG_DETECTION": "0"}, "Unset HSA_ENABLE_DXG_DETECTION"),
        ({"machine": Machine([])}, "Adrenalin"),
    ],
    ids=["no device", "no bridge", "no runtime", "turned off", "old driver"],
)
def test_a_broken_machine_is_told_its_remedy_by_the_plan_and_by_doctor(wsl, fault, remedy):
    shown, system = wsl(COMMAND, *SHOW, **fault), wsl(DESCRIBE, **fault).json()
    assert (
        shown.json()["device"].startswith("cpu")
        and "Not using hip" in shown.stderr
        and remedy in shown.stderr
    )
    assert system["broken_runtimes"] == ["hip"] and remedy in system["runtimes"]["hip"]


def test_a_machine_with_another_vendor_s_card_hears_nothing_of_amd(wsl):
    shown = wsl(COMMAND, *SHOW, files={"dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"}, has_runtime=False)
    assert "hip" not in shown.stderr and (
        "Not using cuda" in shown.stderr or "cuda" in shown.json()["device"]
    )


def test_the_build_asks_the_runtime_for_the_chip_and_else_takes_the_usual_ones(wsl, monkeypatch):
    ask = "from hipfire_cli.backends.hip_runtime import chips_behind_windows as ask; print(*ask())"
    assert wsl(ask, files=SOUND - {"dev/dxg"}).stdout == "unknown\n"
    assert wsl(ask, machine=Machine([Card("gfx1200")])).stdout == "gfx1200\n"
    monkeypatch.setattr(build_kernels, "_chips_behind_windows", lambda: ["gfx1200", "gfx1030"])
    assert build_kernels.amd_chips(Path("absent")) == ["gfx1200"]


@pytest.mark.emulated
def test_launches_are_flushed_and_never_inside_a_capture(wsl):
    outcome = wsl(COMMAND, "run", "-m", "flash-next:tiny", "--raw", "-n", 1, "-c", 64, "--json", "def")
    calls = json.dumps(outcome.all("call"))
    assert outcome.json()["device"].startswith("hip")
    assert calls.count('"hipGraphLaunch"') == calls.count('"hipGraphLaunch", "hipStreamQuery"') > 0


@pytest.mark.parametrize(
    ("kind", "present"), [("0x030000", True), ("0x040300", False)], ids=["display", "sound"]
)
def test_on_linux_a_card_without_its_driver_is_still_seen(tmp_path, monkeypatch, kind, present):
    monkeypatch.setattr(graphics, "ROOT", tmp_path)
    monkeypatch.setattr(graphics, "system", lambda: "linux")
    (folder := tmp_path / "sys/bus/pci/devices/0").mkdir(parents=True)
    (folder / "vendor").write_text("0x1002\n")
    (folder / "class").write_text(f"{kind}\n")
    assert (graphics.has_card(graphics.AMD), graphics.has_card(graphics.NVIDIA)) == (present, False)
