"""Write a GGUF with the real dimensions of Flash-Next, a dense Qwen3 or Gemma 4, and random weights.

A token reads as many bytes, in as many launches, as on the released model. Only Flash-Next's number of
experts and its n-gram table are smaller, so that the file fits a benchmark machine.
"""

import argparse
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

TINY_MODEL = Path(__file__).parents[1] / "models" / "flash-next-tiny-Q8_0.gguf"

VOCABULARY, HIDDEN, STREAMS, MIXER_RANK = 248320, 2560, 4, 320
RESIDUAL = STREAMS * HIDDEN
ATTENTION_INTERVAL, QUERY_HEADS, KV_HEADS, HEAD_SIZE = 4, 24, 2, 256
INDEXER_HEADS, INDEXER_HEAD_SIZE, INDEXER_BUDGET, COMPRESS_RATIO = 4, 128, 2048, 4
DELTA_KEY_HEADS, DELTA_VALUE_HEADS, DELTA_HEAD_SIZE, CONV_TAPS = 16, 48, 128, 4
EXPERTS_USED, EXPERT_WIDTH = 10, 640
PLE_LAYER, PLE_HEADS, PLE_ROW_WIDTH = 1, 16, 160
PLE_MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
PLE_HEAD_ROWS = [n for n in range(100_000, 100_300) if all(n % d for d in range(2, 320))][:PLE_HEADS]

# The types of the experts' gate and up, and of their down, whose rows are too short for a K-quant.
MIXES = {"q8": (Type.Q8_0, Type.Q8_0), "q4": (Type.Q4_K, Type.Q5_1)}
# Layers, width, feed-forward width and query heads.
DENSE_SIZES = {"8b": (36, 4096, 12288, 32), "32b": (64, 5120, 25600, 64)}
DENSE_VOCABULARY, DENSE_KV_HEADS, DENSE_HEAD_SIZE = 151936, 8, 128
# Of z-lab's drafter for the 8B.
DFLASH_LAYERS, DFLASH_BLOCK, DFLASH_TAPS = 5, 16, [2, 10, 18, 26, 34]
GEMMA_VOCABULARY, GEMMA_FULL_INTERVAL, GEMMA_WINDOW, GEMMA_HEAD_SIZES = (
    262144,
    6,
    1024,
    {True: 256, False: 512},
)
GEMMA_EXPERTS_USED, GEMMA_EXPERT_WIDTH = 8, 704
TOWER_BLOCKS, TOWER_WIDTH, TOWER_INNER, TOWER_HEADS, TOWER_PATCH, TOWER_PLACES = 27, 1152, 4304, 16, 16, 48
PATTERN_BLOCKS = 65537  # a prime, so that no two nearby rows are alike


@dataclass(frozen=True)
class Spec:
    name: str
    shape: tuple[int, ...]
    type: Type

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


@dataclass(frozen=True)
class Gemma:
    """An assistant has no keys and values, and its `outer` is its model's width."""

    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int  # of a sliding layer; a full one has a quarter
    experts: int = 0
    outer: int = 0

    @property
    def sliding(self) -> list[bool]:
        return [bool((layer + 1) % min(GEMMA_FULL_INTERVAL, self.layers)) for layer in range(self.layers)]

    @property
    def assistant(self) -> "Gemma":
        return replace(self, layers=4, width=1024, inner=8192, experts=0, outer=self.width)


GEMMA_SIZES = {"26b": Gemma(30, 2816, 2112, 16, 8, 128), "31b": Gemma(60, 5376, 21504, 32, 16)}


def matrix(name: str, *shape: int, type_: Type = Type.Q8_0) -> Spec:
    return Spec(f"{name}.weight", shape, type_)


def floats(name: str, *shape: int) -> Spec:
    return matrix(name, *shape, type_=Type.F32)


def mixer(prefix: str, inject: bool) -> Iterator[Spec]:
    yield floats(f"{prefix}_norm", RESIDUAL)
    if inject:
        yield matrix(f"{prefix}_down_inject", MIXER_RANK + STREAMS, RESIDUAL)
    else:
        yield matrix(f"{prefix}_down", MIXER_RANK, RESIDUAL)
    yield matrix(f"{prefix}_up", RESIDUAL, MIXER_RANK)


