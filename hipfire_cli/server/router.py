"""The server's models: which are loaded, each in its own process, and who gives way when memory is short.

One model loads at a time, in the order in which they were wanted, and a model that has loaded serves all who
waited for it before it can be made to give way. So nobody starves.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hipfire_cli.errors import DeviceError
from hipfire_cli.reporter import Reporter, once
from hipfire_cli.resident.registry import LEAVING_CHECK_S, PATIENCE_S, ask, served_path, stop_an_idle_one
from hipfire_cli.server.api_error import ApiError, client_left, shutting_down
from hipfire_cli.server.config import Config
from hipfire_cli.settings import Settings
from hipfire_cli.system import machine
from hipfire_cli.system.child import Child, ChildEnded
from hipfire_cli.system.console import neutralise
from hipfire_cli.system.sockets import EXIT_S, connect

PARALLEL = 4  # requests that a model runs at once, unless a flag or its card says otherwise
_TICK_S = 0.25  # A signal that reached another thread does not end a wait.
_ATTEMPTS = 5  # A model may expire, or be stopped, between being found and being asked.


class Loaded(NamedTuple):
    """What a model's process tells of itself, once it is ready."""

    model: str
    device: str
    context: int
    parallel: int
    ram_bytes: int


@dataclass(eq=False)
class Slot:
    """A model that the owner has named. `loaded` is from its latest load.

    While it is `leaving`, its replies go on, but new requests wait for its next load.
    """

    name: str
    settings: Settings
    path: Path
    state: Literal["absent", "loading", "ready", "leaving"] = "absent"
    process: Child | None = None
    loaded: Loaded | None = None
    failure: Exception | None = None  # of its latest load that failed
    waiting: int = 0
    running: int = 0
    used: float = 0.0


