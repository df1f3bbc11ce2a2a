"""The HTTP server: its settings, its socket and its routes.

HTTP is spoken on a thread of its own, so that the model stays with the caller's thread.
"""

import asyncio
import errno
import ipaddress
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from hipfire_cli.engine import Options
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.reporter import once
from hipfire_cli.request.prompt_builder import PromptBuilder
from hipfire_cli.server import guards, tokens
from hipfire_cli.server.api_error import CLIENT_LEFT, ApiError
from hipfire_cli.server.bodies import ForeignBody, Json, parse_json
from hipfire_cli.server.completions import ChatWriter, TextWriter
from hipfire_cli.server.delivery import CompletionResponse, JsonResponse
from hipfire_cli.server.messages import MessagesBody, MessagesWriter, error_body
from hipfire_cli.server.preparation import PreparedRequest, chat_ids, prepare_chat, prepare_text
from hipfire_cli.server.queue import RequestQueue
from hipfire_cli.server.responses import ResponsesBody, ResponsesWriter
from hipfire_cli.server.writer import Writer
from hipfire_cli.system.console import neutralise

_GRACE_S = 2
_PREPARERS, _LARGE_BYTES, _SWITCH_S = 16, 1 << 18, 0.0002

T = TypeVar("T")

_ROUTES = (
    "POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/messages/count_tokens, "
    "/tokenize and /detokenize, and GET /v1/models, /health and /metrics"
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The flags of `hipfire serve`. `log` is given a line for each request, and `note` each warning."""

    host: str
    port: int
    api_key: str | None = field(repr=False)
    origins: Sequence[str]
    queue: int
    body_bytes: int
    defaults: Options
    log: Callable[[str], None]
    note: Callable[[str], None]
    tracebacks: bool = False
    keep_alive_s: float = 5.0
    patience_s: float = 20.0  # with a client that neither sends nor reads


@contextmanager
def listening(config: Config) -> Iterator[tuple[str, RequestQueue]]:
    """Listens, and yields the URL and the queue. Requests get 503 until the caller starts that."""
    config = replace(config, log=partial(_log_line, config.log))
    with _bind(config.host, config.port) as listener:
        address, port, *_ = listener.getsockname()
        loopback = ipaddress.ip_address(address).is_loopback
        if not (loopback or config.api_key):
            config.note("Anyone who can reach this machine can use the server. --api-key prevents that.")
        queue = RequestQueue(config.queue, config.log, tracebacks=config.tracebacks)
        server = uvicorn.Server(
            uvicorn.Config(
                _create_app(queue, config, loopback=loopback),
                http=guards.impatient_connection(config.patience_s),
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
            )
        )
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield f"http://{f'[{address}]' if ':' in address else address}:{port}", queue
        finally:
            queue.stop()
            server.should_exit = True
            thread.join(_GRACE_S)  # A client that has stalled is not waited for.


def _log_line(log: Callable[[str], None], text: str) -> None:
    """Logs one line with the time, whatever a client has put into the text."""
    log(f"{time.strftime('%Y-%m-%d %H:%M:%S')} | {neutralise(' '.join(text.splitlines()))}")


def _bind(host: str, port: int) -> socket.socket:
    try:
        # Of a name's addresses IPv4 goes first, since every client tries that.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError):
        raise UsageError(f"--host {host!r} is not an address or a known name.") from None
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        remedy = "Check --host." if error.errno == errno.EADDRNOTAVAIL else "Choose another with --port."
        reason = os.strerror(error.errno or 0).lower()
        raise HipfireError(f"Cannot listen on {host}, port {port}: {reason}. {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _create_app(queue: RequestQueue, config: Config, *, loopback: bool) -> FastAPI:
    async def check_source(request: Request) -> None:
        guards.check_origin(request, config.origins)
        if loopback and not config.api_key:
            guards.check_host(request, config.host)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _api_error(request, error)
        if refusal.status < CLIENT_LEFT:  # The queue reports how a queued request ends.
            config.log(f"{refusal.status} | {refusal}")
        is_anthropic_s = request.scope["path"].startswith("/v1/messages")
        return JsonResponse(
            error_body(refusal) if is_anthropic_s else refusal.body, refusal.status, refusal.headers
        )

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_source)])
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    if config.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=config.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JsonResponse({"status": "ok", "context": queue.prompts.context})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        guards.check_key(request, config.api_key)
        body, media_type = queue.metrics.exposition(request.headers.get("accept", ""))
        return Response(body, headers={"content-type": media_type})

    app.include_router(_model_routes(queue, config))
    return app


def _model_routes(queue: RequestQueue, config: Config) -> APIRouter:
    started, note_once = int(time.time()), once(config.note)
    # Prompts are prepared off the event loop. Large bodies take much time and memory, so they go one by one.
    usual, large = ThreadPoolExecutor(_PREPARERS, "prepare"), ThreadPoolExecutor(1, "prepare-large")

    async def check_key(request: Request) -> None:
        guards.check_key(request, config.api_key)

    async def off_the_loop(work: Callable[[PromptBuilder, Json], T], data: bytes) -> T:
        def prepare() -> T:
            return work(queue.prompts, parse_json(data))

        running = large.submit(_giving_way, prepare) if len(data) > _LARGE_BYTES else usual.submit(prepare)
        return await asyncio.wrap_future(running)

    def complete(
        request: Request, work: Callable[[PromptBuilder, Json], PreparedRequest], writer: type[Writer]
    ) -> Response:
        async def prepare(data: bytes) -> PreparedRequest:
            prepared = (await off_the_loop(work, data)).within(guards.offered_keys(request))
            for message in prepared.notes:
                note_once(message)
            return prepared

        read = partial(guards.read_body, request, config.body_bytes, config.patience_s)
        return CompletionResponse(queue, read, prepare, writer, config.keep_alive_s)

    async def answer(request: Request, work: Callable[[PromptBuilder, Json], Json]) -> Response:
        """Answers a request that needs only the tokenizer."""
        with queue.admitted():
            data = await guards.read_body(request, config.body_bytes, config.patience_s)
            return await off_the_loop(lambda prompts, sent: JsonResponse(work(prompts, sent)), data)

    def description() -> Json:
        return {
            "id": queue.model,
            "object": "model",
            "created": started,
            "owned_by": "hipfire",
            "max_model_len": queue.prompts.context,
        }

    router = APIRouter(dependencies=[Depends(check_key)])

    defaults = config.defaults

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return complete(request, partial(prepare_chat, defaults=defaults), ChatWriter)

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return complete(request, partial(prepare_text, defaults=defaults), TextWriter)

    def complete_as_chat(request: Request, body: type[ForeignBody], writer: type[Writer]) -> Response:
        return complete(
            request, lambda prompts, sent: prepare_chat(prompts, body.read(sent), defaults), writer
        )

    @router.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return complete_as_chat(request, ResponsesBody, ResponsesWriter)

    @router.post("/v1/messages")
    async def messages(request: Request) -> Response:
        return complete_as_chat(request, MessagesBody, MessagesWriter)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await answer(
            request,
            lambda prompts, sent: {"input_tokens": len(chat_ids(prompts, MessagesBody.read(sent), defaults))},
        )

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(request, partial(tokens.tokenize, defaults=defaults))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(request, tokens.detokenize)

    @router.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [description()]})

    @router.get("/v1/models/{name:path}")
    async def model() -> Response:
        return JsonResponse(description())

    return router


def _giving_way(work: Callable[[], T]) -> T:
    """Runs long work in Python. The model's thread then waits less for the interpreter after each call."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_S)
    try:
        return work()
    finally:
        sys.setswitchinterval(interval)


def _api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        message = f"There is no {request.method} {request.scope['path']:.100}. There are {_ROUTES}."
        return ApiError(error.status_code, "unknown_url", message)
    return ApiError(500, "internal_error", f"{error!r}. This is a bug in hipfire.")
