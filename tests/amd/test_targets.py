"""Which AMD targets are built, and when."""

import pytest

from hipfire_cli import kernel_files
from hipfire_cli.backends.cpu import CpuBackend, runnable_builds
from hipfire_cli.backends.hip_runtime import RDNA3_OR_4
from hipfire_cli.errors import DeviceError
from scripts import build_kernels
from scripts.build_kernels import AMD_TARGETS, OTHER_AMD_TARGETS, BuildError, build, jobs_for, usual_targets
from tests.support.systems import unless_windows


def test_the_usual_build_adds_only_this_machine_s_chips(tmp_path):
    assert usual_targets(tmp_path) == ["cpu", "ptx", *AMD_TARGETS]
    for node, version in enumerate([0, 110003, 110501, 100300, 90010]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 8\ngfx_target_version {version}\n")
    assert usual_targets(tmp_path) == ["cpu", "ptx", *AMD_TARGETS, "gfx1103"]


@unless_windows("is tested without the compiler")
def test_a_local_build_is_the_best_cpu_build_and_this_machine_s_cards(tmp_path, monkeypatch):
    def built():
        jobs = jobs_for("local", build_kernels.OUTPUT)
        return {job.name if job.folder.name == "cpu" else job.folder.name for job in jobs}

    monkeypatch.setattr(build_kernels, "NVIDIA_DEVICES", [tmp_path / "nvidiactl"])
    monkeypatch.setattr(build_kernels, "amd_chips", lambda _: [])
    assert built() == {"host", runnable_builds()[0]}
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(build_kernels, "amd_chips", lambda _: ["gfx1103"])
    assert built() == {"host", runnable_builds()[0], "ptx", "gfx1103"}


@unless_windows("has no make")
def test_a_missing_target_s_error_gives_the_command_that_builds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_files, "FOLDER", tmp_path)
    with pytest.raises(DeviceError, match="run `make kernels TARGETS=cpu` in /"):
        CpuBackend()
    monkeypatch.setattr(kernel_files, "_SOURCE_HEADER", tmp_path / "absent")
    with pytest.raises(DeviceError, match='`make install TARGETS="local ptx"` in a clone'):
        kernel_files.kernel_file("ptx", "norm.ptx")


def test_the_driver_accepts_exactly_the_chips_that_can_be_built():
    accepted = filter(RDNA3_OR_4.fullmatch, (f"gfx{number}" for number in range(2000)))
    assert set(accepted) == {*AMD_TARGETS, *OTHER_AMD_TARGETS}


def test_an_unknown_target_is_refused(tmp_path):
    with pytest.raises(BuildError, match="unknown target gfx1030"):
        build(["gfx1030"], tmp_path)


@unless_windows("is tested without the compiler")
def test_a_requested_target_is_kept_until_it_is_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(build_kernels, "SOURCES", tmp_path)
    (tmp_path / "gpu").mkdir()
    (tmp_path / "arguments.h").touch()
    source, output = tmp_path / "gpu" / "empty.hip", tmp_path / "output"
    source.write_text('extern "C" __attribute__((global)) void empty() {}\n')

    def compiled(target):
        reports = []
        build([target], output, lambda *report: reports.append(report))
        return reports

    assert compiled("gfx1102") == compiled("gfx1151") == [(0, 1), (1, 1)]
    assert compiled("gfx1151") == []
    assert (output / "gfx1102" / "empty.hsaco").exists()

    source.write_text(source.read_text() + "// changed\n")
    assert compiled("gfx1151")
    assert not (output / "gfx1102").exists()
