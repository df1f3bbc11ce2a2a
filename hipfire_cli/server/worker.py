"""The request queue, and the worker that runs its requests on the model's thread."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hipfire_cli.engine import Engine, Generation, Options, Piece, Result
from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.errors import DeviceError, HipfireError, ModelError
from hipfire_cli.server.api_error import ApiError

Event = Piece | Result | ApiError

_SIGNAL_CHECK_S = 1.0  # A signal that reached another thread does not end a wait.


@dataclass(eq=False)
class QueuedRequest:
    """A request whose `emit` gets each piece, then a result or an error, on the worker's thread."""

    request: Request
    emit: Callable[[Event], None]
    cancelled: bool = False


class _Cancelled(Exception):
    """Unwinds a generation that nobody is waiting for."""


class Worker:
    """Runs requests one at a time, in order of arrival. Up to `most_waiting` may wait meanwhile."""

    def __init__(self, most_waiting: int, log: Callable[[str], None]) -> None:
        self._most_waiting, self._log = most_waiting, log
        self._loaded: LoadedModel | None = None
        self._admitted = 0
        self._waiting: deque[QueuedRequest] = deque()
        self._running: QueuedRequest | None = None
        self._stopped = False
        self._changed = threading.Condition()

    @property
    def loaded(self) -> LoadedModel:
        """Other threads may use it to prepare requests, but never to run them."""
        if self._stopped:
            raise _shutting_down()
        if not self._loaded:
            raise ApiError(503, "model_loading", "The model is still loading.")
        try:
            self._loaded.watch.check()
        except ModelError as error:
            raise ApiError(503, "model_changed", f"{error}.") from None
        return self._loaded

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Hold a slot in the queue, from before the upload until the answer. For the HTTP thread alone."""
        if self._admitted > self._most_waiting:
            message = f"The queue of {self._most_waiting} requests is full. Try again, or raise --queue."
            raise ApiError(429, "queue_full", message)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    @contextmanager
    def queued(self, queued: QueuedRequest) -> Iterator[None]:
        """Add a request to the queue. Leaving the block cancels whatever is left of it."""
        with self._changed:
            if self._stopped:
                raise _shutting_down()
            self._waiting.append(queued)
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                queued.cancelled = True
                if queued in self._waiting:
                    self._waiting.remove(queued)

    def start(self, engine: Engine) -> None:
        """From now on requests are admitted."""
        engine.generate(".", Options(raw=True, max_tokens=1, reuse_prefix=True)).result()  # Warms up.
        loaded = engine.loaded
        loaded.reporter = replace(loaded.reporter, progress=self._check_cancelled)
        self._loaded = loaded

    def run(self) -> None:
        """Serve until `stop`, an interrupt, or a failure of the device, which cannot be recovered from."""
        loaded = self.loaded
        while queued := self._next():
            self._answer(loaded, queued)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            for queued in filter(None, [self._running, *self._waiting]):
                queued.cancelled = True
                queued.emit(_shutting_down())
            self._running = None
            self._waiting.clear()
            self._changed.notify()

    def _next(self) -> QueuedRequest | None:
        with self._changed:
            self._running = None
            while not (self._waiting or self._stopped):
                self._changed.wait(_SIGNAL_CHECK_S)
            self._running = None if self._stopped else self._waiting.popleft()
            return self._running

    def _check_cancelled(self, *_: object) -> None:
        """Called after each chunk of a prompt and each window of a reply."""
        if not self._running or self._running.cancelled:
            raise _Cancelled

    def _answer(self, loaded: LoadedModel, queued: QueuedRequest) -> None:
        try:
            generation = Generation(loaded, queued.request, self._check_cancelled)
            for piece in generation:
                queued.emit(piece)
            result = generation.result()
        except _Cancelled:
            self._log(f"cancelled | prompt {len(queued.request.ids)}")
        except Exception as error:
            known = isinstance(error, HipfireError)
            message = str(error) if known else f"{error!r}. This is a bug in hipfire."
            queued.emit(ApiError(500, getattr(error, "code", "internal_error"), message))
            if isinstance(error, DeviceError):
                raise
            self._log(f"failed | {traceback.format_exc() if loaded.settings.debug else message}")
        else:
            queued.emit(result)
            self._log(_statistics(result))


def _shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.")


def _statistics(result: Result) -> str:
    timings, speculation = result.timings, result.speculation
    parts = [
        result.finish_reason,
        f"prompt {result.prompt_tokens}, {result.cached_tokens} cached, at {timings.prefill_tok_s:.0f} tok/s",
        f"{len(result.token_ids)} tokens at {timings.decode_tok_s:.1f} tok/s",
    ]
    if speculation.drafted:
        parts.append(f"{speculation.mode} kept {speculation.accepted} of {speculation.drafted} drafts")
    return " | ".join(parts)
