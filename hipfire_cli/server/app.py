"""The routes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from hipfire_cli.server import guards
from hipfire_cli.server.config import Config
from hipfire_cli.server.errors import CLIENT_LEFT, ApiError
from hipfire_cli.server.exchange import Exchange, JsonResponse
from hipfire_cli.server.orders import Order, order_of
from hipfire_cli.server.replies import Json
from hipfire_cli.server.worker import Worker

_ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
_MOST_NOTES = 32


def create_app(worker: Worker, config: Config, *, loopback: bool) -> FastAPI:
    async def check_source(request: Request) -> None:
        guards.check_source(request, config, loopback=loopback)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _api_error(request, error)
        if refusal.status < CLIENT_LEFT:  # The worker reports what befalls a job.
            config.log(f"{refusal.status} | {refusal}")
        return JsonResponse(refusal.body, refusal.status, refusal.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_source)])
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)
    if config.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=config.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return JsonResponse({"status": "ok", "context": worker.runtime.model.context})

    app.include_router(_version_1(worker, config), prefix="/v1")
    return app


def _version_1(worker: Worker, config: Config) -> APIRouter:
    started, noted = int(time.time()), set[str]()
    # A long prompt takes time and memory to tokenise, so that is done off the event loop, one at a time.
    preparer = ThreadPoolExecutor(1, "prepare")

    async def check_key(request: Request) -> None:
        guards.check_key(request, config.api_key)

    async def prepare(data: bytes, chat: bool) -> Order:
        order = await asyncio.wrap_future(
            preparer.submit(lambda: order_of(worker.runtime, data, config.defaults, chat=chat))
        )
        for name in (f"{name!r:.60}" for name in order.ignored):
            if name not in noted and len(noted) < _MOST_NOTES:
                noted.add(name)
                config.note(f"A request has the unknown parameter {name}, which is ignored.")
        return order

    async def complete(request: Request, *, chat: bool) -> Response:
        data = await guards.read_body(request, config.body_bytes)
        return Exchange(worker, partial(prepare, data, chat), config.keep_alive_s)

    def description() -> Json:
        runtime = worker.runtime
        return {
            "id": runtime.source.name,
            "object": "model",
            "created": started,
            "owned_by": "hipfire",
            "max_model_len": runtime.model.context,
        }

    router = APIRouter(dependencies=[Depends(check_key)])

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, chat=True)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, chat=False)

    @router.get("/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [description()]})

    @router.get("/models/{name:path}")
    async def model() -> Response:
        return JsonResponse(description())

    return router


def _api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        message = f"There is no {request.method} {request.scope['path']:.100}. There are {_ROUTES}."
        return ApiError(error.status_code, "unknown_url", message)
    return ApiError(500, "internal_error", f"{error!r}. This is a bug in hipfire.")
