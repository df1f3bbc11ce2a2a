"""DFlash (`dflash`), which drafts a block in one pass, and the heads that DFlash 2 and DSpark add."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS, GATED_HEADROOM, HEADROOM
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix
from hipfire_cli.families.draft_network import Ranking, SeparateDrafter
from hipfire_cli.families.layers import Block, DenseFeedForward, SelfAttention, load_norm
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.sizes import MAX_TAPS
from hipfire_cli.ops.attention import attention_store
from hipfire_cli.ops.drafting import convolve_input, convolve_into
from hipfire_cli.ops.linear import linear, norm, swiglu
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.sampling import POOL
from hipfire_cli.settings import MAX_DEPTH
from hipfire_cli.weights.draft_checkpoint import MASK_TOKEN_KEY
from hipfire_cli.weights.tensor import F32, Tensor


class Convolution:
    """Mixes each row of a layer's input, and then of its output, with the rows before it."""

    def __init__(self, load: Loader, name: str, width: int, taps: int, group: int) -> None:
        self.base = load.floats(f"{name}_conv_base", (2, taps, width))
        self.projection = load.matrix(f"{name}_conv_proj", 2 * taps * width // group, width)

    def around(self, plan: Plan, x: Buffer, layer: Callable[[Buffer], Buffer], residual: Residual) -> None:
        dynamic = linear(plan, [self.projection], x)
        output = layer(convolve_input(plan, self.base, dynamic, x))
        convolve_into(plan, self.base, dynamic, output, residual.values)


@dataclass(frozen=True)
class ConvolvedBlock(Block):
    attn_conv: Convolution
    ffn_conv: Convolution

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, wanted: slice | None = slice(None)
    ) -> None:
        assert isinstance(self.ffn, DenseFeedForward)
        attn, ffn = self.attn, self.ffn.ffn

        def attend(x: Buffer) -> Buffer:
            return linear(plan, [attn.output], attn.record(plan, inputs, x))

        def feed_forward(x: Buffer) -> Buffer:
            return linear(plan, [ffn.down], swiglu(plan, ffn.gate, ffn.up, x), scale=GATED_HEADROOM)

        with plan.scope():
            self.attn_conv.around(plan, self.attn_input(plan, residual)[0], attend, residual)
        with plan.scope():
            self.ffn_conv.around(plan, self.ffn_input(plan, residual)[0], feed_forward, residual)


class Selector:
    """DFlash 2's score for one token following another. The host reads the few rows that it needs."""

    def __init__(self, load: Loader, width: int, vocabulary: int) -> None:
        rank = load.tensor("selector_hidden", (-1, width)).shape[0]
        self.hidden = load.matrix("selector_hidden", rank, width)
        self.predecessor, self.successor = (
            load.tensor(f"selector_{role}", (vocabulary, rank)) for role in ("predecessor", "successor")
        )


class Markov:
    """DSpark's bias on the logits: `w2` times the `w1` row of the token before."""

    def __init__(self, load: Loader, vocabulary: int, token_ids: NDArray[np.int32]) -> None:
        stored = load.file.tensors.get("markov_w1.weight")
        self.rank = stored.shape[-1] if stored else 1
        rows = load.tensor("markov_w1", (vocabulary, self.rank)).data
        self.w1, self.w2 = (
            load.table("markov_w1", self.rank),
            load.matrix("markov_w2", len(token_ids), self.rank),
        )
        self.drafted_rows, self.tokens = load.backend.upload(rows[token_ids]), load.backend.upload(token_ids)


class Confidence:
    """DSpark's log odds that a draft is accepted, from its hidden state and perhaps its Markov row."""

    def __init__(self, load: Loader, width: int, rank: int) -> None:
        weights = load.tensor("conf_proj", (width + rank,), (width,)).floats()
        self.bias = load.tensor("conf_proj.bias", (1,)).floats().item()
        self.of_hidden = _one_row(load, weights[:width])
        self.of_markov = _one_row(load, weights[width:]) if len(weights) > width else None


def _one_row(load: Loader, weights: NDArray[np.float32]) -> Matrix:
    tensor = Tensor("", F32, (1, len(weights)), Path(), 0, weights.view(np.uint8)[None])
    return load.backend.upload_matrix(replace(HostMatrix.of(tensor), source=None))


