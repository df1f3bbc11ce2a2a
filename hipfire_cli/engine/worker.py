"""Runs requests that come from other threads, on the thread that owns the model."""

import threading
from collections.abc import Callable
from typing import Any

from hipfire_cli.engine.api import Engine
from hipfire_cli.engine.generation import Result, result_of
from hipfire_cli.engine.job import Job
from hipfire_cli.errors import DeviceError, HipfireError, Stopping
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.prompt_builder import Request
from hipfire_cli.request.reply_builder import ReplyPart

Event = ReplyPart | Result | Exception
Listener = Callable[[Job, Event], None]
"""Gets each part of a reply, and then a result or an error. It must not block."""

_IDLE_CHECK_S = 0.25  # A signal that reached another thread does not end a wait.
_DELIVERY_S = 0.02  # for other threads to send a reply's end, before idle work takes the processor


class Worker:
    """Steps an engine for other threads, which `add` requests and listen for their replies."""

    def __init__(self, engine: Engine) -> None:
        self._model, self._scheduler = engine.loaded, engine.scheduler
        self._listeners: dict[Job, Listener] = {}
        self._arrived: list[Job] = []
        self._advanced: list[Job] = []
        self._stopped = self._catching_up = False
        self._changed = threading.Condition()

    def add(self, request: Request, listener: Listener, reporter: Reporter, **keywords: Any) -> Job:
        """Queues a request, from any thread. Cancelling its job ends it with an error."""
        job = Job(self._model, request, reporter, lazy=True, **keywords)
        with self._changed:
            if self._stopped:
                raise Stopping
            self._listeners[job] = listener
            self._arrived.append(job)
            self._changed.notify()
        return job

    def run(self) -> None:
        """Works until `stop`, an interrupt, or a failure of the device, which cannot be recovered from."""
        while self._admit():
            try:
                self._step()
            except Exception as error:  # Every request has it as its own.
                self._advanced += [job for job in list(self._listeners) if job.done]
                self._deliver()
                if isinstance(error, DeviceError):
                    raise

    def stop(self) -> None:
        with self._changed:
            self._stopped, listeners, self._listeners = True, self._listeners, {}
            self._changed.notify()
        for job, listener in listeners.items():
            listener(job, Stopping())
            job.cancel()

    def _admit(self) -> bool:
        scheduler = self._scheduler
        with self._changed:
            if not (self._arrived or scheduler.jobs or self._stopped or self._catching_up):
                self._changed.wait(_DELIVERY_S if scheduler.can_catch_up else _IDLE_CHECK_S)
            arrived, self._arrived, self._catching_up = self._arrived, [], False
        for job in arrived:
            try:
                scheduler.submit(job)
            except HipfireError as error:
                job.end(error, finished=False)
                self._advanced.append(job)
        return not self._stopped

    def _step(self) -> None:
        scheduler = self._scheduler
        if scheduler.can_catch_up:
            self._catching_up = scheduler.catch_up()
        else:
            if scheduler.has_prompts:
                self._deliver()
            scheduler.start()
            self._deliver()  # On a GPU the last step's text is made and sent while this one's pass runs.
            self._advanced += scheduler.finish()
        if scheduler.runner.backend.kind == "cpu" or not scheduler.jobs:
            self._deliver()

    def _deliver(self) -> None:
        advanced, self._advanced = self._advanced, []
        for job in advanced:
            with self._changed:
                listener = (self._listeners.pop if job.done else self._listeners.get)(job, None)
            if listener:
                for event in _events(job):
                    listener(job, event)


def _events(job: Job) -> list[Event]:
    events: list[Event] = [*job.take()]
    try:
        return [*events, result_of(job.outcome)] if job.done else events
    except Exception as error:
        return [*events, error]
