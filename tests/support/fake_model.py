"""A toy language model with the real models' interface, a simulated clock, and strict checks on its use."""

from functools import lru_cache

import numpy as np

from hipfire_cli.sampling.candidates import top_candidates
from hipfire_cli.sampling.penalties import penalize


@lru_cache(maxsize=100_000)
def _noise(*key):
    return np.random.default_rng(key).normal(size=64).astype(np.float32)


class FakeClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


class FakeModel:
    """Its logits follow from the last `memory` tokens; `noise` makes it an imperfect copy of the others."""

    chunk_rows = 16
    placement = "device"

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
    ):
        self.vocabulary, self.context, self.can_rewind = vocabulary, context, can_rewind
        self.clock = clock or FakeClock()
        self.base_ms, self.row_ms = ms
        self.token_bytes = int(1000 * self.base_ms)
        self.head = None
        self.calls = []
        self._memory, self._noise = memory, noise
        self.reset()

    def row(self, sequence, noise=None):
        key = tuple(sequence[-self._memory :])
        noise = self._noise if noise is None else noise
        return (3 * _noise(0, *key) + np.float32(noise) * _noise(1, *key))[: self.vocabulary]

    @property
    def position(self):
        return len(self.committed)

    def reset(self):
        self.committed, self._pending, self.fresh = [], [], 0
        if self.head:
            self.head.rows = 0

    def warm_up(self, rows):
        self.reset()

    def _run(self, kind, ids, most):
        assert 1 <= len(ids) <= most
        assert self.position + len(ids) <= self.context
        assert all(0 <= token < self.vocabulary for token in ids)
        self.calls.append(kind)
        self.clock.seconds += (self.base_ms + self.row_ms * (len(ids) - 1)) / 1000
        self._pending, self.fresh = list(ids), 0

    def _rows(self):
        recent = self.committed[-self._memory :]
        return [self.row(recent + self._pending[: row + 1]) for row in range(len(self._pending))]

    def prefill(self, ids):
        self._run("prefill", ids, self.chunk_rows)
        self.commit(len(ids))

    def logits(self, ids):
        self._run("logits", ids, 8)
        return np.array(self._rows())

    def candidates(self, ids, penalties, history):
        self._run("candidates", ids, 8)
        return [
            top_candidates(penalize(logits, [*history, *ids[: row + 1]], penalties))
            for row, logits in enumerate(self._rows())
        ]

    def commit(self, rows):
        assert 0 <= rows <= len(self._pending)
        self.committed += self._pending[:rows]
        self._pending, self.fresh = [], rows

    def rewind(self, position):
        assert self.can_rewind and 0 <= position <= self.position
        del self.committed[position:]


class FakeHead:
    """Predicts as its trunk would, through `noise`; with `useless`, it predicts the least likely tokens."""

    def __init__(self, trunk, *, noise=1.0, useless=False, step_ms=0.5):
        self._trunk, self._noise, self._sign, self._step_ms = trunk, noise, -1 if useless else 1, step_ms
        self.rows = 0
        trunk.head = self

    def absorb(self, next_ids):
        trunk, count = self._trunk, len(next_ids)
        assert 1 <= count <= trunk.fresh, "those rows are not from the trunk's latest pass"
        assert self.rows >= trunk.position - count, "the head's cache has a gap"
        assert list(next_ids[:-1]) == trunk.committed[trunk.position - count + 1 :]
        trunk.calls.append("absorb")
        self.rows = trunk.position

    def propose(self, next_ids):
        self.absorb(next_ids)
        self._sequence = list(self._trunk.committed)
        return self.extend(next_ids[-1])

    def extend(self, token):
        self._trunk.calls.append("draft")
        self._trunk.clock.seconds += self._step_ms / 1000
        self._sequence.append(token)
        return top_candidates(self._sign * self._trunk.row(self._sequence, self._noise), 8)
