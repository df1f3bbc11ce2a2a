"""What to train: the user's choices, and the drafter's shape that follows from them and the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Kind = Literal["eagle3", "dflash", "dspark"]
StatesMode = Literal["online", "offline", "hybrid"]

EPOCHS = 20
REPLY_TOKENS = 512
CONTEXT = 4096
LARGEST_VOCABULARY = 32000
EAGLE_STEPS = 3
MARKOV_RANK = 256
ROPE_BASE, EPS = 10000.0, 1e-6
_BLOCKS = {"eagle3": 0, "dflash": 16, "dspark": 8}
_BLOCK_LAYERS = _BLOCK_TAPS = 5


@dataclass(frozen=True)
class Recipe:
    """What to train, and for how long. None is the usual value for that kind of drafter."""

    kind: Kind
    output: Path
    states: StatesMode = "hybrid"
    minutes: float | None = None
    epochs: int = EPOCHS
    layers: int | None = None
    block: int | None = None
    vocabulary: int | None = None


@dataclass(frozen=True)
class Shape:
    kind: Kind
    width: int
    layers: int
    block: int  # 0 for EAGLE-3
    taps: list[int]
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    target_vocabulary: int

    @classmethod
    def of(cls, recipe: Recipe, width: int, target_layers: int, target_vocabulary: int) -> "Shape":
        from hipfire_cli.families.eagle3 import usual_taps

        is_eagle, head_size = recipe.kind == "eagle3", 128 if width >= 2048 else 64
        heads = _largest_divisor(width, width // head_size)
        taps = usual_taps(target_layers) if is_eagle else []
        if len(set(taps)) < 3:
            taps = _spread(3 if is_eagle else _BLOCK_TAPS, target_layers)
        return cls(
            recipe.kind,
            width,
            recipe.layers or (1 if is_eagle else _BLOCK_LAYERS),
            recipe.block or _BLOCKS[recipe.kind],
            taps,
            heads,
            _largest_divisor(heads, max(heads // 3, 2)),
            head_size,
            3 * width,
            target_vocabulary,
        )

    @property
    def first_draft(self) -> int:
        """The row of a block that predicts the token after the anchor."""
        return int(self.kind == "dflash")

    @property
    def drafts(self) -> int:
        return self.block - self.first_draft if self.block else EAGLE_STEPS

    @property
    def mask_token(self) -> int:
        """The token that fills a block. Any unused one will do, and vocabularies end with their rarest."""
        return self.target_vocabulary - 1


def _largest_divisor(multiple: int, most: int) -> int:
    return max(size for size in range(1, max(most, 1) + 1) if multiple % size == 0)


def _spread(count: int, layers: int) -> list[int]:
    """The layers to tap: from just after the first to just before the last, or as many as there are."""
    if layers < count + 4:
        return list(range(layers))[-count:]
    return [2 + round(index * (layers - 4) / (count - 1)) for index in range(count)]
