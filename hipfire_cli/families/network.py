"""A network: the weights of one model, the state that it needs, and how to record a pass over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.rope import Rope
from hipfire_cli.families.sizes import Keys
from hipfire_cli.ops.attention import Angles
from hipfire_cli.ops.gemma import limit_logits
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.select import select_best
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.ops.vision import place_pictures
from hipfire_cli.sampling import POOL
from hipfire_cli.weights.tensor import Table


@dataclass(frozen=True)
class Inputs:
    """What the host writes before each pass, as the kernels see it."""

    angles: Angles
    token_rows: Buffer  # [rows, 1, bytes] of the embedding
    history: Buffer  # the tokens that penalties count
    # Records the fetch of [rows, heads, bytes] of the `Lookup`, left until a layer needs them.
    table_rows: Callable[[], Buffer]
    layers: range  # that are on this device
    pictures: Buffer | None = None  # for each row, the address of a picture's row that takes its place, or 0
    two_way: bool = False  # the rows are one picture's, and in sliding layers each sees them all
    step: int = 0  # which of a drafter's passes for one window this is
    texts: Buffer | None = None  # the groups of a pass that holds many texts. Then `angles` are by position


class Layer(Protocol):
    def record(self, plan: Plan, inputs: Inputs, residual: Residual) -> None: ...


class Lookup(Protocol):
    """A table on disk, of which each token takes `heads` rows, by itself and up to `size` tokens before."""

    table: Table
    heads: int
    size: int
    picture_token: int | None  # what a picture's row counts as, if not as its placeholder

    def rows(
        self, spans: Iterable[tuple[Sequence[int], Sequence[int]]]
    ) -> list[int] | NDArray[np.uint64]: ...


class Network(ABC):
    embedding: Table
    output: Matrix
    rope: Rope
    layers: Sequence[Layer]
    layout: StateLayout  # of the last device
    token_bytes: int  # of weights, read for one token
    streams = 1
    lookup: Lookup | None = None
    embedding_scale = 1.0
    logit_cap = 0.0
    suppressed: Buffer | None = None  # a flag for each token that must never come
    most_chunk_rows = 1 << 30  # in a prefill
    sees = False  # its prefills take pictures' rows
    two_way_rows = 0  # as in its Loader
    token_lead = 0  # how far a row's token is ahead of its position
    last_cut = 1 << 30  # this layer and all after it must be on one device
    candidates = POOL  # that it returns for a row
    taps: tuple[int, ...] = ()  # ascending: the layers of another network whose input its rows also take
    tap_shape = 0, 0  # the streams and the width of each

    @property
    def width(self) -> int:
        """The width of each stream of the residual."""
        return self.embedding.width

    def load_head(self, load: Loader) -> "Network":
        """The MTP head that drafts for it. `load` is at the head's block, in the file that holds it."""
        raise Keys(load.file).refuse(f"an MTP head for {load.file.architecture} is not supported")

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        """The device's layers, of which layer 0 starts from the tokens. `tap` gets each one's index first.

        Every row must reach the caches. Only the `wanted` rows will be turned into logits, and a network
        whose hidden states nothing else reads may stop short for the rest.
        """
        if inputs.layers.start:
            residual.add_nothing(plan)
        else:
            expand(plan, inputs.token_rows, self.embedding.type, residual.values, self.embedding_scale)
            place_pictures(plan, inputs.pictures, residual.values)
        for index in inputs.layers:
            tap(index)
            self.layers[index].record(plan, inputs, residual)

    @abstractmethod
    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        """The output matrix's input."""

    def record_logits(self, plan: Plan, x: Buffer) -> Buffer:
        logits = linear(plan, [self.output], x)
        if self.logit_cap or self.suppressed:
            limit_logits(plan, logits, self.logit_cap, self.suppressed)
        return logits

    def record_candidates(self, plan: Plan, inputs: Inputs, x: Buffer, ids: Buffer, logits: Buffer) -> None:
        """Each row's best logits, after its penalties."""
        select_best(plan, self.record_logits(plan, x), inputs.history, ids, logits)
