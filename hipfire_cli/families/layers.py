"""The layers that the families are built from. Each loads its tensors, and records its ops."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hipfire_cli.backends.abi import GATED_HEADROOM, TILE, Arguments
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.rope import Rope
from hipfire_cli.families.sizes import ExpertSizes, HybridSizes, Keys, Sizes
from hipfire_cli.ops.attention import Attention, AttentionCache, attend, attention_store
from hipfire_cli.ops.deltanet import DeltaNet, DeltaNetState, deltanet
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.linear import linear, linear_into, norm, swiglu
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.texts import attend_texts

# From the residual to a layer's input, and the weights with which its output joins the streams (None for 1).
PreNorm = Callable[[Plan, Residual], tuple[Buffer, Buffer | None]]


def load_norm(load: Loader, s: Sizes, name: str, *, in_place: bool = False) -> PreNorm:
    weight = load.floats(name, (s.width,))
    return lambda plan, residual: (norm(plan, residual.values, weight, s.eps, in_place=in_place), None)


def load_stream_norm(load: Loader, s: Sizes, name: str) -> Buffer:
    return load.floats(name, (s.streams * s.width,), (s.streams, s.width))


def plain_attention(s: Sizes) -> Attention:
    return Attention(s.heads, s.kv_heads, s.head_size, s.eps)


def normed_attention(load: Loader, s: Sizes, *, gated: bool) -> Attention:
    """Attention with a norm on each head of the queries and keys."""
    query_norm, key_norm = (load.floats(f"attn_{part}_norm", (s.head_size,)) for part in "qk")
    return replace(plain_attention(s), gated=gated, query_norm=query_norm, key_norm=key_norm)


class SelfAttention:
    def __init__(
        self,
        load: Loader,
        width: int,
        layer: Attention,
        indexing: Sequence[Matrix] = (),
        *,
        inputs: int = 0,
        cache: AttentionCache | None = None,
    ) -> None:
        """`indexing` projects the queries and the key of its indexer. `inputs` is by default the width.

        A layer that stores nothing is given another's `cache`.
        """
        queries, keys = layer.heads * layer.size, layer.kv_heads * layer.size * layer.stores
        sizes = {
            "attn_q": queries << layer.gated,
            "attn_k": keys,
            "attn_v": keys * (not layer.values_are_keys),
        }
        outputs = {name: size for name, size in sizes.items() if size}
        self.projections = [*load.merged("attn_qkv", outputs, inputs or width), *indexing]
        if not indexing and ("attn_q.bias" in load or "attn_qkv.bias" in load):
            parts = {"attn_qkv": sum(outputs.values())} if "attn_qkv.bias" in load else outputs
            biases = [load.tensor(f"{name}.bias", (size,)).floats() for name, size in parts.items()]
            layer = replace(layer, bias=load.backend.upload(np.concatenate(biases)))
        self.layer, self.cache = layer, cache or AttentionCache(load.layout, layer)
        self.output = load.matrix("attn_output", width, queries)

    def with_window(self, window: int) -> "SelfAttention":
        changed = copy.copy(self)
        changed.layer = replace(self.layer, window=window)
        return changed

    def store(self, plan: Plan, inputs: Inputs, x: Buffer) -> Arguments:
        projected = linear(plan, self.projections, x)
        layer = replace(self.layer, sees_ahead=True) if inputs.two_way and self.layer.window else self.layer
        return attention_store(plan, layer, self.cache, inputs.angles, projected)

    def record(self, plan: Plan, inputs: Inputs, x: Buffer) -> Buffer:
        if inputs.texts:
            projected = linear(plan, self.projections, x)
            return attend_texts(plan, inputs.texts, self.layer, projected, inputs.angles, causal=True)
        return attend(plan, self.store(plan, inputs, x))


class GatedDeltaNet:
    def __init__(self, load: Loader, s: HybridSizes, *, silu_gate: bool) -> None:
        heads, values = s.value_heads, s.value_heads * s.state_size
        channels = 2 * s.key_heads * s.state_size + values
        self.projections = [
            *load.merged("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}, s.width),
            *load.merged("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": values}, s.width),
        ]
        self.layer = DeltaNet(
            conv=load.floats("ssm_conv1d", (channels, s.taps)),
            decay_rate=load.floats("ssm_a", (heads,)),
            decay_bias=load.floats("ssm_dt" if "ssm_dt" in load else "ssm_dt.bias", (heads,)),
            norm=load.floats("ssm_norm", (s.state_size,)),
            key_heads=s.key_heads,
            eps=s.eps,
            silu_gate=silu_gate,
        )
        self.state = DeltaNetState(load.layout, self.layer, eight_bit=load.eight_bit_state)
        self.output = load.matrix("ssm_out", s.width, values)

    def record(self, plan: Plan, inputs: Inputs, x: Buffer) -> Buffer:
        return deltanet(plan, self.layer, self.state, linear(plan, self.projections, x, narrow=True))


def load_feed_forward(load: Loader, width: int, suffix: str, inner: int, count: int = 1) -> FeedForward:
    if f"ffn_gate_up{suffix}" in load and inner % TILE == 0:
        gate, up = load.matrix(f"ffn_gate_up{suffix}", count, 2 * inner, width).halves()
    else:
        gate, up = (load.matrix(f"ffn_{part}{suffix}", count, inner, width) for part in ("gate", "up"))
    return FeedForward(gate, up, load.matrix(f"ffn_down{suffix}", count, width, inner))


def load_experts(load: Loader, width: int, sizes: ExpertSizes) -> Experts:
    router, shared = [load.matrix("ffn_gate_inp", sizes.count, width)], None
    routed = load_feed_forward(load, width, "_exps", sizes.width, sizes.count)
    if sizes.shared_width:
        router.append(load.matrix("ffn_gate_inp_shexp", 1, width))
        shared = load_feed_forward(load, width, "_shexp", sizes.shared_width)
    return Experts(router, routed, shared, sizes.used, load.placement.cache_for(load.prefix, routed))


class DenseFeedForward:
    def __init__(self, load: Loader, s: Sizes, inner: int) -> None:
        self.ffn = load_feed_forward(load, s.width, "", inner)

    def record(self, plan: Plan, x: Buffer, residual: Residual, inject: Buffer | None) -> None:
        hidden = swiglu(plan, self.ffn.gate, self.ffn.up, x)
        linear_into(plan, self.ffn.down, hidden, residual, inject, scale=GATED_HEADROOM)


class MixtureOfExperts:
    def __init__(self, load: Loader, s: Sizes, sizes: ExpertSizes) -> None:
        self.experts = load_experts(load, s.width, sizes)

    def record(self, plan: Plan, x: Buffer, residual: Residual, inject: Buffer | None) -> None:
        experts_into(plan, self.experts, x, residual, inject)


@dataclass(frozen=True)
class Block:
    """A transformer layer: attention or DeltaNet, then a feed-forward, each added into the residual."""

    attn_input: PreNorm
    attn: SelfAttention | GatedDeltaNet
    ffn_input: PreNorm
    ffn: DenseFeedForward | MixtureOfExperts

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, wanted: slice | None = slice(None)
    ) -> None:
        """Records attention. Every row reaches the caches; only those `wanted` go on from there."""
        with plan.scope():
            x, inject = self.attn_input(plan, residual)
            if wanted is None:
                assert isinstance(self.attn, SelfAttention)
                self.attn.store(plan, inputs, x)
                return
            attended, residual = self.attn.record(plan, inputs, x)[wanted], residual[wanted]
            linear_into(plan, self.attn.output, attended, residual, inject and inject[wanted])
        with plan.scope():
            x, inject = self.ffn_input(plan, residual)
            self.ffn.record(plan, x, residual, inject)


class Decoder(Network):
    """The usual stack with one residual stream: blocks, between an embedding and a final norm."""

    norms_in_place = False

    def __init__(self, load: Loader, s: Sizes, experts_used: int = 1) -> None:
        self.rope = Rope(Keys(load.file), load, s.head_size)
        self.embedding, self.output = load.vocabulary(s.width)
        self.output_norm = load_norm(load, s, "output_norm", in_place=self.norms_in_place)
        self.layers = [self.load_block(load.block(index), index) for index in range(s.layers)]
        self.layout, self.token_bytes = load.layout, load.token_bytes(experts_used)

    @abstractmethod
    def load_block(self, load: Loader, index: int) -> Block: ...

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return self.output_norm(plan, residual)[0]
