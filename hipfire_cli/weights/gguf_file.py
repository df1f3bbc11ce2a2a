"""Open a GGUF model: one file, or all the shards of a split one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.gguf_header import Metadata, read_file
from hipfire_cli.weights.tensor import Tensor

_SHARD_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_LONGEST_ARCHITECTURE = 64


@dataclass(frozen=True, eq=False)
class GgufModel:
    """An opened model. `path` is its first shard, with symlinks unresolved; `tensors` covers all shards."""

    path: Path
    architecture: str
    metadata: Metadata
    tensors: dict[str, Tensor]
    requantized: str | None = None  # the level, if narrowed tensors are laid over the file's
    unquantized: bool = False  # it is safetensors, and its matrices become Q8_0 as they load

    @property
    def label(self) -> str:
        return f"{self.path.name}+{self.requantized}" if self.requantized else self.path.name


def open_gguf(path: Path | str, whole_sizes: Mapping[Path, int] | None = None) -> GgufModel:
    """Index the model that `path`, any of its shards, belongs to. No weight is read.

    Files in `whole_sizes` are only begun, as for `read_file`.
    """
    path, sizes = Path(path), whole_sizes or {}
    metadata, tensors = read_file(path, sizes.get(path))
    if (count := metadata.integer("split.count", 1)) > 1:
        paths = shard_paths(path)
        if path.is_symlink() and not (len(paths) == count and all(map(Path.exists, paths))):
            target = path.parent / path.readlink()
            if len(shard_paths(target)) == count:  # a lone link to a shard that lies among its own
                return open_gguf(target)
        if len(paths) != count:
            raise ModelError(
                f"{path} is one of {count} shards, so its name must end like -00001-of-{count:05}.gguf "
                "for the others to be found"
            )
        shards = [
            (metadata, tensors) if other == path else _read_shard(other, sizes.get(other)) for other in paths
        ]
        path, metadata, tensors = paths[0], shards[0][0], _join(shards)
    architecture = metadata.string("general.architecture")
    if not architecture.isprintable() or len(architecture) > _LONGEST_ARCHITECTURE:
        raise ModelError(f"{path} is damaged: its architecture is {architecture[:40]!r}")
    return GgufModel(path, architecture, metadata, tensors)


def shard_paths(path: Path) -> list[Path]:
    """Every shard that the name of `path` implies, in order; itself alone for an ordinary name."""
    match = _SHARD_NAME.fullmatch(path.name)
    if not match or int(match["count"]) == 0:
        return [path]
    numbers = range(1, int(match["count"]) + 1)
    return [path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}.gguf") for number in numbers]


def _read_shard(path: Path, whole_size: int | None) -> tuple[Metadata, dict[str, Tensor]]:
    if not path.exists():
        raise ModelError(f"the shard {path} is missing; download it into the same folder as the others")
    return read_file(path, whole_size)


def _join(shards: list[tuple[Metadata, dict[str, Tensor]]]) -> dict[str, Tensor]:
    first = shards[0][0]
    total = first.integer("split.tensors.count")
    joined: dict[str, Tensor] = {}
    for number, (metadata, tensors) in enumerate(shards):
        found = tuple(metadata.integer(f"split.{key}", -1) for key in ("no", "count", "tensors.count"))
        fits = found == (number, len(shards), total) and joined.keys().isdisjoint(tensors)
        if not fits or (number and _contradicts(first, metadata, tensors)):
            raise ModelError(
                f"{metadata.path} is not shard {number + 1} of this model: it comes from another model "
                "or another upload. Download the shards again"
            )
        joined |= tensors
    if len(joined) != total:
        raise ModelError(
            f"{first.path} declares {total} tensors, but its shards hold {len(joined)}: "
            "one comes from another upload. Download the shards again"
        )
    return joined


def _contradicts(first: Metadata, metadata: Metadata, tensors: dict[str, Tensor]) -> bool:
    """Whether a later shard names another model, or holds a layer that this one cannot have.

    Most have no keys but their number. The loader then checks each tensor's shape, and names its shard.
    """
    architecture = first.string("general.architecture")
    identity = ("general.architecture", "general.name", "general.uuid", f"{architecture}.embedding_length")
    if any(
        str(first.value(key)) != str(metadata.value(key))
        for key in identity
        if key in first and key in metadata
    ):
        return True
    layers = [int(match[1]) for name in tensors if (match := _BLOCK.match(name))]
    # A head's layer may come after those that are counted.
    return any(layer > first.integer(f"{architecture}.block_count", layer) for layer in layers)
