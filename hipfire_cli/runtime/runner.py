"""Runs forward passes of one network, over rows of any of its sequences."""

import math
import weakref
from collections import abc
from contextlib import ExitStack
from enum import Enum, auto
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS, TAP_SLOTS
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.network import Network
from hipfire_cli.ops.disk_tier import DiskTier
from hipfire_cli.ops.expert_cache import Lookups
from hipfire_cli.ops.movement import copy, tap
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.select import MAX_PENALTY_WINDOW, select_best
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.runtime.chunking import drop_read_pictures, encode_pictures, up_to_a_picture, within_watchdog
from hipfire_cli.runtime.feed import Span, Tapped
from hipfire_cli.runtime.lanes import ChunkRows, Lane, Lanes, chained, run_paced
from hipfire_cli.runtime.picture_encoder import PictureEncoder
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.stage import Share, StagePass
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
    taps: dict[int, Buffer]  # of a prefill: every row of each exposed layer

    @property
    def passes(self) -> list[StagePass]:
        return [*self.earlier, self.last]


class PreparedPass(NamedTuple):
    start: abc.Callable[[], None]
    token_rows: Buffer  # which an earlier kernel may still overwrite
    result: Buffer  # its hidden states, or else the logits of its candidates


class Runner:
    """Runs one network's passes, and records the plan of each the first time.

    A decode pass tries up to DECODE_ROWS rows, each with the bits that it would have alone, and leaves
    committing them to each sequence. A prefill reads up to `chunk_rows` tokens of one sequence, faster and
    with other rounding, and commits them. A token's bits there do not depend on how its prompt was cut.

    Each of the `shares` runs its layers in turn. `backend` is the last, with the taps and the output.
    """

    def __init__(
        self, shares: abc.Sequence[Share], network: Network, context: int, chunks: ChunkRows
    ) -> None:
        self.backends = [share.backend for share in shares]
        self.backend, self.network, self.context = self.backends[-1], network, context
        self.layout = StateLayout.joined([share.layout for share in shares])
        self.vocabulary = network.output.outputs
        self.lanes = Lanes(shares, network, context, chunks)
        self.chunk_rows, self.expert_caches = self.lanes.longest.rows, self.lanes.caches
        self.disk_tiers = [cache for cache in self.expert_caches if isinstance(cache, DiskTier)]
        self.result_rows = self.lanes.usual_rows  # the most in a prefill that returns logits or states
        # Enough to keep the devices busy, and few enough that a cancelled request does not lose much.
        self.overlapped_chunks = 2 * len(shares) if len(shares) > 1 else 1
        self.logit_rows = min(max(_LOGITS_BYTES // (4 * self.vocabulary), 2 * DECODE_ROWS), self.result_rows)
        self.last_tap = len(network.layers)  # the residual after the last layer
        self.prepass = True  # the device applies the penalties and picks the candidates
        self.encoder: PictureEncoder | None = None

        self._devices = [(share.backend, share.layout) for share in shares]
        self._stages = chained(shares, (share.workspace for share in shares), network, context)
        # Kernels write each row's best straight into host memory.
        best = DECODE_ROWS, min(network.candidates, self.vocabulary)
        self._best_ids, self._host_ids = self.backend.allocate_shared(best, np.int32)
        self._best_logits, self._host_logits = self.backend.allocate_shared(best, np.float32)
        self._running: abc.Sequence[Span] = ()
        self._passes: dict[tuple[int, Output, Lane | None, int, bool], RecordedPass] = {}
        self._exposed: list[int] = []  # layers, in the order of each sequence's taps
        # Its taps and first position. Its sequence has this too, until it is rewound or restored.
        self._latest_prefill: tuple[dict[int, Buffer], int] | None = None

    def new_sequence(self, capacity: int | None = None) -> Sequence:
        capacity = min(capacity or self.context, self.context)
        reads_taps = bool(self.network.taps)
        return self._provide_taps(
            Sequence(self._devices, self.layout, capacity, context=self.context, reads_taps=reads_taps)
        )

    def follower_of(self, leader: Sequence) -> Sequence:
        """This network's own sequence for a conversation of another network's."""
        if self not in leader.followers:
            leader.followers[self] = self.new_sequence(leader.capacity)
            leader.show(leader.pictures)
        return leader.followers[self]

    def prefill(self, span: Span) -> None:
        self.run_prefill(span, Output.STATE)

    def read(
        self, span: Span, after_chunk: abc.Callable[[], None], following: int = 0
    ) -> abc.Generator[int, None, None]:
        """Prefills as much of the span as a free lane takes: a chunk, or a few with several devices on
        different ones at once. `following` more tokens of the prompt come after the span.

        Now and then it yields how many tokens' worth it has read beyond the sequence's position. Other
        sequences' passes may run there. If it is closed there, the sequence must be rewound.
        """
        sequence, end = span.sequence, span.sequence.position + len(span.ids) + following
        self.lanes.expect(sequence, end - sequence.position)
        span, two_way = up_to_a_picture(span) if self.network.two_way_rows else (span, False)
        span = span if two_way else within_watchdog(span, self.backends)
        reach = min(len(span.ids), self.chunk_rows * self.overlapped_chunks)
        yield from encode_pictures(sequence, reach, self.encoder)
        if lane := self.lanes.free(len(span.ids), len(span.ids) * two_way):
            span = span._replace(ids=span.ids[: lane.rows * self.overlapped_chunks])
            recorded = self._prepared(span, lane, Output.STATE, two_way=two_way)
            yield from self._read(recorded, lane, span, after_chunk)
        drop_read_pictures(sequence)
        self.lanes.expect(sequence, end - sequence.position)
        self._give_back()

    def expect(self, sequence: Sequence, tokens: int) -> None:
        """Says how many more of its tokens are to be `read`. The next pass returns room that none needs."""
        self.lanes.expect(sequence, tokens)

    @property
    def can_score(self) -> bool:
        """Whether no prefill that has paused holds the memory for `prefill_logits`."""
        return not self.lanes.own.busy

    def prefill_logits(self, span: Span) -> NDArray[np.float32]:
        """The logits of up to `result_rows` tokens. There may be no room for more than `logit_rows`."""
        logits = self.run_prefill(span, Output.LOGITS).result
        assert logits is not None
        return self.backend.download(logits[: len(span.ids)])

    def absorb(self, span: Span) -> None:
        """Commits a drafter's rows, if there are any, by the kind of pass that made their taps."""
        if (source := span.source) and (source.prefilled or len(span.ids) > DECODE_ROWS):
            for first in range(0, len(span.ids), self.chunk_rows):
                ids = span.ids[first : first + self.chunk_rows]
                self.prefill(span._replace(ids=ids, source=source._replace(first=source.first + first)))
        elif span.ids:
            self.store(span)
            span.sequence.commit(len(span.ids))

    def store(self, *spans: Span) -> None:
        """A decode pass with no result."""
        self.run_decode(spans, Output.STATE)

    def logits(self, *spans: Span) -> NDArray[np.float32]:
        """The rows of all spans, in order, without penalties."""
        logits = self.run_decode(spans, Output.LOGITS).result
        assert logits is not None
        return self.backend.download(logits)

    def candidates(self, *spans: Span) -> list[abc.Iterable[Candidates]]:
        """For each span, each row's best logits after penalties. The prepass and the host agree exactly."""
        return self.start_candidates(*spans)()

    def start_candidates(self, *spans: Span) -> abc.Callable[[], list[abc.Iterable[Candidates]]]:
        """Starts the pass for `candidates`, and returns the function that waits for them."""
        too_long = any(span.penalties.window > MAX_PENALTY_WINDOW and span.penalties.active for span in spans)
        steerings = [span.steering for span in spans if span.steering]
        on_host = too_long or not self.prepass or any(steering.needs_host for steering in steerings)
        picked = (
            Output.MASKED_CANDIDATES if any(steering.masks for steering in steerings) else Output.CANDIDATES
        )
        logits = self.run_decode(spans, Output.LOGITS if on_host else picked, wait=False).result
        ends = list(accumulate((len(span.ids) for span in spans), initial=0))

        def finish() -> list[abc.Iterable[Candidates]]:
            self.backend.wait()
            if not (on_host and logits):
                best = best_first(self._host_ids[: ends[-1]], self._host_logits[: ends[-1]])
                return [best[start:end] for start, end in pairwise(ends)]
            rows = self.backend.download(logits)
            return [
                host_candidates(rows[start:end], span.ids, span.penalties, span.history, span.steering)
                for span, (start, end) in zip(spans, pairwise(ends), strict=True)
            ]

        return finish

    def last_candidates(self, span: Span, step: int = 0) -> Candidates:
        self.run_decode([span], Output.LAST_CANDIDATES, step)
        return best_first(self._host_ids[:1], self._host_logits[:1])[0]

    def prepare(self, span: Span, output: Output, step: int = 0) -> PreparedPass:
        """A decode pass for the caller to start and wait for. Each `step` has its own input memory."""
        recorded = self._recorded(self._checked_rows([span], DECODE_ROWS, output), output, step=step)
        self._provide_taps(span.sequence)
        recorded.last.feed.write([span], penalize=False)
        start = partial(self._start, recorded, [span])
        return PreparedPass(start, recorded.last.feed.token_rows, recorded.result or self._best_logits)

    def expose(self, layers: abc.Iterable[int]) -> None:
        """From now on, passes keep the residual that enters each of these layers, for `tapped`."""
        new = sorted(set(layers) - set(self._exposed))
        if not new:
            return
        if new[0] < 0 or new[-1] > self.last_tap:
            raise ValueError(f"taps must be from 0 to {self.last_tap}, not {new}")
        self._exposed += new
        self._passes, self._latest_prefill = {}, None

    def tapped(self, sequence: Sequence, layer: int, start: int) -> Tapped:
        """An exposed layer's residual, from position `start` to the sequence's own.

        A sequence keeps its last few. All of a prefill's are there only until this runner's next pass.
        """
        taps, first = self._latest_prefill or ({}, 0)
        if taps and sequence.derived.get(self) is self._latest_prefill and start >= first:
            return Tapped(taps[layer], start - first, -1)
        if start < self._provide_taps(sequence).tapped_from:
            raise ValueError(f"position {start} is before the first that is tapped, {sequence.tapped_from}")
        assert sequence.taps
        slot = self._exposed.index(layer) * TAP_SLOTS
        return Tapped(sequence.taps[slot : slot + TAP_SLOTS], start, TAP_SLOTS - 1)

    def record_prefill(self) -> list[Plan]:
        """Records the usual prefill now, so that no request waits for that. Returns each device's plan."""
        lane = self.lanes.own
        return (
            [each.plan for each in self._recorded(lane.rows, Output.STATE, lane).passes] if lane.rows else []
        )

    def expert_lookups(self) -> Lookups:
        return reduce(Lookups.plus, (cache.lookups() for cache in self.expert_caches), Lookups())

    @property
    def stalled_s(self) -> float:
        """How long decode has waited for experts of a disk tier so far."""
        return sum(tier.stalled_s for tier in self.disk_tiers)

    def wait(self) -> None:
        """Waits for every device, even if one has failed."""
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
            (count, step) for count, step in shapes if (count, output, None, step, False) not in self._passes
        ]:
            sequence = self.new_sequence(rows)
            source = self._blank_taps() if self.network.taps else None
            for count, step in missing:
                recorded = self._recorded(count, output, step=step)
                self._run(recorded, [Span(sequence, [0] * count, source=source)], penalize=False)
                self.backend.wait()

    def _blank_taps(self) -> Tapped:
        width = max(math.prod(self.network.tap_shape), self.network.embedding.width)
        return Tapped(
            self.backend.allocate((len(self.network.taps), width), np.float32, zeroed=True)[:1], 0, 0
        )

    def run_decode(
        self, spans: abc.Sequence[Span], output: Output, step: int = 0, *, wait: bool = True
    ) -> RecordedPass:
        """Runs a decode pass as far as `output`. What it leaves on the device lasts until the next pass."""
        recorded = self._recorded(self._checked_rows(spans, DECODE_ROWS, output), output, step=step)
        self._give_back()
        self._run(recorded, spans, penalize=output in (Output.CANDIDATES, Output.MASKED_CANDIDATES))
        if wait:
            self.backend.wait()
        return recorded

    def run_prefill(self, span: Span, output: Output) -> RecordedPass:
        """The same for one chunk of a prefill."""
        self._checked_rows([span], self.chunk_rows if output is Output.STATE else self.result_rows, output)
        lane = self.lanes.free(len(span.ids)) if output is Output.STATE else self.lanes.own
        if not lane or lane.busy or lane.rows < len(span.ids):
            raise ValueError("a prefill that has paused holds the memory for this one")
        recorded = self._prepared(span, lane, output)
        for _ in self._read(recorded, lane, span, lambda: None):
            pass
        return recorded

    def _prepared(self, span: Span, lane: Lane, output: Output, *, two_way: bool = False) -> RecordedPass:
        """The pass for each of the span's chunks, with the sequence and the lane made ready for it."""
        self._checked_rows([span], self.context, output)
        if span.sequence.replay:  # only decode replays rows, which keeps their bits however they were grouped
            self.run_decode([Span(span.sequence, span.ids[:1])], Output.CANDIDATES)
        rows = self.lanes.plan_rows(lane, len(span.ids))
        if output is not Output.STATE:
            few = output is Output.LOGITS and len(span.ids) <= self.logit_rows
            rows = self.logit_rows if few else self.result_rows
        recorded = self._recorded(rows, output, lane, two_way=two_way)
        if lane.lender:
            lane.lender.lend(recorded.last.plan.arena_bytes)
        else:
            self._give_back()
        return recorded

    def _read(
        self, recorded: RecordedPass, lane: Lane, span: Span, after_chunk: abc.Callable[[], None]
    ) -> abc.Iterator[int]:
        sequence, start, rows = span.sequence, span.sequence.position, recorded.last.plan.rows
        passes, firsts = recorded.passes, range(0, len(span.ids), rows)
        self._provide_taps(sequence).begin_pass(len(span.ids))
        lane.busy = True
        try:
            for turn in range(len(firsts) + len(passes) - 1):
                self._latest_prefill = None
                chunks = [
                    (each, first) for at, each in enumerate(passes) if (first := (turn - at) * rows) in firsts
                ]
                busy = [(each, len(span.ids[first : first + rows])) for each, first in chunks]
                for each, first in chunks:
                    ahead = start + first - sequence.position
                    each.feed.write(
                        [span._replace(ids=span.ids[first : first + rows], ahead=ahead)], penalize=False
                    )
                for share in run_paced(busy):
                    done = (turn + share) / (len(firsts) + len(passes) - 1) * len(span.ids)
                    yield max(start + int(done) - sequence.position, 0)
                for each, tokens in reversed(busy):
                    each.stage.hand_over(tokens)
                each, first = chunks[-1]
                if each is recorded.last:
                    sequence.end_pass(span.ids[first : first + rows], prefill=True, more=first < firsts[-1])
                    self._latest_prefill = sequence.derived[self] = recorded.taps, start + first
                    after_chunk()
        finally:
            lane.busy = False

    def _give_back(self) -> None:
        if self.expert_caches and self.lanes.give_back():
            self._latest_prefill = None

    def _recorded(
        self, rows: int, output: Output, lane: Lane | None = None, step: int = 0, *, two_way: bool = False
    ) -> RecordedPass:
        """A prefill in that lane, or else a decode pass."""
        if (key := (rows, output, lane, step, two_way)) not in self._passes:
            self._passes[key] = self._record(*key)
        return self._passes[key]

    def _checked_rows(self, spans: abc.Sequence[Span], most: int, output: Output) -> int:
        """Counts the spans' rows, and checks the bounds that the kernels trust."""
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
            if min(sequence.pictures.plain(ids)) < 0 or max(ids) >= self.network.embedding.rows:
                raise ValueError(f"token ids must be from 0 to {self.network.embedding.rows - 1}")
        return rows

    def _run(self, recorded: RecordedPass, spans: abc.Sequence[Span], *, penalize: bool) -> None:
        for span in spans:
            self._provide_taps(span.sequence)
        for part in recorded.earlier:
            part.feed.write(spans, penalize=False)
        recorded.last.feed.write(spans, penalize=penalize)
        self._start(recorded, spans)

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
            span.sequence.end_pass([] if span.ahead else span.ids, prefill=False)

    def _provide_taps(self, sequence: Sequence) -> Sequence:
        slots = len(self._exposed) * TAP_SLOTS
        if len(sequence.taps or ()) != slots:
            sequence.tapped_from = sequence.position
            shape = slots, self.network.streams, self.network.width
            sequence.taps = self.backend.allocate(shape, np.float32, zeroed=True)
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
                # CUDA's wait spins. A thread that sleeps on the writers is slower to start the next pass.
                self.backend.wait()

    def _record_masks(self, plan: Plan) -> Buffer:
        masks, runner = self._masks[0], weakref.proxy(self)  # or its plans would keep it and its memory alive
        plan.meanwhile(partial(Runner._write_masks, runner, plan.rows))
        fetched = plan.scratch(plan.rows, masks.shape[1:], np.uint32)
        copy(plan, masks[: plan.rows], fetched)  # or each word would cross the bus by itself
        return fetched

    def _record(self, rows: int, output: Output, lane: Lane | None, step: int, two_way: bool) -> RecordedPass:
        *before, stage = lane.stages if lane else self._stages
        network, result = self.network, None
        earlier = [each.record(rows, self._exposed, two_way=two_way) for each in before]
        feed, plan, inputs, residual = stage.begin(rows, step, two_way=two_way)
        # No later layer overwrites the last tap, so that needs no copy.
        copied = [layer for layer in self._exposed if lane and layer != self.last_tap]
        chunks = plan.buffer((len(copied) * rows, *residual.values.shape[1:])) if copied else residual.values
        taps = {layer: chunks[at * rows :][:rows] for at, layer in enumerate(copied)}

        def record_tap(layer: int) -> None:
            if layer in stage.layers[1:]:
                plan.pause()
            if layer in self._exposed:
                values = stage.pinned(layer)[:rows] if layer < stage.layers.start else residual.values
                tap(plan, values, self._exposed.index(layer), taps.get(layer))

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
        return RecordedPass(
            earlier, stage.finish(feed, plan), result, taps | {self.last_tap: residual.values}
        )
