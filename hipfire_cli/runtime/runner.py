"""Runs forward passes of one network, over rows of any of its sequences."""

import math
import weakref
from collections import abc
from contextlib import ExitStack
from enum import Enum, auto
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS, TAP_SLOTS
from hipfire_cli.backends.base import Backend, Step
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.network import Network
from hipfire_cli.ops.movement import copy, tap
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.select import MAX_PENALTY_WINDOW, select_best
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.runtime.feed import Span, Tapped
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.stage import Share, Stage, StagePass
from hipfire_cli.sampling import Candidates, best_first, host_candidates, mask_words


class Output(Enum):
    """How far a pass goes."""

    STATE = auto()  # only the sequences' own memory
    HIDDEN = auto()  # the output matrix's input
    LOGITS = auto()
    CANDIDATES = auto()
    MASKED_CANDIDATES = auto()  # the host writes the masks while the layers run
    LAST_CANDIDATES = auto()  # of the last row alone, without penalties


_LOGITS_BYTES = 64 << 20  # that fit the memory plan's headroom
_WANTED_ROWS = {Output.STATE: None, Output.LAST_CANDIDATES: slice(-1, None)}


class RecordedPass(NamedTuple):
    earlier: list[StagePass]
    last: StagePass
    result: Buffer | None  # its hidden states or its logits


class PreparedPass(NamedTuple):
    start: abc.Callable[[], None]
    token_rows: Buffer  # which an earlier kernel may still overwrite
    result: Buffer  # its hidden states, or else the logits of its candidates


