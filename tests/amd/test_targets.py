"""Which AMD targets are built, and when."""

import pytest

from hipfire_cli.backends.hip_runtime import RDNA3_OR_4
from scripts import build_kernels
from scripts.build_kernels import AMD_TARGETS, OTHER_AMD_TARGETS, BuildError, build, everyday_targets


def test_the_everyday_build_adds_only_this_machine_s_chips(tmp_path):
    assert everyday_targets(tmp_path) == ["cpu", "ptx", *AMD_TARGETS]
    for node, version in enumerate([0, 110003, 110501, 100300, 90010]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 8\ngfx_target_version {version}\n")
    assert everyday_targets(tmp_path) == ["cpu", "ptx", *AMD_TARGETS, "gfx1103"]


def test_the_driver_accepts_exactly_the_chips_that_can_be_built():
    accepted = filter(RDNA3_OR_4.fullmatch, (f"gfx{number}" for number in range(2000)))
    assert set(accepted) == {*AMD_TARGETS, *OTHER_AMD_TARGETS}


def test_an_unknown_target_is_refused(tmp_path):
    with pytest.raises(BuildError, match="unknown target gfx1030"):
        build(["gfx1030"], tmp_path)


def test_a_requested_target_is_kept_until_it_is_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(build_kernels, "SOURCES", tmp_path)
    (tmp_path / "gpu").mkdir()
    (tmp_path / "arguments.h").touch()
    source, output = tmp_path / "gpu" / "empty.hip", tmp_path / "output"
    source.write_text('extern "C" __attribute__((global)) void empty() {}\n')
    assert build(["gfx1102"], output) == 1
    assert build(["gfx1151"], output) == 1
    assert (output / "gfx1102" / "empty.hsaco").exists()

    source.write_text(source.read_text() + "// changed\n")
    assert build(["gfx1151"], output) == 1
    assert not (output / "gfx1102").exists()