def experts(block: str, count: int, mix: str) -> Iterator[Spec]:
    gate_up_type, down_type = MIXES[mix]
    yield floats(f"{block}.ffn_gate_inp", count, HIDDEN)
    yield floats(f"{block}.ffn_gate_inp_shexp", 1, HIDDEN)
    for part, shape, type_ in (
        ("gate", (EXPERT_WIDTH, HIDDEN), gate_up_type),
        ("up", (EXPERT_WIDTH, HIDDEN), gate_up_type),
        ("down", (HIDDEN, EXPERT_WIDTH), down_type),
    ):
        yield matrix(f"{block}.ffn_{part}_exps", count, *shape, type_=type_)
        yield matrix(f"{block}.ffn_{part}_shexp", *shape)


def attention(block: str) -> Iterator[Spec]:
    yield matrix(f"{block}.attn_q", 2 * QUERY_HEADS * HEAD_SIZE, HIDDEN)
    yield matrix(f"{block}.attn_k", KV_HEADS * HEAD_SIZE, HIDDEN)
    yield matrix(f"{block}.attn_v", KV_HEADS * HEAD_SIZE, HIDDEN)
    yield matrix(f"{block}.attn_output", HIDDEN, QUERY_HEADS * HEAD_SIZE)
    yield matrix(f"{block}.indexer.q_proj", INDEXER_HEADS * INDEXER_HEAD_SIZE, HIDDEN)
    yield matrix(f"{block}.indexer.k_proj", INDEXER_HEAD_SIZE, HIDDEN)
    for side in "qk":
        yield floats(f"{block}.attn_{side}_norm", HEAD_SIZE)
        yield floats(f"{block}.indexer.{side}_norm", INDEXER_HEAD_SIZE)


def delta_net(block: str) -> Iterator[Spec]:
    values = DELTA_VALUE_HEADS * DELTA_HEAD_SIZE
    channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_SIZE + values
    yield matrix(f"{block}.attn_qkv_gate", channels + values, HIDDEN)
    yield matrix(f"{block}.ssm_beta_alpha", 2 * DELTA_VALUE_HEADS, HIDDEN)
    yield floats(f"{block}.ssm_conv1d", channels, CONV_TAPS)
    yield Spec(f"{block}.ssm_a", (DELTA_VALUE_HEADS,), Type.F32)
    yield Spec(f"{block}.ssm_dt.bias", (DELTA_VALUE_HEADS,), Type.F32)
    yield floats(f"{block}.ssm_norm", DELTA_HEAD_SIZE)
    yield matrix(f"{block}.ssm_out", HIDDEN, values)


def ple(block: str) -> Iterator[Spec]:
    yield matrix("per_layer_token_embd", sum(PLE_HEAD_ROWS), PLE_ROW_WIDTH)
    yield matrix(f"{block}.ple_key", RESIDUAL, PLE_HEADS * PLE_ROW_WIDTH)
    yield matrix(f"{block}.ple_value", HIDDEN, PLE_HEADS * PLE_ROW_WIDTH)
    yield matrix(f"{block}.ple_conv1d", RESIDUAL, CONV_TAPS, type_=Type.F16)
    for part in ("key", "query", "conv"):
        yield floats(f"{block}.ple_norm_{part}", RESIDUAL)


def head_inputs(block: str) -> Iterator[Spec]:
    yield matrix(f"{block}.nextn.eh_proj", HIDDEN, 2 * HIDDEN)
    yield floats(f"{block}.nextn.enorm", HIDDEN)
    yield floats(f"{block}.nextn.hnorm", RESIDUAL)


def attention_blocks(layers: int) -> list[bool]:
    """The MTP head is one more block, and is attention."""
    return [(layer + 1) % ATTENTION_INTERVAL == 0 for layer in range(layers)] + [True]


def tensor_specs(layers: int, expert_count: int, mix: str) -> Iterator[Spec]:
    yield matrix("token_embd", VOCABULARY, HIDDEN)
    yield matrix("output", VOCABULARY, HIDDEN)
    yield from mixer("output_hc", inject=False)
    yield from ple(f"blk.{PLE_LAYER}")
    for layer, is_attention in enumerate(attention_blocks(layers)):
        block = f"blk.{layer}"
        yield from mixer(f"{block}.hc_attn", inject=True)
        yield from attention(block) if is_attention else delta_net(block)
        yield from mixer(f"{block}.hc_ffn", inject=True)
        yield from experts(block, expert_count, mix)
    yield from head_inputs(f"blk.{layers}")
    yield from mixer(f"blk.{layers}.nextn.hc_head", inject=False)


