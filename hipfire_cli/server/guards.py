"""The server's guards: checks of a request's origin, host name, API key and size, and of a client's pace."""

import asyncio
import hmac
import ipaddress
import math
import re
from collections.abc import Sequence

from fastapi import Request
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from hipfire_cli.server.api_error import ApiError, client_left

_MOST_SILENCES = 6  # A body that trickles in has this many times as long as one that stalls.
_LOCAL_NAMES = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal|")


def check_origin(request: Request, origins: Sequence[str]) -> None:
    """Refuses cross-site requests: any web page can make a browser send to loopback."""
    origin = request.headers.get("origin")
    if origin is not None and not {origin, "*"} & set(origins):
        message = f"Requests from web pages are refused. --allow-origin {origin:.100} admits this one."
        raise ApiError(403, "origin_not_allowed", message)


def check_host(request: Request, own_name: str) -> None:
    """Refuses foreign host names: a web page can point a name of its own at loopback."""
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
    if not (host == own_name.lower() or _is_local(host)):
        message = (
            f"The host name {host:.100} is refused. Use the server's address, or start it with --api-key."
        )
        raise ApiError(403, "host_not_allowed", message)


def _is_local(host: str) -> bool:
    """Whether no outsider controls what `host` means. An IP address cannot be pointed elsewhere."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(_LOCAL_NAMES.fullmatch(host))
    return True


def offered_keys(request: Request) -> list[str]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offers = token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "").strip()
    return sorted(set(offers) - {""})


def check_key(request: Request, key: str | None) -> None:
    offers = (offer.encode("latin-1") for offer in offered_keys(request))
    if key and not any(hmac.compare_digest(offer, key.encode(errors="surrogateescape")) for offer in offers):
        message = (
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as `x-api-key`."
        )
        raise ApiError(401, "invalid_api_key", message)


async def read_body(request: Request, limit: int, patience_s: float) -> bytes:
    """The body, if it is within `limit`. A chunked one declares no length, so it is counted as it comes."""
    too_large = ApiError(413, "body_too_large", f"The body is over {limit:,} bytes. --max-body raises that.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_MOST_SILENCES * patience_s), asyncio.timeout(patience_s) as silence:
            async for chunk in request.stream():
                silence.reschedule(asyncio.get_running_loop().time() + patience_s)
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        message = f"The body stalled, or came too slowly, after {len(body):,} bytes. Send it again."
        raise ApiError(408, "request_timeout", message) from None
    except ClientDisconnect:
        raise client_left() from None
    return bytes(body)


def impatient_connection(patience_s: float) -> type[H11Protocol]:
    """A kind of connection that is dropped once its client has read nothing of a response for so long."""

    class Connection(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch(math.inf)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._timer:
                self._timer.cancel()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            # On Windows the two would hold each other, and a 64 KiB buffer, until a full garbage collection.
            self.transport.set_protocol(asyncio.Protocol())

        def _watch(self, before: float) -> None:
            if (unsent := self.transport.get_write_buffer_size()) >= before:
                self.transport.abort()
            elif unsent:
                self._timer = self.loop.call_later(patience_s, self._watch, unsent)

    return Connection
