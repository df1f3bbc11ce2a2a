import re
from contextlib import closing

import pytest

from hipfire_cli.backends.cuda import LONE_BLOCK_CARVEOUT, OVERLAP_CAPABILITY, waiting_kernels, with_overlap
from hipfire_cli.backends.devices import open_backend
from hipfire_cli.kernel_files import FOLDER
from tests.support.accuracy import TINY
from tests.support.passes import load, score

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
                # A mixer's blocks number themselves, by a count that no other launch in the plan uses.
                own = [b"atom.global.add.u32", b"st.global.b32"] * code.startswith(b"mixer_decode(")
                assert [each.strip() for each in access.findall(before)] == own, (module, code[:30])
    assert checked > 50


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_lone_block_leaves_cache_to_the_kernels_that_overlap_it(device):
    driver = pytest.importorskip("cuda.bindings.driver")
    preferred = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    with closing(open_backend(device)) as backend:
        if backend._driver._capability < OVERLAP_CAPABILITY:
            pytest.skip("this card overlaps no kernels")
        score(load(backend, TINY, expert_cache=2_000_000), [5, 6], 1)
        carveouts = {
            name: driver.cuFuncGetAttribute(preferred, kernel)[1]
            for (_, name), (kernel, _) in backend._kernels.items()
        }
    assert carveouts["cache_assign"] == LONE_BLOCK_CARVEOUT
    assert carveouts["experts_up_decode"] == driver.CUshared_carveout.CU_SHAREDMEM_CARVEOUT_DEFAULT
