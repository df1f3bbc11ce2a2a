"""The `Engine`: a loaded model, the builder of its prompts, and the scheduler of its requests."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from hipfire_cli.backends.abi import DECODE_ROWS, NARROW_ROWS
from hipfire_cli.engine import embedding
from hipfire_cli.engine.generation import Generation, Ranked
from hipfire_cli.engine.job import Job
from hipfire_cli.engine.scheduler import CLOSED, Scheduler
from hipfire_cli.errors import UsageError
from hipfire_cli.loading.embedder import Embedder, load_embedder
from hipfire_cli.loading.files import find_files
from hipfire_cli.loading.model import Model, load
from hipfire_cli.loading.neighbours import ALONE, Neighbours
from hipfire_cli.reporter import SILENT, Reporter, once
from hipfire_cli.request.options import Options
from hipfire_cli.request.prompt_builder import AnyContent, PromptBuilder, Request
from hipfire_cli.request.texts import AnyText
from hipfire_cli.settings import LOAD_FLAGS, LoadConfig, Settings


class _Writing(NamedTuple):
    """The parts of a model that writes text."""

    model: Model
    prompts: PromptBuilder
    scheduler: Scheduler


class Engine:
    """A model on its devices. `flags` are the load flags in snake case, and `parallel`.

    `settings` stands in for the HIPFIRE_* environment. `note` is given each warning, and `progress` a task's
    label, part done and total. Only hipfire's own commands give `neighbours`.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        settings: LoadConfig | None = None,
        note: Callable[[str], None] = SILENT.note,
        progress: Callable[[str, int, int], None] = SILENT.progress,
        neighbours: Neighbours = ALONE,
        **flags: Any,
    ) -> None:
        if unknown := sorted(flags.keys() - {*LOAD_FLAGS, "parallel"}):
            raise TypeError(f"Engine() got an unexpected keyword argument {unknown[0]!r}")
        config = (settings or Settings.from_environment(note=note)).with_flags(model=model, **flags)
        # These are below the stable API: for hipfire's own commands, server and measurements.
        self.reporter = Reporter(note, progress)
        self.embedder: Embedder | None = None
        self._writing: _Writing | None = None
        files = find_files(config, self.reporter)
        if files.are_pooled:
            self.embedder = load_embedder(files.target, files.config, self.reporter, neighbours)
            self.held: Model | Embedder = self.embedder
            self.context = self.embedder.builder.context
        else:
            self.held, prompts = load(files, self.reporter, neighbours)
            self._writing, self.context = _Writing(self.held, prompts, Scheduler(self.held)), prompts.context
        self.trace: Callable[[str], None] | None = None  # is given a line for each window

        self.model, self.device, self._closed = self.held.source.name, self.held.device, False
        self._note_once = once(note)
        self._generations = weakref.WeakValueDictionary[Job, Generation]()
        self._submitted: dict[Job, Generation] = {}  # which run on even if their caller drops them

    @property
    def loaded(self) -> Model:
        return self._writer().model

    @property
    def prompts(self) -> PromptBuilder:
        return self._writer().prompts

    @property
    def scheduler(self) -> Scheduler:
        return self._writer().scheduler

    def _writer(self) -> _Writing:
        if not self._writing:
            raise UsageError(
                f"{self.model} is an embedder or a reranker, and writes no text. "
                "`hipfire embed`, /v1/embeddings and /v1/rerank take such models."
            )
        return self._writing

    def require_embedder(self) -> Embedder:
        if not self.embedder:
            raise UsageError(
                f"{self.model} writes text, and declares no pooling, so it cannot embed or rerank."
            )
        return self.embedder

    def embed(
        self, texts: str | Sequence[AnyText], *, dimensions: int | None = None, truncate: bool | int = False
    ) -> embedding.Rows:
        """A row of length 1 for each text or list of ids, or one vector for one string.

        A long text is refused, unless `truncate` has it cut: to the context, or to that many tokens.
        """
        several = [texts] if isinstance(texts, str) else texts
        job, finish = embedding.embedding_job(
            self.require_embedder(), several, dimensions=dimensions, truncate=truncate
        )
        vectors = finish(self._run_texts(job))
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool | int = False
    ) -> list[Ranked]:
        """How well each document answers the query, best first."""
        job, finish = embedding.ranking_job(
            self.require_embedder(), query, documents, top_n=top_n, truncate=truncate
        )
        return finish(self._run_texts(job))

    def _run_texts(self, job: embedding.TextJob) -> embedding.Rows:
        if self._closed:
            raise UsageError(CLOSED)
        job.reporter = self.reporter
        while not job.ended.is_set():
            embedding.run_pass(self.require_embedder(), [job])
        return job.result()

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
        if self.embedder:
            self.embedder.runner.run(self.embedder.builder.texts([[0]], None))
            return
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
        if not self._closed:
            self._closed = True
            try:
                if self._writing:
                    self.scheduler.close()
            finally:
                self.held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
