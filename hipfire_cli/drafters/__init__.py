"""The ways to guess tokens ahead, in a file each, and the one table of those that have weights."""

from collections.abc import Callable
from typing import NamedTuple

from hipfire_cli.drafters.assistant import head_drafter
from hipfire_cli.drafters.block import DFlashDrafter, DSparkDrafter
from hipfire_cli.drafters.draft_model import ModelDrafter
from hipfire_cli.drafters.drafter import Drafter
from hipfire_cli.drafters.head import HeadDrafter
from hipfire_cli.runtime.runner import Runner


class Kind(NamedTuple):
    """What messages call a kind of drafter, and how to make one from its own runner and its target's."""

    noun: str
    make: Callable[[Runner, Runner], Drafter]


# By their names for --spec.
KINDS = {
    "mtp": Kind("an MTP head", head_drafter),
    "model": Kind("a draft model", ModelDrafter),
    "eagle3": Kind("an EAGLE-3 drafter", HeadDrafter),
    "dflash": Kind("a DFlash drafter", DFlashDrafter),
    "dspark": Kind("a DSpark drafter", DSparkDrafter),
}
