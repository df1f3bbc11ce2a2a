"""Gemma 4 (`gemma4`): dense or with experts, and with or without per-layer inputs and shared caches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.abi import GATED_HEADROOM, GROUP, HEADROOM
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.layers import SelfAttention, load_experts, load_feed_forward
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.rope import Rope
from hipfire_cli.families.sizes import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ExpertSizes, Keys
from hipfire_cli.ops.attention import Attention
from hipfire_cli.ops.experts import experts_into
from hipfire_cli.ops.gemma import add_normed, gate_layer_input
from hipfire_cli.ops.linear import linear, norm, swiglu
from hipfire_cli.ops.movement import as_halves, expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.vision import place_pictures

# A sliding layer keeps this many positions besides its window, so a longer chunk would cost much memory.
_MOST_CHUNK_ROWS = 512
_OLLAMA_SCALES = "ffn_gate_inp.per_expert_scale"


class GemmaSizes:
    """The lists are by layer."""

    def __init__(self, keys: Keys) -> None:
        self.layers, self.width, self.eps = (
            keys.size("block_count", MAX_LAYERS),
            keys.hidden_width(),
            keys.eps(),
        )
        self.sliding = keys.per_layer("attention.sliding_window_pattern", self.layers, 1, least=0)
        self.heads = keys.per_layer("attention.head_count", self.layers, MAX_HEADS)
        self.ffn_widths = keys.per_layer("feed_forward_length", self.layers)
        self.full_head, self.sliding_head = (
            keys.head_size(f"attention.key_length{end}") for end in ("", "_swa")
        )
        self.head_sizes = [self.sliding_head if sliding else self.full_head for sliding in self.sliding]
        keys.neutral("attention.scale", (1, 0))

    def query_norm(self, load: Loader, index: int) -> Buffer:
        """The queries' norm, scaled up: the kernels divide scores by the head's root, and Gemma does not."""
        size = self.head_sizes[index]
        return load.backend.upload(load.tensor("attn_q_norm", (size,)).floats() * np.float32(size**0.5))


class GemmaExperts:
    """Gemma's experts, which run beside the dense feed-forward, and choose by a norm of their own."""

    def __init__(self, load: Loader, s: GemmaSizes, sizes: ExpertSizes) -> None:
        name = _OLLAMA_SCALES if _OLLAMA_SCALES in load else "ffn_down_exps.scale"
        scales, router = load.floats(name, (sizes.count,)), load.tensor("ffn_gate_inp.scale", (s.width,))
        self.router_norm = load.backend.upload(router.floats() * np.float32(s.width**-0.5))
        self.experts = replace(
            load_experts(load, s.width, sizes), scales=scales, gelu=True, divided_by=HEADROOM
        )
        self.input_norm, self.eps = load.floats("pre_ffw_norm_2", (s.width,)), s.eps
        self.output_norms = [load.floats(f"post_ffw_norm_{branch}", (s.width,)) for branch in (1, 2)]

    def record(self, plan: Plan, r: Buffer) -> tuple[Buffer, list[Buffer]]:
        router_x, x = (norm(plan, r, weight, self.eps) for weight in (self.router_norm, self.input_norm))
        y = plan.scratch(len(r), r.shape[1:])
        experts_into(plan, self.experts, x, replace(Residual.over(plan, y), replaced=True), None, router_x)
        return y, self.output_norms


