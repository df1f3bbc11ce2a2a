"""MTP sidecars: GGUF files that hold only a model's multi-token prediction head, or Gemma's assistant.

This recognises one, finds the one that belongs to a model (its trunk), and checks that it fits.
"""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.weights.draft_checkpoint import ASSISTANT, is_drafter
from hipfire_cli.weights.gguf_file import GgufModel, open_gguf, shard_paths

_SHARED_SIZES = (
    "embedding_length",
    "hyper_connection.count",
    "hyper_connection.low_rank",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.indexer.head_count",
    "attention.indexer.key_length",
    "feed_forward_length",
    "expert_count",
    "expert_used_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
)
# What a sidecar may hold besides its block's layers, without `blk.N.` and `.weight`.
_MIXERS = ("nextn.hc_head", "nextn.hc", "output_hc")
_READ = {
    *(f"nextn.{name}" for name in ("eh_proj", "fc_embd", "fc_hidden", "enorm", "hnorm", "shared_head_norm")),
    *(f"{mixer}_{part}" for mixer in _MIXERS for part in ("norm", "down", "up")),
}
# Ignored, since the trunk's tensors are used instead. `d2t` maps the rows of a shortened `output`.
_UNREAD = {"token_embd", "nextn.embed_tokens", "output", "nextn.shared_head_head", "output_norm", "d2t"}
_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
_HEAD_PART = re.compile(r"(^|\.)(nextn|mtp)[._]")


def block_of(name: str) -> int | None:
    return int(match[1]) if (match := _BLOCK.match(name)) else None


def is_head_part(name: str) -> bool:
    """Whether a tensor belongs to a head by its name alone, in any converter's form."""
    return name == "d2t" or _HEAD_PART.search(name) is not None


def head_block(model: GgufModel) -> int | None:
    """The index of the MTP head's block. It is judged by tensors, as some files declare a head they lack."""
    blocks = {block_of(name) for name in model.tensors if ".nextn." in name}
    return min((block for block in blocks if block is not None), default=None)


def holds_head(model: GgufModel) -> bool:
    return head_block(model) is not None


def is_sidecar(model: GgufModel) -> bool:
    """Whether the file holds a head and no other block."""
    if is_drafter(model) or model.architecture == ASSISTANT:
        return not is_drafter(model)
    heads = {block_of(name) for name in model.tensors if is_head_part(name)}
    others = set(map(block_of, model.tensors)) - heads - {None}
    # Where the head's own parts lie outside the blocks, they do not say which block is theirs.
    return bool(heads) and len(others) <= (1 if heads == {None} else 0)


def check_sidecar(sidecar: GgufModel, trunk: GgufModel) -> None:
    """Raise unless its sizes and tensor names fit `trunk`. Shapes and types are checked as it loads."""
    ours, theirs = _traits(sidecar), _traits(trunk)
    for trait, value in ours.items():
        if theirs.get(trait, value) != value:
            raise ModelError(
                f"{sidecar.path} is the MTP head of another model: its {trait} is {value}, "
                f"but {trunk.path.name} has {theirs[trait]}"
            )
    if sidecar.architecture == ASSISTANT:
        return
    for name in sidecar.tensors:
        of_a_layer = block_of(name) is not None and not is_head_part(name)
        if not of_a_layer and _BLOCK.sub("", name).removesuffix(".weight") not in _READ | _UNREAD:
            raise ModelError(
                f"{sidecar.path}: this form of MTP head is not supported: it has the tensor {name}"
            )
    if not holds_head(sidecar):
        raise ModelError(f"{sidecar.path} holds no MTP head")


