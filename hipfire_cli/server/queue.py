"""The server's requests on their way to the model: how many may wait, and how each is reported."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from hipfire_cli.engine import Engine, Piece, Result
from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.engine.local_generation import LocalGeneration
from hipfire_cli.engine.worker import Stopping, Worker
from hipfire_cli.errors import HipfireError, ModelError
from hipfire_cli.reporter import SILENT
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.metrics import Metrics

Event = Piece | Result | ApiError


class RequestQueue:
    """Requests start in order of arrival. Up to `most_waiting` may wait beside those that run."""

    def __init__(self, most_waiting: int, log: Callable[[str], None]) -> None:
        self._most_waiting, self._log = most_waiting, log
        self._loaded: LoadedModel | None = None
        self._worker: Worker | None = None
        self._admitted = 0
        self._stopped = False
        self.metrics = Metrics()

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
        if self._admitted >= self._most_waiting + (self._loaded.scheduler.pool.size if self._loaded else 1):
            message = f"The queue of {self._most_waiting} requests is full. Try again, or raise --queue."
            raise ApiError(429, "queue_full", message)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    @contextmanager
    def queued(self, request: Request, emit: Callable[[Event], None]) -> Iterator[LocalGeneration]:
        """`emit` gets each piece, then a result or an error. Leaving the block cancels whatever is left."""
        generation = LocalGeneration(self.loaded, request)

        def listen(event: Piece | Result | Exception) -> None:
            if isinstance(event, Piece):
                emit(event)
            elif isinstance(event, Result):
                self.metrics.finished(event)
                emit(event)
                self._log(_statistics(event))
            elif isinstance(event, Stopping):
                emit(_shutting_down())
            elif generation.job.cancelled:
                self.metrics.ended("cancelled")
                if generation.job.prefill_s:
                    self._log(f"cancelled | prompt {len(request.ids)}")
            else:
                self._failed(event, emit)

        assert self._worker
        try:
            self._worker.add(generation, listen)
        except Stopping:
            raise _shutting_down() from None
        try:
            yield generation
        finally:
            generation.job.cancelled = True

    def start(self, engine: Engine) -> None:
        """From now on requests are admitted."""
        engine.warm_up()
        self._worker = Worker(engine.loaded)
        self.metrics.watch(engine.loaded.scheduler)
        self._loaded = replace(
            engine.loaded, reporter=replace(engine.loaded.reporter, progress=SILENT.progress)
        )

    def run(self) -> None:
        """Serve until `stop`, an interrupt, or a failure of the device."""
        assert self._worker
        self._worker.run()

    def stop(self) -> None:
        self._stopped = True
        if self._worker:
            self._worker.stop()

    def _failed(self, error: Exception, emit: Callable[[Event], None]) -> None:
        message = str(error) if isinstance(error, HipfireError) else f"{error!r}. This is a bug in hipfire."
        self.metrics.ended("error")
        emit(ApiError(500, getattr(error, "code", "internal_error"), message))
        debug = self._loaded and self._loaded.settings.debug
        self._log(f"failed | {''.join(traceback.format_exception(error)) if debug else message}")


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
