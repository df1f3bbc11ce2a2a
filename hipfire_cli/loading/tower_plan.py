"""Whether a vision tower can be used, and where it runs. One that was only found takes no room from text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.dry_run import DryRun
from hipfire_cli.errors import ModelError
from hipfire_cli.families.loader import Loader, Placement
from hipfire_cli.families.towers import read_tower
from hipfire_cli.families.towers.base import Tower
from hipfire_cli.loading.blueprint import Blueprint
from hipfire_cli.loading.files import Files
from hipfire_cli.settings import LoadConfig
from hipfire_cli.text.tokenizer import Tokenizer

Room = Literal["reserved", "spare", "borrowed", "host"]


@dataclass(frozen=True)
class TowerPlan:
    """A tower's bytes, from its first picture on, and the `room` that they take.

    That is `reserved` for it on the model's last device, or `spare` there, or `borrowed` from the expert
    cache for each picture, with the weights in host memory. Failing those, it runs on the `host`.
    """

    file: str
    weights: int
    scratch: int
    tokens: int  # the most in one pass
    room: Room


def usable_tower(files: Files, note: Callable[[str], None]) -> Tower | None:
    """The files' tower, judged by its settings. One that was not named is left out if it is at fault."""
    if not files.tower:
        if files.config.image_max_tokens:
            note("--image-max-tokens has no effect: the model has no vision tower.")
        return None
    try:
        return read_tower(files.tower, files.target.model, files.config.image_max_tokens)
    except ModelError as fault:
        if files.config.mmproj or files.config.image_max_tokens:
            raise
        note(f"The vision tower is left out: {str(fault).rstrip('.')}.")
        return None


def check_tower(tower: Tower, backend: Backend) -> None:
    """Raises what loading its tensors would."""
    dry_run = DryRun(backend)
    tower.load(Loader(dry_run, tower.file, Placement(dry_run)))


def lacking_token(tower: Tower, tokenizer: Tokenizer) -> str | None:
    """Why the model cannot spell the tower's pictures, if it cannot."""
    lacks = f"{tower.file.path} is another model's tower: this one has no token {tower.token}"
    return None if tower.token in tokenizer.markup else lacks


def reserved_bytes(tower: Tower | None, config: LoadConfig) -> int:
    """Whoever names a tower means to use it."""
    return tower.weight_bytes + tower.scratch_bytes(tower.most_tokens) if tower and config.mmproj else 0


def plan_tower(tower: Tower, placed: Blueprint, config: LoadConfig) -> TowerPlan:
    plan, weights, scratch = placed.plan, tower.weight_bytes, tower.scratch_bytes(tower.most_tokens)
    pinnable = plan.host_available - plan.host_experts
    rooms: dict[Room, bool] = {
        "reserved": bool(config.mmproj),
        "spare": plan.spare >= weights + scratch,
        "borrowed": plan.borrowed > 0 and plan.expert_cache >= scratch and pinnable >= weights,
    }
    room = next((room for room, fits in rooms.items() if fits and placed.backends[-1].is_gpu), None)
    return TowerPlan(str(tower.file.path), weights, scratch, tower.most_tokens, room or "host")
