"""The tokens that a drafter ranks: a fixed list of likely ones, and those of the request."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.host import TableReader
from hipfire_cli.families.mtp_head import MtpHead
from hipfire_cli.ops.movement import requantize_rows
from hipfire_cli.ops.plan import Plan, Workspace
from hipfire_cli.runtime.sequence import Sequence


class DraftVocabulary:
    """Keeps a head's list up to date. Its last entries are spare, and take a request's tokens in turn.

    There is one list, so it starts anew for each request and whenever another sequence drafts.
    """

    def __init__(self, backend: Backend, head: MtpHead, *, embeddings: bool) -> None:
        """With `embeddings`, each entry's row of the embedding is kept where kernels can read it."""
        self._backend, self._head, size = backend, head, len(head.listed)
        self._spare = range(head.fixed_entries, size)
        self._fixed = set(head.listed[: head.fixed_entries])
        self._entry_of: dict[int, int] = {}  # of spare entries, oldest first
        self._changes, self._host_changes = backend.allocate_shared((size, 2), np.int32)
        self._count, self._host_count = backend.allocate_shared((1,), np.int32)
        plan = Plan(Workspace(backend))
        requantize_rows(plan, head.output, head.ranking, head.tokens, self._changes, self._count)
        self._requantize = backend.compile(plan.steps, graph=False)
        self.embeddings = (
            backend.allocate_shared((size, head.embedding.row_bytes), np.uint8)[0] if embeddings else None
        )
        self._seen, self._owner = 0, object()
        self._write(enumerate(head.listed))
        backend.wait()

    def update(self, sequence: Sequence) -> None:
        """Its work on the device is done by the end of the next pass."""
        if not self._spare:
            return
        changes: dict[int, int] = {}
        if sequence.derived.get(self) is not self._owner:
            self._seen, self._entry_of = (
                0,
                {self._head.listed[entry]: entry for entry in reversed(self._spare)},
            )
            changes = {entry: token for token, entry in self._entry_of.items()}
        self._owner = object()  # until the device has caught up, it belongs to nobody
        for token in sequence.tokens[self._seen :]:
            if token in self._entry_of:
                self._entry_of[token] = self._entry_of.pop(token)
            elif token not in self._fixed:
                entry = self._entry_of[token] = self._entry_of.pop(next(iter(self._entry_of)))
                changes[entry] = token
        if changes:
            self._write(changes.items())
        self._seen, sequence.derived[self] = len(sequence.tokens), self._owner

    def _write(self, changes: Iterable[tuple[int, int]]) -> None:
        pairs = sorted(changes)
        self._host_changes[: len(pairs)], self._host_count[0] = pairs, len(pairs)
        self._requantize(len(pairs))
        if self.embeddings:
            for _, neighbours in groupby(enumerate(pairs), lambda item: item[1][0] - item[0]):
                entries, tokens = zip(*(pair for _, pair in neighbours), strict=True)
                TableReader(self._head.embedding, self.embeddings[entries[0] : entries[-1] + 1]).read(
                    list(tokens)
                )