class Router:
    """Loads the `models` as requests need them. Any thread may use it."""

    def __init__(self, models: Mapping[str, Settings], config: Config) -> None:
        self.slots = {
            name: Slot(name, each, served_path(each, at)) for at, (name, each) in enumerate(models.items())
        }
        self.only = next(iter(self.slots.values())) if len(self.slots) == 1 else None
        self._config, self._note = config, once(config.reporter.note)
        self._changed = threading.Condition()
        self._to_load: list[Slot] = []
        self._fatal: Exception | None = None
        self._started, self._closing, self.admissions = False, False, 0

    def log(self, text: str) -> None:
        """Logs one line with the time, whatever a client has put into the text."""
        self._config.log(f"{time.strftime('%Y-%m-%d %H:%M:%S')} | {neutralise(' '.join(text.splitlines()))}")

    def start(self) -> None:
        """Admits requests from now on. A lone model is loaded first, and several are fetched and checked."""
        if self.only:
            with self._leased(self.only, threading.Event()):
                pass
        else:
            from hipfire_cli.loading.files import find_files

            for slot in self.slots.values():
                find_files(slot.settings, Reporter(progress=self._config.reporter.progress))
        self._started = True

    def run(self) -> None:
        """Waits for an interrupt, or for the failure of a lone model's device."""
        with self._changed:
            while not self._fatal:
                self._changed.wait(_TICK_S)
        raise self._fatal

    def close(self, grace_s: float = 0) -> None:
        """Refuses new requests, gives replies so long to finish, and lets each model save its caches."""
        slots = self.slots.values()
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            try:
                self._wait(lambda: not any(slot.running for slot in slots), grace_s)
            finally:
                self._stop(*slots)

    def check_open(self) -> None:
        if self._closing:
            raise shutting_down()
        if not self._started:
            raise ApiError(503, "model_loading", "The model is still loading.")

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Holds a place in the queue, from before the upload until the answer. For the HTTP thread alone."""
        self.check_open()
        running = sum(slot.loaded.parallel if slot.loaded else PARALLEL for slot in self.slots.values())
        if self.admissions >= (most := self._config.queue) + running:
            raise ApiError(
                429, "queue_full", f"The queue of {most} requests is full. Try again, or raise --queue."
            )
        self.admissions += 1
        try:
            yield
        finally:
            self.admissions -= 1

    def slot(self, name: object) -> Slot:
        """The model of that name. A lone one answers to any."""
        if slot := self.only or (isinstance(name, str) and self.slots.get(name)):
            return slot
        known = f"This server has {', '.join(self.slots)}."
        if not name:
            raise ApiError(400, "invalid_value", f"model is required. {known}", "model")
        raise ApiError(404, "model_not_found", f"There is no model {name!r:.100}. {known}", "model")

    @contextmanager
    def connected(self, name: object, order: str, left: threading.Event) -> Iterator[Connection]:
        """A connection to a model, which is loaded for it if need be, and stays until the block ends.

        The wait ends once the client has `left`.
        """
        slot = self.slot(name)
        for _ in range(_ATTEMPTS):
            with self._leased(slot, left) as process:
                if connection := _greeted(slot.path, order, left):
                    try:
                        with connection:
                            yield connection
                        return
                    except (EOFError, OSError):
                        raise self._gone(slot) from None
                with self._changed:
                    if slot.process is process:
                        slot.state = "leaving"
        raise self._gone(slot)

    def inquire(self, slot: Slot, question: str) -> Any:
        """A loaded model's `health` or `metrics`, or else None. That neither loads it nor counts as a use."""
        if slot.state in ("ready", "leaving") and (connected := connect(slot.path)):
            with connected[0] as connection, suppress(EOFError, ConnectionError):
                try:
                    return ask(connection, {"order": question}) and connection.recv()
                except TimeoutError:
                    raise ApiError(
                        503, "device_error", f"{slot.name} has not answered for {PATIENCE_S:g} s."
                    ) from None
        return None

    def _gone(self, slot: Slot) -> Exception:
        message = (
            f"The process of {slot.name} ended before it had answered. The next request starts it again."
        )
        return shutting_down() if self._closing else DeviceError(message)

    @contextmanager
    def _leased(self, slot: Slot, left: threading.Event) -> Iterator[Child | None]:
        with self._changed:
            slot.waiting, earlier = slot.waiting + 1, slot.failure
            try:
                while self._closing or slot.state != "ready":
                    if self._closing or left.is_set():
                        raise shutting_down() if self._closing else client_left()
                    if slot.failure and slot.failure is not earlier:
                        raise slot.failure
                    self._load_in_turn(slot)
                    self._changed.wait(_TICK_S)
            finally:
                slot.waiting -= 1
                self._changed.notify_all()
            slot.running, process = slot.running + 1, slot.process
        try:
            yield process
        finally:
            with self._changed:
                slot.running, slot.used = slot.running - 1, time.monotonic()
                self._changed.notify_all()

    def _load_in_turn(self, slot: Slot) -> None:
        self._to_load = [each for each in self._to_load if each.waiting]
        if slot.state == "absent" and slot not in self._to_load:
            self._to_load.append(slot)
        if self._to_load[:1] == [slot] and not any(each.state == "loading" for each in self.slots.values()):
            slot.process, slot.state = self._spawn(slot), "loading"
            self._to_load.pop(0)
            threading.Thread(target=self._attend, args=(slot, slot.process), daemon=True).start()

    def _spawn(self, slot: Slot) -> Child:
        name = None if self.only else slot.name
        return Child(
            "hipfire_cli.server.served_model:main", slot.path, slot.settings, name, self._config.answering
        )

    def _attend(self, slot: Slot, process: Child) -> None:
        """Does what a model's process asks, until it has ended."""
        failure: Exception | None = None
        try:
            while True:
                kind, *content = process.receive()
                if kind == "failed":
                    failure = content[0]
                    self._change(slot, "leaving" if slot.state != "loading" else "loading")
                else:
                    with suppress(OSError):  # The log's reader has gone.
                        self._heed(slot, process, kind, *content)
        except ChildEnded as ended:
            is_fatal = bool(self.only and failure and slot.state != "loading")
            if not failure and (ended.status or slot.state == "loading"):
                failure = DeviceError(f"The process of {slot.name} {ended}.")
        process.close()
        with self._changed:
            with suppress(OSError):
                slot.path.unlink()
            if failure and slot.state == "loading":
                slot.failure = failure
            slot.process, slot.state, self._fatal = None, "absent", failure if is_fatal else self._fatal
            self._changed.notify_all()
        if self._started and not (self._closing or is_fatal):
            self.log(f"{slot.name} | {f'failed | {failure}' if failure else 'unloaded'}")

    def _heed(self, slot: Slot, process: Child, kind: str, *content: Any) -> None:
        prefix = "" if self.only else f"{slot.name} | "
        match kind:
            case "log":
                self.log(prefix + content[0])
            case "note":
                self._note(prefix + content[0])
            case "progress":
                self._config.reporter.progress(*content)
            case "room":
                process.send(self._make_room(slot, *content))
            case "promised":
                others = [(each.loaded, each.process) for each in self.slots.values() if each is not slot]
                unused = (
                    one.ram_bytes - machine.private_memory(own.pid) for one, own in others if one and own
                )
                process.send(sum(max(nbytes, 0) for nbytes in unused))
            case "ready":
                slot.loaded, slot.used = content[0], time.monotonic()
                self._change(slot, "ready")
                if self._started:
                    self.log(
                        f"{slot.name} | loaded on {content[0].device}, with a context of {content[0].context}"
                    )

    def _change(self, slot: Slot, state: Any) -> None:
        with self._changed:
            slot.state = state
            self._changed.notify_all()

    def _make_room(self, wanted: Slot, device: str | None) -> str | None:
        """Stops a model on that device, or on any: an idle one if it can, or else once its replies end."""
        with self._changed:
            self._wait(
                lambda: not any(each.waiting and each.state == "ready" for each in self.slots.values())
            )
            others = [each for each in self.slots.values() if each is not wanted and each.process]
            there = [each for each in others if each.loaded and (device or "") in each.loaded.device]
            slot = min(
                there, key=lambda each: (each.state != "leaving", each.running > 0, each.used), default=None
            )
            if slot and (is_idle := not slot.running):
                self._stop(slot)
        if not (slot and is_idle) and (resident := stop_an_idle_one(wanted.settings, device)):
            return resident
        with self._changed:
            if slot and slot.process and slot.state != "loading":
                slot.state = "leaving"
                self._wait(lambda: not slot.running or self._closing)
                if not self._closing:
                    self._stop(slot)
        return slot.name if slot and not self._closing else None

    def _stop(self, *slots: Slot) -> None:
        """Returns once their memory is free."""
        processes = {slot: slot.process for slot in slots if slot.process}
        for slot, process in processes.items():
            slot.state = "leaving" if slot.state == "ready" else slot.state
            process.send(Stop)

        def have_ended() -> bool:
            return all(slot.process is not process for slot, process in processes.items())

        try:
            self._wait(have_ended, EXIT_S)
        finally:
            for process in processes.values():
                process.kill()
        self._wait(have_ended, EXIT_S)

    def _wait(self, done: Callable[[], object], most_s: float = float("inf")) -> None:
        deadline = time.monotonic() + most_s
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._changed.wait(min(left, _TICK_S))


class Stop:
    """The message on which a model's process ends."""


def _greeted(path: Path, order: str, left: threading.Event) -> Connection | None:
    """A connection to the model there, unless it is on its way out."""
    if not (connected := connect(path)):
        return None
    connection = connected[0]
    with suppress(EOFError, OSError):
        connection.send_bytes(json.dumps({"order": order}).encode())
        while not connection.poll(LEAVING_CHECK_S):
            if left.is_set():
                connection.close()
                raise client_left()
        if json.loads(connection.recv_bytes()) == "welcome":
            return connection
    connection.close()
    return None
