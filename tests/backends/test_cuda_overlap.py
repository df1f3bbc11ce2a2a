import re

import pytest

from hipfire_cli.backends.cuda import waiting_kernels, with_overlap
from hipfire_cli.kernel_files import FOLDER

MODULES = {path.stem: path for path in sorted((FOLDER / "ptx").glob("*.ptx"))}
pytestmark = pytest.mark.skipif(not MODULES, reason="the ptx kernels are not built")


def test_newer_instructions_are_comments_until_a_card_has_them():
    ptx = MODULES["linear_slim"].read_bytes()
    newer = re.compile(rb"^\s*(griddepcontrol|cp\.async\.bulk)", re.MULTILINE)
    assert b".target sm_80" in ptx and not newer.search(ptx)
    assert b".target sm_90" in with_overlap(ptx) and newer.search(with_overlap(ptx))


def test_only_kernels_that_wait_start_early():
    waiting = waiting_kernels(MODULES["movement"].read_bytes())
    assert waiting == {"copy", "tap", "expand"}
    assert not waiting_kernels(MODULES["linear_prefill_slim"].read_bytes())


def test_no_kernel_touches_memory_above_its_wait():
    """By the order of the listing, which follows the source's for the straight start of a kernel."""
    access = re.compile(rb"^\s*(?:@\S+ )?(?:ld|st|atom|red)\.(?!param|shared|local)\S+", re.MULTILINE)
    checked = 0
    for module, path in MODULES.items():
        for code in path.read_bytes().split(b".entry ")[1:]:
            before, wait, _ = code.partition(b"griddepcontrol.wait")
            if wait:
                checked += 1
                assert not access.findall(before), (module, code[:30])
    assert checked > 50
