"""The dense `llama` family."""

from hipfire_cli.architectures.loader import MAX_HEADS, MAX_LAYERS, Keys, Loader
from hipfire_cli.architectures.network import Inputs
from hipfire_cli.architectures.rope import Rope
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.ops.attention import Attention, attend, attention_store
from hipfire_cli.ops.linear import linear, linear_into, norm, swiglu
from hipfire_cli.ops.plan import Plan


class Block:
    def __init__(self, load: Loader, attention: Attention, width: int, ffn_width: int) -> None:
        queries, keys = attention.heads * attention.size, attention.kv_heads * attention.size
        self.attention = attention
        self.cache = load.attention_cache(attention)
        self.attn_norm = load.floats("attn_norm", (width,))
        self.attn_qkv = load.merged("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys}, width)
        self.attn_output = load.matrix("attn_output", width, queries)
        self.ffn_norm = load.floats("ffn_norm", (width,))
        self.ffn_gate = load.matrix("ffn_gate", ffn_width, width)
        self.ffn_up = load.matrix("ffn_up", ffn_width, width)
        self.ffn_down = load.matrix("ffn_down", width, ffn_width)

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        eps = self.attention.eps
        projected = linear(plan, self.attn_qkv, norm(plan, residual, self.attn_norm, eps))
        stored = attention_store(plan, self.attention, self.cache, inputs.cursor, inputs.angles, projected)
        linear_into(plan, self.attn_output, attend(plan, stored), residual)
        hidden = swiglu(plan, self.ffn_gate, self.ffn_up, norm(plan, residual, self.ffn_norm, eps))
        linear_into(plan, self.ffn_down, hidden, residual)


class Llama:
    streams = 1
    recurrent = False
    ngrams = None

    def __init__(self, load: Loader) -> None:
        keys = Keys(load.file)
        keys.one_of("expert_count", (0,), "0", default=0)
        width, heads = keys.hidden_width(), keys.size("attention.head_count", MAX_HEADS)
        size = keys.head_size("attention.key_length", width // heads)
        self.eps = keys.eps()
        # The converter reorders queries and keys so that RoPE pairs neighbouring dimensions.
        attention = Attention(
            heads, keys.divisor("attention.head_count_kv", heads, heads), size, self.eps, rope_adjacent=True
        )
        ffn_width, layers = keys.size("feed_forward_length"), keys.size("block_count", MAX_LAYERS)
        self.rope = Rope(keys, load, size)
        self.embedding, self.output = load.vocabulary(width)
        self.output_norm = load.floats("output_norm", (width,))
        self.blocks = [Block(load.block(index), attention, width, ffn_width) for index in range(layers)]
        if unused := load.file.tensors.keys() - load.taken:
            raise keys.refuse(f"this variant of llama is not supported: it has the tensor {min(unused)}")
        self.token_bytes = load.token_bytes()

    def record(self, plan: Plan, inputs: Inputs, residual: Buffer) -> None:
        for block in self.blocks:
            block.record(plan, inputs, residual)

    def record_final(self, plan: Plan, residual: Buffer) -> Buffer:
        return norm(plan, residual, self.output_norm, self.eps)
