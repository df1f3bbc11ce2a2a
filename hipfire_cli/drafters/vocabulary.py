"""The tokens that a drafter ranks: a fixed list of likely ones, and those of the request."""

import weakref
from collections.abc import Callable, Iterable
from itertools import groupby

import numpy as np

from hipfire_cli.backends.base import Backend
from hipfire_cli.families.draft_network import Ranking
from hipfire_cli.ops.movement import requantize_rows
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.runtime.feed import TableReader
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.weights.tensor import Table


class DraftVocabulary:
    """Keeps a ranking's list up to date. Its last entries are spare, and take a request's tokens in turn.

    Requests that run together share the list. It starts anew when the last to draft has a new request.
    """

    def __init__(self, backend: Backend, ranking: Ranking, embedding: Table | None) -> None:
        """With an `embedding`, each entry's row of it is kept where kernels can read it."""
        self._ranking, self._embedding, size = ranking, embedding, len(ranking.listed)
        self._spare = range(ranking.fixed_entries, size)
        self._fixed = set(ranking.listed[: ranking.fixed_entries])
        self._entry_of: dict[int, int] = {}  # of spare entries, oldest first
        self._changes, self._host_changes = backend.allocate_shared((size, 2), np.int32)
        self._count, self._host_count = backend.allocate_shared((1,), np.int32)
        plan = Plan(Workspace(backend))
        requantize_rows(plan, ranking.output, ranking.low_bit, ranking.rows, self._changes, self._count)
        self._requantize = backend.compile(plan.steps, graph=False)
        self.embeddings = (
            backend.allocate_shared((size, embedding.row_bytes), np.uint8)[0] if embedding else None
        )
        self._latest: Callable[[], Sequence | None] = lambda: None
        self._starts = 0
        self._write(enumerate(ranking.listed))
        backend.wait()

    def update(self, sequence: Sequence) -> None:
        """Adds the sequence's tokens. Its work on the device is done by the end of the next pass."""
        if not self._spare:
            return
        changes: dict[int, int] = {}
        start, seen = sequence.derived.get(self, (None, 0))
        if not (latest := self._latest()) or (latest is sequence and start is None):
            changes = {entry: self._ranking.listed[entry] for entry in reversed(self._spare)}
            self._entry_of = {token: entry for entry, token in changes.items()}
            self._starts += 1
        self._latest, entry_of = lambda: None, self._entry_of  # so that an interrupt here starts it anew
        for token in sequence.pictures.plain(sequence.tokens[seen if start == self._starts else 0 :]):
            if token in entry_of:
                entry_of[token] = entry_of.pop(token)
            elif token not in self._fixed:
                entry = entry_of[token] = entry_of.pop(next(iter(entry_of)))
                changes[entry] = token
        if changes:
            self._write(changes.items())
        self._latest, sequence.derived[self] = weakref.ref(sequence), (self._starts, len(sequence.tokens))

    def _write(self, changes: Iterable[tuple[int, int]]) -> None:
        pairs = sorted(changes)
        self._host_changes[: len(pairs)], self._host_count[0] = pairs, len(pairs)
        self._requantize(len(pairs))
        if self._embedding and self.embeddings:
            for _, neighbours in groupby(enumerate(pairs), lambda item: item[1][0] - item[0]):
                entries, rows = zip(*(pair for _, pair in neighbours), strict=True)
                reader = TableReader(self._embedding, self.embeddings[entries[0] : entries[-1] + 1])
                reader.read(self._ranking.tokens_of(np.array(rows)).tolist())