def dense_specs(layers: int, width: int, inner: int, heads: int) -> Iterator[Spec]:
    """In the main types of Q4_K_M."""
    yield matrix("token_embd", DENSE_VOCABULARY, width, type_=Type.Q4_K)
    yield matrix("output", DENSE_VOCABULARY, width, type_=Type.Q6_K)
    yield from dense_blocks(layers, width, inner, heads)


def dflash_specs(layers: int, width: int, inner: int, heads: int) -> Iterator[Spec]:
    """In Q8_0, as a drafter's safetensors are loaded."""
    yield matrix("fc", width, len(DFLASH_TAPS) * width)
    yield floats("enc.output_norm", width)
    for spec in dense_blocks(layers, width, inner, heads):
        yield spec if spec.type == Type.F32 else replace(spec, type=Type.Q8_0)


def dense_blocks(layers: int, width: int, inner: int, heads: int) -> Iterator[Spec]:
    queries, keys = heads * DENSE_HEAD_SIZE, DENSE_KV_HEADS * DENSE_HEAD_SIZE
    yield floats("output_norm", width)
    norms = {"attn": width, "ffn": width, "attn_q": DENSE_HEAD_SIZE, "attn_k": DENSE_HEAD_SIZE}
    shapes = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    shapes |= {"attn_output": (width, queries), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    for layer in range(layers):
        yield from (floats(f"blk.{layer}.{name}_norm", size) for name, size in norms.items())
        for name, shape in (shapes | {"ffn_down": (width, inner)}).items():
            finer = layer % 2 and name in ("attn_v", "ffn_down")
            yield matrix(f"blk.{layer}.{name}", *shape, type_=Type.Q6_K if finer else Type.Q4_K)


def gemma_specs(s: Gemma) -> Iterator[Spec]:
    """In Q4_K, or Q5_1 where rows are too short for that, with a Q6_K embedding. An assistant is Q8_0."""

    def weights(name: str, *shape: int) -> Spec:
        return matrix(
            name, *shape, type_=Type.Q8_0 if s.outer else Type.Q5_1 if shape[-1] % 256 else Type.Q4_K
        )

    yield matrix("token_embd", GEMMA_VOCABULARY, s.width, type_=Type.Q8_0 if s.outer else Type.Q6_K)
    yield from (floats("output_norm", s.width), floats("rope_freqs", GEMMA_HEAD_SIZES[False] // 2))
    if s.outer:
        yield weights("nextn.pre_projection", s.width, 2 * s.outer)
        yield weights("nextn.post_projection", s.outer, s.width)
    for layer, sliding in enumerate(s.sliding):
        block, size = f"blk.{layer}", GEMMA_HEAD_SIZES[sliding]
        norms = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), s.width)
        norms |= {"attn_q_norm": size, "layer_output_scale": 1}
        shapes: dict[str, tuple[int, ...]] = {
            "attn_q": (s.heads * size, s.width),
            "attn_output": (s.width, s.heads * size),
        }
        shapes |= {
            "ffn_gate": (s.inner, s.width),
            "ffn_up": (s.inner, s.width),
            "ffn_down": (s.width, s.inner),
        }
        if not s.outer:
            keys = s.kv_heads * size // (1 if sliding else 4), s.width
            norms["attn_k_norm"], shapes = (
                size,
                shapes | {"attn_k": keys} | ({"attn_v": keys} if sliding else {}),
            )
        if s.experts:
            norms |= dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), s.width)
            shapes["ffn_gate_up_exps"] = s.experts, 2 * GEMMA_EXPERT_WIDTH, s.width
            shapes["ffn_down_exps"] = s.experts, s.width, GEMMA_EXPERT_WIDTH
            yield floats(f"{block}.ffn_gate_inp", s.experts, s.width)
            yield Spec(f"{block}.ffn_gate_inp.scale", (s.width,), Type.F32)
            yield Spec(f"{block}.ffn_down_exps.scale", (s.experts,), Type.F32)
        yield from (floats(f"{block}.{name}", length) for name, length in norms.items())
        yield from (weights(f"{block}.{name}", *shape) for name, shape in shapes.items())


