"""What every back end offers: memory, and the replay of recorded ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hipfire_cli.backends.abi import Arguments
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Shape

UNLIMITED = 1 << 31


class PerToken(NamedTuple):
    """An axis of a prefill's grid, sized at launch.

    Each token has `items`, there are `more` besides, and a block takes `per_block` of them.
    """

    items: int
    per_block: int
    most: int = UNLIMITED
    more: int = 0


GridAxis = int | PerToken


class Launch(NamedTuple):
    """One GPU kernel from a compiled `module`. It takes its step's arguments unless it has its own."""

    module: str
    kernel: str
    grid: tuple[GridAxis, ...]
    threads: int
    arguments: Arguments | None = None
    tokens: range = range(UNLIMITED)  # a prefill of any other length leaves it out


# What the host does between two launches, such as queueing copies.
Interlude = Callable[[], None]


class Step(NamedTuple):
    """One op: a single function on the CPU, and these launches on a GPU."""

    op: str
    arguments: Arguments
    launches: Sequence[Launch | Interlude]


class Program(Protocol):
    def __call__(self, tokens: int = ...) -> None:
        """Starts its steps, which are done when the back end's `wait` returns. `tokens` sizes their grids."""


class Compiler(Protocol):
    def compile(self, steps: Sequence[Step], *, graph: bool) -> Program: ...


class Marker:
    """A place in a device's main queue of work, or in the queue of copies that runs `aside`.

    This one is for a device that queues nothing.
    """

    def set(self, *, aside: bool = False) -> None:
        """Sets it after all that has been queued there so far."""

    def hold(self, *, aside: bool = False) -> None:
        """What is queued there from now on waits for it."""

    def wait(self) -> None:
        """Makes the host wait for it."""


class Backend(ABC):
    kind: str  # "cpu", "hip" or "cuda"
    id: str  # as --device names it, with a card's number
    name: str
    target: str  # which build of the kernels runs
    chunk_rows: int  # tokens in one prefill pass, unless the memory plan finds room for more
    is_gpu = False  # runs a step's launches, and not its op
    discrete = False  # has memory of its own, apart from the host's
    ram_backed = True  # what it allocates comes out of the host's RAM
    waited_s = 0.0  # for kernels, in all
    compiled = 0  # plans, in all
    most_cache: int | None = None  # bytes of its expert cache, which is one allocation
    most_pairs: int | None = None  # of a row and a position in one pass, if a watchdog ends long kernels

    def most_pinned(self) -> int | None:
        """The host's memory that it may pin, if the system limits that."""
        return None

    @property
    def is_card(self) -> bool:
        """Weights may lie in its own memory or in the host's."""
        return self.discrete or self.kind != "cpu"

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Buffer:
        """Device memory. On the CPU it is not touched until it is used."""

    @abstractmethod
    def allocate_shared(self, shape: Shape, dtype: DTypeLike) -> tuple[Buffer, NDArray[Any]]:
        """Zeroed host memory that kernels can reach too. The array is valid while the buffer lives."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Buffer: ...

    @abstractmethod
    def upload_matrix(self, matrix: HostMatrix) -> Matrix: ...

    def pin_matrix(self, matrix: HostMatrix) -> Matrix:
        """Keep it in host memory, where the kernels can read it."""
        return self.upload_matrix(matrix)

    def download(self, buffer: Buffer) -> NDArray[Any]:
        array = np.empty(buffer.shape, buffer.dtype)
        self.read(buffer, array.reshape(-1).view(np.uint8))
        return array

    @abstractmethod
    def read(self, source: Buffer, target: NDArray[np.uint8]) -> None:
        """Fills `target` from the start of `source`."""

    @abstractmethod
    def write(self, source: NDArray[np.uint8], target: Buffer) -> None: ...

    @abstractmethod
    def compile(self, steps: Sequence[Step], *, graph: bool) -> Program:
        """A program that starts these steps. `graph` says that it will run often enough to be worth one."""

    def marker(self) -> Marker:
        return Marker()

    def copy_aside(self, source: int, target: int, nbytes: int) -> None:  # noqa: B027
        """Queues a copy from an address of pinned memory to one of a card's, to run beside its kernels."""

    def wait(self) -> None:  # noqa: B027
        """Waits until every program started so far has finished."""

    def check_replay(self, probe: Callable[[], NDArray[np.float32]]) -> None:  # noqa: B027
        """Make sure that graphs compute what `probe` computes without them."""

    @abstractmethod
    def close(self) -> None: ...