class LayerInputs:
    """A row of a table for each token, with a part for each layer."""

    heads, size = 1, 0
    picture_token: int | None = 0

    def __init__(self, load: Loader, s: GemmaSizes, width: int, vocabulary: int) -> None:
        load.tensor("per_layer_token_embd", (vocabulary, s.layers * width))
        self.table, self.shape, self.eps = (
            load.table("per_layer_token_embd", s.layers * width),
            (s.layers, width),
            s.eps,
        )
        # Each device makes them again, since they are many times the residual's size.
        self.weights = {
            first: (
                own.matrix("per_layer_model_proj", s.layers * width, s.width),
                own.floats("per_layer_proj_norm", (width,)),
            )
            for first, own in load.each_device().items()
        }

    def rows(self, spans: Iterable[tuple[Sequence[int], Sequence[int]]]) -> list[int]:
        return [token for _, ids in spans for token in ids]

    def record(self, plan: Plan, inputs: Inputs, embedded: Buffer) -> Buffer:
        rows, (layers, width) = len(embedded), self.shape
        projection, weight = self.weights[inputs.layers.start]
        joined = plan.scratch(rows, (layers * width,))
        with plan.scope():
            projected = linear(plan, [projection], as_halves(plan, embedded, projection.inputs**-0.5))
            expand(plan, inputs.table_rows(), self.table.type, joined, width**0.5)
            add_normed(
                plan, joined.reshape(rows * layers, width), projected, weight, self.eps, scale=0.5**0.5
            )
        return joined.reshape(rows, layers, width)


class GemmaBlock:
    """Gemma's layer, in which each branch has a norm before it and another after it."""

    def __init__(
        self,
        load: Loader,
        s: GemmaSizes,
        index: int,
        attn: SelfAttention,
        experts: GemmaExperts | None = None,
        input_width: int = 0,
    ) -> None:
        self.index, self.eps, self.attn, self.experts = index, s.eps, attn, experts
        names = (
            "attn_norm",
            "post_attention_norm",
            "ffn_norm",
            "post_ffw_norm",
            *["post_norm"] * bool(input_width),
        )
        self.norms = {name: load.floats(name, (s.width,)) for name in names}
        self.ffn = load_feed_forward(load, s.width, "", s.ffn_widths[index])
        if input_width:
            self.input_gate = load.matrix("inp_gate", input_width, s.width)
            self.input_projection = load.matrix("proj", s.width, input_width)
        self.scale = (
            load.tensor("layer_output_scale", (1,)).floats().item() if "layer_output_scale" in load else 1
        )

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, layer_inputs: Buffer | None = None
    ) -> None:
        r, norms, eps, ffn = residual.values, self.norms, self.eps, self.ffn
        with plan.scope():
            attended = self.attn.record(plan, inputs, norm(plan, r, norms["attn_norm"], eps))
            add_normed(plan, r, linear(plan, [self.attn.output], attended), norms["post_attention_norm"], eps)
        with plan.scope():
            x = norm(plan, r, norms["ffn_norm"], eps)
            routed = self.experts.record(plan, r) if self.experts else None
            hidden = swiglu(plan, ffn.gate, ffn.up, x, gelu=True)
            y = linear(plan, [ffn.down], hidden, scale=GATED_HEADROOM / HEADROOM)
            scale = 1 if layer_inputs else self.scale
            add_normed(
                plan, r, y, norms["post_ffw_norm"], eps, divided_by=HEADROOM, scale=scale, second=routed
            )
        if layer_inputs:
            with plan.scope():
                gates = linear(plan, [self.input_gate], as_halves(plan, r, 1 / HEADROOM))
                y = linear(
                    plan, [self.input_projection], gate_layer_input(plan, gates, layer_inputs, self.index)
                )
                add_normed(plan, r, y, norms["post_norm"], eps, divided_by=HEADROOM, scale=self.scale)


