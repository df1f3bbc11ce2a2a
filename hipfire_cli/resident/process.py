"""The resident model's process. The main thread loads and runs the model, and each caller has a thread."""

import json
import math
import os
import threading
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hipfire_cli.resident.caller import Caller
from hipfire_cli.resident.registry import IDLE_RESIDENTS, PATIENCE_S, Status, code_stamp
from hipfire_cli.settings import Settings
from hipfire_cli.system.child import Channel, Terminated, outlive_parent, raise_on_termination, terminate_self
from hipfire_cli.system.sockets import Listener

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine
    from hipfire_cli.resident.running import Running

PARALLEL = 8
_TICK_S = 0.1


class Resident:
    """A model that serves callers. It ends after its keep-alive without one, or if all leave as it loads."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._settings, self._code = settings, code_stamp()
        self._keep_alive_s = settings.keep_alive or 0.0
        self._lock = threading.RLock()
        self._callers: set[Caller] = set()
        self._idle_since, self._had_caller = time.monotonic(), False
        self._notes: list[str] = []  # of the load, which every caller gets
        self._running: Running | None = None
        self._failure: Exception | None = None
        self._files: object = None
        self._listening, self._ending = True, False
        self._listener = Listener(path)

    def run(self) -> None:
        for task in self._accept, self._expire:
            threading.Thread(target=task, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            self._fail(error)
        finally:
            self._retire()

    def _serve(self) -> None:
        from hipfire_cli.resident.running import Running

        with self._open() as engine:
            engine.warm_up()
            running = Running(engine)
            try:
                self._begin(running)
                running.worker.run()
            finally:
                running.worker.stop()  # before the engine closes, which may take a while to save its cache

    def _open(self) -> "AbstractContextManager[Engine]":
        from hipfire_cli.engine import Engine

        progress = partial(self._tell_all, "progress")
        return Engine(
            settings=self._settings,
            parallel=PARALLEL,
            note=self._note,
            progress=progress,
            neighbours=IDLE_RESIDENTS,
        )

    def _begin(self, running: "Running") -> None:
        with self._lock:
            self._running, self._files = running, _file_stamp(running.engine)
            for caller in self._callers:
                caller.serve(running)

    def _fail(self, error: Exception) -> None:
        """Gives the error to its callers, and to the one that started it, who may not have connected yet."""
        with self._lock:
            self._failure = error
            if self._had_caller:
                self._retire()
            for caller in self._callers:
                caller.fail(error)
        deadline = time.monotonic() + PATIENCE_S
        while (self._callers or not self._had_caller) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _note(self, message: str) -> None:
        with self._lock:
            if not self._running:
                self._notes.append(message)
            self._tell_all("note", message)

    def _tell_all(self, *message: object) -> None:
        with self._lock:
            for caller in self._callers:
                caller.send(*message)

    def _accept(self) -> None:
        while True:
            connection = self._listener.accept()
            threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: Connection) -> None:
        caller = None
        with connection, suppress(EOFError, OSError):
            try:
                greeting = json.loads(connection.recv_bytes())
                with self._lock:
                    answer = self._obey(greeting)
                    connection.send_bytes(json.dumps(answer).encode())
                    if answer == "welcome" and (caller := self._new_caller(connection, greeting)):
                        self._welcome(caller)
                if caller:
                    caller.listen()

            finally:
                with self._lock:
                    if caller:
                        self._callers.remove(caller)
                        self._idle_since = time.monotonic()
                    if not (self._listening or self._callers):
                        self._ending = True

    def _obey(self, greeting: dict[str, Any]) -> object:
        order = greeting["order"]
        if order == "status":
            return asdict(self._status())
        if order == "use" and self._listening and not self._is_outdated(greeting["code"]):
            self._keep_alive_s = greeting["keep_alive_s"] or self._keep_alive_s
            return "welcome"
        if order == "stop if idle" and self._status().state != "idle":
            return False
        self._retire()
        self._ending |= order == "stop"
        if order == "use":
            return "outdated" if self._callers else "outdated, and stopping"
        return True

    def _is_outdated(self, code: str) -> bool:
        return code != self._code or bool(self._running and _file_stamp(self._running.engine) != self._files)

    def _new_caller(self, connection: Connection, greeting: dict[str, Any]) -> Caller | None:
        return Caller(connection)

    def _welcome(self, caller: Caller) -> None:
        self._had_caller = True
        self._callers.add(caller)
        for note in self._notes:
            caller.send("note", note)
        if self._failure:
            self._retire()
            caller.fail(self._failure)
        elif self._running:
            caller.serve(self._running)

    def _status(self) -> Status:
        if not self._running:
            name = self._settings.model or "the default model"
            return Status(name, None, None, os.getpid(), "loading", len(self._callers))
        engine, idle_s = self._running.engine, 0.0 if self._callers else time.monotonic() - self._idle_since
        stays = self._callers or self._keep_alive_s == math.inf
        return Status(
            engine.model,
            engine.device,
            engine.context,
            os.getpid(),
            "busy" if self._callers else "idle",
            len(self._callers),
            idle_s,
            None if stays else max(self._keep_alive_s - idle_s, 0),
        )

    def _retire(self) -> None:
        with self._lock:
            self._listening = False
            self._listener.withdraw()

    @property
    def _patience_s(self) -> float:
        """How long it stays without a caller."""
        return PATIENCE_S if not self._had_caller else self._keep_alive_s if self._running else 0

    def _expire(self) -> None:
        while not self._ending:
            time.sleep(_TICK_S)
            with self._lock:
                if not self._callers and time.monotonic() - self._idle_since >= self._patience_s:
                    self._retire()
                    self._ending = True
        self._interrupt()

    def _interrupt(self) -> None:
        terminate_self()


def _file_stamp(engine: "Engine") -> object:
    """A value that changes if a new load could differ: a file is replaced or appears, or costs are timed."""
    from hipfire_cli.hub.cards import user_card_files
    from hipfire_cli.weights.tower_file import towers_near

    loaded = engine.held
    folders = {path.parent for path in loaded.watch.paths}
    stamps: list[object] = [sorted(folder.glob("*.gguf")) for folder in sorted(folders)]
    own_cards = sorted(user_card_files(loaded.config.data_directory))
    named = loaded.config.mmproj
    towers = towers_near(loaded.source.model.path) if named is None else [] if named == "off" else [named]
    others = (
        None if engine.embedder else engine.loaded.cost_file.path,
        loaded.config.chat_template_file,
        *own_cards,
        *towers,
    )
    for path in filter(None, (*loaded.watch.paths, *others)):
        with suppress(OSError):
            status = path.stat()
            stamps.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps


def main(starter: Channel, path: Path, settings: Settings) -> None:
    outlive_parent()
    raise_on_termination()
    resident = Resident(path, settings)
    starter.send("listening")
    with suppress(Terminated):
        resident.run()
