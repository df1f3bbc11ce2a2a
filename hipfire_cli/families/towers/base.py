"""What every tower has: its sizes, its way to cut and spell a picture, and the network that encodes one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import GROUP, TILE, round_up
from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.sizes import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, Keys
from hipfire_cli.families.towers.layers import Product, TowerLoader
from hipfire_cli.ops.encoder import Biased, Norm, activate, layer_norm
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.vision import KEY_HALVES, MAX_HEAD, QUERY_HALVES, Heads, PatchGrid, patches
from hipfire_cli.weights.file_watch import identity

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PATCHES = 1 << 16  # in one pass
_SOUND = ("a.", "mm.a.")
_MAX_PATCH_SIDE = 64

Size = tuple[int, int]  # height and width
# Records the pass from a frame's [height, width, 3] bytes to its rows.
Encode = Callable[[Plan, Buffer, PatchGrid], Buffer]


class Spelling(NamedTuple):
    """A picture in a prompt: the `sizes` of its frames in tokens, and the markup before and after each."""

    sizes: list[Size]
    markup: list[str]


class Tower(ABC):
    """A tower's settings. Nothing reads its weights until `load`."""

    architectures: ClassVar[tuple[str, ...]]  # of the text models that it goes with
    placeholder: ClassVar[str]  # what a chat template writes for a picture
    token: ClassVar[str]  # that stands for each of its rows
    in_results: ClassVar[bool] = True  # the model knows pictures inside a tool's result
    merge: int  # patches along a token's side
    most_tokens: int  # of a frame
    two_way = False  # in sliding layers, a picture's rows see all of it
    ffn_width = 0

    def __init__(self, keys: Keys, text: Keys, most_tokens: int | None) -> None:
        self.file, self.keys, self.text_width = keys.file, keys, text.hidden_width()
        self.width = self._whole_tiles("vision.embedding_length")
        self.side = keys.one_of("vision.patch_size", range(4, _MAX_PATCH_SIDE + 1, 4), "4, 8, ... or 64")
        self.eps = keys.positive("vision.attention.layer_norm_epsilon")
        mean, spread = (self._by_channel(f"vision.image_{name}") for name in ("mean", "std"))
        keys.require(min(spread) > 0, "vision.image_std", "positive")
        self.pixel_scale, self.pixel_shift = 1 / (255 * spread), -mean / spread
        self.read_sizes(text, most_tokens)
        if self.most_tokens * self.merge**2 > MAX_PATCHES:
            raise keys.refuse(f"a picture can have at most {MAX_PATCHES // self.merge**2:,} tokens")

    @abstractmethod
    def read_sizes(self, text: Keys, most_tokens: int | None) -> None: ...

    @abstractmethod
    def spelling(self, size: Size) -> Spelling:
        """Raises ValueError for a picture of a size that it cannot take."""

    @abstractmethod
    def load_network(self, load: TowerLoader) -> Encode: ...

    def frames(self, image: "Image") -> list["Image"]:
        from PIL.Image import Resampling

        (size,) = self.spelling((image.height, image.width)).sizes
        height, width = (tokens * self.merge * self.side for tokens in size)
        return [image.resize((width, height), Resampling.BICUBIC)]

    def load(self, load: Loader, *, streamed: bool = False) -> Encode:
        """`streamed` matrices stay in host memory, and each pass fetches them into its scratch."""
        network = self.load_network(TowerLoader(replace(load, file=self.file), self.eps, streamed))
        for name in sorted(self.file.tensors.keys() - load.taken):
            if not name.startswith(_SOUND):
                raise self.keys.refuse(f"this variant of tower is not supported: it has the tensor {name}")
        return network

    def embed(
        self, plan: Plan, embedding: Product, pixels: Buffer, grid: PatchGrid, norm: Norm | None = None
    ) -> tuple[Buffer, Buffer | None]:
        """Each patch's row, and the bias that they still lack."""
        rows = plan.scratch(grid.patches, (self.width,))
        with plan.scope():
            values = patches(plan, pixels, grid, self.pixel_scale.tolist(), self.pixel_shift.tolist())
            x = layer_norm(plan, values, norm) if norm else activate(plan, Biased(values))
            return rows, embedding.record(plan, x, y=rows).bias

    @cached_property
    def identity(self) -> str:
        return identity(self.file)

    @property
    def weight_bytes(self) -> int:
        """At most. Vectors and tables become floats."""
        own = (tensor for name, tensor in self.file.tensors.items() if not name.startswith(_SOUND))
        return sum(
            each.nbytes if _is_matrix(each.name, each.shape) else 4 * math.prod(each.shape) for each in own
        )

    def scratch_bytes(self, tokens: int) -> int:
        """At most, for a frame of that many tokens, with room for the matrices that a pass may fetch."""
        values, width = 3 * self.side**2, round_up(self.width, GROUP)
        attention = 24 * width + 2 * self.heads.number * (QUERY_HALVES + KEY_HALVES) if self.ffn_width else 0
        patch = 7 * values + 16 * width + max(attention, self.ffn_bytes)
        matrices = (each.nbytes for each in self.file.tensors.values() if _is_matrix(each.name, each.shape))
        largest = max([4 * values * width, *matrices]) * 9 // 8  # with any padding
        return (tokens + TILE) * (self.merge**2 * patch + 4 * self.text_width) + largest + (1 << 16)

    @property
    def ffn_bytes(self) -> int:
        """A patch's scratch in a feed-forward."""
        return 6 * round_up(self.ffn_width, GROUP)

    def read_blocks(self) -> None:
        keys, sizes = self.keys, range(8, MAX_HEAD + 1, 8)
        self.blocks = keys.size("vision.block_count", MAX_LAYERS)
        self.ffn_width = self._whole_tiles("vision.feed_forward_length")
        size, rest = divmod(self.width, count := keys.size("vision.attention.head_count", MAX_HEADS))
        keys.require(
            size in sizes and not rest,
            "vision.attention.head_count",
            f"for heads of 8, 16, ... or {sizes[-1]}",
        )
        self.heads = Heads(count, size, size**-0.5, self.eps)

    def angles(self, base: float) -> NDArray[np.float32]:
        """RoPE's cosines and sines, for each coordinate that a patch can have."""
        quarter = self.heads.size // 4
        turns = np.outer(np.arange(self.most_tokens * self.merge), base ** (-np.arange(quarter) / quarter))
        return np.stack([np.cos(turns), np.sin(turns)], -1).astype(np.float32)

    def _whole_tiles(self, key: str) -> int:
        return self.keys.one_of(key, range(TILE, MAX_WIDTH, TILE), f"a multiple of {TILE}")

    def _by_channel(self, key: str) -> NDArray[np.float64]:
        values = self.keys.values.value(key) if key in self.keys.values else None
        usable = isinstance(values, np.ndarray) and values.shape == (3,) and np.isfinite(values).all()
        self.keys.require(bool(usable), key, "three numbers")
        return np.asarray(values, np.float64)


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and "_embd" not in name
