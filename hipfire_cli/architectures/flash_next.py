"""Qwen3.8 Flash-Next (`qwen4exp`) and its MTP head. Attributes are named as the GGUF tensors."""

from hipfire_cli.architectures.flash_next_sizes import Sizes, trunk_layers
from hipfire_cli.architectures.loader import Keys, Loader
from hipfire_cli.architectures.network import Inputs
from hipfire_cli.architectures.ngrams import Ngrams
from hipfire_cli.architectures.rope import Rope
from hipfire_cli.backends.abi import TILE, Arguments
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.attention import Attention, Indexer, attend, attention_store
from hipfire_cli.ops.deltanet import DeltaNet, deltanet
from hipfire_cli.ops.experts import Experts, FeedForward, experts_into
from hipfire_cli.ops.linear import head_input, linear, linear_into
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.ple import Ple, ple_into


def load_stream_norm(load: Loader, s: Sizes, name: str) -> Buffer:
    return load.floats(name, (s.streams * s.width,), (s.streams, s.width))


def load_mixer(load: Loader, s: Sizes, name: str, *, injects: bool = True) -> Mixer:
    wide = s.streams * s.width
    parts = {f"{name}_down": s.rank} | ({f"{name}_inject": s.streams} if injects else {})
    down = load.merged(f"{name}_down_inject", parts, wide)
    return Mixer(
        load_stream_norm(load, s, f"{name}_norm"),
        down,
        load.matrix(f"{name}_up", wide, s.rank),
        s.rank,
        s.eps,
    )


def load_feed_forward(load: Loader, s: Sizes, suffix: str, inner: int, count: int) -> FeedForward:
    if f"ffn_gate_up_{suffix}" in load and inner % TILE == 0:
        gate, up = load.matrix(f"ffn_gate_up_{suffix}", count, 2 * inner, s.width).halves()
    else:
        gate, up = (load.matrix(f"ffn_{part}_{suffix}", count, inner, s.width) for part in ("gate", "up"))
    return FeedForward(gate, up, load.matrix(f"ffn_down_{suffix}", count, s.width, inner))


class GatedDeltaNet:
    def __init__(self, load: Loader, s: Sizes) -> None:
        heads, values = s.value_heads, s.value_heads * s.state_size
        channels = 2 * s.key_heads * s.state_size + values
        self.projections = [
            *load.merged("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}, s.width),
            *load.merged("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": values}, s.width),
        ]
        self.layer = DeltaNet(
            conv=load.floats("ssm_conv1d", (channels, s.taps)),
            decay_rate=load.floats("ssm_a", (heads,)),
            decay_bias=load.floats("ssm_dt.bias", (heads,)),
            norm=load.floats("ssm_norm", (s.state_size,)),
            key_heads=s.key_heads,
            eps=s.eps,
        )
        self.state = load.deltanet_state(self.layer)
        self.output = load.matrix("ssm_out", s.width, values)

    def record(self, plan: Plan, inputs: Inputs, x: Buffer) -> Buffer:
        return deltanet(plan, self.layer, self.state, inputs.cursor, linear(plan, self.projections, x))


