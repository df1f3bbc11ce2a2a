"""The `Engine`: a loaded model, the builder of its prompts, and the scheduler of its requests."""

import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from hipfire_cli.backends.abi import DECODE_ROWS, NARROW_ROWS
from hipfire_cli.engine.generation import Generation
from hipfire_cli.engine.job import Job
from hipfire_cli.engine.scheduler import Scheduler
from hipfire_cli.loading.files import find_files
from hipfire_cli.loading.model import load
from hipfire_cli.loading.placing import MakeRoom
from hipfire_cli.reporter import SILENT, Reporter, once
from hipfire_cli.request.options import Options
from hipfire_cli.request.prompt_builder import AnyContent, Request
from hipfire_cli.settings import LOAD_FLAGS, LoadConfig, Settings


class Engine:
    """A model on its devices. `flags` are the load flags in snake case, and `parallel`.

    `settings` stands in for the HIPFIRE_* environment. `note` is given each warning, and `progress` a task's
    label, part done and total. Only hipfire's own commands give `make_room`.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        settings: LoadConfig | None = None,
        note: Callable[[str], None] = SILENT.note,
        progress: Callable[[str, int, int], None] = SILENT.progress,
        make_room: MakeRoom | None = None,
        **flags: Any,
    ) -> None:
        if unknown := sorted(flags.keys() - {*LOAD_FLAGS, "parallel"}):
            raise TypeError(f"Engine() got an unexpected keyword argument {unknown[0]!r}")
        config = (settings or Settings.from_environment(note=note)).with_flags(model=model, **flags)
        # These are below the stable API: for hipfire's own commands, server and measurements.
        self.reporter = Reporter(note, progress)
        self.loaded, self.prompts = load(find_files(config, self.reporter), self.reporter, make_room)
        self.scheduler = Scheduler(self.loaded)
        self.trace: Callable[[str], None] | None = None  # is given a line for each window

        self.model, self.device, self.context = (
            self.loaded.source.name,
            self.loaded.device,
            self.prompts.context,
        )
        self._note_once = once(note)
        self._generations = weakref.WeakValueDictionary[Job, Generation]()
        self._submitted: dict[Job, Generation] = {}  # which run on even if their caller drops them

    def generate(self, prompt: AnyContent, options: Options | None = None) -> Generation:
        """Checks a request now. It starts when it is first read, and is cancelled if it is dropped."""
        return self._generation(self._job(prompt, options))

    def submit(self, prompt: AnyContent, options: Options | None = None) -> Generation:
        """Checks a request, and queues it beside the others. It moves on whenever the engine steps."""
        self.scheduler.submit(job := self._job(prompt, options))
        return self._submitted.setdefault(job, self._generation(job))

    def step(self) -> list[Generation]:
        """Moves every running request on. Returns those that have new tokens, or have ended."""
        advanced = self.scheduler.step()
        found = list(filter(None, map(self._generations.get, advanced)))
        for job in advanced:
            if job.done:
                self._submitted.pop(job, None)
        return found

    def catch_up(self) -> bool:
        """Reads a little of a finished reply again, for its next turn. Returns whether there is more."""
        return self.scheduler.catch_up()

    def cancel(self, generation: Generation) -> None:
        generation.close()

    @property
    def busy(self) -> bool:
        """Whether a step has work to do."""
        return any(not job.cancelled for job in self.scheduler.jobs)

    def check(self, prompt: AnyContent, options: Options) -> tuple[int, Options]:
        """Returns the prompt's length in tokens, and the options with their defaults. Nothing runs."""
        request = self.request(prompt, options)
        return len(request.prompt.ids), request.options

    def request(self, prompt: AnyContent, options: Options) -> Request:
        request = self.prompts.build(prompt, options)
        for message in request.notes:
            self._note_once(message)
        return request

    def warm_up(self) -> None:
        """Does the slow first-time work of a request, and of passes that several share."""
        self.generate(".", Options(raw=True, max_tokens=1)).result()
        self.loaded.runner.warm_up(min(max(self.loaded.pool.size, NARROW_ROWS), DECODE_ROWS))

    def _job(self, prompt: AnyContent, options: Options | None) -> Job:
        return Job(self.loaded, self.request(prompt, options or Options()), self.reporter, trace=self.trace)

    def _generation(self, job: Job) -> Generation:
        generation = self._generations[job] = Generation(job, partial(self._advance, job))
        weakref.finalize(generation, job.cancel)
        return generation

    def _advance(self, job: Job) -> None:
        if job.submitted is None:
            self.scheduler.submit(job)
        self.step()

    def close(self) -> None:
        if not self.scheduler.closed:
            try:
                self.scheduler.close()
            finally:
                self.loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
