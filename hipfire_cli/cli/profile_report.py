"""A profile's passes as tables."""

import sys

from hipfire_cli.cli.bench_report import table_of
from hipfire_cli.cli.terminal import console
from hipfire_cli.measure.profile import PassProfile, Profile
from hipfire_cli.text.terminal import neutralise


def print_profile(profile: Profile) -> None:
    screen = console(sys.stdout)
    screen.print(neutralise(f"{profile.model} on {profile.device}, on random tokens"), style="bold")
    for one in profile.passes:
        total_ms, total_bytes = sum(op.ms for op in one.ops), sum(op.bytes for op in one.ops)
        table = table_of(["op"], ("calls", "launches", "ms", "share", "weights MB", "GB/s"), [])
        rows = [
            (op.op, op.calls, op.launches, op.ms, op.bytes) for op in sorted(one.ops, key=lambda op: -op.ms)
        ]
        rows.append(
            (
                "all",
                sum(op.calls for op in one.ops),
                sum(op.launches for op in one.ops),
                total_ms,
                total_bytes,
            )
        )
        for name, calls, launches, ms, nbytes in rows:
            traffic = (f"{nbytes / 1e6:.1f}", f"{nbytes / ms / 1e6:.1f}") if nbytes else ()
            table.add_row(name, str(calls), str(launches), f"{ms:.3f}", f"{ms / total_ms:.0%}", *traffic)
        screen.print(_heading(one), table)


def _heading(one: PassProfile) -> str:
    experts = f", {one.distinct_experts:.1f} distinct experts a layer" if one.distinct_experts else ""
    kind = "Prefill" if one.prefill else "Decode"
    return f"{kind} of {one.rows} row{'s' * (one.rows > 1)} at depth {one.depth}{experts}"
