"""Seeded operands on a back end, and the ways to feed them to an op."""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from hipfire_cli.backends.abi import FORMATS, GROUP, TABLE_FORMATS, round_up
from hipfire_cli.backends.memory import HostMatrix
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.weights.tensor import TYPES, Tensor
from tests.support.blocks import dequantize, random_weights

EPS = 1e-6
TYPES_BY_NAME = {name: TYPES[type_id] for type_id, name in FORMATS.items()}
TABLE_TYPES_BY_NAME = TYPES_BY_NAME | {name: TYPES[type_id] for type_id, name in TABLE_FORMATS.items()}


def whole_blocks(type_name, width):
    return round_up(width, TABLE_TYPES_BY_NAME[type_name].block_weights)


def assert_close(got, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    got, expected = (np.asarray(x, np.float64).reshape(len(expected), -1) for x in (got, expected))
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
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

    def run(self, record, prefill=False):
        """`record(plan)` returns a buffer or several, which come back as arrays."""
        plan = Plan(self.workspace, prefill=prefill)
        results = record(plan)
        plan.compile()()
        if isinstance(results, tuple):
            return tuple(map(self.backend.download, results))
        return self.backend.download(results)

    def check_rows(self, record, expected, tolerance):
        """`record(plan, rows)` computes a slice of the rows. Decode rows must not depend on their company."""
        assert_close(self.run(lambda plan: record(plan, slice(None)), prefill=True), expected, tolerance)
        eight = self.run(lambda plan: record(plan, slice(8)))
        assert_close(eight, expected[:8], tolerance)
        for rows in slice(2, 5), slice(7, 8):
            assert self.run(lambda plan, rows=rows: record(plan, rows)).tobytes() == eight[rows].tobytes()

    def check_sequence(self, start, inputs, expected, tolerance, prefilled):
        """Prefill, then decode: once row by row, and once in windows whose rejected rows held other values.

        `start()` makes a fresh state and returns `record(plan, cursor, position, *rows of inputs)`.
        """
        remaining = len(expected) - prefilled
        windows = [(8, 8), (4, 1), (3, 0), (8, 2), (2, remaining - 11)]
        plain = self._feed(start(), inputs, prefilled, [(1, 1)] * remaining)
        assert_close(plain, expected, tolerance)
        assert self._feed(start(), inputs, prefilled, windows).tobytes() == plain.tobytes()

    def _feed(self, record, inputs, prefilled, windows):
        first_chunk = prefilled - 3
        passes = [(first_chunk, first_chunk), (3, 3), *windows]
        outputs, position, replay = [], 0, 0
        for index, (tried, kept) in enumerate(passes):
            prefill = index < 2
            rows = [
                np.concatenate([x[position : position + kept], self.normal(tried - kept, *x.shape[1:])])
                for x in inputs
            ]
            operands = self.upload([position, replay, 0], np.int32), position, *map(self.upload, rows)
            outputs.append(self.run(lambda plan, operands=operands: record(plan, *operands), prefill)[:kept])
            position, replay = position + kept, 0 if prefill else kept
        return np.concatenate(outputs)