class Gemma4(Network):
    layers: list[GemmaBlock]
    lookup: LayerInputs | None
    most_chunk_rows = _MOST_CHUNK_ROWS

    def __init__(self, load: Loader) -> None:
        self.keys = keys = Keys(load.file)
        self.sizes = s = GemmaSizes(keys)
        self.rope = Rope(keys, load, s.full_head, sliding_head=s.sliding_head)
        self.embedding, self.output = load.vocabulary(s.width)
        self.output_norm = load.floats("output_norm", (s.width,))
        self.logit_cap = keys.positive(key) if keys.values.number(key := "final_logit_softcapping", 0) else 0
        width = keys.one_of(
            "embedding_length_per_layer_input", range(0, MAX_WIDTH, GROUP), f"a multiple of {GROUP}", 0
        )
        self.lookup = LayerInputs(load, s, width, self.embedding.rows) if width else None
        experts = ExpertSizes(keys, shared=False) if keys.values.integer("expert_count", 0) else None
        self.last_cached: dict[int, SelfAttention] = {}  # of the full layers, and of the sliding ones
        self._owners: dict[int, int] = {}  # those layers' numbers
        self.two_way_rows = load.two_way_rows
        # The last device's is enough.
        self._chunk_rows = max(min(load.backend.chunk_rows, self.most_chunk_rows), self.two_way_rows)
        self.layers = []
        for index in range(s.layers):
            block = load.block(index)
            attn = self._load_attention(block, index)
            self.layers.append(
                GemmaBlock(block, s, index, attn, GemmaExperts(block, s, experts) if experts else None, width)
            )
        self.layout, self.token_bytes = load.layout, load.token_bytes(experts.used if experts else 1)

    def _load_attention(self, load: Loader, index: int) -> SelfAttention:
        s, keys, sliding = self.sizes, self.keys, self.sizes.sliding[index]
        if index >= s.layers - keys.size("attention.shared_kv_layers", s.layers, least=0, default=0):
            load.ignore("attn_k", "attn_v", "attn_k_norm")
            return self.borrowed_attention(load, s, index)
        kv_heads = keys.per_layer("attention.head_count_kv", s.layers, MAX_HEADS)[index]
        keys.require(s.heads[index] % kv_heads == 0, "attention.head_count_kv", "a divisor of the head count")
        window = keys.size("attention.sliding_window") if sliding else 0
        layer = Attention(
            s.heads[index], kv_heads, s.head_sizes[index], s.eps,
            query_norm=s.query_norm(load, index), key_norm=load.floats("attn_k_norm", (s.head_sizes[index],)),
            window=window, slots=window and window + self._chunk_rows,
            rope_pairs=self.rope.sliding_pairs if sliding else self.rope.full_pairs,
            values_are_keys="attn_v" not in load and "attn_qkv" not in load, normed_values=True,
        )  # fmt: skip
        self.last_cached[sliding], self._owners[sliding] = SelfAttention(load, s.width, layer), index
        return self.last_cached[sliding]

    def borrowed_attention(
        self, load: Loader, s: GemmaSizes, index: int, *, unstored: bool = False
    ) -> SelfAttention:
        """A layer that has only queries, and reads the last cache of its kind."""
        owner = self.last_cached.get(s.sliding[index])
        if not owner or owner.layer.size != s.head_sizes[index] or s.heads[index] % owner.layer.kv_heads:
            raise Keys(load.file).refuse(
                f"layer {index} has no keys of its own, and no other's fit its heads"
            )
        layer = replace(
            owner.layer,
            heads=s.heads[index],
            query_norm=s.query_norm(load, index),
            stores=False,
            unstored=unstored,
        )
        self.last_cut = min(self.last_cut, self._owners[s.sliding[index]])
        return SelfAttention(load, s.width, layer, cache=owner.cache)

    def record(
        self, plan: Plan, inputs: Inputs, residual: Residual, tap: Callable[[int], None], wanted: slice | None
    ) -> None:
        embedded = residual.values
        if self.lookup and inputs.layers.start:
            embedded = plan.scratch(len(residual), embedded.shape[1:])
        if self.lookup or not inputs.layers.start:
            expand(plan, inputs.token_rows, self.embedding.type, embedded, self.sizes.width**0.5)
            place_pictures(plan, inputs.pictures, embedded)
        layer_inputs = self.lookup.record(plan, inputs, embedded) if self.lookup else None
        for index in inputs.layers:
            tap(index)
            self.layers[index].record(plan, inputs, residual, layer_inputs)

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return norm(plan, residual.values, self.output_norm, self.sizes.eps)
