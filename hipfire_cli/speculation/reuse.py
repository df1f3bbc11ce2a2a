"""Where a prompt gets checkpoints: just before the places at which a later prompt is likely to differ."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from hipfire_cli.architectures.model import MAX_ROWS

_LONGEST_OPENING = 32  # tokens that a template puts between the last message and the reply
_WORTH_A_PASS = 64
_STRIDE = 8192  # so that a long prompt that is given up is not all lost


class Markers(NamedTuple):
    """The tokens that give a conversation its shape."""

    turn_ends: Container[int]
    reasoning_start: int | None


def landmarks(prompt: Sequence[int], markers: Markers) -> set[int]:
    """The end of the system prompt, of the last turn before any reasoning, and of the last turn of all.

    Templates drop reasoning once the user speaks again, and word a past reply's opening differently.
    """
    ends = [at for at, token in enumerate(prompt[:-1]) if token in markers.turn_ends]
    reasoning = prompt.index(markers.reasoning_start) if markers.reasoning_start in prompt else 0
    found = {*ends[:1], *[at for at in ends if at < reasoning][-1:], *ends[-1:]}
    if len(prompt) - max(found, default=-_LONGEST_OPENING) > _LONGEST_OPENING:
        found.add(len(prompt) - 1 - MAX_ROWS)  # Text that is continued may be tokenised anew at its end.
    return found


def waypoints(cached: int, shared: int, length: int) -> set[int]:
    """Where this prompt left the one before, since the next may do so too, and strides through the rest."""
    fork = [shared - 1] if shared - cached > _WORTH_A_PASS else []
    return {*fork, *range(cached + _STRIDE, length - _WORTH_A_PASS, _STRIDE)}