class SparseAttention:
    def __init__(self, load: Loader, s: Sizes, block: int) -> None:
        queries, keys = s.heads * s.head_size, s.kv_heads * s.head_size
        outputs = {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys}
        outputs |= {"indexer.q_proj": s.index_heads * s.index_size, "indexer.k_proj": s.index_size}
        self.projections = [load.matrix(name, count, s.width) for name, count in outputs.items()]
        index_norms = (load.floats(f"indexer.{part}_norm", (s.index_size,)) for part in "qk")
        self.layer = Attention(
            s.heads, s.kv_heads, s.head_size, s.eps, gated=True,
            query_norm=load.floats("attn_q_norm", (s.head_size,)),
            key_norm=load.floats("attn_k_norm", (s.head_size,)),
            indexer=Indexer(s.index_heads, block, s.index_budget // block, *index_norms),
        )  # fmt: skip
        self.cache = load.attention_cache(self.layer)
        self.output = load.matrix("attn_output", s.width, queries)

    def store(self, plan: Plan, inputs: Inputs, x: Buffer) -> Arguments:
        projected = linear(plan, self.projections, x)
        return attention_store(plan, self.layer, self.cache, inputs.cursor, inputs.angles, projected)

    def record(self, plan: Plan, inputs: Inputs, x: Buffer) -> Buffer:
        return attend(plan, self.store(plan, inputs, x))


class NgramEmbedding:
    def __init__(self, load: Loader, s: Sizes, ngrams: Ngrams) -> None:
        wide = s.streams * s.width
        self.ngrams = ngrams
        self.ple_key = load.matrix("ple_key", wide, ngrams.width)
        self.ple_value = load.matrix("ple_value", s.width, ngrams.width)
        key, query, conv = (
            load_stream_norm(load, s, f"ple_norm_{part}") for part in ("key", "query", "conv")
        )
        self.layer = Ple(key, query, conv, load.floats("ple_conv1d", (wide, s.ple_taps)), ngrams.size, s.eps)
        self.ring = load.ple_ring(self.layer)

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        embedded = plan.activations("ngram embedding", len(residual), self.ngrams.width)
        expand(plan, inputs.ngram_rows(), self.ngrams.table.type, embedded)
        projected = linear(plan, [self.ple_key, self.ple_value], embedded)
        ple_into(plan, self.layer, self.ring, inputs.cursor, projected, residual)


class Block:
    def __init__(
        self, load: Loader, s: Sizes, attn: GatedDeltaNet | SparseAttention, ple: NgramEmbedding | None = None
    ) -> None:
        self.ple, self.attn = ple, attn
        self.hc_attn, self.hc_ffn = load_mixer(load, s, "hc_attn"), load_mixer(load, s, "hc_ffn")
        router = [
            load.matrix("ffn_gate_inp", s.experts, s.width),
            load.matrix("ffn_gate_inp_shexp", 1, s.width),
        ]
        routed = load_feed_forward(load, s, "exps", s.expert_width, s.experts)
        self.experts = Experts(
            router, routed, load_feed_forward(load, s, "shexp", s.shared_width, 1), s.experts_used
        )

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer, wanted: slice = slice(None)) -> None:
        """Every row reaches the caches; only those `wanted` go on from there."""
        if self.ple:
            self.ple.record(plan, inputs, residual)
        x, inject = mix(plan, self.hc_attn, residual)
        attended, residual = self.attn.record(plan, inputs, x)[wanted], residual[wanted]
        linear_into(plan, self.attn.output, attended, residual, inject and inject[wanted])
        x, inject = mix(plan, self.hc_ffn, residual)
        experts_into(plan, self.experts, x, residual, inject)


class FlashNext:
    recurrent = True

    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        self.sizes = s = Sizes(keys)
        self.streams = s.streams
        self.rope = Rope(keys, load, min(s.head_size, s.index_size), look_back=max(s.blocks) - 1)
        self.ngrams = Ngrams(keys, load) if s.ple_layers else None
        self.embedding, self.output = load.vocabulary(s.width)
        self.output_hc = load_mixer(load, s, "output_hc", injects=False)
        self.blocks = [self._load_block(load.block(index), index) for index in range(s.layers)]
        self.token_bytes = load.token_bytes(s.experts_used)

    def _load_block(self, load: Loader, index: int) -> Block:
        s = self.sizes
        attn = GatedDeltaNet(load, s) if s.recurrent[index] else SparseAttention(load, s, s.blocks[index])
        ple = NgramEmbedding(load, s, self.ngrams) if self.ngrams and index in s.ple_layers else None
        return Block(load, s, attn, ple)

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        for block in self.blocks:
            block.record(plan, inputs, residual)

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        return mix(plan, self.output_hc, residual)[0]


class FlashNextHead:
    """It shares the trunk's embedding and output matrix; a sidecar's copies of them stay unread."""

    def __init__(self, load: Loader, trunk: FlashNext) -> None:
        s, load = trunk.sizes, load.block(trunk_layers(Keys(load.file)))
        self.trunk = trunk
        self.eh_proj = load.matrix("nextn.eh_proj", s.width, 2 * s.width)
        self.enorm = load.floats("nextn.enorm", (s.width,))
        self.hnorm = load_stream_norm(load, s, "nextn.hnorm")
        self.attn = SparseAttention(load, s, s.blocks[-1])
        self.block = Block(load, s, self.attn)
        self.hc_head = load_mixer(load, s, "nextn.hc_head", injects=False)

    def record(
        self, plan: Plan, inputs: Inputs, hidden: Buffer, residual: Buffer, wanted: slice | None
    ) -> None:
        s = self.trunk.sizes
        embedded = plan.scratch("next embedding", len(residual), (s.width,))
        expand(plan, inputs.token_rows, self.trunk.embedding.type, embedded)
        joined = head_input(plan, inputs.cursor, embedded, hidden, (self.enorm, self.hnorm), s.eps)
        linear(plan, [self.eh_proj], joined, residual)
        if wanted is None:
            self.attn.store(plan, inputs, mix(plan, self.block.hc_attn, residual)[0])
        else:
            self.block.record(plan, inputs, residual, wanted)

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        return mix(plan, self.hc_head, residual)[0]
