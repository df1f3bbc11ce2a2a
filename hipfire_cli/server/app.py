"""The HTTP server: its socket and its routes. It runs on a thread of its own, and holds no model."""

import errno
import ipaddress
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.server import guards
from hipfire_cli.server.api_error import CLIENT_LEFT, ApiError, api_error
from hipfire_cli.server.config import Config
from hipfire_cli.server.delivery import JsonResponse, RoutedResponse
from hipfire_cli.server.metrics import Merged
from hipfire_cli.server.router import Router, Slot
from hipfire_cli.server.wire import Json

_GRACE_S = 2
# What a model's process answers.
_POSTS = (
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens",
    "/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/infill", "/tokenize", "/detokenize",
)  # fmt: skip


@contextmanager
def listening(router: Router, config: Config) -> Iterator[str]:
    """Listens, and yields the URL. Requests get 503 until the caller starts the router."""
    with _bind(config.host, config.port) as listener:
        address, port, *_ = listener.getsockname()
        loopback = ipaddress.ip_address(address).is_loopback
        if not (loopback or config.api_key):
            config.reporter.note(
                "Anyone who can reach this machine can use the server. --api-key prevents that."
            )
        server = uvicorn.Server(
            uvicorn.Config(
                _create_app(router, config, loopback=loopback),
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
            yield f"http://{f'[{address}]' if ':' in address else address}:{port}"
        finally:
            router.close()
            server.should_exit = True
            thread.join(_GRACE_S)  # A client that has stalled is not waited for.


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
        said = (error.strerror or "").partition(" (while")[0].lower().rstrip(".")
        reason = "address already in use" if error.errno == errno.EADDRINUSE else said
        raise HipfireError(f"Cannot listen on {host}, port {port}: {reason}. {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _create_app(router: Router, config: Config, *, loopback: bool) -> FastAPI:
    async def check_source(request: Request) -> None:
        guards.check_origin(request, config.origins)
        if loopback and not config.api_key:
            guards.check_host(request, config.host)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _unknown_url(request, error) if isinstance(error, HTTPException) else api_error(error)
        if refusal.status < CLIENT_LEFT:  # A model reports how a request that reached it ends.
            router.log(f"{refusal.status} | {refusal}")
        is_anthropic_s = request.scope["path"].startswith("/v1/messages")
        return JsonResponse(
            refusal.anthropic_body if is_anthropic_s else refusal.body, refusal.status, refusal.headers
        )

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_source)])
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    if config.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=config.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    @app.api_route("/health", methods=["GET", "HEAD"])
    def health() -> Response:
        router.check_open()
        if not (only := router.only):
            return JsonResponse({"status": "ok"})
        if fault := router.inquire(only, "health"):
            raise fault
        return JsonResponse({"status": "ok", "context": only.loaded and only.loaded.context})

    app.include_router(_guarded_routes(router, config))
    return app


def _guarded_routes(router: Router, config: Config) -> APIRouter:
    started = int(time.time())

    async def check_key(request: Request) -> None:
        guards.check_key(request, config.api_key)

    async def post(request: Request) -> Response:
        read = partial(guards.read_body, request, config.body_bytes, config.patience_s)
        return RoutedResponse(router, request.scope["route"].path, guards.offered_keys(request), read)

    def description(slot: Slot) -> Json:
        router.check_open()
        return {
            "id": slot.loaded.model if router.only and slot.loaded else slot.name,
            "object": "model",
            "created": started,
            "owned_by": "hipfire",
            "max_model_len": slot.loaded and slot.loaded.context,
            "loaded": slot.state in ("ready", "leaving"),
        }

    routes = APIRouter(dependencies=[Depends(check_key)])
    for path in _POSTS:
        routes.post(path)(post)

    @routes.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": list(map(description, router.slots.values()))})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JsonResponse(description(router.slot(name)))

    @routes.get("/metrics")
    def metrics(request: Request) -> Response:
        merged = Merged({name: router.inquire(slot, "metrics") for name, slot in router.slots.items()})
        body, media_type = merged.exposition(request.headers.get("accept", ""))
        return Response(body, headers={"content-type": media_type})

    return routes


def _unknown_url(request: Request, error: HTTPException) -> ApiError:
    known = f"POST {', '.join(_POSTS)}, and GET /v1/models, /health and /metrics"
    message = f"There is no {request.method} {request.scope['path']:.100}. There are {known}."
    return ApiError(error.status_code, "unknown_url", message)
