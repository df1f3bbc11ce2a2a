"""Tower files: the GGUFs of architecture `clip`, named mmproj, that hold a model's vision tower.

This recognises one, and finds those that may belong to a model, from names and headers alone.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf

_NAME = re.compile(r"mmproj[^/]*\.gguf$", re.IGNORECASE)
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")  # best first
_PRECISION = re.compile(r"(?<![a-z0-9])(b?f16|f32|i?q\d(_[a-z0-9]{1,2})*)(?![a-z0-9])")


def names_a_tower(name: str) -> bool:
    return _NAME.search(name) is not None


def open_tower(path: Path) -> GgufModel:
    """Opens the file that --mmproj names."""
    tower = open_gguf(path)
    if tower.architecture != "clip":
        raise ModelError(
            f"{path} is not a vision tower: its architecture is {tower.architecture}, not clip. "
            "--mmproj takes the mmproj file that is published beside a model"
        )
    if not _sees(tower):
        raise ModelError(f"{path} holds no vision encoder, so it cannot read pictures")
    return tower


def is_tower_for(tower: GgufModel, model: GgufModel) -> bool:
    """Whether it is a vision tower whose rows have the model's width."""
    width = model.metadata.integer(f"{model.architecture}.embedding_length", 0)
    return _sees(tower) and tower.metadata.integer("clip.vision.projection_dim", -1) == width


def _sees(tower: GgufModel) -> bool:
    return tower.architecture == "clip" and tower.metadata.flag("clip.has_vision_encoder", False)


def preference(tower: str, model: str) -> tuple[int, int]:
    """A sort key for the names of towers, best first. Widths cannot tell fine-tunes apart, but names can.

    The longest name that is a part of the model's leads, then those that name no model, as mmproj-F16 does.
    """
    stem = Path(tower).stem.lower()
    precision = match[1] if (match := _PRECISION.search(stem)) else None
    subject = _letters(_PRECISION.sub("", stem).replace("mmproj", ""))
    subject = "" if subject == "model" else subject
    likeness = len(subject) if subject in _letters(Path(model).name) else -1
    return -likeness, _PRECISIONS.index(precision) if precision in _PRECISIONS else len(_PRECISIONS)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def towers_near(model: Path) -> Iterator[Path]:
    """The files that may be the tower of the model at this path, best first."""
    for folders in _folders(model):
        paths: set[Path] = set()
        for folder in set(folders):
            with suppress(OSError):
                paths.update(path for path in folder.iterdir() if names_a_tower(path.name))
        yield from sorted(paths, key=lambda path: (preference(path.name, model.name), path))


def _folders(model: Path) -> Iterator[list[Path]]:
    """Groups of folders, nearest first. In the Hugging Face cache, the repository's other commits follow."""
    path = Path(os.path.normpath(model.absolute()))
    snapshots = (each for each in path.parents if each.match("models--*/snapshots/*"))
    if not (own := next(snapshots, None)):
        yield [path.parent, path.resolve().parent]
        return
    others = sorted(set(own.parent.glob("*/")) - {own}, key=lambda other: other.stat().st_mtime, reverse=True)
    for snapshot in own, *others:
        yield [snapshot / path.parent.relative_to(own), snapshot]
