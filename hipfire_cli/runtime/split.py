"""How many of a model's layers each of several devices gets."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from hipfire_cli.backends.base import Backend
from hipfire_cli.errors import UsageError


def _slowness(backend: Backend) -> int:
    """No driver gives a bandwidth that compares across vendors, so cards of a class count as equals."""
    return 0 if backend.discrete else 1 if backend.kind != "cpu" else 2


def slowest_first(backends: Sequence[Backend]) -> list[Backend]:
    """So that the best has the output and the drafter. Among equals, the first is the best."""
    return sorted(backends, key=_slowness)[::-1]


def check_counts(counts: Sequence[int], devices: int, layers: int) -> None:
    spelt = f"--split {','.join(map(str, counts))}"
    if len(counts) != devices:
        noun = "devices" if len(counts) > 1 else "device"
        raise UsageError(f"{spelt} is for {len(counts)} {noun}, but --device names {devices}.")
    if sum(counts) != layers:
        raise UsageError(f"{spelt} adds up to {sum(counts)} layers, but the model has {layers}.")


def fill(
    backends: Sequence[Backend], layers: int, last_cut: int, overfull: Callable[[list[int]], set[Backend]]
) -> list[int]:
    """Each class of device takes all that it has room for, and shares that by free memory.

    `overfull` tells which devices some counts do not fit. No device begins after layer `last_cut`.
    """
    free, counts = [backend.free_bytes() + 1 for backend in backends], [0] * len(backends)
    speeds = sorted(set(map(_slowness, backends)))

    def adding(before: list[int], speed: int, count: int) -> list[int]:
        shares = [nbytes * (_slowness(each) == speed) for each, nbytes in zip(backends, free, strict=True)]
        ends = (round(count * end / sum(shares)) for end in accumulate(shares, initial=0))
        return [had + end - start for had, (start, end) in zip(before, pairwise(ends), strict=True)]

    def allowed(wanted: list[int]) -> list[int]:
        cuts = (cut if cut == layers else min(cut, last_cut) for cut in accumulate(wanted, initial=0))
        return [end - start for start, end in pairwise(cuts)]

    def room(before: list[int], speed: int, slower: int) -> int:
        left = layers - sum(before)

        def too_many(count: int) -> bool:
            tried = allowed(adding(adding(before, speed, count), slower, left - count))
            return any(_slowness(each) == speed for each in overfull(tried))

        return bisect_left(range(1, left), True, key=too_many) if too_many(left) else left

    for speed, slower in pairwise(speeds):
        counts = adding(counts, speed, room(counts, speed, slower))
    return allowed(adding(counts, speeds[-1], layers - sum(counts)))
