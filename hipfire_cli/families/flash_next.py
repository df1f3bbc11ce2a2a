"""Qwen3.8 Flash-Next (`qwen4exp`) and its MTP head."""

from dataclasses import dataclass, replace

from hipfire_cli.backends.abi import GROUP
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.layers import (
    Block,
    GatedDeltaNet,
    MixtureOfExperts,
    PreNorm,
    SelfAttention,
    load_stream_norm,
    normed_attention,
)
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.mtp_head import MtpHead
from hipfire_cli.families.network import Inputs, Layer, Network
from hipfire_cli.families.ngram_hash import NgramHash
from hipfire_cli.families.rope import Rope
from hipfire_cli.families.sizes import MAX_TAPS, ExpertSizes, HybridSizes, Keys
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.attention import Indexer
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.mixer import Mixer, mix
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.ple import Ple, ple_into
from hipfire_cli.ops.residual import Residual
from hipfire_cli.weights.sidecar import is_sidecar

MAX_BLOCK = 64
MAX_INDEX_WIDTH = 4096


class FlashNextSizes(HybridSizes):
    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.experts = ExpertSizes(keys)
        self.streams = keys.size("hyper_connection.count", CONSTANTS["MAX_STREAMS"])
        self.rank = keys.size("hyper_connection.low_rank", CONSTANTS["MAX_RANK"])

        index_sizes = range(GROUP, CONSTANTS["HEAD_PART"] + 1, GROUP)
        self.index_size = keys.one_of("attention.indexer.key_length", index_sizes, "32, 64, ... or 256")
        self.index_heads = keys.size("attention.indexer.head_count", MAX_INDEX_WIDTH // self.index_size)
        self.blocks = _block_sizes(keys, self.layers)
        self.index_budget = keys.size("attention.indexer.top_k", 1 << 30, least=max(self.blocks))

        self.ple_layers = keys.values.integers("ple.layers", [])
        keys.require(
            all(0 <= layer < self.layers for layer in self.ple_layers), "ple.layers", "layers of the model"
        )
        self.ple_taps = keys.size("ple.conv_kernel", MAX_TAPS) if self.ple_layers else 0


def _block_sizes(keys: Keys, layers: int) -> list[int]:
    """Each layer's block size, and last the head's. Where the file says 0, the others' size holds."""
    ratios = keys.values.integers("attention.compress_ratios")[: layers + 1]
    usable = any(ratios) and all(0 <= ratio <= MAX_BLOCK for ratio in ratios)
    keys.require(usable, "attention.compress_ratios", f"block sizes of up to {MAX_BLOCK}, not all 0")
    return [ratio or max(ratios) for ratio in ratios + [0] * (layers + 1 - len(ratios))]


def load_mixer(
    load: Loader, s: FlashNextSizes, name: str, *, injects: bool = True, norm: str = ""
) -> PreNorm:
    wide = s.streams * s.width
    parts = {f"{name}_down": s.rank} | ({f"{name}_inject": s.streams} if injects else {})
    down, up = load.merged(f"{name}_down_inject", parts, wide), load.matrix(f"{name}_up", wide, s.rank)
    mixer = Mixer(load_stream_norm(load, s, norm or f"{name}_norm"), down, up, s.rank, s.eps)
    return lambda plan, residual: mix(plan, mixer, residual)


def load_head_mixer(load: Loader, s: FlashNextSizes) -> PreNorm:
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
    return SelfAttention(load, s.width, layer, projections)


class NgramEmbedding:
    """Looks up the hashes of a token's n-grams in a table, and adds what it finds to the residual."""

    def __init__(self, load: Loader, s: FlashNextSizes, hashes: NgramHash) -> None:
        wide = s.streams * s.width
        self.hashes = hashes
        self.ple_key = load.matrix("ple_key", wide, hashes.width)
        self.ple_value = load.matrix("ple_value", s.width, hashes.width)
        key, query, conv = (
            load_stream_norm(load, s, f"ple_norm_{part}") for part in ("key", "query", "conv")
        )
        self.layer = Ple(key, query, conv, load.floats("ple_conv1d", (wide, s.ple_taps)), hashes.size, s.eps)
        self.ring = self.layer.ring(load.layout)

    def record(self, plan: Plan, inputs: Inputs, residual: Residual) -> None:
        embedded = plan.activations(len(residual), self.hashes.width)
        expand(plan, inputs.table_rows(), self.hashes.table.type, embedded, self.hashes.table.scale)
        projected = linear(plan, [self.ple_key, self.ple_value], embedded)
        ple_into(plan, self.layer, self.ring, projected, residual.values)


@dataclass(frozen=True)
class NgramBlock:
    ple: NgramEmbedding
    block: Block

    def record(self, plan: Plan, inputs: Inputs, residual: Residual) -> None:
        with plan.scope():
            self.ple.record(plan, inputs, residual)
        self.block.record(plan, inputs, residual)


class FlashNext(Network):
    lookup: NgramHash | None

    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        self.sizes = s = FlashNextSizes(keys)
        self.streams = s.streams
        self.rope = Rope(keys, load, min(s.head_size, s.index_size), [block - 1 for block in s.blocks])
        self.lookup = NgramHash(keys, load) if s.ple_layers else None
        self.embedding, self.output = load.vocabulary(s.width)
        self.output_hc = load_mixer(load, s, "output_hc", injects=False)
        self.layers = [self._load_layer(load.block(index), index) for index in range(s.layers)]
        self.layout, self.token_bytes = load.layout, load.token_bytes(s.experts.used)

    def _load_layer(self, load: Loader, index: int) -> Layer:
        s = self.sizes
        ple = NgramEmbedding(load, s, self.lookup) if self.lookup and index in s.ple_layers else None
        if s.recurrent[index]:
            block = self._block(load, GatedDeltaNet(load, s, silu_gate=False))
        else:
            block = self._block(load, load_sparse_attention(load, s, s.blocks[index]))
        return NgramBlock(ple, block) if ple else block

    def load_head(self, load: Loader) -> Network:
        s = self.sizes
        block = self._block(load, load_sparse_attention(load, s, s.blocks[-1]))
        return MtpHead(load, s, self, block, load_head_mixer(load, s))

    def _block(self, load: Loader, attn: SelfAttention | GatedDeltaNet) -> Block:
        s = self.sizes
        hc_attn, hc_ffn = load_mixer(load, s, "hc_attn"), load_mixer(load, s, "hc_ffn")
        return Block(hc_attn, attn, hc_ffn, MixtureOfExperts(load, s, s.experts))

    def record_final(self, plan: Plan, residual: Residual) -> Buffer:
        return self.output_hc(plan, residual)[0]
