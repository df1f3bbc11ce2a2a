"""SmolVLM's tower (Idefics3): SigLIP on square tiles of a picture, and then on all of it, shrunk."""

from itertools import product
from typing import TYPE_CHECKING

from hipfire_cli.backends.abi import divide_up
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.sizes import Keys
from hipfire_cli.families.towers.base import Encode, Size, Spelling, Tower
from hipfire_cli.families.towers.layers import Block, TowerLoader, record_blocks
from hipfire_cli.ops.encoder import activate, layer_norm
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.vision import PatchGrid, add_places

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_MOST_TILES = 6  # along a side, that have a token to name them
_MAX_TILE = 2048


class SmolVlmTower(Tower):
    architectures = ("llama",)
    placeholder = token = "<image>"

    def read_sizes(self, text: Keys, most_tokens: int | None) -> None:
        keys = self.keys
        self.read_blocks()
        self.merge = keys.one_of("vision.projector.scale_factor", (2, 3, 4), "2, 3 or 4")
        unit = self.merge * self.side
        self.tile = keys.one_of(
            "vision.image_size", range(unit, _MAX_TILE + 1, unit), f"a multiple of {unit}"
        )
        self.longest = keys.size("vision.preproc_image_size", _MOST_TILES * self.tile, default=4 * self.tile)
        self.most_tokens = (self.tile // unit) ** 2
        while most_tokens and self.longest > self.tile and self._most_tiles * self.most_tokens > most_tokens:
            self.longest = (divide_up(self.longest, self.tile) - 1) * self.tile

    @property
    def _most_tiles(self) -> int:
        return divide_up(self.longest, self.tile) ** 2 + 1

    def _scaled(self, size: Size) -> Size:
        return _with_longer_side(size, self.longest, even=True)

    def _tiles(self, size: Size) -> Size:
        scaled = self._scaled(size)
        height, width = _with_longer_side(scaled, divide_up(max(scaled), self.tile) * self.tile, even=False)
        return divide_up(height, self.tile), divide_up(width, self.tile)

    def spelling(self, size: Size) -> Spelling:
        rows, columns = self._tiles(size)
        places = list(product(range(rows), range(columns))) if rows * columns > 1 else []
        markup = ["\n" * bool(y and not x) + f"{_AROUND}<row_{y + 1}_col_{x + 1}>" for y, x in places]
        markup += ["\n\n" * bool(places) + f"{_AROUND}<global-img>", _AROUND]
        side = self.tile // (self.merge * self.side)
        return Spelling([(side, side)] * (len(places) + 1), markup)

    def frames(self, image: "Image") -> list["Image"]:
        from PIL.Image import Resampling

        size, tile = (image.height, image.width), self.tile
        rows, columns = self._tiles(size)
        for height, width in self._scaled(size), (rows * tile, columns * tile):
            image = image.resize((width, height), Resampling.LANCZOS)
        corners = product(range(0, image.height, tile), range(0, image.width, tile))
        tiles = [image.crop((x, y, x + tile, y + tile)) for y, x in corners if rows * columns > 1]
        return [*tiles, image.resize((tile, tile), Resampling.LANCZOS)]

    def load_network(self, load: TowerLoader) -> Encode:
        width, n = self.width, self.tile // self.side
        embedding = load.patch_product(["v.patch_embd"], width, self.side)
        table = load.load.floats("v.position_embd", (n, n, width), (n * n, width))
        blocks = [Block(load.block(index), self.heads, self.ffn_width) for index in range(self.blocks)]
        final = load.norm("v.post_ln", width)
        connector = load.product("mm.model.fc", self.text_width, self.merge**2 * width)

        def encode(plan: Plan, pixels: Buffer, grid: PatchGrid) -> Buffer:
            residual, bias = self.embed(plan, embedding, pixels, grid)
            add_places(plan, residual, table, grid, by_axis=False)
            pending = record_blocks(plan, blocks, residual, bias, grid, None)
            x = layer_norm(plan, residual, final, pending, merge=self.merge**2)
            return activate(plan, connector.record(plan, x), in_place=True)

        return encode


def _with_longer_side(size: Size, longer: int, *, even: bool) -> Size:
    """The same shape at that size. It divides as transformers does, since that decides the last pixel."""
    height, width = size
    other = int(longer / (width / height)) if width >= height else int(longer * (width / height))
    other = max(other + other % 2 * even, 1)
    return (other, longer) if width >= height else (longer, other)