class DFlash(SeparateDrafter):
    """A block drafter. Its cache comes from the trunk's taps; only a block, never committed, runs layers.

    Row `first_draft` of a block predicts the token after the anchor, and each later row the next.
    """

    layers: list[Block]

    def __init__(self, load: Loader, trunk: Network) -> None:
        super().__init__(load, trunk, None, adjacent=False)
        s, keys, vocabulary = self.sizes, self.keys, trunk.embedding.rows
        self.kind = "dspark" if "markov_w1" in load else "dflash"
        self.first_draft = 0 if keys.values.flag("sample_from_anchor", self.kind == "dspark") else 1
        self.block = min(keys.size("block_size", least=1 + self.first_draft), DECODE_ROWS)
        self.drafts = min(self.block - self.first_draft, MAX_DEPTH)
        self.mask_token = load.file.metadata.integer(MASK_TOKEN_KEY)
        if not 0 <= self.mask_token < vocabulary:
            raise keys.refuse(f"its mask token, {self.mask_token}, is not among the model's {vocabulary}")
        self.embedding_scale, self.logit_scale, self.softcap = (
            keys.positive(key) if keys.values.number(key, 0) else unset
            for key, unset in (
                ("embedding_scale", 1.0),
                ("logit_scale", 1.0),
                ("final_logit_softcapping", 0.0),
            )
        )

        self.fused_norm = load.floats("enc.output_norm", (s.width,))
        self.selector = Selector(load, s.width, vocabulary) if "selector_hidden" in load else None
        self.layers = [self._load_block(load.block(index), index) for index in range(s.layers)]
        self.final = load_norm(load, s, "output_norm")
        self.markov, rank = None, 0
        if self.kind == "dspark":
            if self.selector or (self.logit_scale, self.softcap) != (1, 0):
                raise keys.refuse("a Markov head is not supported with a selector, or with scaled logits")
            every = np.arange(vocabulary, dtype=np.int32)
            self.markov = Markov(load, vocabulary, every if self.token_ids is None else self.token_ids)
            rank = self.markov.rank
        else:
            self.candidates = (
                keys.size("selector_top_k", POOL, default=16) if self.selector else self.candidates
            )
            self.ranking = Ranking(load, self.output, self.candidates, self.token_ids)
        self.confidence = Confidence(load, s.width, rank) if "conf_proj" in load else None
        self.count_bytes(load, (self.output if self.markov else self.ranking.low_bit).nbytes)

    def _load_block(self, load: Loader, index: int) -> Block:
        s, keys, layer = self.sizes, self.keys, self.attention(load, index)
        causal = keys.values.flag("attention.causal", False)
        if layer.window:
            causal = keys.values.flag("attention.sliding_window_causal", causal)
        if "attn_qkv" in load or "attn_q.bias" in load:
            raise keys.refuse("a block drafter with a merged attn_qkv, or with a bias, is not supported")
        parts = (
            load_norm(load, s, "attn_norm"),
            SelfAttention(load, s.width, replace(layer, sees_ahead=not causal)),
            load_norm(load, s, "ffn_norm"),
            DenseFeedForward(load, s, s.ffn_width),
        )
        if "attn_conv_base" not in load:
            return Block(*parts)
        sizes = (
            s.width,
            keys.size("conv_kernel_size", MAX_TAPS, default=2),
            keys.divisor("conv_group_size", s.width, 16),
        )
        return ConvolvedBlock(*parts, Convolution(load, "attn", *sizes), Convolution(load, "ffn", *sizes))

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        """Records a step: 0 writes committed rows to the cache, and 1 is a block."""
        if inputs.step:
            expand(plan, inputs.token_rows, self.embedding.type, residual.values, self.embedding_scale)
            for block in self.layers:
                block.record(plan, inputs, residual)
            return
        z = norm(plan, self.record_fused(plan), self.fused_norm, self.sizes.eps / HEADROOM**2)
        for block in self.layers:
            attn = block.attn
            assert isinstance(attn, SelfAttention)
            with plan.scope():
                projected = linear(plan, attn.projections[1:], z)
                attention_store(plan, replace(attn.layer, heads=0), attn.cache, inputs.angles, projected)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return self.final(plan, residual)[0]
