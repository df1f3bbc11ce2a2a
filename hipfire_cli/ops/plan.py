"""A plan: the ops of one forward pass, recorded once for a shape and then replayed."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hipfire_cli.backends.abi import DECODE_ROWS, GROUP, STRUCTS, Arguments, divide_up, pack, round_up
from hipfire_cli.backends.base import Backend, Compiler, GridAxis, Interlude, Launch, PerToken, Program, Step
from hipfire_cli.backends.memory import Buffer, Shape
from hipfire_cli.kernel_files import CONSTANTS

SPAN = np.dtype(STRUCTS["Span"])
ARENA_ALIGNMENT = 256
_COUNTS = 2 * CONSTANTS["COUNT_SPACING"]  # words, for one launch
_COUNTED_LAUNCHES = 256  # that share an allocation


class ScratchKind(NamedTuple):
    """Buffers of one kind can stand in for each other. The last axis has `padding` zeros after it."""

    shape: Shape
    dtype: np.dtype[Any]
    padding: int
    cleared: bool = False  # whoever takes it leaves it all zeros
    written: tuple[int, ...] = ()  # the widths that its parts' writers fill, if they leave other gaps


class Workspace:
    """The scratch of plans that run one at a time: a pool of buffers by kind.

    A GPU's prefill first stacks its buffers in an `arena`, so it takes only what is in use at once.
    """

    def __init__(
        self, backend: Backend, pinned_by: Backend | None = None, arena: Buffer | None = None
    ) -> None:
        """A CPU's scratch may be `pinned_by` a card, which can then reach it too."""
        self.backend, self._pinned_by, self.arena = backend, pinned_by, arena
        self._buffers: dict[tuple[ScratchKind, int], Buffer] = {}

    def buffer(self, kind: ScratchKind, index: int) -> Buffer:
        if (kind, index) not in self._buffers:
            shape = *kind.shape[:-1], kind.shape[-1] + kind.padding
            # A matrix multiplies the gaps between its inputs by zero, so halves must start finite.
            zeroed = kind.cleared or kind.padding > 0 or kind.dtype == np.float16
            self._buffers[kind, index] = (
                self._pinned_by.allocate_shared(shape, kind.dtype)[0]
                if self._pinned_by
                else self.backend.allocate(shape, kind.dtype, zeroed=zeroed)
            )
        return self._buffers[kind, index]


