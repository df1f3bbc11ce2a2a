"""The process of one of a server's models: a resident model that also answers HTTP requests.

It tells the router its `log` lines, `note`s and `progress`, and that it is `ready` or has `failed`. While it
loads, it may ask for `room`, and how much RAM is `promised` to the others. It ends with the router.
"""

import math
import queue
import threading
import time
from contextlib import AbstractContextManager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hipfire_cli.engine import Engine
from hipfire_cli.hub.cards import parse_name
from hipfire_cli.loading.neighbours import Neighbours
from hipfire_cli.reporter import Reporter
from hipfire_cli.resident.caller import Caller, portable
from hipfire_cli.resident.process import Resident
from hipfire_cli.resident.registry import PATIENCE_S
from hipfire_cli.resident.running import Running
from hipfire_cli.server.config import Answering
from hipfire_cli.server.exchange import Exchange, Host
from hipfire_cli.server.metrics import Metrics
from hipfire_cli.server.router import PARALLEL, Loaded, Stop
from hipfire_cli.settings import Settings
from hipfire_cli.system.child import Channel, Terminated, raise_on_termination

# The key of `run` and `chat`. No header can hold it, so no client can probe their prompts.
_OWNER = ("\0",)


class ServedModel(Resident):
    """`name` is what responses call it, if not by its own name."""

    def __init__(
        self, router: Channel, path: Path, settings: Settings, name: str | None, answering: Answering
    ) -> None:
        super().__init__(path, settings)
        self._router, self._name, self._answering = router, name, answering
        self._keep_alive_s = math.inf if settings.keep_alive is None else settings.keep_alive
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._host: Host | None = None
        threading.Thread(target=self._follow_router, daemon=True).start()

    def _follow_router(self) -> None:
        with suppress(EOFError, OSError):
            while (message := self._router.receive()) is not Stop:
                self._answers.put(message)
        self._retire()
        self._ending = True
        self._answers.put(0)

    def _tell(self, *message: object) -> None:
        with suppress(OSError):
            self._router.send(message)

    def _ask(self, *question: object) -> Any:
        self._tell(*question)
        return 0 if self._ending else self._answers.get()

    def _open(self) -> AbstractContextManager[Engine]:
        neighbours = Neighbours(lambda _, device: self._ask("room", device), partial(self._ask, "promised"))
        reporter = Reporter(partial(self._tell, "note"), partial(self._tell, "progress"))
        return Engine(settings=self._with_parallel(), neighbours=neighbours, **vars(reporter))

    def _with_parallel(self) -> Settings:
        settings = self._settings
        named = parse_name(settings.model or "", settings.data_directory)
        is_set = "parallel" in settings.given or (named and named.card and "parallel" in named.card.load)
        return settings if is_set else settings.with_flags(parallel=PARALLEL)

    def _begin(self, running: Running) -> None:
        engine = running.engine
        metrics = Metrics(None if engine.embedder else engine.scheduler)
        self._host = Host(running, self._name or engine.model, self._answering, metrics, self._tell)
        self._idle_since = time.monotonic()
        super()._begin(running)
        held = engine.held
        self._tell(
            "ready", Loaded(engine.model, engine.device, engine.context, held.config.parallel, held.ram_bytes)
        )

    def _fail(self, error: Exception) -> None:
        self._tell("failed", portable(error))
        self._had_caller = True
        super()._fail(error)

    def _obey(self, greeting: dict[str, Any]) -> object:
        """Unlike another resident model, it is never replaced for a newer file."""
        match greeting["order"]:
            case "request" | "relay":
                return "welcome" if self._listening and self._host else "stopping"
            case "health" | "metrics":
                return "welcome" if self._host else None
            case "retire":
                return False
        return super()._obey(greeting)

    def _new_caller(self, connection: Connection, greeting: dict[str, Any]) -> Caller | None:
        assert self._host
        if greeting["order"] == "relay":
            return Caller(connection, _OWNER)
        if greeting["order"] == "request":
            return _Request(connection, self._host)
        connection.send(
            self._host.metrics.collect() if greeting["order"] == "metrics" else self._host.fault()
        )
        return None

    @property
    def _patience_s(self) -> float:
        if not self._running:
            return math.inf
        return self._keep_alive_s if self._had_caller else max(self._keep_alive_s, PATIENCE_S)


class _Request(Caller):
    """A caller that brings one HTTP request."""

    def __init__(self, connection: Connection, host: Host) -> None:
        super().__init__(connection)
        self._host = host

    def listen(self) -> None:
        path, keys = self._connection.recv()
        Exchange(self._host, self._connection, keys).answer(path, self._connection.recv_bytes())


def main(router: Channel, *arguments: Any) -> None:
    raise_on_termination()
    with suppress(Terminated):
        ServedModel(router, *arguments).run()
