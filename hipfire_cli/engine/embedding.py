"""Embedding and reranking: the vectors and scores of texts, and the passes that several requests share."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.engine.generation import Ranked
from hipfire_cli.errors import DeviceError, ModelError, OptionError, Stopping, UsageError
from hipfire_cli.fields import number
from hipfire_cli.loading.embedder import Embedder
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.texts import AnyText
from hipfire_cli.runtime.text_runner import Text

Rows = NDArray[np.float32]

_IDLE_CHECK_S = 0.25  # A signal that reached another thread does not end a wait.


@dataclass(eq=False)
class TextJob:
    """A request's texts, and the pooled `rows` of those that are `done`."""

    texts: list[Text]
    rows: Rows
    reporter: Reporter = field(default_factory=Reporter)
    done: int = 0
    error: Exception | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)

    def cancel(self) -> None:
        self.end(UsageError("The request was cancelled."))

    def end(self, error: Exception | None = None) -> None:
        if not self.ended.is_set():
            self.error = error
            self.ended.set()

    def result(self) -> Rows:
        """Waits for it to end."""
        self.ended.wait()
        if self.error:
            raise self.error
        return self.rows


def embedding_job(
    model: Embedder, texts: Sequence[AnyText], *, dimensions: int | None = None, truncate: bool | int = False
) -> tuple[TextJob, Callable[[Rows], Rows]]:
    """The texts' job, and what makes vectors of length 1 of its rows."""
    if model.runner.network.classifier:
        raise UsageError(
            f"{model.source.name} is a reranker, which scores documents and gives no embeddings."
        )
    if dimensions is not None:
        _check("dimensions", dimensions, model.runner.network.width)

    def finish(rows: Rows) -> Rows:
        vectors = np.ascontiguousarray(rows[:, :dimensions])
        for vector in vectors:  # One at a time, since a library may round a batch's sums differently.
            vector /= math.sqrt(np.square(vector, dtype=np.float64).sum()) or 1
        return vectors

    return _job(model, model.builder.texts(texts, _cut(model, truncate))), finish


def ranking_job(
    model: Embedder,
    query: str,
    documents: Sequence[str],
    *,
    top_n: int | None = None,
    truncate: bool | int = False,
) -> tuple[TextJob, Callable[[Rows], list[Ranked]]]:
    """The pairs' job, and what makes the documents' scores of its rows, best first."""
    if not (classifier := model.runner.network.classifier):
        raise UsageError(f"{model.source.name} gives embeddings, and is no reranker.")
    if isinstance(documents, str):
        raise OptionError("documents", "must be a list of strings", "documents")
    if top_n is not None:
        _check("top_n", top_n)

    def finish(rows: Rows) -> list[Ranked]:
        ranked = (Ranked(index, classifier.score(row)) for index, row in enumerate(rows))
        return sorted(ranked, key=lambda each: -each.relevance_score)[:top_n]

    return _job(model, model.builder.pairs(query, documents, _cut(model, truncate))), finish


def _check(name: str, count: int, most: float = math.inf) -> int:
    try:
        return int(number(int, 1, most).checked(name, count))
    except OptionError as error:
        raise OptionError(name, error.complaint, name) from None


def _cut(model: Embedder, truncate: bool | int) -> int | None:
    if isinstance(truncate, bool):
        return model.builder.context if truncate else None
    return _check("truncate", truncate)


def _job(model: Embedder, texts: list[Text]) -> TextJob:
    job = TextJob(texts, np.empty((len(texts), model.runner.network.width), np.float32))
    if not texts:
        job.end()
    return job


def run_pass(model: Embedder, jobs: Sequence[TextJob]) -> None:
    """Runs one pass, in which the jobs take turns to have a text. One that fails ends alone."""
    chosen = list(islice(_in_turn(jobs), len(model.runner.fitting(text for _, text in _in_turn(jobs)))))
    try:
        rows = model.runner.run([text for _, text in chosen])
    finally:
        model.watch.check()
    for (job, _), row in zip(chosen, rows, strict=True):
        if not np.isfinite(row).all():
            message = f"The result for text {job.done} is not a number. The model's file may be damaged."
            job.end(ModelError(message))
        job.rows[job.done], job.done = row, job.done + 1
    for job in dict(chosen):
        job.reporter.progress("Reading the texts", job.done, len(job.texts))
        if job.done == len(job.texts):
            job.end()


def _in_turn(jobs: Sequence[TextJob]) -> Iterator[tuple[TextJob, Text]]:
    places = deque((job, job.done) for job in jobs)
    while places:
        job, at = places.popleft()
        if at < len(job.texts):
            yield job, job.texts[at]
            places.append((job, at + 1))


class TextWorker:
    """Runs the jobs that other threads `add`, on the thread that owns the model."""

    def __init__(self, model: Embedder) -> None:
        self._model, self._stopped, self._changed = model, False, threading.Condition()
        self._jobs: deque[TextJob] = deque()

    def add(self, job: TextJob) -> None:
        with self._changed:
            if self._stopped:
                raise Stopping
            self._jobs.append(job)
            self._changed.notify()

    def run(self) -> None:
        """Works until `stop`, an interrupt, or a failure of the device."""
        while not self._stopped:
            with self._changed:
                self._jobs = deque(job for job in self._jobs if not job.ended.is_set())
                self._jobs.rotate(-1)  # A long text fills a pass, so each must come to be first.
                if not (jobs := list(self._jobs)):
                    self._changed.wait(_IDLE_CHECK_S)
                    continue
            try:
                run_pass(self._model, jobs)
            except Exception as error:
                for job in jobs:
                    job.end(error)
                if isinstance(error, DeviceError):
                    raise

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            for job in self._jobs:
                job.end(Stopping())
            self._changed.notify()
