"""The server's requests on their way to the model: how many may wait, and how each is reported."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hipfire_cli.engine import Engine, Result
from hipfire_cli.engine.job import Job, Sender
from hipfire_cli.engine.worker import Stopping, Worker
from hipfire_cli.errors import HipfireError, ModelError, UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.prompt_builder import PromptBuilder, Request
from hipfire_cli.request.reply_builder import ReplyBuilder, ReplyPart
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.metrics import Metrics

Event = ReplyPart | Result | ApiError


class RequestQueue:
    """Hands requests to the model. Up to `most_waiting` may wait their turn."""

    def __init__(self, most_waiting: int, log: Callable[[str], None], *, tracebacks: bool = False) -> None:
        self._most_waiting, self._log, self._tracebacks = most_waiting, log, tracebacks
        self._running: tuple[Engine, Worker] | None = None
        self._admitted, self._parallel = 0, 1
        self._stopped = False
        self.metrics = Metrics()

    @property
    def prompts(self) -> PromptBuilder:
        return self._ready()[0].prompts

    @property
    def model(self) -> str:
        return self._ready()[0].model

    def _ready(self) -> tuple[Engine, Worker]:
        if self._stopped:
            raise _shutting_down()
        if not self._running:
            raise ApiError(503, "model_loading", "The model is still loading.")
        try:
            self._running[0].loaded.watch.check()
        except ModelError as error:
            raise ApiError(503, "model_changed", f"{error}.") from None
        return self._running

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Holds a slot in the queue, from before the upload until the answer. For the HTTP thread alone."""
        if self._admitted >= self._most_waiting + self._parallel:
            message = f"The queue of {self._most_waiting} requests is full. Try again, or raise --queue."
            raise ApiError(429, "queue_full", message)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    @contextmanager
    def queued(
        self, request: Request, emit: Callable[[Event], None], *, sender: Sender, streamed: bool
    ) -> Iterator[ReplyBuilder]:
        """Runs a request, until the block ends. `emit` gets each part, and then a result or an error."""

        def listen(job: Job, event: ReplyPart | Result | Exception) -> None:
            if isinstance(event, Result):
                self.metrics.finished(event)
                emit(event)
                self._log(_statistics(event))
            elif not isinstance(event, Exception):
                emit(event)
            elif isinstance(event, Stopping):
                emit(_shutting_down())
            elif job.cancelled:
                self.metrics.ended("cancelled")
                if job.prefill_s:
                    self._log(f"cancelled | prompt {len(job.prompt)}")
            else:
                self._failed(event, emit)

        engine, worker = self._ready()
        try:
            job = worker.add(
                request, listen, Reporter(engine.reporter.note), sender=sender, streams_calls=streamed
            )
        except Stopping:
            raise _shutting_down() from None
        try:
            yield job.reply
        finally:
            job.cancel()

    def start(self, engine: Engine) -> None:
        """Warms the engine up, and admits requests from then on."""
        engine.warm_up()
        self.metrics.watch(engine.scheduler)
        self._parallel, self._running = engine.loaded.pool.size, (engine, Worker(engine))

    def run(self) -> None:
        """Serves until `stop`, an interrupt, or a failure of the device."""
        assert self._running
        self._running[1].run()

    def stop(self) -> None:
        self._stopped = True
        if self._running:
            self._running[1].stop()

    def _failed(self, error: Exception, emit: Callable[[Event], None]) -> None:
        message = str(error) if isinstance(error, HipfireError) else f"{error!r}. This is a bug in hipfire."
        self.metrics.ended("error")
        emit(
            ApiError(
                400 if isinstance(error, UsageError) else 500,
                getattr(error, "code", "internal_error"),
                message,
            )
        )
        self._log(f"failed | {message}")
        for line in "".join(traceback.format_exception(error)).splitlines() * self._tracebacks:
            self._log(line)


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
