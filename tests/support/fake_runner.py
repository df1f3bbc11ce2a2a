"""A toy language model with a runner's interface, a simulated clock, and strict checks on its use.

Its sequences are the real ones, with no memory behind them.
"""

from functools import lru_cache
from itertools import starmap
from types import SimpleNamespace

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.runtime.feed import Tapped
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Candidates, penalize, top_candidates

NO_MEMORY = SimpleNamespace(allocate=lambda *_: None)


@lru_cache(maxsize=100_000)
def _noise(*key):
    return np.random.default_rng(key).normal(size=64).astype(np.float32)


@lru_cache(maxsize=100_000)
def _row(key, noise, vocabulary):
    row = (3 * _noise(0, *key) + np.float32(noise) * _noise(1, *key))[:vocabulary]
    row.flags.writeable = False
    return row


@lru_cache(maxsize=100_000)
def _candidates(row, penalties, history):
    """A recurrent drafter reads the same rows again for each draft."""
    logits = np.frombuffer(row, np.float32)
    best = top_candidates(penalize(logits, history, penalties))
    return Candidates(best.ids, best.logits, logits)


class FakeClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


class FakeRunner:
    """Its logits follow from the last `memory` tokens; `noise` makes it an imperfect copy of the others."""

    chunk_rows = result_rows = 16
    last_tap, mask, expert_caches = 1, 0, ()
    disk_tiers, stalled_s = (), 0.0
    follower_of = Runner.follower_of

    def __init__(
        self,
        *,
        vocabulary=24,
        context=2048,
        memory=3,
        noise=0.0,
        can_rewind=False,
        clock=None,
        ms=(10.0, 2.0),
        recording_ms=0.0,
    ):
        self.vocabulary, self.context = vocabulary, context
        self.layout = StateLayout() if can_rewind else StateLayout(state_bytes=1, recurrent=True)
        self.clock = clock or FakeClock()
        self.base_ms, self.row_ms = ms
        self.network = SimpleNamespace(token_bytes=int(1000 * self.base_ms))
        self.backend = SimpleNamespace(compiled=0)
        self.calls = []
        self.recorded = set()  # row counts
        self._memory, self._noise, self._recording_ms = memory, noise, recording_ms

    def row(self, tokens, noise=None):
        return _row(tuple(tokens[-self._memory :]), self._noise if noise is None else noise, self.vocabulary)

    def new_sequence(self, capacity=None):
        return Sequence([(NO_MEMORY, self.layout)], self.layout, min(capacity or self.context, self.context))

    def expose(self, layers): ...

    def warm_up(self, rows, output=None, steps=1):
        self.recorded.update(range(1, rows + 1))

    def tapped(self, sequence, layer, start):
        """In place of hidden states, the tokens that they stand for."""
        assert start >= sequence.tapped_from, "those taps are gone"
        return Tapped(sequence.tokens[: sequence.position], start, self.mask)

    def _run(self, kind, span):
        sequence, ids, prefill = span.sequence, span.ids, kind == "prefill"
        assert 1 <= len(ids) <= (self.chunk_rows if prefill else DECODE_ROWS)
        assert sequence.position + span.ahead + len(ids) <= sequence.capacity
        assert all(0 <= token < self.vocabulary for token in ids)
        self.calls.append(kind)
        self.clock.seconds += (self.base_ms + self.row_ms * (len(ids) - 1)) / 1000
        sequence.begin_pass(span.ahead + len(ids))
        sequence.end_pass(ids, prefill=prefill)

    def prefill(self, span):
        self._run("prefill", span)

    def read(self, span, after_chunk, following=0):
        self.prefill(span._replace(ids=span.ids[: self.chunk_rows]))
        after_chunk()
        yield from ()

    def expect(self, sequence, tokens): ...

    def candidates(self, span):
        if len(span.ids) not in self.recorded:
            self.recorded.add(len(span.ids))
            self.backend.compiled += 1
            self.clock.seconds += self._recording_ms / 1000
        self._run("candidates", span)
        read = span.sequence.tokens[: span.sequence.position][-self._memory :]
        penalties, found = span.penalties, []
        for seen in range(1, len(span.ids) + 1):
            history = (*span.history, *span.ids[:seen])[-penalties.window :] if penalties.active else ()
            found.append((self.row(read + span.ids[:seen]).tobytes(), penalties, history))
        return [starmap(_candidates, found)]


class FakeHead(FakeRunner):
    """Predicts as its trunk would, through `noise`; with `useless`, it predicts the least likely tokens."""

    mask = 1

    def __init__(self, trunk, *, noise=1.0, useless=False, step_ms=0.5):
        super().__init__(context=trunk.context, ms=(0, 0))
        self.layout, self.calls = StateLayout(state_bytes=1), trunk.calls
        self._trunk, self._noise, self._sign, self._step_ms = trunk, noise, -1 if useless else 1, step_ms

    def store(self, span, kind="absorb"):
        own, source = span.sequence, span.source
        if source.mask == 0:  # the trunk's hidden states, and not the head's own
            assert (own.tokens[: own.position] + span.ids)[:-1] == source.rows[1:], (
                "a gap in the head's cache"
            )
            self._tokens = [*source.rows, span.ids[-1]]
        else:
            self._tokens += span.ids
        self._run(kind, span)

    absorb = Runner.absorb

    def last_candidates(self, span, step=0):
        self.store(span, "draft")
        self._trunk.clock.seconds += self._step_ms / 1000
        return top_candidates(self._sign * self._trunk.row(self._tokens, self._noise), 8)


def fake_mtp(trunk, **head):
    """The real drafter, step by step and with no list of tokens."""
    drafter = object.__new__(HeadDrafter)
    drafter.head, drafter._trunk, drafter.taps = FakeHead(trunk, **head), trunk, (trunk.last_tap,)
    drafter._vocabulary = SimpleNamespace(update=lambda sequence: None)
    drafter._ranking = SimpleNamespace(tokens_of=lambda rows: rows)
    drafter.name, drafter.step_cost = "mtp", 0.1
    return drafter
