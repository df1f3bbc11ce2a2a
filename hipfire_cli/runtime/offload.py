"""The prefill of the CPU's layers, with their matrix products done by a card.

A chunk's products take the CPU far longer than their weights take to cross the bus. The card does even
a short chunk's, since the two round differently.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, TILE, round_up
from hipfire_cli.backends.base import Backend, Program, Step
from hipfire_cli.backends.memory import HostMatrix, Matrix
from hipfire_cli.ops.linear import linear, swiglu
from hipfire_cli.ops.movement import copy
from hipfire_cli.ops.plan import ARENA_ALIGNMENT, SPAN, Plan, Workspace


def _weights(step: Step) -> list[Matrix]:
    """The matrices of a step that the card takes over."""
    operands = step.arguments.operands
    if step.op == "linear":
        return list(operands["weights"].operands["part"])
    return [operands["gate"], operands["up"]] if step.op == "swiglu" else []


def _product_bytes(step: Step) -> int:
    """The bytes of a step's weights, inputs and outputs in an arena."""
    if not (weights := _weights(step)):
        return 0
    rows = [step.arguments.operands[name] for name in "xy"]
    sizes = [round_up(each.outputs, TILE) * each.row_bytes for each in weights]
    sizes += [each[:1].nbytes * round_up(len(each), DECODE_ROWS) for each in rows]
    return sum(round_up(size, ARENA_ALIGNMENT) for size in sizes)


class Offload:
    """The card keeps a tiled copy of each matrix in pinned memory, and fetches it for each chunk.

    The CPU keeps the caches and all other ops. Its scratch must be pinned by the card too.
    """

    def __init__(self, cpu: Backend, card: Backend) -> None:
        self._cpu, self.card = cpu, card
        self._span, self._host_span = card.allocate_shared((1,), SPAN)
        self._workspace = Workspace(card)
        self._pinned: dict[int, Matrix] = {}  # by the id of the CPU's

    def reserve(self, steps: Sequence[Step]) -> None:
        """Makes room on the card for the largest of these steps' products."""
        nbytes = max(map(_product_bytes, steps), default=0)
        if nbytes > len(self._workspace.arena or ()):
            self._workspace = Workspace(self.card, arena=self.card.allocate((nbytes,), np.uint8))

    def compile(self, steps: Sequence[Step], *, graph: bool) -> Program:
        turns = [
            (backend, backend.compile([step for _, step in own], graph=False))
            for backend, own in groupby(self.placed(steps), itemgetter(0))
        ]

        def run(tokens: int = 1) -> None:
            self._host_span["rows"] = tokens
            for backend, program in turns:
                program(tokens)
                backend.wait()

        return run

    def placed(self, steps: Sequence[Step]) -> Iterator[tuple[Backend, Step]]:
        """What runs in place of the CPU's `steps`, and where."""
        products = [[self._pin(matrix) for matrix in _weights(step)] for step in steps]
        for step, weights in zip(steps, products, strict=True):
            if not weights:
                yield self._cpu, step
                continue
            yield from ((self.card, each) for each in self._record(step, weights))
            if "into" in step.arguments.operands:
                yield self._cpu, step._replace(op="linear_add")

    def _record(self, step: Step, weights: list[Matrix]) -> list[Step]:
        x, y = step.arguments.operands["x"], step.arguments.operands["y"]
        plan = Plan(self._workspace, len(x), self._span, prefill=True)
        fetched, inputs = [], plan.activations(*x.shape)
        for matrix in weights:
            fetched.append(replace(matrix, data=plan.buffer(matrix.data.shape, np.uint8)))
            copy(plan, matrix.data, fetched[-1].data)
        copy(plan, x, inputs, by_row=True)
        if step.op == "linear":
            outputs = linear(plan, fetched, inputs, scale=step.arguments.scale)
        else:
            outputs = swiglu(plan, fetched[0], fetched[1], inputs, gelu=bool(step.arguments.gelu))
        copy(plan, outputs, y, by_row=True)
        return plan.steps

    def _pin(self, matrix: Matrix) -> Matrix:
        if id(matrix) not in self._pinned:
            memory = (ctypes.c_uint8 * matrix.nbytes).from_address(matrix.data.address)
            rows = np.ctypeslib.as_array(memory).reshape(1, matrix.outputs, -1)
            stored = HostMatrix(matrix.type, matrix.outputs, matrix.inputs, rows, None)
            self._pinned[id(matrix)] = self.card.pin_matrix(stored)
        return self._pinned[id(matrix)]
