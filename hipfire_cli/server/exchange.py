"""One HTTP request in its model's process: from its body to the bytes of its response."""

import queue
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.connection import Connection

from hipfire_cli.engine import Result
from hipfire_cli.engine.embedding import Rows, TextJob
from hipfire_cli.engine.job import Job, Sender
from hipfire_cli.errors import ModelError, Stopping
from hipfire_cli.reporter import Reporter, once
from hipfire_cli.request.reply_builder import ReplyPart
from hipfire_cli.resident.registry import LEAVING_CHECK_S
from hipfire_cli.resident.running import Running
from hipfire_cli.server import embeddings, tokens
from hipfire_cli.server.api_error import ApiError, api_error, client_left
from hipfire_cli.server.completions import ChatWriter, TextWriter
from hipfire_cli.server.config import Answering
from hipfire_cli.server.infill import InfillWriter, prepare_infill
from hipfire_cli.server.messages import MessagesBody, MessagesWriter
from hipfire_cli.server.metrics import Metrics
from hipfire_cli.server.preparation import PreparedRequest, chat_ids, prepare_chat, prepare_text
from hipfire_cli.server.responses import ResponsesBody, ResponsesWriter
from hipfire_cli.server.wire import Json, as_bytes, as_events, giving_way, parse_json
from hipfire_cli.server.writer import Choice, Writer

_KEEP_ALIVE, _DONE = b": keep-alive\n\n", b"data: [DONE]\n\n"

Event = ReplyPart | Result | ApiError


@dataclass
class Host:
    """What a model's requests share. `tell` sends the router a `log` line or a `note`."""

    running: Running
    name: str
    answering: Answering
    metrics: Metrics
    tell: Callable[[str, str], None]

    @cached_property
    def note_once(self) -> Callable[[str], None]:
        return once(partial(self.tell, "note"))

    def fault(self) -> ApiError | None:
        try:
            self.running.engine.held.watch.check()
        except ModelError as error:
            return ApiError(503, "model_changed", f"{error}.")
        return None

    def failed(self, error: Exception) -> ApiError:
        """Reports the failure of a request that had reached the model."""
        if not isinstance(error, Stopping):
            self.metrics.ended("error")
            self.tell("log", f"failed | {api_error(error)}")
            for line in "".join(traceback.format_exception(error)).splitlines() * self.answering.tracebacks:
                self.tell("log", line)
        return api_error(error)