class Plan:
    """A decode plan has exactly `rows` rows, of any sequences, each computed as it would be alone.

    A prefill plan takes any number of tokens up to `rows`, of one sequence, and uses kernels for many rows.
    It is recorded as if it had all `rows`.
    `spans` is the table in device memory that says whose rows they are, in sequences of up to `context`.
    """

    def __init__(
        self,
        workspace: Workspace,
        rows: int = 1,
        spans: Buffer | None = None,
        *,
        context: int = 0,
        prefill: bool = False,
    ) -> None:
        self.workspace, self.rows, self.spans = workspace, rows, spans
        self.context, self.prefill = context, prefill
        self.steps: list[Step] = []
        self.arena_bytes = self.largest_bytes = 0  # the most in use at once, and in one buffer
        self._in_use: Counter[ScratchKind] = Counter()
        self._stacked = self._counted = 0
        self._pauses: list[int] = []
        self._host_work: dict[int, Callable[[], None]] = {}
        self._skipped: dict[
            int, tuple[int, Step]
        ] = {}  # by the address of the output that they leave unwritten

    def buffer(self, shape: Shape, dtype: DTypeLike = np.float32, *, pad_to: int = 1) -> Buffer:
        """Scratch that nothing else gets until the enclosing `scope` ends."""
        return self._take(ScratchKind(shape, np.dtype(dtype), -shape[-1] % pad_to))

    def _take(self, kind: ScratchKind) -> Buffer:
        padded = *kind.shape[:-1], kind.shape[-1] + kind.padding
        nbytes, arena = (
            round_up(math.prod(padded) * kind.dtype.itemsize, ARENA_ALIGNMENT),
            self.workspace.arena,
        )
        if arena and self._stacked + nbytes <= len(arena):
            buffer = arena.view(self._stacked, padded, kind.dtype)
            self._stacked += nbytes
            self.arena_bytes = max(self.arena_bytes, self._stacked)
            self.largest_bytes = max(self.largest_bytes, nbytes)
            return buffer
        self._in_use[kind] += 1
        return self.workspace.buffer(kind, self._in_use[kind])

    def zeros(self, shape: Shape, index: int = 0) -> Buffer:
        """Words by which a launch's blocks tell each other things. It must leave them as zeros."""
        return self.workspace.buffer(ScratchKind(shape, np.dtype(np.uint32), 0, cleared=True), index)

    def counts(self) -> Buffer:
        """`zeros` for one launch alone, which may use them before the launch ahead of it has ended."""
        index, at = divmod(self._counted, _COUNTED_LAUNCHES)
        self._counted += 1
        return self.zeros((_COUNTED_LAUNCHES, _COUNTS), index)[at : at + 1]

    @property
    def gpu_prefill(self) -> bool:
        """Whether it is a GPU's prefill, whose ops hand each other halves and write their own padding."""
        return self.prefill and self.workspace.backend.is_gpu

    def scratch(self, rows: int, shape: Shape, dtype: DTypeLike = np.float32, *, pad_to: int = 1) -> Buffer:
        """A `buffer` of [rows, *shape], which plans of other row counts use too."""
        return self.buffer((round_up(rows, DECODE_ROWS), *shape), dtype, pad_to=pad_to)[:rows]

    def activations(self, rows: int, width: int) -> Buffer:
        """Scratch that a matrix can take as its input."""
        return self.scratch(rows, (width,), np.float16, pad_to=GROUP)

    def slot_activations(self, rows: int, slots: int, widths: tuple[int, ...]) -> Buffer:
        """`activations` with equal slots in each row, of which an op fills only these `widths`.

        No other op gets it, since a NaN left in a gap would spoil every later pass.
        """
        shape = round_up(rows, DECODE_ROWS), slots * round_up(max(widths), GROUP)
        return self._take(ScratchKind(shape, np.dtype(np.float16), 0, written=widths))[:rows]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Returns to the pool, at its end, the scratch that is taken inside it."""
        before = self._in_use.copy(), self._stacked
        yield
        self._in_use, self._stacked = before
        self._skipped.clear()

    def count(self, rows: int) -> Arguments:
        """The RowCount of an op that is recorded with this many rows."""
        if not self.prefill:
            return pack("RowCount", fixed=rows)
        assert self.spans and rows % self.rows == 0
        tokens = self.spans.view(STRUCTS["Span"].rows.offset, (), np.dtype(np.int32))
        return pack("RowCount", tokens=tokens, per_token=rows // self.rows)

    def blocks(self, items: int, per_block: int = 1) -> GridAxis:
        """A grid's axis over `items`, of which each of the plan's rows has an equal share."""
        return PerToken(items // self.rows, per_block) if self.prefill else divide_up(items, per_block)

    def table(self) -> Arguments:
        return pack("RowTable", spans=self.spans, rows=self.count(self.rows))

    def add(self, op: str, arguments: Arguments, *launches: Launch | Interlude) -> None:
        x, folded = getattr(arguments, "x", None), getattr(arguments, "norm", None)
        if x in self._skipped and not getattr(folded, "weighted", None):
            index, self.steps[index] = self._skipped.pop(x)
        self.steps.append(Step(op, arguments, launches))

    def skip_last(self, output: Buffer) -> None:
        """A GPU leaves out the last op, unless a later one in this scope turns out to read its `output`."""
        self._skipped[output.address] = len(self.steps) - 1, self.steps[-1]
        self.steps[-1] = self.steps[-1]._replace(launches=())

    def meanwhile(self, work: Callable[[], None]) -> None:
        """The host does this while the ops so far run, and the later ones start after it."""
        self._host_work[len(self.steps)] = work

    def pause(self) -> None:
        """Marks where `compile_parts` ends a part."""
        self._pauses.append(len(self.steps))

    def compile(self, *, graph: bool = True, wait: bool = True) -> Program:
        """A call that runs the plan and may `wait` for it. A prefill's grids vary, so it is no graph."""
        backend = self.workspace.backend
        backend.compiled += 1
        return self._compile(range(len(self.steps)), backend, graph and not self.prefill, wait)

    def compile_parts(self, by: Compiler | None = None) -> list[Program]:
        """Calls that start a prefill's parts, in order. Other plans may run between them."""
        backend = self.workspace.backend
        backend.compiled += 1
        ends = pairwise(sorted({0, *self._pauses, len(self.steps)}))
        return [self._compile(range(*each), by or backend, graph=False, wait=False) for each in ends]

    def _compile(self, steps: range, by: Compiler, graph: bool, wait: bool) -> Program:
        host_work = {at: work for at, work in self._host_work.items() if at in steps}
        last = self.workspace.backend.wait if wait else lambda: None
        parts, start = [], steps.start
        for end, work in [*host_work.items(), (steps.stop, last)]:
            parts.append((by.compile(self.steps[start:end], graph=graph), work))
            start = end

        def run(tokens: int = self.rows) -> None:
            for program, work in parts:
                program(tokens)
                work()

        return run
