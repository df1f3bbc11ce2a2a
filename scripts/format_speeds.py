"""Time one matrix product in each weight format: 1 row, 4 rows and a prefill."""

import argparse
import statistics
import time
from contextlib import closing

import numpy as np

from hipfire_cli.backends.abi import FORMATS
from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.devices import open_backend
from hipfire_cli.backends.memory import HostMatrix, Matrix
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.plan import SPAN, Plan, Workspace
from hipfire_cli.weights.tensor import TYPES, TensorType

OUTPUTS, INPUTS = 16384, 2560
COPIES = 8  # so that no cache holds the weights
REPEATS = 5


def random_matrices(backend: Backend, type_: TensorType) -> list[Matrix]:
    rows = np.random.default_rng(0).integers(0, 256, (1, OUTPUTS, type_.row_bytes(INPUTS)), np.uint8)
    rows[..., 1::2] = rows[..., 1::2] & 0xBF | 0x20  # any half or float in it is then an ordinary number
    return [
        backend.upload_matrix(HostMatrix(type_, OUTPUTS, INPUTS, rows.copy(), None)) for _ in range(COPIES)
    ]


def seconds_each(workspace: Workspace, matrices: list[Matrix], rows: int, *, prefill: bool) -> float:
    backend, span = workspace.backend, np.zeros(1, SPAN)
    span["rows"] = rows
    plan = Plan(workspace, rows, backend.upload(span), prefill=prefill)
    x = backend.upload(np.random.default_rng(1).normal(size=(rows, INPUTS)).astype(np.float16))
    for matrix in matrices[:1] if prefill else 3 * matrices:
        with plan.scope():
            linear(plan, [matrix], x)
    start, times = backend.compile(plan.steps, graph=True), []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        start(rows)
        backend.wait()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) / len(plan.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    with closing(open_backend(parser.parse_args().device)) as backend:
        workspace, chunk = Workspace(backend), backend.chunk_rows // 4
        print(f"{backend.name}, {OUTPUTS} x {INPUTS}\n")
        print(f"| Type | 1 row, µs | GB/s | 4 rows, µs | {chunk} rows, µs |\n|---|--:|--:|--:|--:|")
        for type_id, name in FORMATS.items():
            matrices = random_matrices(backend, TYPES[type_id])
            one, four, many = (
                seconds_each(workspace, matrices, rows, prefill=rows == chunk) for rows in (1, 4, chunk)
            )
            rate = matrices[0].nbytes / one / 1e9
            print(
                f"| {name} | {one * 1e6:.1f} | {rate:.0f} | {four * 1e6:.1f} | {many * 1e6:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
