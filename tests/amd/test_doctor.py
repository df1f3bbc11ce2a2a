import json
from types import SimpleNamespace

import numpy as np
import pytest

from hipfire_cli.cli.main import main
from hipfire_cli.measure import self_test
from hipfire_cli.measure.system import GIB, Device, card_advice, describe
from tests.emulator.stand_in import Card, Machine
from tests.support.systems import WINDOWS, unless_windows

DOCTOR = ("-m", "hipfire_cli", "doctor")
CHECKS = ["load", "prefill", "decode", "MTP head", "rows", "speculation"]


def verdicts(checks):
    return {check["name"]: check["passed"] for check in checks}


def test_the_cpu_passes_every_check(capsys):
    assert main(["doctor", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and verdicts(report["checks"]["cpu"]) == dict.fromkeys(CHECKS, True)


@pytest.mark.emulated
@pytest.mark.thorough
def test_an_emulated_card_passes_every_check(emulate):
    report = emulate("gfx1201", *DOCTOR, "--device", "hip", "--tokens", "16", "--json").json()
    assert verdicts(report["checks"]["hip:0"]) == dict.fromkeys(CHECKS, True)


def test_a_failing_card_is_reported_and_the_other_devices_are_still_tested(emulate):
    cards = [Card("gfx1030", "Old Radeon"), Card("gfx1151", "Halo", integrated=True)]
    machine = Machine(cards, failures={"hipModuleLoadData": "hipErrorInvalidImage"}, version=60342134)
    outcome = emulate(
        machine, *DOCTOR, "--tokens", "16", HSA_OVERRIDE_GFX_VERSION="11.0.0", CUDA_VISIBLE_DEVICES=""
    )
    assert outcome.status == 1
    for expected in (
        "HIP 6.3.42134",
        "Old Radeon (gfx1030) is not supported",
        "Halo, gfx1151, 8.0 GiB shared with the host",
        "update it",
        "Try without it",
        "FAILED  run  the HIP runtime reported hipErrorInvalidImage in hipModuleLoadData",
        "ok      speculation",
        "Failed: hip:1",
    ):
        assert expected in outcome.stdout


@pytest.mark.parametrize(
    ("cards", "device", "status", "message"),
    [
        ([], "hip", 1, "no HIP device"),
        ([Card("gfx1151")], "hip:3", 1, "no device hip:3, only hip:0"),
        ([Card("gfx90a")], "hip", 1, "need RDNA3 or RDNA4"),
        ([], "npu", 2, "unknown device 'npu'"),
        ([], "auto,cpu", 2, "unknown device 'auto,cpu'"),
        ([], "cpu,", 2, "unknown device 'cpu,'"),
    ],
)
def test_a_device_that_cannot_be_tested_is_an_error(emulate, cards, device, status, message):
    outcome = emulate(Machine(cards), *DOCTOR, "--device", device)
    assert outcome.status == status and message in outcome.stderr


def test_a_hang_or_an_abort_is_a_failed_check(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    # Not sooner: under wine, a process that is killed as it gets its console leaves its pipes open.
    (check,) = self_test.check_device("cpu", 16, timeout_s=2)
    assert not check.passed and "no result after" in check.detail
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'Memory access fault'); os.abort()")
    (check,) = self_test.check_device("cpu", 16, timeout_s=60)
    ending = "crashed (0xc0000409)" if WINDOWS else "ended by a signal (Aborted)"
    assert (check.passed, check.detail) == (False, f"{ending}; Memory access fault")


@pytest.mark.parametrize(("noise", "passes"), [(0.0, True), (0.1, False), (np.nan, False)])
def test_logits_pass_only_near_the_reference(noise, passes):
    random = np.random.default_rng(0)
    logprobs = np.log(random.dirichlet(np.ones(32), 200))
    logits = logprobs + 5 + noise * random.standard_normal(logprobs.shape)
    top_ids = np.tile(np.arange(32), (200, 1))
    assert (
        self_test.accuracy("prefill", logits, top_ids, logprobs, self_test.LIMITS["trunk"]).passed is passes
    )


def test_rows_that_depend_on_their_company_are_named():
    class OffAtFiveRows:
        chunk_rows = 64

        def new_sequence(self, capacity):
            return SimpleNamespace(commit=lambda rows: None)

        def logits(self, span):
            return np.float32(span.ids)[:, None] * np.float32(1 + 1e-7 * (len(span.ids) == 5))

    check = self_test.row_exactness(OffAtFiveRows(), list(range(16)))
    assert not check.passed and check.detail.startswith("passes of 5 rows differ")


@pytest.mark.parametrize(
    ("hip", "linux", "behind"),
    [
        ("7.2.53211", "6.18.4-arch1", False),
        ("7.15.0", "7.0.0", False),
        ("7.1.9", "6.19.0", True),
        ("7.2.53211", "6.8.0-45", True),
    ],
)
@unless_windows("has no amdgpu or ROCm")
def test_strix_halo_is_told_which_versions_are_stable(hip, linux, behind):
    (advice,) = card_advice(Device("hip:0", "Halo", "gfx1151", 120 * GIB, True), hip, linux, 128 * GIB)
    assert "6.18.4" in advice and ("update it" in advice) == behind


@pytest.mark.parametrize("integrated", [False, True])
@unless_windows("has no amdgpu or ROCm")
def test_only_shared_memory_gets_advice_on_its_limit(integrated):
    advice = list(
        card_advice(Device("hip:0", "Card", "gfx1103", 64 * GIB, integrated), "7.11.0", "7.0.0", 128 * GIB)
    )
    assert ["ttm.pages_limit=31457280" in line for line in advice] == [True] * integrated


@pytest.mark.parametrize(
    ("hip", "warned"), [("7.1.52802", False), ("7.2.26015", True), ("7.2.53211", False), ("7.11.0", False)]
)
@unless_windows("has no amdgpu or ROCm")
def test_any_card_is_warned_of_the_release_whose_dispatch_hangs(hip, warned):
    advice = card_advice(Device("hip:0", "RX 7900", "gfx1100", 24 * GIB), hip, "7.0.0", 128 * GIB)
    assert ["7.2.1 or later" in line for line in advice] == [True] * warned


@pytest.mark.parametrize("target", ["gfx1200", "gfx1201"])
@pytest.mark.parametrize(
    ("hip", "warned"),
    [("6.4.43482", True), ("7.1.52802", True), ("7.2.26015", True), ("7.2.53211", False), ("7.11.0", False)],
)
@unless_windows("has no amdgpu or ROCm")
def test_rdna4_is_told_once_to_leave_any_runtime_before_7_2_1(target, hip, warned):
    advice = card_advice(Device("hip:0", "Radeon", target, 32 * GIB), hip, "7.0.0", 128 * GIB)
    assert ["7.2.1 or later" in line for line in advice] == [True] * warned


@pytest.mark.parametrize(("modules", "name"), [(["ttm"], "ttm"), (["ttm", "amdttm"], "amdttm")])
@unless_windows("has no amdgpu or ROCm")
def test_the_limit_is_named_as_the_loaded_driver_names_it(tmp_path, monkeypatch, modules, name):
    monkeypatch.setattr("hipfire_cli.backends.amd_memory.SYSFS", tmp_path)
    for module in modules:
        (tmp_path / "module" / module).mkdir(parents=True)
    (advice,) = card_advice(Device("hip:0", "Card", "gfx1103", 64 * GIB, True), "7.11.0", "7.0.0", 128 * GIB)
    assert f"If a model still does not fit, boot Linux with {name}.pages_limit=" in advice


def test_the_report_leaves_out_secrets_and_unrelated_variables():
    environment = {"HIPFIRE_API_KEY": "k", "HF_TOKEN": "t", "HOME": "/home/me", "HIP_VISIBLE_DEVICES": "1"}
    assert describe(environment).environment == {"HIP_VISIBLE_DEVICES": "1"}
