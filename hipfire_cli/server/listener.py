"""The socket, and the thread that speaks HTTP on it. The model stays with the caller's thread."""

import errno
import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.server.app import create_app
from hipfire_cli.server.config import Config
from hipfire_cli.server.worker import Worker

_GRACE_S = 2


@contextmanager
def listening(config: Config) -> Iterator[tuple[str, Worker]]:
    """Gives the server's URL and its worker. Requests get 503 until the caller starts that."""
    with _bind(config.host, config.port) as listener:
        address, port, *_ = listener.getsockname()
        loopback = ipaddress.ip_address(address).is_loopback
        if not (loopback or config.api_key):
            config.note("Anyone who can reach this machine can use the server. --api-key prevents that.")
        worker = Worker(config.queue, config.log)
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(worker, config, loopback=loopback),
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
            )
        )
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield f"http://{f'[{address}]' if ':' in address else address}:{port}", worker
        finally:
            worker.stop()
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
        reason = os.strerror(error.errno or 0).lower()
        raise HipfireError(f"Cannot listen on {host}, port {port}: {reason}. {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
