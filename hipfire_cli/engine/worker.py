"""Runs requests that come from other threads, on the thread that owns the model."""

import threading
from collections.abc import Callable
from typing import cast

from hipfire_cli.engine.generation import Result
from hipfire_cli.engine.loaded_model import LoadedModel
from hipfire_cli.engine.local_generation import LocalGeneration
from hipfire_cli.errors import DeviceError, HipfireError
from hipfire_cli.text.reply import Piece

Event = Piece | Result | Exception
Listener = Callable[[Event], None]
"""Gets each piece, and then a result or an error. It must not block."""

_IDLE_CHECK_S = 0.25  # A signal that reached another thread does not end a wait.
_DELIVERY_S = 0.02  # for other threads to send a reply's end, before idle work takes the processor


class Stopping(HipfireError):
    """The worker was stopped before the request ended."""


class Worker:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._listeners: dict[LocalGeneration, Listener] = {}
        self._arrived: list[LocalGeneration] = []
        self._advanced: list[LocalGeneration] = []
        self._stopped = self._catching_up = False
        self._changed = threading.Condition()

    def add(self, generation: LocalGeneration, listener: Listener) -> None:
        """From any thread. So is setting `generation.job.cancelled`, which ends it with an error."""
        with self._changed:
            if self._stopped:
                raise Stopping
            self._listeners[generation], generation.spells_on_take = listener, True
            self._arrived.append(generation)
            self._changed.notify()

    def run(self) -> None:
        """Until `stop`, an interrupt, or a failure of the device, which cannot be recovered from."""
        scheduler, runner = self._loaded.scheduler, self._loaded.runner
        # On a GPU, listeners wake other threads while a pass runs, and so never delay the next.
        overlaps = self._loaded.backend.kind != "cpu"
        idle, runner.meanwhile = runner.meanwhile, self._deliver
        try:
            while self._admit():
                self._step()
                if not (overlaps and scheduler.jobs):
                    self._deliver()
        finally:
            runner.meanwhile = idle

    def stop(self) -> None:
        with self._changed:
            self._stopped, listeners, self._listeners = True, self._listeners, {}
            self._changed.notify()
        for generation, listener in listeners.items():
            listener(Stopping())
            generation.job.cancelled = True

    def _admit(self) -> bool:
        scheduler = self._loaded.scheduler
        with self._changed:
            if not (self._arrived or scheduler.jobs or self._stopped or self._catching_up):
                self._changed.wait(_DELIVERY_S if scheduler.can_catch_up else _IDLE_CHECK_S)
            arrived, self._arrived = self._arrived, []
        for generation in arrived:
            try:
                generation.submit()
            except HipfireError as error:
                generation.end(error, finished=False)
                self._advanced.append(generation)
        return not self._stopped

    def _step(self) -> None:
        scheduler, self._catching_up = self._loaded.scheduler, False
        try:
            if scheduler.can_catch_up:
                self._catching_up = scheduler.catch_up()
            else:
                self._advanced += cast(list[LocalGeneration], scheduler.step())
        except Exception as error:  # Every request has it as its own.
            self._advanced += [generation for generation in list(self._listeners) if generation.done]
            self._deliver()
            if isinstance(error, DeviceError):
                raise

    def _deliver(self) -> None:
        advanced, self._advanced = self._advanced, []
        for generation in advanced:
            with self._changed:
                listener = (self._listeners.pop if generation.done else self._listeners.get)(generation, None)
            for event in _events(generation) if listener else ():
                assert listener
                listener(event)


def _events(generation: LocalGeneration) -> list[Event]:
    events: list[Event] = [*generation.take()]
    try:
        return [*events, generation.result()] if generation.done else events
    except Exception as error:
        return [*events, error]
