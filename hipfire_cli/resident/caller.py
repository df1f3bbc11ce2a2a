"""A resident model's side of one connection."""

import pickle
import queue
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from hipfire_cli.errors import HipfireError
from hipfire_cli.reporter import Reporter
from hipfire_cli.text.reply import Piece

if TYPE_CHECKING:
    from hipfire_cli.engine.loaded_model import LoadedModel
    from hipfire_cli.engine.local_generation import LocalGeneration
    from hipfire_cli.engine.worker import Worker

_PREPARING = threading.Lock()  # A long prompt takes memory to tokenise, so it is one at a time.


class Caller:
    """Sending never waits, so a caller that stops reading holds up nobody else."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._outbox: queue.SimpleQueue[tuple[object, ...] | None] = queue.SimpleQueue()
        self._generations: dict[int, LocalGeneration] = {}
        self._running: tuple[LoadedModel, Worker] | None = None

    def send(self, *message: object) -> None:
        self._outbox.put(message)

    def serve(self, loaded: "LoadedModel", worker: "Worker") -> None:
        reporter = Reporter(partial(self.send, "note"), partial(self.send, "progress"))
        self._running = replace(loaded, reporter=reporter), worker
        self.send("answer", (loaded.source.name, loaded.device, loaded.runner.context))

    def fail(self, error: Exception) -> None:
        """Those that are being served have it as their requests' error."""
        if not self._running:
            self.send("answer", _portable(error))

    def listen(self) -> None:
        """Until the caller leaves, which cancels its requests."""
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        try:
            while True:
                kind, *content = self._connection.recv()
                if kind != "cancel":
                    self._answer(kind, *content)
                elif generation := self._generations.get(content[0]):
                    generation.job.cancelled = True
        finally:
            for generation in list(self._generations.values()):
                generation.job.cancelled = True
            self._outbox.put(None)
            writer.join()

    def _write(self) -> None:
        with suppress(OSError):
            while message := self._outbox.get():
                self._connection.send(message)

    def _answer(self, kind: str, *content: Any) -> None:
        try:
            with _PREPARING:
                answer = self._check(*content) if kind == "check" else self._submit(*content)
        except Exception as error:
            answer = _portable(error)
        self.send("answer", answer)

    def _check(self, prompt: Any, options: Any) -> object:
        assert self._running
        request = self._running[0].request(prompt, options)
        return len(request.ids), request.options

    def _submit(self, number: int, prompt: Any, options: Any, trace: bool) -> object:
        from hipfire_cli.engine.local_generation import LocalGeneration

        assert self._running
        loaded, worker = self._running
        tracer = partial(self.send, "trace") if trace else None
        generation = LocalGeneration(loaded, loaded.request(prompt, options), trace=tracer)
        generation.job.has_next_turn = not isinstance(prompt, str)  # `run` sends text, and `chat` messages
        self._generations[number] = generation
        worker.add(generation, partial(self._pass_on, number))
        return number

    def _pass_on(self, number: int, event: object) -> None:
        if isinstance(event, Piece):
            self.send("piece", number, event)
        else:
            outcome = _portable(event) if isinstance(event, Exception) else event
            self.send("end", number, outcome, self._generations.pop(number).retirement)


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
