"""The one way to run a function in another process, and to exchange pickled messages with it."""

import os
import pickle
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any, NoReturn

if sys.platform == "win32":
    from hipfire_cli.system.windows import processes as native
else:
    from hipfire_cli.system.posix import processes as native

if TYPE_CHECKING:
    from subprocess import Popen

outlive_parent, terminate_self = native.outlive_parent, native.terminate_self


class ChildEnded(Exception):
    """The process ended before it had sent the message that was awaited."""

    def __init__(self, status: int) -> None:
        super().__init__(native.ending(status))
        self.status, self.out_of_time = status, status == native.OUT_OF_TIME


class Channel:
    """One end of the pipes between a parent and its child."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer, self._sending = reader, writer, threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        try:
            with self._sending:
                self._writer.write(data)
                self._writer.flush()
        except OSError as error:  # Windows has another name for it.
            raise BrokenPipeError from error

    def receive(self) -> Any:
        return pickle.load(self._reader)


class Child(Channel):
    """A process that calls `target`, named as "module:function", with its `Channel` and the `arguments`.

    Ctrl-C and a closed terminal do not reach it. It is killed by `close`, or when this object is dropped.
    What it prints goes to `log`. A `bare` one starts sooner, but runs no .pth file.
    """

    def __init__(
        self, target: str, *arguments: object, log: IO[bytes] | int | None = None, bare: bool = False
    ) -> None:
        import subprocess

        self._process = process = native.start_python(
            [*["-S"] * bare, "-P", "-c", f"import {__name__} as child; child.main()", target],
            os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        )
        assert process.stdin and process.stdout
        super().__init__(process.stdout, process.stdin)
        self._stop, self.kill = weakref.finalize(self, _stop, process), process.kill
        self.pid = process.pid
        self.send(arguments)

    def close(self) -> None:
        self._stop()

    def leave(self) -> None:
        """Lets one that has called `outlive_parent` go on alone."""
        native.let_go(self._process)
        self._stop()

    @property
    def is_running(self) -> bool:
        """Whether it runs. A forked copy of the parent cannot wait for it, and is told that it does not."""
        return self._process.poll() is None

    def send(self, message: object) -> None:
        with suppress(BrokenPipeError, ValueError):  # `receive` tells how it ended.
            super().send(message)

    def receive(self) -> Any:
        try:
            return super().receive()
        except (EOFError, pickle.UnpicklingError):
            raise ChildEnded(self._process.wait()) from None


def _stop(process: "Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


class Sandbox:
    """A few processes that answer requests within limits on memory and time, each started when it is needed.

    `target` calls `answer_within`. Any thread may `ask`, and waits only while all are busy.
    """

    def __init__(self, target: str, most_bytes: int, seconds: float, *arguments: object) -> None:
        self._target, self._limits, self._arguments = target, (most_bytes, seconds), arguments
        self._idle: list[Child] = []
        self._places = threading.Semaphore(4)

    def ask(self, request: object) -> Any:
        """The answer. Raises MemoryError, or `ChildEnded` if the time ran out or the process crashed."""
        import subprocess

        with self._places:
            child = None
            with suppress(IndexError):
                child = self._idle.pop()
            if not (child and child.is_running):
                child = Child(
                    self._target, *self._limits, *self._arguments, log=subprocess.DEVNULL, bare=True
                )
                child.receive()  # Its start does not count against a request.
            try:
                with native.watching(child.pid, *self._limits):
                    child.send(request)
                    answer = child.receive()
            except ChildEnded as end:
                raise MemoryError if end.status == native.OUT_OF_MEMORY else end from None
            self._idle.append(child)  # only now, so that Ctrl-C leaves no stale answer behind
        if answer is MemoryError:
            raise MemoryError
        return answer


def answer_within(channel: Channel, answer: Callable[[Any], object], most_bytes: int, seconds: float) -> None:
    """The side of a `Sandbox`'s process."""
    native.limit_memory(most_bytes)
    channel.send("ready")
    while True:
        request = channel.receive()
        native.limit_time(seconds)
        try:
            channel.send(answer(request))
        except MemoryError:
            channel.send(MemoryError)


def main() -> None:
    """The child's side."""
    # Copies, since Python aborts at exit if a thread is still reading its own standard input.
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Whatever a driver prints must not get into the channel.
    module, _, function = sys.argv[1].partition(":")
    with suppress(BrokenPipeError, EOFError):  # The parent has gone.
        getattr(import_module(module), function)(channel, *channel.receive())


class Terminated(BaseException):
    """The system asked this process to end. Like KeyboardInterrupt, it passes every handler."""


def raise_on_termination() -> Callable[[], object]:
    """Makes SIGTERM raise `Terminated` in the main thread. Returns what undoes that."""

    def terminate(*_: object) -> NoReturn:
        raise Terminated

    before = {number: signal.signal(number, terminate) for number in native.TERMINATIONS}
    return lambda: [signal.signal(number, handler) for number, handler in before.items()]
