"""Gemma 4's towers. Both scale a picture to a budget of tokens; the 12B's has no blocks at all."""

import math

from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.sizes import Keys
from hipfire_cli.families.towers.base import Encode, Size, Spelling, Tower
from hipfire_cli.families.towers.layers import Block, TowerLoader, record_blocks
from hipfire_cli.ops.encoder import Biased, Norm, activate, layer_norm
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.vision import PatchGrid, add_places, sum_rows

_USUAL_TOKENS, _MOST_TOKENS = 280, 1120
_CAUSAL_WIDTHS = (1536, 2560)  # E2B's and E4B's. No key says which models see ahead.
_ROPE_BASE = 100.0
_POOLED = 3
_PATCH_EPS = 1e-5


class _BudgetTower(Tower):
    architectures = ("gemma4",)
    placeholder = token = "<|image|>"
    in_results = False

    def read_sizes(self, text: Keys, most_tokens: int | None) -> None:
        self.most_tokens = most_tokens or _USUAL_TOKENS
        if self.most_tokens > _MOST_TOKENS:
            raise self.keys.refuse(f"a picture can have at most {_MOST_TOKENS:,} tokens")
        self.merge = self.keys.one_of("vision.projector.scale_factor", (_POOLED,), str(_POOLED), _POOLED)
        self.two_way = self.text_width not in _CAUSAL_WIDTHS

    def spelling(self, size: Size) -> Spelling:
        unit, budget = self.merge * self.side, self.most_tokens
        factor = math.sqrt(budget * unit**2 / math.prod(size))
        height, width = (math.floor(factor * side / unit) for side in size)
        if not (height and width):
            longer = min(max(size) // min(size), budget)
            height, width = (1, longer) if size[0] < size[1] else (longer, 1)
        return Spelling([(height, width)], ["<|image>", "<image|>"])

    def load_places(self, load: TowerLoader) -> Buffer:
        """As much of the table as a picture within the budget can reach."""
        name, reach = "v.position_embd", self.most_tokens * self.merge
        rows = found.shape[-2] if (found := load.load.find(name)) and len(found.shape) == 3 else 0
        table = load.load.tensor(name, (2, max(rows, reach), self.width))
        return load.load.backend.upload(table.floats()[:, :reach].copy())


class GemmaTower(_BudgetTower):
    def read_sizes(self, text: Keys, most_tokens: int | None) -> None:
        super().read_sizes(text, most_tokens)
        self.read_blocks()
        self.heads = self.heads._replace(scale=1, turns_halves=True)
        self.pixel_scale, self.pixel_shift = 2 * self.pixel_scale, 2 * self.pixel_shift - 1

    @property
    def ffn_bytes(self) -> int:
        return 2 * super().ffn_bytes

    def load_network(self, load: TowerLoader) -> Encode:
        width, pooled = self.width, self.merge**2
        embedding, table = load.patch_product(["v.patch_embd"], width, self.side), self.load_places(load)
        angles = load.load.backend.upload(self.angles(_ROPE_BASE))
        blocks = [
            Block(load.block(index), self.heads, self.ffn_width, gemma=True) for index in range(self.blocks)
        ]
        standard = [
            load.load.floats(f"v.std_{part}", (width,))
            for part in ("bias", "scale")
            if "v.std_bias" in load.load
        ]
        projection = load.product("mm.input_projection", self.text_width, width)

        def encode(plan: Plan, pixels: Buffer, grid: PatchGrid) -> Buffer:
            residual, bias = self.embed(plan, embedding, pixels, grid)
            add_places(plan, residual, table, grid, by_axis=True)
            pending = record_blocks(plan, blocks, residual, bias, grid, angles)
            layer_norm(plan, residual, Norm(self.eps), pending)  # for its addition alone
            means = sum_rows(plan, residual, pooled, width**0.5 / pooled, standard)
            return activate(
                plan, projection.record(plan, layer_norm(plan, means, Norm(self.eps))), in_place=True
            )

        return encode


class UnifiedGemmaTower(_BudgetTower):
    def read_sizes(self, text: Keys, most_tokens: int | None) -> None:
        super().read_sizes(text, most_tokens)
        self.side, self.merge = self.side * self.merge, 1

    def load_network(self, load: TowerLoader) -> Encode:
        width = self.width
        embedding, table = load.patch_product(["v.patch_embd"], width, self.side), self.load_places(load)
        first, second, third = (
            load.norm(f"v.patch_norm.{number}", size)._replace(eps=_PATCH_EPS)
            for number, size in enumerate((3 * self.side**2, width, width), 1)
        )
        projection = load.product("mm.input_projection", self.text_width, width)

        def encode(plan: Plan, pixels: Buffer, grid: PatchGrid) -> Buffer:
            x, bias = self.embed(plan, embedding, pixels, grid, first)
            layer_norm(plan, x, second, Biased(None, bias), in_place=True)
            add_places(plan, x, table, grid, by_axis=True)
            layer_norm(plan, x, third, in_place=True)
            return activate(plan, projection.record(plan, layer_norm(plan, x, Norm(self.eps))), in_place=True)

        return encode