def find_sidecar(
    trunk: GgufModel, reporter: Reporter = SILENT, elsewhere: Sequence[Path] = ()
) -> GgufModel | None:
    """The best-fitting sidecar near `trunk`, or else the first of those `elsewhere` that fits.

    If none fits, a note says what was wrong with each.
    """
    if holds_head(trunk) or is_sidecar(trunk):
        return None
    faults = []
    for candidates in chain(map(_candidates, _folders(trunk.path)), ([path] for path in elsewhere)):
        fitting = []
        for path in candidates:
            try:
                if sidecar := _if_for(open_gguf(path), trunk):
                    fitting.append(sidecar)
            except ModelError as fault:
                faults.append(fault)
        if fitting:
            return max(fitting, key=lambda sidecar: _likeness(sidecar, trunk))
    for passed_over in faults:
        reporter.note(f"Passed over a sidecar: {passed_over}.")
    return None


def fitting_sidecar(
    path: Path, trunk: GgufModel, whole_sizes: Mapping[Path, int] | None = None
) -> GgufModel | None:
    """The file at `path`, if it is a sidecar that `trunk` would use. `whole_sizes` is `open_gguf`'s."""
    with suppress(ModelError):
        sidecar = open_gguf(path, whole_sizes)
        return sidecar if would_use(trunk, sidecar) else None
    return None


def would_use(trunk: GgufModel, sidecar: GgufModel) -> bool:
    with suppress(ModelError):
        return not holds_head(trunk) and _if_for(sidecar, trunk) is not None
    return False


def _if_for(sidecar: GgufModel, trunk: GgufModel) -> GgufModel | None:
    """None for another kind of file. A sidecar that does not fit raises."""
    if _traits(sidecar)["architecture"] != trunk.architecture or not is_sidecar(sidecar):
        return None
    check_sidecar(sidecar, trunk)
    return sidecar


def _traits(model: GgufModel) -> dict[str, object]:
    sizes = model.metadata.scoped(model.architecture)
    traits: dict[str, object] = {"architecture": model.architecture}
    if model.architecture == ASSISTANT:
        traits = {"architecture": "gemma4", "embedding_length": sizes.integer("embedding_length_out")}
    else:
        traits |= {key: sizes.integer(key) for key in _SHARED_SIZES if key in sizes and not sizes.length(key)}
    if traits.get("expert_count"):  # No layer has this width, so converters may write any.
        traits.pop("feed_forward_length", None)
    if "token_embd.weight" in model.tensors:
        traits["vocabulary size"] = model.tensors["token_embd.weight"].shape[0]
    elif "tokenizer.ggml.token_type" in model.metadata:
        traits["vocabulary size"] = len(model.metadata.integers("tokenizer.ggml.token_type"))
    return traits


def _folders(trunk: Path) -> Iterator[list[Path]]:
    """Groups of folders to search around, nearest first.

    Both a link's folder and its target's are searched: in the Hugging Face cache, only links have names.
    There, a model may also have outlived its commit's sidecar, so the other commits follow.
    """
    folder = Path(os.path.normpath(trunk.absolute())).parent
    yield [folder, trunk.resolve().parent]
    for own in (folder, folder.parent):
        if own.parent.name == "snapshots" and own.parents[1].name.startswith("models--"):
            others = sorted(own.parent.glob("*/"), key=lambda other: other.stat().st_mtime, reverse=True)
            yield from ([other / folder.relative_to(own), other] for other in others if other != own)


def _candidates(folders: list[Path]) -> list[Path]:
    """The files that may be sidecars."""
    paths = []
    for folder in folders:
        for place in (folder, folder / "MTP", folder.parent, folder.parent / "MTP"):
            paths += [
                path
                for path in sorted(place.glob("*.gguf"))
                if (place.name == "MTP" or "mtp" in path.name.lower()) and path == shard_paths(path)[0]
            ]
    return list(dict.fromkeys(paths))


def _likeness(sidecar: GgufModel, trunk: GgufModel) -> tuple[bool, float]:
    """A sort key for sidecars that all fit. Sizes cannot tell fine-tunes apart, but names can."""
    same_name = sidecar.metadata.string("general.name", "") == trunk.metadata.string("general.name", "")
    return same_name, difflib.SequenceMatcher(None, sidecar.path.name, trunk.path.name).ratio()
