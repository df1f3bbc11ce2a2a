"""A resident model's side of one connection. After the JSON greeting, messages are pickled tuples.

| To the resident | Its answers |
|---|---|
| (greeting) | `note` and `progress` while it loads; then an `answer` with model, device and context |
| `check`, prompt, options | An `answer` with the prompt's length and the filled options |
| `submit`, number, prompt, options, trace | An `answer` of None; and `piece` and `end` with that number |
| `embed`, texts, keywords | An `answer` with their vectors |
| `cancel`, number | |

An answer may be an exception. `note`, `progress` and `trace` may come at any time.
"""

import pickle
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from hipfire_cli.engine import Result
from hipfire_cli.errors import HipfireError
from hipfire_cli.reporter import Reporter, once
from hipfire_cli.text.reply import Piece

if TYPE_CHECKING:
    from hipfire_cli.engine import Options
    from hipfire_cli.engine.job import Job
    from hipfire_cli.request.prompt_builder import Request
    from hipfire_cli.resident.running import Running

_PREPARING = threading.Lock()  # A long prompt takes memory to tokenise, so it is one at a time.


class Outbox:
    """Messages for a connection. Sending never waits, so a reader that stops holds up nobody else."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._messages: queue.SimpleQueue[tuple[object, ...] | None] = queue.SimpleQueue()

    def send(self, *message: object) -> None:
        self._messages.put(message)

    @contextmanager
    def delivering(self) -> Iterator[None]:
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._messages.put(None)
            writer.join()

    def _write(self) -> None:
        with suppress(OSError):
            while message := self._messages.get():
                self._connection.send(message)


class Caller(Outbox):
    """One connected caller. It shares a prefix cache only with requests that have the same `keys`."""

    def __init__(self, connection: Connection, keys: tuple[str, ...] = ()) -> None:
        super().__init__(connection)
        self._keys = keys
        self._jobs: dict[int, Job] = {}
        self._running: Running | None = None
        self._reporter = Reporter(partial(self.send, "note"), partial(self.send, "progress"))
        self._note_once = once(self._reporter.note)

    def serve(self, running: "Running") -> None:
        self._running, engine = running, running.engine
        self.send("answer", (engine.model, engine.device, engine.context))

    def fail(self, error: Exception) -> None:
        """Tells it that the load failed. One that is being served has that as its requests' error."""
        if not self._running:
            self.send("answer", portable(error))

    def listen(self) -> None:
        """Answers until the caller leaves, which cancels its requests."""
        with self.delivering():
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

    def _answer(self, kind: str, *content: Any) -> None:
        try:
            if kind == "embed":
                answer = self._embed(*content)
            else:
                with _PREPARING:
                    answer = (self._check if kind == "check" else self._submit)(*content)
        except Exception as error:
            answer = portable(error)
        self.send("answer", answer)

    def _embed(self, texts: Any, keywords: dict[str, Any]) -> object:
        from hipfire_cli.engine.embedding import embedding_job

        assert self._running
        job, finish = embedding_job(self._running.engine.require_embedder(), texts, **keywords)
        # It sends nothing while it waits, so input means that it has left.
        self._running.run_texts(job, self._connection.poll, self._reporter)
        return finish(job.result())

    def _request(self, prompt: Any, options: "Options") -> "Request":
        assert self._running
        request = replace(self._running.engine.prompts.build(prompt, options), keys=self._keys)
        for message in request.notes:
            self._note_once(message)
        return request

    def _check(self, prompt: Any, options: "Options") -> object:
        request = self._request(prompt, options)
        return len(request.prompt.ids), request.options

    def _submit(self, number: int, prompt: Any, options: "Options", trace: bool) -> object:
        assert self._running
        self._jobs = {number: job for number, job in self._jobs.items() if not job.done}
        self._jobs[number] = self._running.writer.add(
            self._request(prompt, options),
            partial(self._pass_on, number),
            self._reporter,
            trace=partial(self.send, "trace") if trace else None,
            has_next_turn=not isinstance(prompt, str),  # `run` sends text, and `chat` messages
        )
        return None

    def _pass_on(self, number: int, job: "Job", event: object) -> None:
        if isinstance(event, Piece):
            self.send("piece", number, event)
        elif isinstance(event, Exception | Result):
            self.send(
                "end", number, portable(event) if isinstance(event, Exception) else event, job.retirement
            )


def portable(error: Exception) -> Exception:
    """The error as it will arrive. Not every library's survives pickling."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        kind = next(
            (kind for kind in type(error).__mro__ if kind.__module__ == HipfireError.__module__), None
        )
        return kind(str(error)) if kind else RuntimeError(repr(error))
    return copy
