"""What a load may ask of the models that this user's other processes hold."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from hipfire_cli.settings import LoadConfig

if TYPE_CHECKING:
    from hipfire_cli.backends.base import Backend


class Neighbours(NamedTuple):
    """`stop_one` stops a model on the device of that name, or on any, and returns its name.

    `promised` is the RAM that their plans count on, but that the system still calls available: mapped
    weights, and caches that have not been written yet.
    """

    stop_one: Callable[[LoadConfig, str | None], str | None]
    promised: Callable[[], int] = int

    def make_room(self, config: LoadConfig, device: str | None, note: Callable[[str], None]) -> bool:
        if stopped := self.stop_one(config, device):
            note(f"The resident {stopped} was idle, and is stopped to make room.")
        return bool(stopped)

    def promised_on(self, backend: "Backend") -> int:
        return self.promised() if backend.kind == "cpu" else 0


def _stop_none(config: LoadConfig, device: str | None) -> None:
    """Not a lambda, since a benchmark sends its neighbours to another process."""


ALONE = Neighbours(_stop_none)