class Exchange:
    """Sends the router what `delivery.Message` describes. The router hangs up if the client has left."""

    def __init__(self, host: Host, connection: Connection, keys: list[str]) -> None:
        self._host, self._connection, self._keys = host, connection, keys
        self._events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        self._choices: dict[int, Choice] = {}  # that have not ended
        self._next_check = 0.0

    def answer(self, path: str, data: bytes) -> None:
        try:
            if fault := self._host.fault():
                raise fault
            with giving_way(data):
                self._check_client()  # so that a prompt that nobody waits for is not tokenised
                respond = self._prepare(path, parse_json(data))
            message: object = respond()
        except Exception as error:
            message = api_error(error)
        self._connection.send(message)

    def _prepare(self, path: str, sent: Json) -> Callable[[], tuple[str, bytes]]:
        """Does all that may refuse the request. Returns what runs it, and gives its last message."""
        host, engine = self._host, self._host.running.engine
        if path == "/v1/embeddings" or path.endswith("/rerank"):
            read = embeddings.embeddings if path == "/v1/embeddings" else embeddings.rerank
            job, finish = read(engine.require_embedder(), sent, host.name, host.note_once)
            return lambda: ("whole", finish(self._run_texts(job)))
        prompts, defaults = engine.prompts, host.answering.defaults
        match path:
            case "/v1/chat/completions":
                return partial(self._complete, prepare_chat(prompts, sent, defaults), ChatWriter)
            case "/v1/completions":
                return partial(self._complete, prepare_text(prompts, sent, defaults), TextWriter)
            case "/v1/responses":
                return partial(
                    self._complete, prepare_chat(prompts, ResponsesBody.read(sent), defaults), ResponsesWriter
                )
            case "/v1/messages":
                return partial(
                    self._complete, prepare_chat(prompts, MessagesBody.read(sent), defaults), MessagesWriter
                )
            case "/infill":
                return partial(self._complete, prepare_infill(prompts, sent, defaults), InfillWriter)
            case "/v1/messages/count_tokens":
                answer: Json = {"input_tokens": len(chat_ids(prompts, MessagesBody.read(sent), defaults))}
            case "/tokenize":
                answer = tokens.tokenize(prompts, sent, defaults)
            case _:
                answer = tokens.detokenize(prompts, sent)
        whole = as_bytes(answer)
        return lambda: ("whole", whole)

    def _has_left(self) -> bool:
        try:
            return self._connection.poll()
        except OSError:
            return True

    def _check_client(self) -> None:
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + LEAVING_CHECK_S
            if self._has_left():
                raise client_left()

    def _run_texts(self, job: TextJob) -> Rows:
        host, began = self._host, time.perf_counter()
        host.running.run_texts(job, self._has_left)
        if job.error and self._has_left():
            host.metrics.ended("cancelled")
            raise client_left()
        if job.error:
            raise host.failed(job.error)
        host.metrics.pooled(job.tokens, seconds := time.perf_counter() - began)
        host.tell("log", f"{len(job.texts)} texts | {job.tokens} tokens at {job.tokens / seconds:.0f} tok/s")
        return job.rows

    def _complete(self, prepared: PreparedRequest, kind: type[Writer]) -> tuple[str, bytes]:
        host, prepared = self._host, prepared.within(self._keys)
        for message in prepared.notes:
            host.note_once(message)
        writer, sender, streamed = kind(prepared, host.name), Sender(), prepared.delivery.stream
        with ExitStack() as queued:
            for index, request in enumerate(prepared.requests):
                listener, reporter = partial(self._listen, index), Reporter(partial(host.tell, "note"))
                job = host.running.writer.add(
                    request, listener, reporter, sender=sender, streams_calls=streamed
                )
                queued.callback(job.cancel)
                self._choices[index] = Choice(index, request, job.reply)
            if streamed:
                return "last", self._stream(writer)
            while self._choices:
                self._next(writer)
        return "whole", as_bytes(writer.whole())

    def _listen(self, index: int, job: Job, event: ReplyPart | Result | Exception) -> None:
        """Runs on the model's thread."""
        host = self._host
        if isinstance(event, Result):
            host.metrics.finished(event)
            host.tell("log", _statistics(event))
        if not isinstance(event, Exception):
            self._events.put((index, event))
        elif not job.cancelled:
            self._events.put((index, host.failed(event)))
        elif not isinstance(event, Stopping):
            host.metrics.ended("cancelled")
            if job.prefill_s:
                host.tell("log", f"cancelled | prompt {len(job.prompt)}")

    def _next(self, writer: Writer) -> list[Json]:
        """Waits a moment for an event of any choice, and returns what to stream for it."""
        self._check_client()
        try:
            index, event = self._events.get(timeout=LEAVING_CHECK_S)
        except queue.Empty:
            return []
        if isinstance(event, ApiError):
            raise event
        choice = self._choices[index]
        if not isinstance(event, Result):
            return writer.add(choice, event)
        del self._choices[index]
        return [*writer.finish(choice, event), *([] if self._choices else writer.end())]

    def _stream(self, writer: Writer) -> bytes:
        """Sends all events but the last few, which it returns."""
        ready, named = writer.start(), writer.names_events
        try:
            while self._choices:
                data, ready = as_events(ready or writer.keep_alive(), named=named), []
                self._connection.send(("events", data or _KEEP_ALIVE))
                due = time.monotonic() + self._host.answering.keep_alive_s
                while self._choices and not (ready and self._events.empty()) and time.monotonic() < due:
                    ready += self._next(writer)
        except ApiError as error:
            return as_events([*ready, writer.failure(error)], named=named)
        return as_events(ready, named=named) + _DONE * writer.says_done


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
