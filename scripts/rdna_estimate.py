"""Estimate Flash-Next's speed on RDNA cards from its instructions, bytes and launches. It is no measurement.

--check fails if a hot kernel's cycles rose by 5% or it lost occupancy since --record.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from kernel_report import KERNELS
from rdna_counts import CHIPS, CHUNK, EXPERTS, PROJECTED, USED, WIDTH, Chip, Figures, Sampler, prefill_name
from token_work import CACHED_SHARE, TokenWork, token_work

RECORD = Path(__file__).with_suffix(".json")
ALLOWED_RISE = 1.05
# Of the rated bandwidth, in the best decode that others report on Strix Halo. Assumed of arithmetic too.
ATTAINED = 0.71
LAUNCH_S = 3.9e-6  # as reported for a graph's node on gfx1100
BUS_BYTES_S, MISSED_SHARE = 40e9, 0.1  # assumed, for a card that caches experts
DECODE_COLUMNS = {"share": ("Share", ".0%")}
PREFILL_COLUMNS = {
    "cycles": ("Cycles a token", ","),
    "rows": ("Rows a block", "d"),
    "per_wmma": ("Vector instructions a WMMA", ".1f"),
    "mean_per_wmma": ("With an expert's mean rows", ".1f"),
}


def prefill_cycles(work: TokenWork, found: dict[str, Figures]) -> float:
    """For one token. The kernels that are left out do little but move activations."""
    cases = [
        ("experts_up_prefill", "Q4_K", CHUNK),
        ("experts_down_prefill", "Q5_1", CHUNK),
        ("mixer_down_prefill", "Q8_0", CHUNK),
        ("mixer_up_prefill", "Q8_0", CHUNK),
        ("deltanet_scan_128", "F32", 0),
        ("attend_sparse_256", "F16", 0),
    ]
    per_weight = found[prefill_name("linear_prefill", "Q8_0", CHUNK)]["cycles"] / (PROJECTED * WIDTH)
    others = sum(work.prefill_launches[case[0]] * found[prefill_name(*case)]["cycles"] for case in cases)
    return per_weight * work.plain_weights + others


def decode_speed(chip: Chip, work: TokenWork, token_bytes: float) -> str:
    launches = work.cached_launches if chip.discrete else work.decode_launches
    parts = {"weights": token_bytes / (ATTAINED * chip.gb_s * 1e9), "launches": launches * LAUNCH_S}
    if chip.discrete:
        parts["misses"] = MISSED_SHARE * work.expert_bytes * USED / EXPERTS / BUS_BYTES_S
    return f"decode of {token_bytes / 1e9:.2f} GB a token: {speed(parts)}"


def prefill_speed(chip: Chip, work: TokenWork, cycles: float) -> str:
    """No two parts are taken to overlap, but the experts that a card lacks cross the bus meanwhile."""
    bandwidth = ATTAINED * chip.gb_s * 1e9
    parts = {
        "arithmetic": cycles / (ATTAINED * chip.simds * chip.ghz * 1e9),
        "activations": work.activation_bytes / bandwidth,
        "weights": (work.dense_bytes + work.expert_bytes) / CHUNK / bandwidth,
        "launches": work.prefill_launches.total() * LAUNCH_S / CHUNK,
    }
    if chip.discrete:
        sending = (1 - CACHED_SHARE) * work.expert_bytes / CHUNK / BUS_BYTES_S
        parts["waits for the bus"] = max(sending - sum(parts.values()), 0)
    return f"prefill of {CHUNK:,} tokens: {speed(parts)}"


def speed(seconds: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {1000 * each:.3g}" for name, each in seconds.items())
    return f"{1 / sum(seconds.values()):,.0f} tok/s (ms a token: {parts})"


def print_table(title: str, found: dict[str, Figures], columns: dict[str, tuple[str, str]]) -> None:
    columns = columns | {"vgprs": ("VGPRs", "d"), "occupancy": ("Waves a SIMD", "d")}
    print(
        f"| {title} | {' | '.join(header for header, _ in columns.values())} |\n|---|{'--:|' * len(columns)}"
    )
    for case, figures in found.items():
        cells = (format(figures[key], form) if key in figures else "" for key, (_, form) in columns.items())
        print(f"| {case} | {' | '.join(cells)} |")
    print()


def regressions(before: dict[str, Figures], now: dict[str, Figures]) -> Iterator[str]:
    for case, figures in now.items():
        if case not in before:
            yield f"{case} has no record"
        elif figures["cycles"] >= ALLOWED_RISE * before[case]["cycles"]:
            yield f"{case} takes {figures['cycles']} cycles, up from {before[case]['cycles']}"
        elif figures["occupancy"] < before[case]["occupancy"]:
            yield f"{case} has {figures['occupancy']} waves a SIMD, down from {before[case]['occupancy']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(CHIPS), help=" or ".join(CHIPS))
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--record", action="store_true", help=f"write {RECORD.name}")
    parser.add_argument(
        "--token-gb", type=float, nargs="+", default=[], help="weights that a token of another file reads"
    )
    options, problems = parser.parse_args(), []
    if not all(target in CHIPS and (KERNELS / target).exists() for target in options.targets):
        parser.error(f"use {' or '.join(CHIPS)}, after `make kernels TARGETS=usual`")
    recorded, work = json.loads(RECORD.read_text()), token_work()
    print(
        f"A decode token has {work.decode_launches} launches, or {work.cached_launches} with an expert "
        f"cache. A prompt's chunk has {work.prefill_launches.total()}.\n"
        f"A prompt's token moves {work.activation_bytes / 1e6:.1f} MB of activations, "
        f"{work.float_bytes / 1e6:.1f} of them float32.\n"
    )
    for target in options.targets:
        sampler, chip = Sampler(target), CHIPS[target]
        decode, prefill = dict(sampler.decode()), dict(sampler.prefill())
        print_table(f"{target}, decode", decode, DECODE_COLUMNS)
        print_table(f"{target}, prefill", prefill, PREFILL_COLUMNS)
        for token_bytes in [1e9 * each for each in options.token_gb] or [work.decode_bytes]:
            print(f"Estimate for {chip.name}, {decode_speed(chip, work, token_bytes)}")
        print(f"Estimate for {chip.name}, {prefill_speed(chip, work, prefill_cycles(work, prefill))}\n")
        found = decode | prefill
        problems += [f"{target}: {problem}" for problem in regressions(recorded.get(target, {}), found)]
        recorded[target] = found
    if options.record:
        RECORD.write_text(re.sub(r"\n {3}|\n {2}(?=})", "", json.dumps(recorded, indent=1)) + "\n")
    elif options.check and problems:
        sys.exit("\n".join([*problems, "If that is the price of a change, run this with --record."]))


if __name__ == "__main__":
    main()
