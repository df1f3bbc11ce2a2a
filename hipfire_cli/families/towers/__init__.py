"""Vision towers, which turn a picture into rows of a text model, by the kind that their file names."""

from hipfire_cli.families.sizes import Keys
from hipfire_cli.families.towers.base import Tower
from hipfire_cli.families.towers.gemma import GemmaTower, UnifiedGemmaTower
from hipfire_cli.families.towers.qwen import QwenTower
from hipfire_cli.families.towers.smolvlm import SmolVlmTower
from hipfire_cli.weights.gguf_file import GgufModel

TOWERS: dict[str, type[Tower]] = {
    "qwen3vl_merger": QwenTower,
    "idefics3": SmolVlmTower,
    "gemma4v": GemmaTower,
    "gemma4uv": UnifiedGemmaTower,
}


def read_tower(file: GgufModel, model: GgufModel, most_tokens: int | None = None) -> Tower:
    """Checks the file's settings against the model's. No weight is read."""
    keys = Keys(file)
    kind = keys.values.string("projector_type", "") or keys.values.string("vision.projector_type", "")
    if kind not in TOWERS:
        raise keys.refuse(f"the tower {kind!r:.40} is not supported; hipfire runs {', '.join(TOWERS)}")
    if model.architecture not in TOWERS[kind].architectures:
        raise keys.refuse(f"a {kind} tower does not go with a model of architecture {model.architecture}")
    if (width := keys.size("vision.projection_dim")) != (wanted := Keys(model).hidden_width()):
        raise keys.refuse(f"it is another model's tower: its rows have {width} values, not {wanted}")
    keys.neutral("use_silu", (False,))
    return TOWERS[kind](keys, Keys(model), most_tokens)
