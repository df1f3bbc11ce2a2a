"""Gemma 4's assistant (`gemma4-assistant`): a few layers that draft from the trunk's own caches."""

from collections.abc import Callable

import numpy as np

from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.families.draft_network import DraftNetwork, Ranking
from hipfire_cli.families.gemma4 import Gemma4, GemmaBlock, GemmaSizes
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.sizes import Keys
from hipfire_cli.ops.drafting import join_taps
from hipfire_cli.ops.linear import linear, norm, rescore
from hipfire_cli.ops.movement import as_halves, expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.select import DRAFT_CANDIDATES, select_best
from hipfire_cli.ops.state import StateLayout

_ORDERING_TYPES = {"I64": "<i8", "I32": "<i4", "F32": "<f4"}
_USUAL_CHOSEN = 32


class Centroids:
    """Scores only the tokens of the best few clusters."""

    def __init__(self, load: Loader, output: Matrix) -> None:
        keys, self.output = Keys(load.file), output
        count = load.tensor("masked_embd_centroids", (-1, output.inputs)).shape[0]
        self.matrix, self.run = (
            load.matrix("masked_embd_centroids", count, output.inputs),
            output.outputs // count,
        )
        self.chosen = keys.size("centroid_top_k", count, default=min(_USUAL_CHOSEN, count))
        stored = load.find("masked_embd_ordering")
        kind = stored and _ORDERING_TYPES.get(stored.type.name)
        ordering = stored.data.reshape(-1).view(kind) if stored and kind else np.empty(0)
        is_whole = (
            np.array_equal(np.sort(ordering), np.arange(count * self.run)) and len(ordering) == output.outputs
        )
        if not is_whole or self.chosen * self.run < DRAFT_CANDIDATES:
            raise keys.refuse("its token ordering must list each token once, in clusters of one size")
        self.ordering, self.nbytes = (
            load.backend.upload(ordering.astype(np.int32)),
            self.chosen * self.run * output.row_bytes,
        )
        load.ignore("masked_embd_ordering")

    def record(self, plan: Plan, x: Buffer, ids: Buffer, logits: Buffer) -> None:
        rows, scored = len(x), self.chosen * self.run
        clusters, tokens = (plan.scratch(rows, (count,), np.int32) for count in (self.chosen, scored))
        select_best(plan, linear(plan, [self.matrix], x), None, clusters, plan.scratch(rows, (self.chosen,)))
        rescore(
            plan,
            self.output,
            x,
            clusters,
            self.ordering,
            tokens,
            scores := plan.scratch(rows, (scored,)),
            self.run,
        )
        select_best(plan, scores, None, ids, logits, labels=tokens)


class GemmaAssistant(DraftNetwork):
    """Gemma's drafter. Each step has one row, at the trunk's position. It stores and prefills nothing."""

    kind, most_chunk_rows = "mtp", 0
    layers: list[GemmaBlock]

    def __init__(self, load: Loader, trunk: Network) -> None:
        assert isinstance(trunk, Gemma4)
        self.sizes = s = GemmaSizes(Keys(load.file))
        self.trunk, self.embedding, self.rope, self.layout = trunk, trunk.embedding, trunk.rope, StateLayout()
        self.taps, self.tap_shape = (len(trunk.layers),), (1, outer := trunk.width)
        self.pre_projection = load.matrix("nextn.pre_projection", s.width, 2 * outer)
        self.post_projection = load.matrix("nextn.post_projection", outer, s.width)
        self.layers = [
            GemmaBlock(block, s, index, trunk.borrowed_attention(block, s, index, unstored=True))
            for index, block in enumerate(map(load.block, range(s.layers)))
        ]
        self.output_norm = load.floats("output_norm", (s.width,))
        self.output = load.matrix(
            "output" if "output" in load else "token_embd", self.embedding.rows, s.width
        )
        load.ignore("rope_freqs", "token_embd")
        self.hidden = load.backend.allocate((1, outer), np.float32, zeroed=True)  # from one step to the next
        self.centroids = Centroids(load, self.output) if "masked_embd_centroids" in load else None
        if not self.centroids:
            self.ranking = Ranking(load, self.output, self.candidates)
        self.count_bytes(load, (self.centroids or self.ranking.low_bit).nbytes)

    @property
    def width(self) -> int:
        return self.sizes.width

    @property
    def listed_ranking(self) -> Ranking | None:
        return None if self.centroids else self.ranking

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        trunk, outer = self.trunk, self.trunk.width
        with plan.scope():
            joined = plan.activations(1, 2 * outer)
            embedded, state = (joined.flat()[at : at + outer].reshape(1, outer) for at in (0, outer))
            expand(plan, inputs.token_rows, self.embedding.type, embedded, outer**0.5)
            if inputs.step:
                as_halves(plan, self.hidden, y=state)
            else:
                join_taps(plan, [0], self.tap_shape, trunk.sizes.eps, trunk.output_norm, y=state)
            linear(plan, [self.pre_projection], joined, residual.values)
        for block in self.layers:
            block.record(plan, inputs, residual)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        x = norm(plan, residual.values, self.output_norm, self.sizes.eps)
        linear(plan, [self.post_projection], x, self.hidden)
        return x

    def record_candidates(self, plan: Plan, inputs: Inputs, x: Buffer, ids: Buffer, logits: Buffer) -> None:
        (self.centroids or self.ranking).record(plan, x, ids, logits)