def tower_specs() -> Iterator[Spec]:
    """Flash-Next's vision tower, in F16."""
    width, merged = TOWER_WIDTH, 4 * TOWER_WIDTH
    block = {"attn_qkv": (3 * width, width), "attn_out": (width, width), "ln1": (width,), "ln2": (width,)}
    block |= {"ffn_up": (TOWER_INNER, width), "ffn_down": (width, TOWER_INNER)}
    layers = {f"v.blk.{at}.{name}": shape for at in range(TOWER_BLOCKS) for name, shape in block.items()}
    kernel = width, 3, TOWER_PATCH, TOWER_PATCH
    layers |= {
        "v.patch_embd": kernel,
        "v.post_ln": (width,),
        "mm.0": (merged, merged),
        "mm.2": (HIDDEN, merged),
    }
    for name, shape in layers.items():
        yield Spec(f"{name}.weight", shape, Type.F16 if shape[1:] else Type.F32)
        yield Spec(f"{name}.bias", shape[:1], Type.F32)
    yield Spec("v.patch_embd.weight.1", kernel, Type.F16)
    yield Spec("v.position_embd.weight", (TOWER_PLACES**2, width), Type.F32)


def add_tower_metadata(writer: gguf.GGUFWriter) -> None:
    sizes = {"block_count": TOWER_BLOCKS, "embedding_length": TOWER_WIDTH, "projection_dim": HIDDEN}
    sizes |= {
        "feed_forward_length": TOWER_INNER,
        "attention.head_count": TOWER_HEADS,
        "spatial_merge_size": 2,
    }
    for key, size in (sizes | {"patch_size": TOWER_PATCH, "image_size": TOWER_PATCH * TOWER_PLACES}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    for name in "mean", "std":
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)