class Runner:
    """A decode pass tries up to DECODE_ROWS rows, each with the bits that it would have alone, and leaves
    committing them to each sequence. A prefill reads up to `chunk_rows` tokens of one sequence, faster and
    with other rounding, and commits them. Every pass waits for the device.

    Each of the `shares` runs its layers in turn. `backend` is the last, with the taps and the output.
    """

    def __init__(self, shares: abc.Sequence[Share], network: Network, context: int) -> None:
        self.backends = [share.workspace.backend for share in shares]
        self.backend, self.network, self.context = self.backends[-1], network, context
        self.layout = StateLayout.joined([share.layout for share in shares])
        self.vocabulary = network.output.outputs
        self.chunk_rows = min(network.most_chunk_rows, *(share.chunk_rows for share in shares))
        # Enough to keep the devices busy, and few enough that other requests do not wait long.
        self.overlapped_chunks = 2 * len(shares) if len(shares) > 1 else 1
        self.logit_rows = min(max(_LOGITS_BYTES // (4 * self.vocabulary), 2 * DECODE_ROWS), self.chunk_rows)
        self.last_tap = len(network.layers)  # the residual after the last layer
        self.prepass = True  # the device applies the penalties and picks the candidates
        self.expert_tallies: dict[Backend, Buffer] = {}  # of the devices that have an expert cache
        self.meanwhile: abc.Callable[[], None] = lambda: None  # called once each pass has been started

        self._longest_chunk = min(self.chunk_rows, context)
        self._stages = [
            Stage(share, network, index, context, self._longest_chunk)
            for index, share in enumerate(shares, -len(shares))
        ]
        for stage, following in pairwise(self._stages):
            stage.next = following
        self._residual = self._stages[-1].residual
        # Kernels write each row's best straight into host memory.
        best = DECODE_ROWS, min(network.candidates, self.vocabulary)
        self._best_ids, self._host_ids = self.backend.allocate_shared(best, np.int32)
        self._best_logits, self._host_logits = self.backend.allocate_shared(best, np.float32)
        self._running: abc.Sequence[Span] = ()
        self._passes: dict[tuple[int, Output, bool, int], RecordedPass] = {}
        self._tapped_chunks: dict[int, Buffer] = {}  # by layer, in the order of each sequence's taps
        self._latest_prefill: object = None  # its sequence has this too, until it is rewound or restored

    def new_sequence(self, capacity: int | None = None) -> Sequence:
        capacity = min(capacity or self.context, self.context)
        devices, reads_taps = (
            [(stage.backend, stage.layout) for stage in self._stages],
            bool(self.network.taps),
        )
        return self._provide_taps(
            Sequence(devices, self.layout, capacity, context=self.context, reads_taps=reads_taps)
        )

    def follower_of(self, leader: Sequence) -> Sequence:
        """This network's own sequence for a conversation of another network's."""
        if self not in leader.followers:
            leader.followers[self] = self.new_sequence(leader.capacity)
        return leader.followers[self]

    def prefill(self, span: Span) -> None:
        self._prefill(span, Output.STATE)

    def prefill_overlapped(self, span: Span, after_chunk: abc.Callable[[], None]) -> None:
        """As a `prefill` of each chunk and a call after it, with the devices on different chunks at once."""
        sequence, rows = span.sequence, self._longest_chunk
        self._before_prefill(span, len(span.ids), Output.STATE)
        recorded, start = self._recorded(rows, Output.STATE, prefill=True), sequence.position
        parts, firsts = [*recorded.earlier, recorded.last], range(0, len(span.ids), rows)
        self._provide_taps(sequence).begin_pass(len(span.ids))
        for turn in range(len(firsts) + len(parts) - 1):
            self._latest_prefill = None
            busy = [(part, first) for at, part in enumerate(parts) if (first := (turn - at) * rows) in firsts]
            # Cards start first, as the CPU returns only when it is done.
            for part, first in sorted(busy, key=lambda each: each[0].stage.backend.kind == "cpu"):
                ids = span.ids[first : first + rows]
                part.feed.write(
                    [Span(sequence, ids, ahead=start + first - sequence.position)], penalize=False
                )
                part.run(len(ids))
            self.meanwhile()
            for part, first in reversed(busy):
                part.stage.hand_over(min(rows, len(span.ids) - first))
            part, first = busy[-1]
            if part is recorded.last:
                sequence.end_pass(span.ids[first : first + rows], prefill=True, more=first < firsts[-1])
                self._note_prefill(sequence, start + first)
                after_chunk()

    def prefill_logits(self, span: Span) -> NDArray[np.float32]:
        """More than `logit_rows` tokens take a whole chunk's logits, for which there may be no room."""
        logits = self._prefill(span, Output.LOGITS).result
        assert logits is not None
        return self.backend.download(logits[: len(span.ids)])

    def prefill_states(self, span: Span, layers: abc.Sequence[int]) -> NDArray[np.float32]:
        """For each token: these exposed layers' taps, each the mean of its streams, then its hidden state."""
        hidden, rows = self._prefill(span, Output.HIDDEN).result, len(span.ids)
        assert hidden is not None
        states = np.empty((rows, len(layers) + 1, self.network.width), np.float32)
        for index, layer in enumerate(layers):
            streams = self.backend.download(self._tapped_chunks[layer][:rows])
            states[:, index] = streams.mean(1) if self.network.streams > 1 else streams[:, 0]
        states[:, -1] = self.backend.download(hidden[:rows])
        return states

    def absorb(self, span: Span) -> None:
        """Commits a drafter's rows, if there are any, by the kind of pass that made their taps."""
        if len(span.ids) > DECODE_ROWS or (span.ids and span.source and span.source.prefilled):
            self.prefill(span)
        elif span.ids:
            self.store(span)
            span.sequence.commit(len(span.ids))

    def store(self, *spans: Span) -> None:
        """A decode pass with no result."""
        self._decode(spans, Output.STATE)

    def logits(self, *spans: Span) -> NDArray[np.float32]:
        """The rows of all spans, in order, without penalties."""
        logits = self._decode(spans, Output.LOGITS).result
        assert logits is not None
        return self.backend.download(logits)

    def candidates(self, *spans: Span) -> list[abc.Iterable[Candidates]]:
        """For each span, each row's best logits after penalties. The prepass and the host agree exactly."""
        found: list[abc.Iterable[Candidates]] = []
        too_long = any(span.penalties.window > MAX_PENALTY_WINDOW and span.penalties.active for span in spans)
        steerings = [span.steering for span in spans if span.steering]
        if too_long or not self.prepass or any(steering.needs_host for steering in steerings):
            logits = self.logits(*spans)
            for span in spans:
                own = logits[: len(span.ids)]
                found.append(host_candidates(own, span.ids, span.penalties, span.history, span.steering))
                logits = logits[len(span.ids) :]
        else:
            masked = any(steering.masks for steering in steerings)
            count = self._decode(
                spans, Output.MASKED_CANDIDATES if masked else Output.CANDIDATES
            ).last.plan.rows
            rows = best_first(self._host_ids[:count], self._host_logits[:count])
            for span in spans:
                found.append(rows[: len(span.ids)])
                rows = rows[len(span.ids) :]
        return found

    def last_candidates(self, span: Span, step: int = 0) -> Candidates:
        self._decode([span], Output.LAST_CANDIDATES, step)
        return best_first(self._host_ids[:1], self._host_logits[:1])[0]

    def prepare(self, span: Span, output: Output, step: int = 0) -> PreparedPass:
        """A decode pass for the caller to start and wait for. Each `step` has its own input memory."""
        recorded = self._recorded(
            self._checked_rows([span], DECODE_ROWS, output), output, prefill=False, step=step
        )
        self._provide_taps(span.sequence)
        recorded.last.feed.write([span], penalize=False)
        start = partial(self._start, recorded, [span])
        return PreparedPass(start, recorded.last.feed.token_rows, recorded.result or self._best_logits)

    def expose(self, layers: abc.Iterable[int]) -> None:
        """From now on, passes keep the residual that enters each of these layers, for `tapped`."""
        new = sorted(set(layers) - self._tapped_chunks.keys())
        if not new:
            return
        if new[0] < 0 or new[-1] > self.last_tap:
            raise ValueError(f"taps must be from 0 to {self.last_tap}, not {new}")
        rows, *shape = self._residual.shape
        copied = [layer for layer in new if layer != self.last_tap]  # no later layer overwrites that one
        if copied:
            chunks = self.backend.allocate((len(copied) * rows, *shape), np.float32)
            self._tapped_chunks |= {layer: chunks[at * rows :][:rows] for at, layer in enumerate(copied)}
        if self.last_tap in new:
            self._tapped_chunks[self.last_tap] = self._residual
        self._passes, self._latest_prefill = {}, None

    def tapped(self, sequence: Sequence, layer: int, start: int) -> Tapped:
        """An exposed layer's residual, from position `start` to the sequence's own.

        A sequence keeps its last few. All of a prefill's are there only until this runner's next pass.
        """
        prefill, first = sequence.derived.get(self, (None, 0))
        if prefill and prefill is self._latest_prefill and start >= first:
            return Tapped(self._tapped_chunks[layer], start - first, -1)
        if start < self._provide_taps(sequence).tapped_from:
            raise ValueError(f"position {start} is before the first that is tapped, {sequence.tapped_from}")
        assert sequence.taps
        slot = list(self._tapped_chunks).index(layer) * TAP_SLOTS
        return Tapped(sequence.taps[slot : slot + TAP_SLOTS], start, TAP_SLOTS - 1)

    def record_prefill(self) -> None:
        """Now, so that no request waits for the recording or finds no memory for its scratch."""
        if self.chunk_rows:
            self._recorded(self._longest_chunk, Output.STATE, prefill=True)

    def expert_lookups(self) -> tuple[int, int]:
        """How many experts decode has looked for in the card's cache so far, and how many were not there."""
        tallies = [backend.download(tally).tolist() for backend, tally in self.expert_tallies.items()]
        return sum(chosen for chosen, _ in tallies), sum(missed for _, missed in tallies)

    def wait(self) -> None:
        """For every device, even if one has failed."""
        with ExitStack() as waits:
            for backend in self.backends:
                waits.callback(backend.wait)

    def warm_up(self, rows: int, output: Output | None = None, *, steps: int = 1) -> None:
        """Runs each pass of up to `rows` rows, and a chain's `steps`, so that no timing has a first use."""
        output = output or (Output.CANDIDATES if self.prepass else Output.LOGITS)
        shapes = [(count, 0) for count in range(1, min(rows, self.context) + 1)] + [
            (1, step) for step in range(1, steps)
        ]
        if missing := [
            (count, step) for count, step in shapes if (count, output, False, step) not in self._passes
        ]:
            sequence = self.new_sequence(rows)
            source = self._blank_taps() if self.network.taps else None
            for count, step in missing:
                recorded = self._recorded(count, output, prefill=False, step=step)
                self._run(recorded, [Span(sequence, [0] * count, source=source)], penalize=False)

    def _blank_taps(self) -> Tapped:
        width = max(math.prod(self.network.tap_shape), self.network.embedding.width)
        return Tapped(
            self.backend.allocate((len(self.network.taps), width), np.float32, zeroed=True)[:1], 0, 0
        )

    def steps(self, span: Span, *, prefill: bool) -> list[tuple[Backend, Step]]:
        """Runs a pass and returns its ops, so that they can be timed. That spoils the sequence's state."""
        recorded = self._prefill(span, Output.STATE) if prefill else self._decode([span], Output.CANDIDATES)
        return [step for part in (*recorded.earlier, recorded.last) for step in part.steps]

    def _decode(self, spans: abc.Sequence[Span], output: Output, step: int = 0) -> RecordedPass:
        recorded = self._recorded(
            self._checked_rows(spans, DECODE_ROWS, output), output, prefill=False, step=step
        )
        return self._run(recorded, spans, penalize=output in (Output.CANDIDATES, Output.MASKED_CANDIDATES))

    def _prefill(self, span: Span, output: Output) -> RecordedPass:
        self._before_prefill(span, self.chunk_rows, output)
        start, rows = span.sequence.position, self._longest_chunk
        if output is Output.LOGITS and len(span.ids) <= self.logit_rows:
            rows = min(rows, self.logit_rows)
        recorded = self._run(self._recorded(rows, output, prefill=True), [span], penalize=False)
        self._note_prefill(span.sequence, start)
        return recorded

    def _before_prefill(self, span: Span, most: int, output: Output) -> None:
        self._checked_rows([span], most, output)
        if span.sequence.replay:  # only decode replays rows, which keeps their bits however they were grouped
            self._decode([Span(span.sequence, span.ids[:1])], Output.CANDIDATES)

    def _note_prefill(self, sequence: Sequence, start: int) -> None:
        self._latest_prefill = object()
        sequence.derived[self] = self._latest_prefill, start

    def _recorded(self, rows: int, output: Output, *, prefill: bool, step: int = 0) -> RecordedPass:
        if (key := (rows, output, prefill, step)) not in self._passes:
            self._passes[key] = self._record(*key)
        return self._passes[key]

    def _checked_rows(self, spans: abc.Sequence[Span], most: int, output: Output) -> int:
        """The kernels trust these bounds."""
        rows = sum(len(span.ids) for span in spans)
        if not 1 <= rows <= most or not all(span.ids for span in spans):
            raise ValueError(f"a pass takes 1 to {most} tokens, and some from each span, not {rows}")
        if len({span.sequence for span in spans}) < len(spans):
            raise ValueError("a sequence can have only one span in a pass")
        reads_taps = bool(self.network.taps) and output is not Output.HIDDEN  # a drafter's block reads none
        for sequence, ids, _, source, ahead, *_ in spans:
            if sequence.layout is not self.layout or reads_taps != (source is not None):
                raise ValueError("this span was made for another network")
            if (end := sequence.position + ahead + len(ids)) > sequence.capacity:
                raise ValueError(f"{end} tokens do not fit a context of {sequence.capacity}")
            if ahead and sequence.layout.recurrent:
                raise ValueError("a recurrent state cannot run ahead of its committed rows")
            if min(ids) < 0 or max(ids) >= self.network.embedding.rows:
                raise ValueError(f"token ids must be from 0 to {self.network.embedding.rows - 1}")
        return rows

    def _run(self, recorded: RecordedPass, spans: abc.Sequence[Span], *, penalize: bool) -> RecordedPass:
        for span in spans:
            self._provide_taps(span.sequence)
        for part in recorded.earlier:
            part.feed.write(spans, penalize=False)
        recorded.last.feed.write(spans, penalize=penalize)
        self._start(recorded, spans)
        self.meanwhile()
        self.backend.wait()
        return recorded

    def _start(self, recorded: RecordedPass, spans: abc.Sequence[Span]) -> None:
        self._latest_prefill = None
        for span in spans:
            span.sequence.begin_pass(span.ahead + len(span.ids))
        rows = sum(len(span.ids) for span in spans)
        for part in recorded.earlier:
            part.run(rows)
            part.stage.hand_over(rows)
        self._running = spans
        try:
            recorded.last.run(rows)
        finally:
            self._running = ()
        for span in spans:
            span.sequence.end_pass([] if span.ahead else span.ids, prefill=recorded.last.plan.prefill)

    def _provide_taps(self, sequence: Sequence) -> Sequence:
        slots = len(self._tapped_chunks) * TAP_SLOTS
        if len(sequence.taps or ()) != slots:
            sequence.tapped_from = sequence.position
            sequence.taps = self.backend.allocate((slots, *self._residual.shape[1:]), np.float32, zeroed=True)
        return sequence

    @cached_property
    def _masks(self) -> tuple[Buffer, NDArray[np.uint32]]:
        return self.backend.allocate_shared((DECODE_ROWS, mask_words(self.vocabulary)), np.uint32)

    def _write_masks(self, rows: int) -> None:
        rest, on_threads = self._masks[1][:rows], False
        rest.fill(np.iinfo(np.uint32).max)
        with ExitStack() as writers:
            for span in self._running:
                if span.steering and span.steering.masks:
                    on_threads |= writers.enter_context(span.steering.masks(rest[: len(span.ids)]))
                rest = rest[len(span.ids) :]
            if on_threads:
                self.meanwhile()
                # CUDA's wait spins. A thread that sleeps on the writers is slower to start the next pass.
                self.backend.wait()

    def _record_masks(self, plan: Plan) -> Buffer:
        masks, runner = self._masks[0], weakref.proxy(self)  # or its plans would keep it and its memory alive
        plan.meanwhile(partial(Runner._write_masks, runner, plan.rows))
        fetched = plan.scratch(plan.rows, masks.shape[1:], np.uint32)
        copy(plan, masks[: plan.rows], fetched)  # or each word would cross the bus by itself
        return fetched

    def _record(self, rows: int, output: Output, prefill: bool, step: int) -> RecordedPass:
        *before, stage = self._stages
        network, result = self.network, None
        earlier = [each.record(rows, self._tapped_chunks, prefill=prefill) for each in before]
        feed, plan, inputs, residual = stage.begin(rows, prefill=prefill, step=step)

        def record_tap(layer: int) -> None:
            if layer in self._tapped_chunks:
                chunk = self._tapped_chunks[layer] if prefill and layer != self.last_tap else None
                values = stage.pinned(layer)[:rows] if layer < stage.layers.start else residual.values
                tap(plan, values, list(self._tapped_chunks).index(layer), chunk)

        for layer in range(stage.layers.start):
            record_tap(layer)
        wanted = _WANTED_ROWS.get(output, slice(None))
        network.record(plan, inputs, residual, record_tap, wanted)
        if wanted:
            x = network.record_final(plan, residual[wanted])
            if output in (Output.HIDDEN, Output.LOGITS):
                result = network.record_logits(plan, x) if output is Output.LOGITS else x
            elif output is Output.MASKED_CANDIDATES:
                logits = network.record_logits(plan, x)
                select_best(
                    plan,
                    logits,
                    inputs.history,
                    self._best_ids,
                    self._best_logits,
                    masks=self._record_masks(plan),
                )
            else:
                network.record_candidates(plan, inputs, x, self._best_ids, self._best_logits)
        record_tap(self.last_tap)
        return RecordedPass(earlier, StagePass(stage, feed, plan, plan.compile(wait=False)), result)
