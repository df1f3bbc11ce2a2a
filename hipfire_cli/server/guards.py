"""Who may use the server, and how much they may send."""

import hmac
import ipaddress
import re

from fastapi import Request
from starlette.requests import ClientDisconnect

from hipfire_cli.server.config import Config
from hipfire_cli.server.errors import ApiError, client_left

_LOCAL_NAMES = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal|")


def check_source(request: Request, config: Config, *, loopback: bool) -> None:
    """Any web page can make a browser send to loopback, and can point a name of its own there."""
    origin = request.headers.get("origin")
    if origin is not None and not {origin, "*"} & set(config.origins):
        message = f"Requests from web pages are refused. --allow-origin {origin:.100} admits this one."
        raise ApiError(403, "origin_not_allowed", message)
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
    if loopback and not config.api_key and not (host == config.host.lower() or _is_local(host)):
        message = (
            f"The host name {host:.100} is refused. Use the server's address, or start it with --api-key."
        )
        raise ApiError(403, "host_not_allowed", message)


def _is_local(host: str) -> bool:
    """An address cannot be pointed anywhere else."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(_LOCAL_NAMES.fullmatch(host))
    return True


def check_key(request: Request, key: str | None) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = token.strip() if scheme.lower() == "bearer" else ""
    if key and not hmac.compare_digest(offered.encode("latin-1"), key.encode(errors="surrogateescape")):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, "invalid_api_key", message)


async def read_body(request: Request, limit: int) -> bytes:
    """A chunked body declares no length, so it is counted as it comes."""
    too_large = ApiError(413, "body_too_large", f"The body is over {limit:,} bytes. --max-body raises that.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise client_left() from None
    return bytes(body)
