"""What a model family provides: its weights, and how to record a pass over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from hipfire_cli.architectures.loader import Loader
from hipfire_cli.architectures.ngrams import Ngrams
from hipfire_cli.architectures.rope import Rope
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.ops.plan import Plan
from hipfire_cli.weights.tensor import Table


@dataclass(frozen=True)
class Inputs:
    """What the host writes before each pass, as the kernels see it."""

    cursor: Buffer
    angles: Buffer  # [look-back + rows, pairs, 2]
    token_rows: Buffer  # [rows, 1, bytes] of the embedding
    penalty: Buffer
    # Records the fetch of [rows, heads, bytes] of the n-gram table, left until a layer needs them.
    ngram_rows: Callable[[], Buffer]


class HeadNetwork(Protocol):
    """An MTP head."""

    def record(
        self, plan: Plan, inputs: Inputs, hidden: Buffer, residual: Buffer, wanted: slice | None
    ) -> None:
        """From the trunk's `hidden` states to the head's cache, and on to the `wanted` rows of `residual`."""

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer: ...


class Network(Protocol):
    embedding: Table
    output: Matrix
    rope: Rope
    streams: int
    recurrent: bool  # has state that cannot go back past the last pass
    token_bytes: int  # of weights, read for one token

    @property
    def ngrams(self) -> Ngrams | None: ...

    def load_head(self, load: Loader) -> HeadNetwork:
        """`load` is at the head's block, in the file that holds it."""

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        """Every layer, on a residual [rows, streams, width] that holds the embeddings.

        It is left holding the hidden states that the head takes.
        """

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        """The output matrix's input."""
