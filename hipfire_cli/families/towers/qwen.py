"""The tower of Flash-Next and Qwen3.5: a whole picture at about its own size, with RoPE on two axes."""

import math

from hipfire_cli.backends.abi import HEADROOM
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.sizes import Keys
from hipfire_cli.families.towers.base import MAX_PATCHES, Encode, Size, Spelling, Tower
from hipfire_cli.families.towers.layers import Block, TowerLoader, record_blocks
from hipfire_cli.ops.encoder import EXACT_GELU, activate, layer_norm
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.vision import PatchGrid, add_places

_LEAST_TOKENS, _MOST_TOKENS = 64, 4096
_MOST_RATIO = 200
_ROPE_BASE = 10000.0


class QwenTower(Tower):
    architectures = "qwen4exp", "qwen35", "qwen35moe"
    placeholder, token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"

    def read_sizes(self, text: Keys, most_tokens: int | None) -> None:
        keys = self.keys
        keys.neutral("vision.is_deepstack_layers", (False,))
        text.require(
            any(text.values.integers(key := "rope.dimension_sections", [])), key, "set, for pictures"
        )
        self.read_blocks()
        self.merge = keys.one_of("vision.spatial_merge_size", (2,), "2", 2)
        self.table_side = keys.size("vision.image_size", MAX_PATCHES, least=self.side) // self.side
        area = (self.merge * self.side) ** 2
        least, most = (
            max(keys.size(f"vision.image_{end}_pixels", 1 << 40, default=usual * area) // area, 1)
            for end, usual in (("min", _LEAST_TOKENS), ("max", _MOST_TOKENS))
        )
        self.most_tokens = most_tokens or min(most, _MOST_TOKENS)
        self.least_tokens = min(least, self.most_tokens)

    def spelling(self, size: Size) -> Spelling:
        if max(size) > _MOST_RATIO * min(size):
            raise ValueError(f"is over {_MOST_RATIO} times as long as it is wide, which is the limit")
        unit, pixels = self.merge * self.side, math.prod(size)
        sides = [round(side / unit) for side in size]
        if math.prod(sides) > self.most_tokens:
            shrunk = math.sqrt(pixels / (self.most_tokens * unit**2))
            sides = [max(math.floor(side / shrunk / unit), 1) for side in size]
        elif math.prod(sides) < self.least_tokens:
            grown = math.sqrt(self.least_tokens * unit**2 / pixels)
            sides = [math.ceil(side * grown / unit) for side in size]
        while math.prod(sides) > self.most_tokens:  # Only a low limit leaves no room for that rounding.
            sides[sides.index(max(sides))] -= 1
        return Spelling([(sides[0], sides[1])], self.placeholder.split(self.token))

    def load_network(self, load: TowerLoader) -> Encode:
        width, merged, n = self.width, self.merge**2 * self.width, self.table_side
        # The model takes two frames of a film, and a picture is both.
        embedding = load.patch_product(("v.patch_embd", "v.patch_embd.weight.1"), width, self.side)
        table = load.load.floats("v.position_embd", (n, n, width), (n * n, width))
        angles = load.load.backend.upload(self.angles(_ROPE_BASE))
        blocks = [Block(load.block(index), self.heads, self.ffn_width) for index in range(self.blocks)]
        final = load.norm("v.post_ln", width)
        inner, outer = load.product("mm.0", merged, merged), load.product("mm.2", self.text_width, merged)

        def encode(plan: Plan, pixels: Buffer, grid: PatchGrid) -> Buffer:
            residual, bias = self.embed(plan, embedding, pixels, grid)
            add_places(plan, residual, table, grid, by_axis=False)
            pending = record_blocks(plan, blocks, residual, bias, grid, angles)
            x = layer_norm(plan, residual, final, pending, merge=self.merge**2)
            hidden = activate(plan, inner.record(plan, x), EXACT_GELU, scale=1 / HEADROOM)
            return activate(plan, outer.record(plan, hidden, HEADROOM), in_place=True)

        return encode
