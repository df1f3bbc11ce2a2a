"""Report each AMD kernel's registers, LDS, scratch and occupancy, from the compiler's listings."""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

KERNELS = Path(__file__).resolve().parents[1] / "hipfire_cli" / "_kernels"
KERNEL_INFO = re.compile(r"\.amdhsa_kernel (\w+)\n.*?; Kernel info:\n((?:;[^\n]*\n)+)", re.DOTALL)
COMPILER_NAMES = ("NumVgprs", "TotalNumSgprs", "LDSByteSize", "ScratchSize", "codeLenInByte", "Occupancy")
HEADERS = ("VGPRs", "SGPRs", "LDS", "scratch", "code", "waves/SIMD")


@dataclass(frozen=True)
class Usage:
    """Occupancy is the compiler's figure: the waves, of 16, that fit on a SIMD at the largest block size."""

    module: str
    kernel: str
    vgprs: int
    sgprs: int
    lds_bytes: int
    scratch_bytes: int
    code_bytes: int
    occupancy: int


def usages(target: str) -> Iterator[Usage]:
    for listing in sorted((KERNELS / target).glob("*.s")):
        for kernel, comments in KERNEL_INFO.findall(listing.read_text()):
            figures = dict(re.findall(r"; (\w+) ?[:=] (\d+)", comments))
            yield Usage(listing.stem, kernel, *(int(figures[name]) for name in COMPILER_NAMES))


def table(target: str, rows: list[Usage]) -> Table:
    columns = (Column(header, justify="right") for header in HEADERS)
    shown = Table(
        Column("module", no_wrap=True),
        Column("kernel", no_wrap=True),
        *columns,
        title=target,
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
    )
    for row in rows:
        shown.add_row(*map(str, astuple(row)), style="red" if row.scratch_bytes else None)
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["gfx1151", "gfx1201"])
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    options = parser.parse_args()
    report = {target: list(usages(target)) for target in options.targets}
    if missing := " ".join(target for target, rows in report.items() if not rows):
        parser.error(f"no listings; run `python scripts/build_kernels.py {missing}`")
    if options.json:
        print(json.dumps(report, default=asdict))
    else:
        Console(width=110).print(*(table(target, rows) for target, rows in report.items()))


if __name__ == "__main__":
    main()
