"""The caller's side of a resident model. It imports little, since its start is most of a short call."""

import itertools
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hipfire_cli.engine import Generation, Options, Result
from hipfire_cli.errors import DeviceError, HipfireError
from hipfire_cli.reporter import Reporter
from hipfire_cli.resident.registry import ask, code_stamp, server_paths, socket_path, wish
from hipfire_cli.settings import Settings, Spec
from hipfire_cli.system.sockets import await_exit, connect

if TYPE_CHECKING:
    from hipfire_cli.engine.embedding import Rows

_ATTEMPTS = 5  # One may expire, or prove outdated, between being found and being asked.


class ResidentEngine:
    """What `run` and `chat` use of an `Engine`. Closing it cancels its requests; the model stays."""

    def __init__(self, connection: Connection, reporter: Reporter, spec: Spec | None = None) -> None:
        """`spec` is for requests that name none, if the model was not loaded with it."""
        began = time.perf_counter()
        self._connection, self._reporter, self._spec = connection, reporter, spec
        self._jobs: dict[int, _RemoteJob] = {}
        self._numbers = itertools.count()
        self._questions = 0  # that await an answer
        self.trace: Callable[[str], None] | None = None
        self.model, self.device, self.context = self._ask()
        self._load_s = time.perf_counter() - began

    def check(self, prompt: object, options: Options) -> tuple[int, Options]:
        checked: tuple[int, Options] = self._ask("check", prompt, self._with_spec(options))
        return checked

    def submit(self, prompt: object, options: Options) -> Generation:
        number = next(self._numbers)
        self._jobs[number] = _RemoteJob(partial(self._cancel, number))
        generation = Generation(self._jobs[number], self.step)
        try:
            self._ask("submit", number, prompt, self._with_spec(options), self.trace is not None)
        except BaseException:
            generation.close()
            raise
        return generation

    generate = submit

    def _with_spec(self, options: Options) -> Options:
        return replace(options, spec=options.spec or self._spec)

    def embed(self, texts: Sequence[str], **keywords: Any) -> "Rows":
        vectors: Rows = self._ask("embed", texts, keywords)
        return vectors

    def catch_up(self) -> bool:
        """Does nothing, since the resident model catches up by itself."""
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
            case "piece" if content[0] in self._jobs:
                self._jobs[content[0]].pieces.append(content[1])
            case "end" if content[0] in self._jobs:
                job = self._jobs.pop(content[0])
                job.done, job.outcome, job.retirement = True, self._timed(content[1]), content[2]
            case "answer":
                self._questions -= 1
                return content[0]
        return None

    def _timed(self, outcome: Result | Exception) -> Result | Exception:
        """The outcome, under this caller's name for the model, and with its own wait as the time to load."""
        if isinstance(outcome, Exception):
            return outcome
        return replace(outcome, model=self.model, timings=replace(outcome.timings, load_s=self._load_s))

    def _ask(self, *message: object) -> Any:
        """Sends a question and returns its answer, passing over that of any which Ctrl-C cut short."""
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
        self._jobs.pop(number, None)
        with suppress(DeviceError):
            self._send("cancel", number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._connection.close()


@dataclass
class _RemoteJob:
    """What has arrived of a job that runs in the resident model."""

    give_up: Callable[[], None]
    pieces: list[object] = field(default_factory=list)
    done: bool = False
    outcome: Result | Exception | None = None
    retirement: str | None = None

    def take(self) -> list[object]:
        pieces, self.pieces = self.pieces, []
        return pieces

    def cancel(self) -> None:
        self.give_up()


def _gone() -> DeviceError:
    return DeviceError("The resident model stopped before it had answered. Run the command again.")


def attach(settings: Settings, reporter: Reporter) -> ResidentEngine | None:
    """A server's model that suits the settings, or else their resident one, which a keep-alive starts."""
    if served := _of_a_server(settings, reporter):
        return served
    keep_alive_s = settings.keep_alive
    try:
        path = socket_path(settings, create=bool(keep_alive_s))
    except (OSError, HipfireError):
        if keep_alive_s:
            raise
        return None
    for _ in range(_ATTEMPTS):
        if connection := _greet(path, keep_alive_s, reporter.note):
            return ResidentEngine(connection, reporter)
        if not keep_alive_s:
            return None
        _start(path, settings)
    raise DeviceError(f"The resident model did not start. {path.with_suffix('.log')} may say why.")


def _of_a_server(settings: Settings, reporter: Reporter) -> ResidentEngine | None:
    wished, differences = wish(settings), set()
    spec = (
        wished["flags"].pop("spec")
        if "spec" in wished["flags"] and settings.spec in ("off", "ngram")
        else None
    )
    for connection, pid in filter(None, map(connect, server_paths(settings))):
        silent = partial(reporter.note, f"Waiting for `hipfire serve`, process {pid}, to answer.")
        if (answer := ask(connection, {"code": code_stamp(), **wished}, silent)) == "welcome":
            return ResidentEngine(connection, reporter, spec)
        connection.close()
        differences.add(answer)
    for difference in filter(None, differences):
        reporter.note(f"`hipfire serve` has this model with {difference}, so this call does not share it.")
    return None


def _greet(path: Path, keep_alive_s: float | None, note: Callable[[str], None]) -> Connection | None:
    if not (connected := connect(path)):
        return None
    connection, pid = connected
    # It may be pinning memory for minutes, so only its owner can say that it is stuck.
    silent = partial(note, f"Waiting for the resident model to answer. `hipfire stop {pid}` ends it.")
    greeting = {"order": "use", "code": code_stamp(), "keep_alive_s": keep_alive_s}
    answer = ask(connection, greeting, silent)
    if answer == "welcome":
        return connection
    connection.close()
    if answer == "outdated, and stopping":
        await_exit(pid)
    return None


def _start(path: Path, settings: Settings) -> None:
    """Starts one, unless another caller has by now, and returns once it listens at `path`."""
    from hipfire_cli.system.child import Child, ChildEnded
    from hipfire_cli.system.files import exclusive

    with exclusive(path.with_suffix(".lock"), lambda: None):
        if connected := connect(path):
            connected[0].close()
            return
        with path.with_suffix(".log").open("wb") as log, suppress(ChildEnded):
            (child := Child("hipfire_cli.resident.process:main", path, settings, log=log)).receive()
            child.leave()
