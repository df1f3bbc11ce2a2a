"""BERT: an encoder with learnt positions, in which a LayerNorm follows each addition to the residual."""

import numpy as np

from hipfire_cli.backends.abi import GROUP, HEADROOM
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.sizes import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, Keys
from hipfire_cli.ops.attention import Attention
from hipfire_cli.ops.encoder import EXACT_GELU, Biased, Norm, activate, layer_norm
from hipfire_cli.ops.linear import linear
from hipfire_cli.ops.movement import expand
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.texts import HEAD_SIZES, add_text_places, attend_texts


class BertSizes:
    def __init__(self, keys: Keys) -> None:
        self.layers, self.width = keys.size("block_count", MAX_LAYERS), keys.hidden_width()
        self.inner = keys.one_of(
            "feed_forward_length", range(GROUP, MAX_WIDTH, GROUP), f"a multiple of {GROUP}"
        )
        self.heads = keys.size(key := "attention.head_count", MAX_HEADS)
        keys.require(self.width / self.heads in HEAD_SIZES, key, "for heads of 32, 64 or 128")
        self.positions = keys.size("context_length")
        self.eps = keys.positive("attention.layer_norm_epsilon")


def _norm(load: Loader, s: BertSizes, name: str) -> Norm:
    return Norm(s.eps, load.floats(name, (s.width,)), load.floats(f"{name}.bias", (s.width,)), centred=True)


class BertLayer:
    def __init__(self, load: Loader, s: BertSizes) -> None:
        parts = {"attn_qkv": 3 * s.width} if "attn_qkv" in load else {f"attn_{x}": s.width for x in "qkv"}
        self.projections = [load.matrix(name, size, s.width) for name, size in parts.items()]
        bias = np.concatenate([load.tensor(f"{name}.bias", (size,)).floats() for name, size in parts.items()])
        self.attention = Attention(
            s.heads, s.heads, s.width // s.heads, s.eps, bias=load.backend.upload(bias)
        )
        shapes = {
            "attn_output": (s.width, s.width),
            "ffn_up": (s.inner, s.width),
            "ffn_down": (s.width, s.inner),
        }
        self.products = {
            name: (load.matrix(name, *shape), load.floats(f"{name}.bias", shape[:1]))
            for name, shape in shapes.items()
        }
        self.norms = _norm(load, s, "attn_output_norm"), _norm(load, s, "layer_output_norm")

    def record(self, plan: Plan, texts: Buffer, residual: Buffer, x: Buffer) -> None:
        """`x` is the residual as a matrix's input. Both are replaced."""

        def product(name: str, x: Buffer, scale: float = 1) -> Biased:
            matrix, bias = self.products[name]
            return Biased(linear(plan, [matrix], x, scale=scale, in_floats=True), bias)

        plan.pause()
        with plan.scope():
            projected = linear(plan, self.projections, x, in_floats=True)
            attended = attend_texts(plan, texts, self.attention, projected, causal=False)
            layer_norm(plan, residual, self.norms[0], product("attn_output", attended), in_place=True, y=x)
        with plan.scope():
            hidden = activate(plan, product("ffn_up", x), EXACT_GELU, scale=1 / HEADROOM)
            layer_norm(
                plan, residual, self.norms[1], product("ffn_down", hidden, HEADROOM), in_place=True, y=x
            )


class Bert:
    def __init__(self, load: Loader) -> None:
        s = BertSizes(Keys(load.file))
        self.embedding = load.table("token_embd", s.width)
        self._positions = load.floats("position_embd", (s.positions, s.width))
        sides = np.zeros((1, s.width), np.float32)
        if "token_types" in load:
            sides = load.tensor("token_types", (1, s.width), (-1, s.width)).floats()
        self._sides = load.backend.upload(np.resize(sides, (2, s.width)))
        self._norm = _norm(load, s, "token_embd_norm")
        self._layers = [BertLayer(load.block(index), s) for index in range(s.layers)]

    def record(self, plan: Plan, token_rows: Buffer, texts: Buffer) -> Buffer:
        residual = plan.scratch(plan.rows, (self.embedding.width,))
        expand(plan, token_rows, self.embedding.type, residual)
        add_text_places(plan, texts, residual, self._positions, self._sides)
        x = layer_norm(plan, residual, self._norm, in_place=True, y=plan.activations(*residual.shape))
        for layer in self._layers:
            layer.record(plan, texts, residual, x)
        return x
