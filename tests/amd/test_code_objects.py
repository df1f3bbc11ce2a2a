"""What must hold for every code object that has been built, without running it."""

import ctypes
import json
import re
import subprocess
import sys
from functools import cache

import pytest

from hipfire_cli.backends import abi
from scripts.build_kernels import jobs_for
from tests.emulator.code_object import CodeObject
from tests.emulator.listing import linked, table_names
from tests.emulator.program import Program, decode
from tests.emulator.stand_in import KERNELS, ROOT, require_kernels
from tests.support.systems import unless_windows

pytestmark = unless_windows("is tested without the compiler")

TARGETS = sorted({"gfx1151", "gfx1201", "gfx1100"} | {path.name for path in KERNELS.glob("gfx*")})
SOURCES = ROOT / "kernels"
REGISTER_NUMBERS = re.compile(r"(?<=[vs\[:])\d+")

each_target = pytest.mark.parametrize("target", TARGETS)


@cache
def code_objects(target):
    require_kernels(target)
    paths = [job.folder / f"{job.name}.hsaco" for job in jobs_for(target, KERNELS)]
    return {path: CodeObject(path.read_bytes()) for path in paths}


def kernels(target):
    """By module and name."""
    return {
        (path.stem, name): kernel
        for path, code in code_objects(target).items()
        for name, kernel in code.kernels.items()
    }


def declared_arguments():
    """Each kernel's argument struct, as its source declares it. A macro's name##SIZE becomes a pattern."""
    text = "".join(source.read_text() for source in (SOURCES / "gpu").glob("*.hip"))
    found = re.findall(r"KERNEL\(.*\)[\s\\]+([\w#]+)\((\w+) \w+\)", text)
    return {re.sub(r"##[A-Z]+(##)?", r"\\d+", name): struct for name, struct in found}


@each_target
def test_kernels_are_wave32_for_their_target_and_fit_the_lds(target):
    assert {code.target for code in code_objects(target).values()} == {target}
    assert kernels(target).keys() == kernels("gfx1151").keys()
    for name, kernel in kernels(target).items():
        assert kernel.wave32 and kernel.metadata[".wavefront_size"] == 32, name
        assert kernel.lds_bytes <= 64 << 10, name
        assert kernel.rounds_to_even_and_keeps_denormals, name


@each_target
def test_no_kernel_uses_scratch(target):
    assert not {
        name: kernel.scratch_bytes for name, kernel in kernels(target).items() if kernel.scratch_bytes
    }
    assert not [name for name, kernel in kernels(target).items() if kernel.metadata[".uses_dynamic_stack"]]


@each_target
def test_each_kernel_takes_the_struct_that_python_packs_and_nothing_hidden(target):
    declared = declared_arguments()
    for name, kernel in kernels(target).items():
        (struct,) = {
            abi.STRUCTS[struct] for pattern, struct in declared.items() if re.fullmatch(pattern, kernel.name)
        }
        size = ctypes.sizeof(struct)
        assert kernel.metadata[".args"] == [{".offset": 0, ".size": size, ".value_kind": "by_value"}], name
        assert kernel.argument_bytes == size, name
        assert kernel.takes_only_the_argument_pointer, name


def test_python_lays_out_every_field_as_the_device_compiler_does(tmp_path):
    claims = []
    for name, struct in abi.STRUCTS.items():
        claims += [
            f"sizeof({name}) == {ctypes.sizeof(struct)}",
            f"alignof({name}) == {ctypes.alignment(struct)}",
        ]
        for field, kind in struct._fields_:
            place = getattr(struct, field)
            claims.append(f"__builtin_offsetof({name}, {field}) == {place.offset}")
            claims.append(f"sizeof({name}::{field}) == {place.size}")
            claims.append(f"__is_same(decltype({name}::{field}), float) == {int(kind is ctypes.c_float)}")
        # A binding must name every field, so this finds one that Python skipped where padding would hide it.
        names = ", ".join(f"field_{field}" for field, _ in struct._fields_)
        claims.append(f"[] {{ auto [{names}] = {name}{{}}; return true; }}()")
    claims += [f"{name} == {value}" for name, value in abi.CONSTANTS.items()]
    source = tmp_path / "layout.cpp"
    source.write_text('#include "arguments.h"\n' + "".join(f"static_assert({claim});\n" for claim in claims))
    flags = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx1151", "-nogpulib", "-std=c++20", "-fsyntax-only"]
    command = [sys.executable, "-m", "ziglang", "clang", *flags, "-I", SOURCES, source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert abi.STRUCTS.keys() == set(re.findall(r"struct (\w+) \{", (SOURCES / "arguments.h").read_text()))


@each_target
def test_the_emulator_knows_every_instruction_even_on_paths_that_no_test_takes(target):
    texts = {}
    for path, code in code_objects(target).items():
        listing = path.with_suffix(".s").read_text()
        listing = linked(listing, dict.fromkeys(table_names(listing), 0))
        for kernel in code.kernels.values():
            program = Program(kernel, target, listing)
            assert {block.target for block in program.blocks} - {None} <= program.labels.keys()
            for block in program.blocks:
                texts |= dict.fromkeys(block.texts)
    forms = {REGISTER_NUMBERS.sub("", text): text for text in texts}
    assert all(callable(decode(text, program.rdna4)) for text in forms.values())


def test_the_report_agrees_with_the_code_objects():
    command = [sys.executable, ROOT / "scripts" / "kernel_report.py", "gfx1151"]
    report = json.loads(subprocess.check_output([*command, "--json"]))["gfx1151"]
    assert {
        (row["module"], row["kernel"]): (row["vgprs"], row["lds_bytes"], row["scratch_bytes"])
        for row in report
    } == {
        name: (kernel.metadata[".vgpr_count"], kernel.lds_bytes, kernel.scratch_bytes)
        for name, kernel in kernels("gfx1151").items()
    }
    assert all(1 <= row["occupancy"] <= 16 for row in report)
    table = subprocess.check_output(command, text=True)
    assert all(row["kernel"] in table for row in report)
