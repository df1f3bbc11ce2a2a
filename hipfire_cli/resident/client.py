"""The caller's side of a resident model. It imports little, since its start is most of a short call."""

import fcntl
import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from hipfire_cli import residents
from hipfire_cli.engine import Generation, Options, Result
from hipfire_cli.errors import DeviceError, HipfireError
from hipfire_cli.reporter import Reporter
from hipfire_cli.resident.protocol import Load, code_stamp
from hipfire_cli.text.messages import Message

_ATTEMPTS = 5  # One may expire, or prove outdated, between being found and being asked.


class ResidentEngine:
    """What `run` and `chat` use of an `Engine`. Closing it cancels its requests; the model stays."""

    def __init__(self, connection: Connection, reporter: Reporter) -> None:
        began = time.perf_counter()
        self._connection, self._reporter = connection, reporter
        self._generations: dict[int, _ResidentGeneration] = {}
        self._numbers = itertools.count()
        self._questions = 0  # that await an answer
        self.trace: Callable[[str], None] | None = None
        self.model, self.device, self.context = self._ask()
        self._load_s = time.perf_counter() - began

    def check(self, prompt: str | Sequence[Message], options: Options) -> tuple[int, Options]:
        checked: tuple[int, Options] = self._ask("check", prompt, options)
        return checked

    def submit(self, prompt: str | Sequence[Message], options: Options | None = None) -> Generation:
        """The model outlives the call, so every request reuses prefixes."""
        number, options = next(self._numbers), replace(options or Options(), reuse_prefix=True)
        generation = self._generations[number] = _ResidentGeneration(self.step, lambda: self._cancel(number))
        try:
            self._ask("submit", number, prompt, options, self.trace is not None)
        except BaseException:
            generation.close()
            raise
        return generation

    generate = submit

    def catch_up(self) -> bool:
        """The resident model does that by itself."""
        return False

    def step(self) -> object:
        """Waits for the next message."""
        try:
            kind, *content = self._connection.recv()
        except (EOFError, OSError, pickle.UnpicklingError):
            raise _gone() from None
        match kind:
            case "note":
                self._reporter.note(*content)
            case "progress":
                self._reporter.progress(*content)
            case "trace" if self.trace:
                self.trace(*content)
            case "piece" if content[0] in self._generations:
                self._generations[content[0]].add(content[1])
            case "end" if content[0] in self._generations:
                self._generations.pop(content[0]).end(self._timed(content[1]), content[2])
            case "answer":
                self._questions -= 1
                return content[0]
        return None

    def _timed(self, outcome: Result | Exception) -> Result | Exception:
        """The load is this caller's own wait for it."""
        if isinstance(outcome, Exception):
            return outcome
        return replace(outcome, timings=replace(outcome.timings, load_s=self._load_s))

    def _ask(self, *message: object) -> Any:
        """The answer to a question that Ctrl-C cut short may still come, and is passed over."""
        if message:
            self._send(*message)
        self._questions += 1
        while self._questions:
            answer = self.step()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _send(self, *message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:  # A broken pipe would be taken for stdout's.
            raise _gone() from None

    def _cancel(self, number: int) -> None:
        self._generations.pop(number, None)
        with suppress(DeviceError):
            self._send("cancel", number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._connection.close()


class _ResidentGeneration(Generation):
    def __init__(self, step: Callable[[], object], cancel: Callable[[], None]) -> None:
        super().__init__()
        self._step, self._give_up = step, cancel

    def add(self, piece: Any) -> None:
        self._pieces.append(piece)

    def end(self, outcome: Result | Exception, retirement: str | None) -> None:
        self.done, self._outcome, self.retirement = True, outcome, retirement

    def _advance(self) -> None:
        self._step()

    def _cancel(self) -> None:
        self._give_up()


def _gone() -> DeviceError:
    return DeviceError("The resident model stopped before it had answered. Run the command again.")


def attach(load: Load, reporter: Reporter) -> ResidentEngine | None:
    """The resident model for `load`. Only a keep-alive starts one; without, there may be None."""
    keep_alive_s = load.settings.keep_alive_s
    try:
        path = residents.folder(create=bool(keep_alive_s)) / residents.socket_name(load.settings, load.key)
    except (OSError, HipfireError):
        if keep_alive_s:
            raise
        return None
    for _ in range(_ATTEMPTS):
        if connection := _greet(path, keep_alive_s, reporter.note):
            return ResidentEngine(connection, reporter)
        if not keep_alive_s:
            return None
        _start(path, load)
    raise DeviceError(f"The resident model did not start. {path.with_suffix('.log')} may say why.")


def _greet(path: Path, keep_alive_s: float | None, note: Callable[[str], None]) -> Connection | None:
    if not (connected := residents.connect(path)):
        return None
    connection, pid = connected
    # It may be pinning memory for minutes, so only its owner can say that it is stuck.
    silent = partial(note, f"Waiting for the resident model to answer. `hipfire stop {pid}` ends it.")
    greeting = {"order": "use", "code": code_stamp(), "keep_alive_s": keep_alive_s}
    answer = residents.ask(connection, greeting, silent)
    if answer == "welcome":
        return connection
    connection.close()
    if answer == "outdated, and stopping":
        residents.await_exit(pid)
    return None


def _start(path: Path, load: Load) -> None:
    """Returns once one listens at `path`. Callers that start together take turns, so only one starts it."""
    import subprocess

    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connected := residents.connect(path):
            connected[0].close()
            return
        with path.with_suffix(".log").open("w") as log:
            starter = subprocess.Popen(
                [sys.executable, "-P", "-m", "hipfire_cli.resident.process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that Ctrl-C and a closed terminal do not reach it
            )
        starter.communicate(pickle.dumps((path, load)))
