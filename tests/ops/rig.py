"""Seeded operands on a back end, and the ways to feed them to an op."""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, FORMATS, GROUP, NARROW_ROWS, TABLE_FORMATS, round_up
from hipfire_cli.backends.memory import HostMatrix
from hipfire_cli.ops.plan import SPAN, Plan, Workspace
from hipfire_cli.ops.state import ALIGNMENT, StateLayout
from hipfire_cli.weights.tensor import TYPES, Tensor
from tests.support.blocks import dequantize, random_weights

EPS = 1e-6
TYPES_BY_NAME = {name: TYPES[type_id] for type_id, name in FORMATS.items()}
TABLE_TYPES_BY_NAME = TYPES_BY_NAME | {name: TYPES[type_id] for type_id, name in TABLE_FORMATS.items()}


def whole_blocks(type_name, width):
    return round_up(width, TABLE_TYPES_BY_NAME[type_name].block_weights)


def row_errors(got, expected):
    got, expected = (np.asarray(x, np.float64).reshape(len(expected), -1) for x in (got, expected))
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_close(got, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    errors = row_errors(got, expected)
    assert errors.max() <= tolerance, f"row {errors.argmax()} is off by {errors.max():.2g}"


class Rig:
    def __init__(self, backend):
        self.backend = backend
        self.workspace = Workspace(backend)
        self.random = np.random.default_rng(7)
        # Of one matrix product: the CPU rounds its inputs to 8 bits, and a GPU its weights to halves.
        self.tolerance = 0.012 if backend.kind == "cpu" else 0.001

    def normal(self, *shape, mean=0.0, deviation=1.0):
        return self.random.normal(mean, deviation, shape).astype(np.float32)

    def norm(self, width):
        return self.normal(width, mean=1, deviation=0.2)

    def halves(self, rows, width):
        return self.normal(rows, width).astype(np.float16).astype(np.float32)

    def upload(self, array, dtype=np.float32):
        return self.backend.upload(np.ascontiguousarray(array, dtype))

    def activations(self, x):
        return self.upload(np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))), np.float16)

    def stored(self, type_name, *shape):
        """Random weights in a file's form, and their values."""
        type_ = TABLE_TYPES_BY_NAME[type_name]
        data = random_weights(self.random, type_, shape, shape[-1] ** -0.5)
        return data, dequantize(data, type_).astype(np.float64)

    def matrix(self, type_name, *shape, upload=None):
        data, values = self.stored(type_name, *shape)
        return self._place(type_name, shape, data, upload), values

    def matrix_of(self, type_name, values):
        data = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[type_name])
        return self._place(type_name, values.shape, data.view(np.uint8))

    def _place(self, type_name, shape, data, upload=None):
        tensor = Tensor("weights", TYPES_BY_NAME[type_name], shape, Path(), 0, data)
        return (upload or self.backend.upload_matrix)(replace(HostMatrix.of(tensor), source=None))

    def plan(self, rows, prefill=False, spans=None, context=0):
        """`spans` are a Span's fields for each sequence of the pass."""
        spans = spans or [{"rows": rows}]
        table, first = np.zeros(rows, SPAN), 0
        for fields in spans:
            for name, value in (fields | {"first_row": first}).items():
                table[name][first : first + fields["rows"]] = getattr(value, "address", value)
            first += fields["rows"]
        table = self.backend.upload(table[:1] if prefill else table)
        return Plan(self.workspace, rows, table, context=context, prefill=prefill)

    def run(self, record, rows=1, prefill=False, spans=None, context=0):
        """`record(plan)` returns a buffer or several, which come back as arrays.

        A prefill is recorded for `rows`, and runs as many of them as its span has.
        """
        plan = self.plan(rows, prefill, spans, context)
        results = record(plan)
        plan.compile()(spans[0]["rows"] if prefill and spans else rows)
        if isinstance(results, tuple):
            return tuple(map(self.backend.download, results))
        return self.backend.download(results)

    def check_rows(self, record, expected, tolerance):
        """`record(plan, rows)` computes a slice of the rows. Decode rows must not depend on their company."""

        def run(rows, **how):
            return self.run(lambda plan: record(plan, rows), len(expected[rows]), **how)

        # A prefill plan serves fewer tokens than it was recorded for.
        tokens = len(expected) - 1
        assert_close(run(slice(None), prefill=True, spans=[{"rows": tokens}])[:-1], expected[:-1], tolerance)
        wide = run(slice(DECODE_ROWS))
        assert_close(wide, expected[:DECODE_ROWS], tolerance)
        for rows in slice(len(wide) - NARROW_ROWS, len(wide)), slice(2, 5), slice(7, 8):
            assert run(rows).tobytes() == wide[rows].tobytes()

    def check_sequence(self, start, inputs, expected, tolerance, prefilled, narrow=False):
        """Prefill, then decode: once row by row, and once in windows whose rejected rows held other values.

        Some windows are shared with sequences at other positions, which must get their own bits too.
        `start(layout)` declares the state, and returns `record(plan, positions, *rows of inputs)`.
        Each sequence's prefill is cut in other places, which must change no bit.
        With `narrow`, a GPU's prefill takes halves.
        """
        layout = StateLayout()
        record, context = start(layout), len(expected) + DECODE_ROWS
        plain, drafted, behind, last = (Fed(self, layout, record, inputs, context, narrow) for _ in range(4))
        for fed, first in (plain, prefilled - 3), (drafted, prefilled), (behind, 1), (last, prefilled // 2):
            for tokens in filter(None, (first, prefilled - first)):
                fed.prefill(tokens)
        while plain.position < len(expected):
            plain.decode((plain, 1, 1))
        assert_close(np.concatenate(plain.outputs), expected, tolerance)
        drafted.decode((drafted, DECODE_ROWS, DECODE_ROWS))
        drafted.decode((behind, 3, 2), (drafted, 4, 1))
        drafted.decode((drafted, 3, 0))
        drafted.decode((drafted, 7, 2), (last, 3, 3), (behind, 6, 5))
        drafted.decode((drafted, 2, 2))
        assert drafted.position == len(expected)
        for fed in drafted, behind, last:
            assert b"".join(map(bytes, plain.outputs)).startswith(b"".join(map(bytes, fed.outputs)))


class Fed:
    """One sequence's memory, and the outputs of its accepted rows."""

    def __init__(self, rig, layout, record, inputs, context, narrow):
        self.rig, self.record, self.inputs, self.context, self.narrow = rig, record, inputs, context, narrow
        self.position, self.replay, self.outputs = 0, 0, []
        capacity = round_up(context, ALIGNMENT)
        sizes = {"state": layout.state_bytes, "cache": layout.position_bytes * capacity}
        self.memory = {name: rig.backend.allocate((size,), np.uint8) for name, size in sizes.items()}
        self.memory["capacity"] = capacity

    def prefill(self, tokens):
        self._run([(self, tokens, tokens)], spare_rows=2)
        self.replay = 0

    def decode(self, *windows):
        """Each is a sequence, the rows that it tries, and how many of them it keeps."""
        self._run(windows)

    def _run(self, windows, spare_rows=0):
        rig, spans, positions, rows = self.rig, [], [], [[] for _ in self.inputs]
        for fed, tried, kept in windows:
            spans.append(fed.memory | {"rows": tried, "position": fed.position, "replay": fed.replay})
            positions += range(fed.position, fed.position + tried + spare_rows)
            for parts, x in zip(rows, self.inputs, strict=True):
                parts += x[fed.position :][:kept], rig.normal(tried + spare_rows - kept, *x.shape[1:])
        narrow = self.narrow and spare_rows and rig.backend.is_gpu
        dtype = np.float16 if narrow else np.float32
        operands = np.array(positions), *(rig.upload(np.concatenate(parts), dtype) for parts in rows)
        y = rig.run(
            lambda plan: self.record(plan, *operands), len(positions), spare_rows > 0, spans, self.context
        )
        for fed, tried, kept in windows:
            fed.outputs.append(y[:kept])
            fed.position, fed.replay, y = fed.position + kept, kept, y[tried:]
