"""A grammar's masks for the rows of a window, made at the same time. In turn they can outlast the pass."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.host import usable_cores

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_MOST_THREADS = 8


@cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor(min(usable_cores(), _MOST_THREADS))


class RowMatchers:
    """The first row has `matcher`, and each later one a copy. Copies are kept, as their lexers learn."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self.matchers = [matcher]
        self._read = [0]  # how much of the answer each copy has

    def write_masks(
        self, answer: Sequence[int], drafts: Mapping[int, Sequence[int]], masks: NDArray[np.uint32]
    ) -> None:
        """For each row in `drafts`, the mask after its own. The first matcher has read `answer`."""
        while len(self.matchers) <= max(drafts):
            self.matchers.append(self.matchers[0].deep_copy())
            self._read.append(len(answer))
        for row, tokens in drafts.items():
            if row:
                self.matchers[row].consume_tokens([*answer[self._read[row] :], *tokens])
                self._read[row] = len(answer)
        jobs = [(self.matchers[row], row) for row in drafts]
        _executor().unsafe_compute_mask_ptr(jobs, masks.ctypes.data, masks[0].nbytes, len(masks))
        for row, tokens in drafts.items():
            if tokens:
                self.matchers[row].rollback(len(tokens))