def add_gemma_metadata(writer: gguf.GGUFWriter, s: Gemma) -> None:
    sizes = {"block_count": s.layers, "context_length": 262144, "embedding_length": s.width}
    sizes |= {
        "feed_forward_length": s.inner,
        "attention.head_count": s.heads,
        "embedding_length_per_layer_input": 0,
    }
    sizes |= {
        "attention.sliding_window": GEMMA_WINDOW,
        "attention.shared_kv_layers": s.layers * bool(s.outer),
    }
    for sliding, size in GEMMA_HEAD_SIZES.items():
        keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
        sizes |= {key + "_swa" * sliding: size for key in keys}
        writer.add_float32(f"{writer.arch}.rope.freq_base{'_swa' * sliding}", 1e4 if sliding else 1e6)
    if s.experts:
        sizes |= {"expert_count": s.experts, "expert_used_count": GEMMA_EXPERTS_USED}
        sizes["expert_feed_forward_length"] = GEMMA_EXPERT_WIDTH
    if s.outer:
        sizes |= {"embedding_length_out": s.outer, "nextn_predict_layers": s.layers}
    else:
        writer.add_final_logit_softcapping(30)
    for key, size in sizes.items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    writer.add_head_count_kv([s.kv_heads // (1 if sliding else 4) for sliding in s.sliding])
    writer.add_sliding_window_pattern(s.sliding)
    writer.add_layer_norm_rms_eps(1e-6)
    add_tiny_keys(writer, ("tokenizer.",), GEMMA_VOCABULARY, {})


def add_dense_metadata(writer: gguf.GGUFWriter, layers: int, width: int, inner: int, heads: int) -> None:
    writer.add_block_count(layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(DENSE_KV_HEADS)
    writer.add_key_length(DENSE_HEAD_SIZE)
    writer.add_value_length(DENSE_HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    add_tiny_keys(writer, ("tokenizer.",), DENSE_VOCABULARY, {})


def add_dflash_metadata(writer: gguf.GGUFWriter, *sizes: int) -> None:
    add_dense_metadata(writer, *sizes)
    writer.add_uint32("dflash.block_size", DFLASH_BLOCK)
    writer.add_array("dflash.target_layers", DFLASH_TAPS)
    writer.add_mask_token_id(DENSE_VOCABULARY - 1)


def add_metadata(writer: gguf.GGUFWriter, layers: int, expert_count: int) -> None:
    """The tiny model's head sizes are the real ones."""
    sizes = {
        "block_count": layers + 1,
        "embedding_length": HIDDEN,
        "embedding_length_per_layer_input": PLE_ROW_WIDTH,
        "hyper_connection.low_rank": MIXER_RANK,
        "attention.head_count": QUERY_HEADS,
        "attention.indexer.top_k": INDEXER_BUDGET,
        "attention.recurrent_layers": [not is_attention for is_attention in attention_blocks(layers)],
        "attention.compress_ratios": [COMPRESS_RATIO * kind for kind in attention_blocks(layers)],
        "ssm.group_count": DELTA_KEY_HEADS,
        "ssm.time_step_rank": DELTA_VALUE_HEADS,
        "ssm.inner_size": DELTA_VALUE_HEADS * DELTA_HEAD_SIZE,
        "expert_count": expert_count,
        "expert_used_count": EXPERTS_USED,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_feed_forward_length": EXPERT_WIDTH,
        "ple.heads_per_ngram": PLE_HEADS // 2,
        "ple.layer_multipliers": PLE_MULTIPLIERS,
        "ple.head_vocab_sizes": PLE_HEAD_ROWS,
        "ple.head_offsets": [0, *accumulate(PLE_HEAD_ROWS[:-1])],
    }
    changes = {f"qwen4exp.{key}": size for key, size in sizes.items()}
    add_tiny_keys(writer, ("tokenizer.", "qwen4exp.", "general.sampling."), VOCABULARY, changes)
    writer.add_uint32("qwen4exp.nextn_predict_layers", 1)


def add_tiny_keys(
    writer: gguf.GGUFWriter, prefixes: tuple[str, ...], vocabulary: int, changes: Mapping[str, Any]
) -> None:
    """Copies keys of the tiny model, with its vocabulary padded."""
    fields = gguf.GGUFReader(TINY_MODEL).fields
    values = {key: field.contents() for key, field in fields.items() if key.startswith(prefixes)} | dict(
        changes
    )
    padding = range(len(values["tokenizer.ggml.tokens"]), vocabulary)
    values["tokenizer.ggml.tokens"] += [f"Ġw{token}" for token in padding]
    values["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)] * len(padding)
    writer.add_name("Benchmark model, random weights")
    for key, value in values.items():
        writer.add_key_value(key, value, *fields[key].types)


def random_pattern(spec: Spec) -> np.ndarray:
    """Bytes to repeat through a tensor: weights of mean 0 and deviation 1 / sqrt(width), norms near 1."""
    random, deviation = np.random.default_rng(zlib.crc32(spec.name.encode())), spec.shape[-1] ** -0.5
    if spec.type in (Type.F32, Type.F16):
        is_factor = any(word in spec.name for word in ("norm", "scale", "rope_freqs", "ln1.w", "ln2.w"))
        values = random.normal(is_factor, min(deviation, 0.2) if is_factor else deviation, PATTERN_BLOCKS)
        values = -np.abs(values) if spec.name.endswith("ssm_a") else values
        return values.astype(np.float32 if spec.type == Type.F32 else np.float16).view(np.uint8)

    # Quants are uniform; each step below divides by their deviation, and each offset removes their mean.
    blocks = random.integers(0, 256, (PATTERN_BLOCKS, gguf.GGML_QUANT_SIZES[spec.type][1]), np.uint8)
    if spec.type == Type.Q8_0:
        blocks[blocks == 0x80] = 0  # quantisers never write -128
        factors = [deviation / 73]
    elif spec.type == Type.Q5_1:
        factors = [deviation / 9.2, -15.5 * deviation / 9.2]
    elif spec.type == Type.Q6_K:
        blocks[:, 192:208] = 16
        factors = [deviation / 18.5 / 16]
    else:
        blocks[:, 4:12], blocks[:, 12:16] = 0x51, 0x11  # Q4_K's packing of sixteen 6-bit values of 17
        factors = [deviation / 4.6 / 17, 7.5 * deviation / 4.6 / 17]
    at = 208 if spec.type == Type.Q6_K else 0
    blocks[:, at : at + 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
    return blocks.reshape(-1)


def fill(path: Path, start: int, spec: Spec, skew: float) -> None:
    pattern = random_pattern(spec)
    if skew and spec.name.endswith("ffn_gate_inp.weight"):  # a longer row of the router wins more often
        lengths = np.random.default_rng(zlib.crc32(spec.name.encode())).lognormal(0, skew, (spec.shape[0], 1))
        pattern = (
            (np.resize(pattern.view(np.float32), spec.shape) * lengths)
            .astype(np.float32)
            .view(np.uint8)
            .ravel()
        )
    with path.open("r+b") as file:
        file.seek(start)
        for written in range(0, spec.nbytes, len(pattern)):
            file.write(pattern[: spec.nbytes - written].data)


def write_hollow(
    path: Path, architecture: str, describe: Callable[[gguf.GGUFWriter], None], specs: list[Spec]
) -> list[int]:
    """A model with a hole in the file for its weights. Returns where each tensor starts."""
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        describe(writer)
        for spec in specs:
            writer.add_tensor_info(spec.name, spec.shape, np.dtype(np.float32), spec.nbytes, spec.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    lengths = [path.stat().st_size, *(spec.nbytes for spec in specs)]
    *starts, end = accumulate(writer.ggml_pad(length, writer.data_alignment) for length in lengths)
    with path.open("r+b") as file:
        file.truncate(end)
    return starts


def bytes_per_token(specs: list[Spec], layers: int, expert_share: float) -> float:
    tied = all(spec.name != "output.weight" for spec in specs)
    unread = (*["token_embd"] * (not tied), "per_layer_token_embd", f"blk.{layers}.")
    read = [spec for spec in specs if not spec.name.startswith(unread)]
    return sum(spec.nbytes * (expert_share if "_exps" in spec.name else 1) for spec in read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=48, help="a multiple of 4; the real model has 48")
    parser.add_argument("--experts", type=int, default=128, help="the real model has 512")
    parser.add_argument("--mix", choices=MIXES, default="q8", help="q4 stores experts as Q4_K and Q5_1")
    parser.add_argument("--skew", type=float, default=0, help="0.5 uses 512 experts as unevenly as real ones")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--dense", choices=DENSE_SIZES, help="a dense Qwen3 of this size instead")
    other.add_argument("--gemma", choices=GEMMA_SIZES, help="a Gemma 4 of this size instead")
    other.add_argument("--tower", action="store_true", help="Flash-Next's vision tower instead")
    parser.add_argument("--dflash", action="store_true", help="with --dense 8b: its DFlash drafter instead")
    parser.add_argument("--assistant", action="store_true", help="with --gemma: its assistant instead")
    args = parser.parse_args()
    if (args.dflash and args.dense != "8b") or (args.assistant and not args.gemma):
        parser.error("--dflash needs --dense 8b, and --assistant needs --gemma")
    if args.layers <= 0 or args.layers % ATTENTION_INTERVAL or args.experts < EXPERTS_USED:
        parser.error(f"--layers must be a positive multiple of 4, and --experts at least {EXPERTS_USED}")
    resized = any(
        getattr(args, name) != parser.get_default(name) for name in ("layers", "experts", "mix", "skew")
    )
    if resized and (args.dense or args.gemma or args.tower):
        parser.error("--layers, --experts, --mix and --skew are for Flash-Next")

    describe: Callable[[gguf.GGUFWriter], None]
    layers, share = args.layers, EXPERTS_USED / args.experts
    if args.tower:
        architecture, describe, specs = "clip", add_tower_metadata, list(tower_specs())
    elif gemma := GEMMA_SIZES.get(args.gemma):
        gemma, architecture = (gemma.assistant, "gemma4-assistant") if args.assistant else (gemma, "gemma4")
        describe, specs = partial(add_gemma_metadata, s=gemma), list(gemma_specs(gemma))
        layers, share = gemma.layers, GEMMA_EXPERTS_USED / (gemma.experts or 1)
    elif dense := DENSE_SIZES.get(args.dense):
        sizes, architecture = ((DFLASH_LAYERS, *dense[1:]), "dflash") if args.dflash else (dense, "qwen3")
        layers, specs = sizes[0], list((dflash_specs if args.dflash else dense_specs)(*sizes))

        def describe(writer: gguf.GGUFWriter) -> None:
            (add_dflash_metadata if args.dflash else add_dense_metadata)(writer, *sizes)
    else:
        architecture, specs = "qwen4exp", list(tensor_specs(layers, args.experts, args.mix))
        describe = partial(add_metadata, layers=layers, expert_count=args.experts)
    try:
        starts = write_hollow(args.output, architecture, describe, specs)
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(fill, args.output, skew=args.skew), starts, specs))
    except OSError as error:
        raise SystemExit(f"cannot write {args.output}: {error.strerror}") from None
    size, read = args.output.stat().st_size, bytes_per_token(specs, layers, share)
    print(f"{args.output}: {size / 1e9:.1f} GB, of which a token reads {read / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
