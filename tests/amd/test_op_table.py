"""The table in tests/ops, as AMD code objects in emulation, and proof that it notices planted faults."""

import re
import shutil

import pytest

from scripts.build_kernels import OTHER_AMD_TARGETS, amd_job
from tests.amd.test_code_objects import kernels
from tests.emulator.stand_in import ROOT, Card, Machine

PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
# With waves run in turn, the table outlasts all the other tests, and would leave cores idle.
TABLE = ("tests/ops", "-k", "hip", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal")
SMOKE = ("tests/ops", "-k", "hip and (test_norm or test_segments)")
NORM = ("tests/ops", "-k", "hip and test_norm")
LAYOUT = ("tests/amd/test_code_objects.py", "-k", "lays_out_every_field")


def assert_all_passed(outcome):
    """A skip would mean that the stand-in's card was not found."""
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert re.search(r"\d+ passed", outcome.stdout) and "skipped" not in outcome.stdout, outcome.stdout


@pytest.mark.parametrize("target", ["gfx1151", "gfx1201", "gfx1100"])
def test_smoke(emulate, target):
    outcome = emulate(target, *PYTEST, *SMOKE)
    assert_all_passed(outcome)
    assert {"norm", "linear_decode", "linear_prefill"} <= set(outcome.all("kernel"))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("target", "schedule"),
    [
        ("gfx1151", "together"),
        ("gfx1201", "together"),
        pytest.param("gfx1201", "backward", marks=pytest.mark.thorough),
        pytest.param("gfx1100", "together", marks=pytest.mark.thorough),
    ],
)
def test_every_kernel_matches_its_definition(emulate, request, target, schedule):
    cases = () if request.node.get_closest_marker("thorough") else ("-m", "not thorough")
    outcome = emulate(Machine([Card(target)], schedule), *PYTEST, *TABLE, *cases)
    assert_all_passed(outcome)
    assert set(outcome.all("kernel")) == {name for _, name in kernels(target)}


@pytest.fixture
def project(tmp_path):
    """A copy of the project without its GPU kernels."""
    for folder in ("hipfire_cli", "kernels", "scripts", "tests"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "gfx*", "ptx")
        )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def compile_in(project, target, *families):
    for family in families:
        amd_job(project / f"kernels/gpu/{family}.hip", target, project / "hipfire_cli/_kernels").run()


@pytest.mark.emulated
@pytest.mark.thorough
@pytest.mark.parametrize("target", OTHER_AMD_TARGETS)
def test_smoke_on_the_other_chips(emulate, project, target):
    compile_in(project, target, "norm", "linear", "linear_prefill", "movement")
    amd_job(project / "kernels/gpu/linear.hip", target, project / "hipfire_cli/_kernels", ["wide"]).run()
    assert_all_passed(emulate(target, *PYTEST, *SMOKE, root=project))


@pytest.fixture
def planted(project):
    def plant(target, path, pattern, replacement):
        edited, count = re.subn(pattern, replacement, (project / path).read_text(), count=1)
        assert count, f"{path} has changed: plant this fault another way"
        (project / path).write_text(edited)
        compile_in(project, target, "norm")
        return project

    return plant


both_targets = pytest.mark.parametrize("target", ["gfx1151", "gfx1201"])


def reading_weight(index):
    """The value is dropped, so no comparison of results could notice the read."""
    return (
        "kernels/gpu/norm.hip",
        r" norm\(Norm a\) \{",
        rf'\g<0> asm volatile("" :: "v"(a.weight[{index}]));',
    )


@pytest.mark.emulated
@both_targets
def test_a_planted_read_within_bounds_passes(emulate, planted, target):
    assert_all_passed(emulate(target, *PYTEST, *NORM, root=planted(target, *reading_weight("a.width - 1"))))


@pytest.mark.emulated
@both_targets
def test_a_planted_read_one_past_the_end_is_caught(emulate, planted, target):
    outcome = emulate(target, *PYTEST, *NORM, root=planted(target, *reading_weight("a.width")))
    assert outcome.status == 1
    assert re.search(
        r"norm: out-of-bounds read of 4 bytes .* offset (\d+) of an allocation of \1,", outcome.stdout
    )


@pytest.mark.emulated
@both_targets
def test_a_removed_barrier_is_caught_as_a_race_and_by_waves_out_of_step(emulate, planted, target):
    root = planted(
        target, "kernels/gpu/portability.h", r'("local"\);)\s*__builtin_amdgcn_s_barrier\(\);', r"\1"
    )
    watched = emulate(target, *PYTEST, *NORM, root=root)
    assert watched.status == 1 and "norm: race at LDS" in watched.stdout

    for schedule in ("forward", "backward"):
        skewed = emulate(Machine([Card(target)], schedule, finds_races=False), *PYTEST, *NORM, root=root)
        assert skewed.status == 1 and "is off by" in skewed.stdout


@pytest.mark.emulated
@both_targets
def test_a_mispacked_argument_is_caught_by_its_results_and_by_its_layout(emulate, planted, target):
    # Python packs from this copy of the header; the kernels were compiled from the true one.
    swap = r"(struct Norm \{[^}]*?)(RowCount rows;)([^}]*?)(float eps;)", r"\1\4\3\2"
    root = planted(target, "hipfire_cli/_kernels/arguments.h", *swap)
    ran = emulate(target, *PYTEST, *NORM, root=root)
    assert ran.status == 1 and "is off by" in ran.stdout

    compared = emulate(target, *PYTEST, *LAYOUT, root=root)
    assert compared.status == 1 and "__builtin_offsetof(Norm, eps)" in compared.stdout
