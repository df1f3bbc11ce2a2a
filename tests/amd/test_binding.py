"""Our own binding of HIP, against AMD's declarations and on an emulated card."""

import ctypes
import json
import re
from pathlib import Path

import pytest

from hipfire_cli.backends import hip
from hipfire_cli.backends.hip_binding import SIGNATURES, HipBinding, Out, Properties
from tests.amd.test_hip_driver import real_runtime  # noqa: F401
from tests.support.engines import CLOSE, answer

# The emulator has imported hip-python for its names of errors, and hipfire then finds none.
WITHOUT_HIP_PYTHON = (
    "import sys, tests.emulator.runtime; sys.modules['rocm.bindings'] = None; "
    "from hipfire_cli.cli.main import main; status = main(); "
    "assert 'hipfire_cli.backends.hip_binding' in sys.modules; sys.exit(status)"
)
RUN = "run", "-m", "flash-next:tiny", "--no-think", "-t", "0", "--json", CLOSE
SCALARS = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "unsigned long long": ctypes.c_ulonglong,
    "char": ctypes.c_char,
}


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("rocm.bindings.hip", reason="hip-python is for Linux on x86-64")


@pytest.fixture(scope="module")
def header(theirs):
    """hip_runtime_api.h, as AMD's generator restates it for Cython."""
    return Path(theirs.__file__).with_name("cyhip.pxd").read_text()


def type_of(spelt, header):
    spelt = spelt.removeprefix("const ").strip()
    if spelt.endswith("*") or re.search(rf"ctypedef \w+ \* {spelt}$", header, re.MULTILINE):
        return ctypes.c_char_p if spelt == "char *" else ctypes.c_void_p
    if f"enum {spelt}:" in header:
        return ctypes.c_int
    return (SCALARS | {"hipDeviceProp_t": Properties, "hipUUID_t": ctypes.c_char * 16})[spelt]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(header, name):
    (declared,) = re.findall(rf"^cdef hipError_t {name}\((.*?)\)", header, re.MULTILINE)
    for ours, parameter in zip(SIGNATURES[name], declared.split(","), strict=True):
        spelt = re.sub(r" ?\w+$", "", parameter)
        if isinstance(ours, Out):
            assert spelt.endswith("*") and type_of(spelt[:-1], header) is ours.kind, parameter
        else:
            assert type_of(spelt, header) is ours, parameter


def test_the_properties_lie_where_hip_puts_them(header, theirs):
    block = header.partition('hipDeviceProp_t "hipDeviceProp_tR0600":')[2].partition("gcnArchName[256]")
    declared = re.findall(r"^ +(.+) (\w+)(?:\[(\d+)\])?$", block[0] + block[1], re.MULTILINE)
    fields = [(name, type_of(kind, header) * int(count or 1)) for kind, name, count in declared]
    whole = type("Whole", (ctypes.Structure,), {"_fields_": fields})
    for name in (name for name, _ in Properties._fields_ if not name.startswith("_")):
        ours, right = getattr(Properties, name), getattr(whole, name)
        assert (ours.offset, ours.size) == (right.offset, right.size), name
    assert ctypes.sizeof(Properties) == theirs.hipDeviceProp_t().c_sizeof()


def test_constants(theirs):
    for name, ours in vars(HipBinding).items():
        if isinstance(ours, int):
            assert ours == getattr(theirs, name) & 0xFFFFFFFF, name
        elif name.startswith("hip"):
            assert all(member == getattr(theirs, name)[member.name] for member in ours), name


def test_it_has_all_that_the_driver_uses():
    source = "".join(Path(hip.__file__).with_name(name).read_text() for name in ("hip.py", "hip_runtime.py"))
    used = set(re.findall(r'(?:call\(\s*"|_hip\.)(hip\w+)', source))
    assert used == {*SIGNATURES, *(name for name in vars(HipBinding) if name.startswith("hip"))}


@pytest.mark.emulated
def test_it_runs_a_speculative_reply(emulate, open_engine):
    flags = "-n", 5, "--device", "hip", "--fixed-depth", "--mtp-k", 2, "-c", 64
    outcome = emulate("gfx1151", "-c", WITHOUT_HIP_PYTHON, *RUN, *flags)
    result = outcome.json()
    assert result["token_ids"] == list(answer(open_engine(), max_tokens=5).token_ids)
    assert result["speculation"]["accepted"] and "hipGraphLaunch" in outcome.all("call")


def test_it_starts_a_real_runtime_as_hip_python_does(real_runtime):  # noqa: F811
    ours, right = (
        real_runtime(*start, *RUN, "--device", "hip")
        for start in (("-c", WITHOUT_HIP_PYTHON), ("-m", "hipfire_cli"))
    )
    assert json.loads(ours.stdout) == json.loads(right.stdout) and "hipErrorNoDevice" in ours.stdout
