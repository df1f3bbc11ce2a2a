"""The emulator itself, on short listings whose results follow from the instruction set guides."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from tests.emulator.code_object import Kernel
from tests.emulator.errors import Fault, Unsupported
from tests.emulator.memory import GlobalMemory
from tests.emulator.program import Program
from tests.emulator.scheduler import launch
from tests.emulator.streams import Event, Stream
from tests.emulator.waves import POISON
from tests.support.systems import unless_windows

pytestmark = unless_windows("cannot run the emulator")

LANE = np.arange(32)
LDS_BYTES = 256
KERNEL = Kernel("probe", {}, LDS_BYTES, 0, 8, resources1=0xAF0007, resources2=0x84, properties=0x408)


def run(body, data=(), *, results=(1,), threads=32, target="gfx1151", kernel=KERNEL, blocks=1, **options):
    """v0 is the thread, v1 onwards are the rows of `data`, and s[2:3] is their address. Returns `results`."""
    words = np.zeros((max(len(data), len(results)), threads), np.uint32)
    for row, values in zip(words, data, strict=False):
        row[:] = np.asarray(values).astype(np.uint32)
    memory = GlobalMemory()
    held = memory.place(words.tobytes())
    lines = [
        "s_load_b64 s[2:3], s[0:1], 0x0",
        "v_lshlrev_b32_e32 v63, 2, v0",
        *(f"global_load_b32 v{i + 1}, v63, s[2:3] offset:{4 * threads * i}" for i in range(len(data))),
        *body.split("; "),
        "s_mov_b32 exec_lo, -1",
        *(f"global_store_b32 v63, v{v}, s[2:3] offset:{4 * threads * i}" for i, v in enumerate(results)),
        "s_endpgm",
    ]
    program = Program(kernel, target, "\nprobe:\n" + "\n".join(lines) + "\n.amdhsa_kernel probe\n")
    launch(program, (blocks, 1, 1), (threads, 1, 1), struct.pack("<Q", held.address), memory, **options)
    return held.bytes.view(np.uint32).reshape(-1, threads)[: len(results)].squeeze()


@pytest.mark.parametrize(
    ("body", "data", "expected"),
    [
        ("v_perm_b32 v1, v1, v2, 0x4030700", [0x88776655, 0x44332211], 0x55448811),
        ("v_perm_b32 v1, v1, v2, 0xd0c0b08", [0x88776655, 0x44332211], 0xFF00FF00),
        ("v_bfe_i32 v1, v1, 4, 4", [0xA0], -6),
        ("v_sub_nc_u32_e64 v1, v1, v2 clamp", [3, 5], 0),
        ("v_cvt_i32_f32_e32 v1, 0x7f800000", [], 0x7FFFFFFF),
        ("v_exp_f32_e32 v1, 0xc3020000", [], 0),  # 2^-130 is flushed
        ("v_max_f32_e32 v1, 0x7fc00000, v1", [0x3F800000], 0x3F800000),
        ("v_cvt_f16_f32_e32 v1.h, 1.0", [0x1234], 0x3C001234),
        ("v_pk_add_f16 v1, v1, 1.0 op_sel_hi:[1,0] neg_hi:[1,0]", [0x42003C00], 0xC0004000),
        ("v_fma_mix_f32 v1, v1, 2.0, -v1 op_sel:[1,0,0] op_sel_hi:[1,0,1]", [0x42003C00], 0x40A00000),
        ("v_dot4_i32_iu8 v1, v1, v2, 1 neg_lo:[1,0,0]", [0x02FF, 0x03FF], -248),
        ("v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1; v_sub_nc_u32 v1, v1, v2", [1, 8], 7),
        ("s_add_u32 s4, -1, 1; s_addc_u32 s4, 5, 0; v_mov_b32 v1, s4", [], 6),
        ("s_mov_b32 exec_lo, 6; v_cmp_le_u32 s4, 0, v0; s_mov_b32 exec_lo, -1; v_mov_b32 v1, s4", [], 6),
        ("v_cmpx_gt_u32 3, v0; v_mov_b32 v1, 9", [1], np.where(LANE < 3, 9, 1)),
        ("v_mov_b32_dpp v1, v0 row_xmask:5 row_mask:0xf bank_mask:0xf bound_ctrl:1", [], LANE ^ 5),
        (
            "v_mov_b32_dpp v1, v0 row_shr:1 row_mask:0xf bank_mask:0xf",
            [99],
            np.where(LANE % 16, LANE - 1, 99),
        ),
        ("v_mov_b32_dpp v1, v0 quad_perm:[1,0,3,2] row_mask:0x1", [99], np.where(LANE < 16, LANE ^ 1, 99)),
        ("v_cmpx_gt_u32 1, v0; v_mov_b32_dpp v1, v0 row_xmask:1 bound_ctrl:1", [9], np.where(LANE, 9, 0)),
        ("v_permlanex16_b32 v1, v0, 0x76543210, 0xfedcba98", [], LANE ^ 16),
        ("v_cmpx_lt_u32 6, v0; v_readfirstlane_b32 s4, v0; s_mov_b32 exec_lo, -1; v_mov_b32 v1, s4", [], 7),
        ("ds_bpermute_b32 v1, v63, v0 offset:4", [], (LANE + 1) % 32),
        ("v_mov_b32 v2, 0; ds_store_b32 v2, v2; ds_add_u32 v2, v0; ds_load_b32 v1, v2", [], LANE.sum()),
        ("v_mov_b32 v1, v9", [], POISON),
        ("v_mov_b32 v1, s9", [], POISON),
        ("ds_load_b32 v1, v63", [], 0xFFFFFFFF),
    ],
)
def test_instructions(body, data, expected):
    np.testing.assert_array_equal(run(body, data), np.asarray(expected).astype(np.uint32))


ONE, MINUS_ONE, MINUS_ZERO = 0x3F800000, 0xBF800000, 0x80000000
SIGNALLING, QUIETED = 0x7F800001, 0x7FC00001


@pytest.mark.parametrize(
    ("target", "body", "data", "expected"),
    [
        ("gfx1151", "v_max_f32 v1, v1, v2", [ONE, SIGNALLING], QUIETED),
        ("gfx1151", "v_min_f32 v1, v1, v2", [SIGNALLING, ONE], QUIETED),
        ("gfx1151", "v_max_f32 v1, v1, v2", [0x7FC00002, SIGNALLING], QUIETED),
        ("gfx1151", "v_max3_f32 v1, v1, 2.0, 1.0", [SIGNALLING], ONE),
        ("gfx1151", "s_max_f32 s4, 0x7f800001, 1.0; v_mov_b32 v1, s4", [], QUIETED),
        ("gfx1151", "v_pk_min_f16 v1, v1, v2", [0x7C017E00, 0x3C003C00], 0x7E013C00),
        ("gfx1201", "v_max_num_f32 v1, v1, v2", [ONE, SIGNALLING], ONE),
        ("gfx1201", "v_max_num_f32 v1, v1, v1", [SIGNALLING], QUIETED),
        ("gfx1201", "s_min_num_f32 s4, 0x7f800001, 1.0; v_mov_b32 v1, s4", [], ONE),
        ("gfx1201", "v_pk_min_num_f16 v1, v1, v2", [0x7C017C01, 0x7E003C00], 0x7E013C00),
        ("gfx1151", "v_med3_f32 v1, v1, 0, v2", [MINUS_ZERO, MINUS_ONE], 0),
        ("gfx1151", "v_med3_f32 v1, v1, 1.0, 2.0", [QUIETED], ONE),
        ("gfx1151", "v_med3_i32 v1, v1, 1, 8", [LANE - 9], (LANE - 9).clip(1, 8)),
        ("gfx1151", "v_cvt_f32_f16 v1, v1.l", [0x7C01], 0x7FC02000),
        ("gfx1151", "v_cvt_f16_f32 v1.l, v2", [0, 0x7F802000], 0x7E01),
        ("gfx1151", "v_mul_f32_e64 v1, 1.0, v1 clamp", [MINUS_ZERO], 0),
        ("gfx1151", "v_mul_f16_e64 v1.l, 1.0, v1.l clamp", [0x8000], 0),
        ("gfx1151", "v_mul_f32_e64 v1, 1.0, v1 clamp", [QUIETED], 0),
        # (1 + 2^-12)^2 lies midway between two singles, so that even 2^-100 decides the rounding.
        ("gfx1151", "v_fma_f32 v1, v1, v1, v2", [0x3F800800, 0x0D800000], 0x3F801001),
        ("gfx1151", "v_fma_f32 v1, v1, v1, -v2", [0x3F800800, 0x0D800000], 0x3F801000),
        ("gfx1151", "v_fma_f32 v1, v1, v1, 0", [0x3F800800], 0x3F801000),
        ("gfx1151", "v_fma_mix_f32 v1, v1, 1.0, 0 op_sel:[1,0,0]", [ONE], ONE),
    ],
)
def test_nans_zeros_and_ties(target, body, data, expected):
    np.testing.assert_array_equal(run(body, data, target=target), expected)


@pytest.mark.parametrize(("axes", "expected"), [(0b001, POISON), (0b011, 0), (0b101, 0)])
def test_rdna4_gives_the_block_s_y_and_z_only_on_request(axes, expected):
    kernel = replace(KERNEL, resources2=axes << 7 | 4)
    np.testing.assert_array_equal(run("v_mov_b32 v1, ttmp7", target="gfx1201", kernel=kernel), expected)


@pytest.mark.parametrize("bit", [21, 23, 26], ids=["DX10_CLAMP", "IEEE_MODE", "FP16_OVFL"])
def test_another_float_mode_is_refused(bit):
    with pytest.raises(Unsupported, match="float mode"):
        run("s_nop 0", kernel=replace(KERNEL, resources1=KERNEL.resources1 ^ 1 << bit))


def test_waves_that_branch_apart_keep_their_own_counts():
    loop = (
        "v_mov_b32 v1, 0; v_readfirstlane_b32 s4, v0; .LOOP:; v_add_nc_u32 v1, 1, v1; s_sub_i32 s4, s4, 32; "
        "s_cmp_ge_i32 s4, 0; s_cbranch_scc1 .LOOP"
    )
    np.testing.assert_array_equal(run(loop, threads=128), np.arange(128) // 32 + 1)


def matrices():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 16)).astype(np.float16)
    return a, b, a.astype(np.float32) @ b.astype(np.float32)


def as_registers(lanes):
    return list(np.ascontiguousarray(lanes).view(np.uint32).T)


def test_rdna3_holds_a_whole_row_in_each_lane_twice_and_interleaves_the_result():
    a, b, d = matrices()
    data = as_registers(a[LANE % 16]) + as_registers(b.T[LANE % 16])
    body = "v_wmma_f32_16x16x16_f16 v[20:27], v[1:8], v[9:16], 0"
    found = run(body, data, results=range(20, 28)).view(np.float32)
    np.testing.assert_array_equal(found.reshape(16, 16), d)

    data[3][20] ^= 1
    with pytest.raises(Fault, match="lanes 16 to 31"):
        run(body, data)


def test_rdna4_splits_a_row_between_two_lanes_and_the_result_into_halves():
    a, b, d = matrices()
    inner = np.array([[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]])[LANE // 16]
    data = as_registers(a[LANE[:, None] % 16, inner]) + as_registers(b[inner, LANE[:, None] % 16])
    body = "v_wmma_f32_16x16x16_f16 v[20:27], v[1:4], v[5:8], 1.0"
    found = run(body, data, results=range(20, 28), target="gfx1201").view(np.float32)
    np.testing.assert_array_equal(np.concatenate([found[:, :16], found[:, 16:]]), d + 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("v_cubeid_f32 v1, v0, v0, v0", "unknown instruction: v_cubeid_f32"),
        ("v_add_f32_e64 v1, v0, v0 mul:2", "unknown modifier mul"),
        ("v_mul_lo_u32 v1, v0, v0 clamp", "unknown modifier clamp"),
        ("global_load_b32 v1, v63, s[2:3] lds", "unknown modifier lds"),
        ("v_mov_b32 v1, src_shared_base", "unknown operand"),
        ("s_add_u32 null, -1, 1", "null destination"),
        ("v_pk_add_u16 v1, v0, -1", "upper half of the constant"),
        ("v_dot2acc_f32_f16 v1, 1, v0", "inline constant"),
        ("v_mov_b32_dpp v1, v0 row_shr:1 fi:1", "outside the row"),
        ("s_sendmsg sendmsg(MSG_INTERRUPT)", "unknown instruction"),
        ("v_wmma_f32_16x16x16_f16 v[8:15], v[0:3], v[4:7], 0", "not 8 whole v registers"),
    ],
)
def test_what_is_not_modelled_is_refused(body, message):
    with pytest.raises(Unsupported, match=message):
        run(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("global_load_b32 v1, v63, s[2:3] offset:1", "read of 4 bytes .* offset 125 of an allocation of 128"),
        ("global_store_b32 v63, v0, s[2:3] offset:-4", "out-of-bounds write"),
        ("global_load_b32 v1, v9, s[2:3]", "out-of-bounds read"),
        ("s_load_b32 s4, s[0:1], 0x10", "out-of-bounds read"),
        ("s_load_b32 s4, s[2:3], 0x2", "misaligned"),
        ("s_load_b32 s4, s[2:3], 0x2 offset:0x2", "misaligned"),
        ("ds_load_b32 v1, v63 offset:132", "in 256 bytes of LDS"),
    ],
)
def test_a_bad_address_is_a_fault_that_names_its_instruction(body, message):
    with pytest.raises(Fault, match=message) as fault:
        run(body)
    assert body in str(fault.value)


def test_a_lane_that_is_off_may_hold_any_address():
    found = run("v_cmpx_gt_u32 31, v0; global_load_b32 v1, v63, s[2:3] offset:4", [LANE])
    np.testing.assert_array_equal(found, np.minimum(LANE + 1, 31))


SWAP = "ds_store_b32 v63, v0; {}; v_xor_b32 v2, 0x80, v63; ds_load_b32 v1, v2"
SWAPPED = np.arange(64) ^ 32


@pytest.mark.parametrize("schedule", ["together", "forward", "backward"])
def test_a_barrier_orders_waves_under_any_schedule(schedule):
    np.testing.assert_array_equal(run(SWAP.format("s_barrier"), threads=64, schedule=schedule), SWAPPED)


@pytest.mark.parametrize(("schedule", "early"), [("forward", slice(0, 32)), ("backward", slice(32, 64))])
def test_without_it_a_wave_that_runs_ahead_reads_poison(schedule, early):
    expected = SWAPPED.copy()
    expected[early] = 0xFFFFFFFF
    found = run(SWAP.format("s_nop 0"), threads=64, schedule=schedule, finds_races=False)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "body",
    [
        SWAP.format("s_nop 0"),
        "v_xor_b32 v2, 0x80, v63; ds_load_b32 v1, v2; ds_store_b32 v63, v0",
        "v_mov_b32 v2, 0; ds_store_b16 v2, v0",
        "v_mov_b32 v2, 0; ds_add_u32 v2, v0; ds_load_b32 v1, v2",
    ],
)
def test_a_race_is_found_even_in_step(body):
    with pytest.raises(Fault, match="race at LDS"):
        run(body, threads=64)


@pytest.mark.parametrize(("target", "returning"), [("gfx1151", "glc"), ("gfx1201", "th:TH_ATOMIC_RETURN")])
def test_a_global_add_takes_its_lanes_in_turn_and_can_return_the_value_before(target, returning):
    def added(add):
        body = f"v_mov_b32 v2, 0; v_mov_b32 v3, 1; v_cmpx_gt_u32 20, v0; {add}; s_mov_b32 exec_lo, -1"
        return run(f"{body}; global_load_b32 v4, v2, s[2:3]", [100, 0], results=(1, 4), target=target)

    before, total = added(f"global_atomic_add_u32 v1, v2, v3, s[2:3] {returning}")
    np.testing.assert_array_equal(before, np.where(LANE < 20, 100 + LANE, 100))
    np.testing.assert_array_equal(total, 120)
    np.testing.assert_array_equal(added("global_atomic_add_u32 v2, v3, s[2:3]"), [[100] * 32, [120] * 32])


@pytest.mark.parametrize(("offset", "message"), [(2, "misaligned atomic"), (128, "out-of-bounds")])
def test_a_global_add_at_a_bad_address_is_a_fault(offset, message):
    with pytest.raises(Fault, match=message):
        run(f"v_mov_b32 v2, {offset}; global_atomic_add_u32 v2, v0, s[2:3]")


# Waits until the first word is not zero, and leaves it in v1.
POLL = (
    ".POLL:; s_sleep 1; global_load_b32 v1, v2, s[2:3]; v_readfirstlane_b32 s4, v1; s_cmp_eq_u32 s4, 0; "
    "s_cbranch_scc1 .POLL"
)


@pytest.mark.parametrize("schedule", ["together", "forward", "backward"])
def test_a_sleeping_wave_lets_another_block_run_and_holds_its_own_at_the_barrier(schedule):
    """Block 1 posts a word after two barriers. Block 0's first wave polls, and hands it on through LDS."""
    body = (
        "v_mov_b32 v2, 0; s_cmp_eq_u32 s6, 1; s_cbranch_scc1 .POST; "
        f"v_readfirstlane_b32 s4, v0; s_cmp_eq_u32 s4, 0; s_cbranch_scc0 .MEET; {POLL}; ds_store_b32 v2, v1; "
        ".MEET:; s_barrier; ds_load_b32 v1, v2; s_branch .DONE; "
        ".POST:; s_barrier; s_barrier; v_mov_b32 v1, 7; global_store_b32 v2, v1, s[2:3]; s_endpgm; .DONE:"
    )
    # The block's index arrives after the kernel's own scalars, here in s6.
    kernel = replace(KERNEL, resources2=1 << 7 | 6 << 1)
    np.testing.assert_array_equal(run(body, [0], threads=64, blocks=2, kernel=kernel, schedule=schedule), 7)


def test_a_wait_for_what_nobody_posts_is_a_fault(monkeypatch):
    monkeypatch.setattr("tests.emulator.scheduler.MAX_STEPS", 1000)
    with pytest.raises(Fault, match="still looping"):
        run(f"v_mov_b32 v2, 0; {POLL}")


def test_a_stream_that_waits_for_an_event_runs_the_other_only_up_to_that_record():
    main, aside, event, done = Stream(), Stream(), Event(), []
    main.submit(event.waiter())  # An event that was never recorded holds nothing up.
    aside.submit(lambda: done.append("copy"))
    event.record(aside)
    main.submit(lambda: done.append("early kernel"))
    main.submit(event.waiter())
    main.submit(lambda: done.append("kernel"))
    aside.submit(lambda: done.append("later copy"))
    event.record(aside)
    main.drain()
    assert done == ["early kernel", "copy", "kernel"] and event.outstanding == 1
