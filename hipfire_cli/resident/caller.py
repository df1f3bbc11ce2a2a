"""A resident model's side of one connection. After the JSON greeting, messages are pickled tuples.

| To the resident | Its answers |
|---|---|
| (greeting) | `note` and `progress` while it loads; then an `answer` with model, device and context |
| `check`, prompt, options | An `answer` with the prompt's length and the filled options |
| `submit`, number, prompt, options, trace | An `answer`; and `piece` and `end` with that number |
| `cancel`, number | |

An answer may be an exception. `note`, `progress` and `trace` may come at any time.
"""

import pickle
import queue
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from hipfire_cli.engine import Result
from hipfire_cli.errors import HipfireError
from hipfire_cli.reporter import Reporter, once
from hipfire_cli.text.reply import Piece

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine, Options
    from hipfire_cli.engine.job import Job
    from hipfire_cli.engine.worker import Worker
    from hipfire_cli.request.prompt_builder import Request

_PREPARING = threading.Lock()  # A long prompt takes memory to tokenise, so it is one at a time.


class Caller:
    """One connected caller. Sending to it never waits, so one that stops reading holds up nobody else."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[object, ...] | None] = queue.SimpleQueue()
        self._jobs: dict[int, Job] = {}
        self._running: tuple[Engine, Worker] | None = None
        self._reporter = Reporter(partial(self.send, "note"), partial(self.send, "progress"))
        self._note_once = once(self._reporter.note)

    def send(self, *message: object) -> None:
        self._outbox.put(message)

    def serve(self, engine: "Engine", worker: "Worker") -> None:
        self._running = engine, worker
        self.send("answer", (engine.model, engine.device, engine.context))

    def fail(self, error: Exception) -> None:
        """Tells it that the load failed. One that is being served has that as its requests' error."""
        if not self._running:
            self.send("answer", _portable(error))

    def listen(self) -> None:
        """Answers until the caller leaves, which cancels its requests."""
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        try:
            while True:
                kind, *content = self._connection.recv()
                if kind != "cancel":
                    self._answer(kind, *content)
                elif job := self._jobs.get(content[0]):
                    job.cancel()
        finally:
            for job in self._jobs.values():
                job.cancel()
            self._outbox.put(None)
            writer.join()

    def _write(self) -> None:
        with suppress(OSError):
            while message := self._outbox.get():
                self._connection.send(message)

    def _answer(self, kind: str, *content: Any) -> None:
        try:
            with _PREPARING:
                answer = (self._check if kind == "check" else self._submit)(*content)
        except Exception as error:
            answer = _portable(error)
        self.send("answer", answer)

    def _request(self, prompt: Any, options: "Options") -> "Request":
        assert self._running
        request = self._running[0].prompts.build(prompt, options)
        for message in request.notes:
            self._note_once(message)
        return request

    def _check(self, prompt: Any, options: "Options") -> object:
        request = self._request(prompt, options)
        return len(request.prompt.ids), request.options

    def _submit(self, number: int, prompt: Any, options: "Options", trace: bool) -> object:
        assert self._running
        self._jobs = {number: job for number, job in self._jobs.items() if not job.done}
        self._jobs[number] = self._running[1].add(
            self._request(prompt, options),
            partial(self._pass_on, number),
            self._reporter,
            trace=partial(self.send, "trace") if trace else None,
            has_next_turn=not isinstance(prompt, str),  # `run` sends text, and `chat` messages
        )
        return number

    def _pass_on(self, number: int, job: "Job", event: object) -> None:
        if isinstance(event, Piece):
            self.send("piece", number, event)
        elif isinstance(event, Exception | Result):
            self.send(
                "end", number, _portable(event) if isinstance(event, Exception) else event, job.retirement
            )


def _portable(error: Exception) -> Exception:
    """The error as it will arrive. Not every library's survives pickling."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        kind = next(
            (kind for kind in type(error).__mro__ if kind.__module__ == HipfireError.__module__), None
        )
        return kind(str(error)) if kind else RuntimeError(repr(error))
    return copy
