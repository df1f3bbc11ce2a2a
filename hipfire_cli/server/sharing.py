"""Lets this user's `run`, `chat` and `embed` use the server's models, in place of copies of their own.

To them the server looks like a resident model. Each request is relayed by itself, and so takes its turn with
the HTTP clients', and an idle `chat` keeps no model loaded.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from hipfire_cli.errors import DeviceError, HipfireError
from hipfire_cli.fields import declarations
from hipfire_cli.reporter import once
from hipfire_cli.resident.caller import Outbox
from hipfire_cli.resident.registry import LEAVING_CHECK_S, code_stamp, server_path
from hipfire_cli.server.api_error import ApiError, client_left
from hipfire_cli.server.router import Router, Slot
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.sockets import Listener

if TYPE_CHECKING:
    from hipfire_cli.hub.resolve import Resolved

_CALLER_S_OWN = ("model", "parallel", "home")


@contextmanager
def sharing(router: Router) -> Iterator[None]:
    listener, code = Listener(server_path(next(iter(router.slots.values())).settings)), code_stamp()

    def accept() -> None:
        while True:
            threading.Thread(target=_answer, args=(router, listener.accept(), code), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield
    finally:
        listener.withdraw()


def _answer(router: Router, connection: Connection, code: str) -> None:
    """Welcomes a caller, or tells it how the server's copy of its model differs, if there is one."""
    with connection, suppress(EOFError, OSError):
        wished, difference = json.loads(connection.recv_bytes()), None
        for slot in router.slots.values():
            with suppress(HipfireError):
                if not (name := _callers_name(slot, wished)):
                    continue
                difference = (
                    _difference(slot, wished["flags"]) if wished["code"] == code else "another version"
                )
                if not difference:
                    connection.send_bytes(b'"welcome"')
                    _Relay(router, slot, connection).listen(name)
                    return
        connection.send_bytes(json.dumps(difference).encode())


def _resolved(config: LoadConfig, name: str | None) -> "Resolved":
    from hipfire_cli.hub.resolve import resolve_model

    return resolve_model(name, config.data_directory, download=False)


@cache
def _served(slot: Slot) -> tuple[str, object, LoadConfig]:
    """Its name in results, what it is, and its config with its card's values."""
    from hipfire_cli.loading.files import with_card

    target = _resolved(slot.settings, slot.settings.model)
    return target.name, (target.model.path.resolve(), target.card), with_card(slot.settings, target)


def _callers_name(slot: Slot, wished: dict[str, Any]) -> str | None:
    """What the caller's results would call its model, if that is the slot's file with the slot's card."""
    (name, identity, _), typed, place = _served(slot), wished["model"], wished["place"]
    if typed == slot.settings.model and not place:
        return name
    target = _resolved(slot.settings, place or typed)
    return (
        (typed if place else target.name) if (target.model.path.resolve(), target.card) == identity else None
    )


def _difference(slot: Slot, flags: dict[str, str]) -> str | None:
    config, loaded = _served(slot)[2], slot.loaded
    # What a default came to will do too.
    actual = {"context": str(loaded.context), "device": loaded.device.split()[0]} if loaded else {}
    for name, value in flags.items():
        if name not in _CALLER_S_OWN and value not in (str(getattr(config, name, None)), actual.get(name)):
            declared = declarations(LoadConfig).get(name)
            is_variable = declared and not declared.help and name != "spec"
            return (
                f"another HIPFIRE_{declared.variable}"
                if declared and is_variable
                else f"another --{name.replace('_', '-')}"
            )
    return None


class _Relay(Outbox):
    """One caller's connection. It speaks what `resident/caller.py` describes."""

    def __init__(self, router: Router, slot: Slot, connection: Connection) -> None:
        super().__init__(connection)
        self._router, self._slot = router, slot
        self._requests: dict[object, threading.Event] = {}  # by number, with what cancels each
        self._note_once = once(lambda message: self.send("note", message))

    def listen(self, name: str) -> None:
        with self.delivering():
            try:
                self._start(("greeting", name))
                while True:
                    if (message := self._connection.recv())[0] != "cancel":
                        self._start(message)
                    elif cancelled := self._requests.get(message[1]):
                        cancelled.set()
            finally:
                for cancelled in list(self._requests.values()):
                    cancelled.set()

    def _start(self, message: tuple[Any, ...]) -> None:
        key = message[1] if message[0] == "submit" else object()
        self._requests[key] = threading.Event()
        threading.Thread(target=self._relay, args=(key, message), daemon=True).start()

    def _relay(self, key: object, message: tuple[Any, ...]) -> None:
        """Each message gets one answer, and a request that is submitted also its end."""
        left, answered, ended = self._requests[key], False, False
        try:
            with self._router.connected(self._slot.name, "relay", left) as model:
                _, described = model.recv()
                if message[0] == "greeting":
                    self.send(
                        "answer",
                        described if isinstance(described, Exception) else (message[1], *described[1:]),
                    )
                    return
                model.send(message)
                while not (answered and ended):
                    if left.is_set():
                        raise client_left()
                    if not model.poll(LEAVING_CHECK_S):
                        continue
                    kind, *content = model.recv()
                    self._note_once(*content) if kind == "note" else self.send(kind, *content)
                    answered |= kind == "answer"
                    ended |= kind == "end" or (kind == "answer" and content[0] is not None)
        except Exception as error:
            error = DeviceError(str(error)) if isinstance(error, ApiError) else error
            self.send(*(("end", key, error, None) if answered else ("answer", error)))
        finally:
            del self._requests[key]
