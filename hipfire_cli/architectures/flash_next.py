"""Qwen3.8 Flash-Next (`qwen4exp`) and its MTP head."""

from dataclasses import replace

from hipfire_cli.architectures.flash_next_sizes import FlashNextSizes
from hipfire_cli.architectures.layers import (
    Block,
    GatedDeltaNet,
    MixtureOfExperts,
    Reader,
    SelfAttention,
    load_stream_norm,
    normed_attention,
)
from hipfire_cli.architectures.loader import Keys, Loader
from hipfire_cli.architectures.mtp import MtpHead
from hipfire_cli.architectures.network import HeadNetwork, Inputs
from hipfire_cli.architectures.ngrams import Ngrams
from hipfire_cli.architectures.rope import Rope
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.attention import Indexer
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.ple import Ple, ple_into
from hipfire_cli.weights.sidecar import is_sidecar


def load_mixer(load: Loader, s: FlashNextSizes, name: str, *, injects: bool = True, norm: str = "") -> Reader:
    wide = s.streams * s.width
    parts = {f"{name}_down": s.rank} | ({f"{name}_inject": s.streams} if injects else {})
    down, up = load.merged(f"{name}_down_inject", parts, wide), load.matrix(f"{name}_up", wide, s.rank)
    mixer = Mixer(load_stream_norm(load, s, norm or f"{name}_norm"), down, up, s.rank, s.eps)
    return lambda plan, residual: mix(plan, mixer, residual)


def load_head_mixer(load: Loader, s: FlashNextSizes) -> Reader:
    """Converters disagree on its name. `output_hc` is the head's in a sidecar, but the trunk's in a trunk."""
    name = "nextn.hc" if "nextn.hc_down" in load else "nextn.hc_head"
    if f"{name}_down" in load or not is_sidecar(load.file):
        return load_mixer(load, s, name, injects=False)
    norm = f"{load.prefix}nextn.shared_head_norm" if "nextn.shared_head_norm" in load else ""
    return load_mixer(replace(load, prefix=""), s, "output_hc", injects=False, norm=norm)


def load_sparse_attention(load: Loader, s: FlashNextSizes, block: int) -> SelfAttention:
    outputs = {"q": s.index_heads * s.index_size, "k": s.index_size}
    projections = [load.matrix(f"indexer.{part}_proj", count, s.width) for part, count in outputs.items()]
    norms = (load.floats(f"indexer.{part}_norm", (s.index_size,)) for part in outputs)
    indexer = Indexer(s.index_heads, block, s.index_budget // block, *norms)
    layer = replace(normed_attention(load, s, gated=True), indexer=indexer)
    return SelfAttention(load, s, layer, projections)


class NgramEmbedding:
    def __init__(self, load: Loader, s: FlashNextSizes, ngrams: Ngrams) -> None:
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
        expand(plan, inputs.ngram_rows(), self.ngrams.table.type, embedded, self.ngrams.table.scale)
        projected = linear(plan, [self.ple_key, self.ple_value], embedded)
        ple_into(plan, self.layer, self.ring, inputs.cursor, projected, residual)


class FlashNext:
    recurrent = True

    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        self.sizes = s = FlashNextSizes(keys)
        self.streams = s.streams
        self.rope = Rope(keys, load, min(s.head_size, s.index_size), look_back=max(s.blocks) - 1)
        self.ngrams = Ngrams(keys, load) if s.ple_layers else None
        self.embedding, self.output = load.vocabulary(s.width)
        self.output_hc = load_mixer(load, s, "output_hc", injects=False)
        self.layers = [self._load_layer(load.block(index), index) for index in range(s.layers)]
        self.token_bytes = load.token_bytes(s.experts.used)

    def _load_layer(self, load: Loader, index: int) -> tuple[NgramEmbedding | None, Block]:
        s = self.sizes
        ple = NgramEmbedding(load, s, self.ngrams) if self.ngrams and index in s.ple_layers else None
        if s.recurrent[index]:
            return ple, self._block(load, GatedDeltaNet(load, s, silu_gate=False))
        return ple, self._block(load, load_sparse_attention(load, s, s.blocks[index]))

    def load_head(self, load: Loader) -> HeadNetwork:
        s = self.sizes
        block = self._block(load, load_sparse_attention(load, s, s.blocks[-1]))
        return MtpHead(load, s, self.embedding, block, load_head_mixer(load, s))

    def _block(self, load: Loader, attn: SelfAttention | GatedDeltaNet) -> Block:
        s = self.sizes
        hc_attn, hc_ffn = load_mixer(load, s, "hc_attn"), load_mixer(load, s, "hc_ffn")
        return Block(hc_attn, attn, hc_ffn, MixtureOfExperts(load, s, s.experts))

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        for ple, block in self.layers:
            if ple:
                ple.record(plan, inputs, residual)
            block.record(plan, inputs, residual)

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        return self.output_hc(plan, residual)[0]
