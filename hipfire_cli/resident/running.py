"""A loaded engine with its worker, through which the threads of callers reach it."""

from collections.abc import Callable

from hipfire_cli.engine import Engine
from hipfire_cli.engine.embedding import TextJob, TextWorker
from hipfire_cli.engine.worker import Worker
from hipfire_cli.reporter import SILENT, Reporter
from hipfire_cli.resident.registry import LEAVING_CHECK_S


class Running:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.worker = TextWorker(engine.embedder) if engine.embedder else Worker(engine)

    @property
    def writer(self) -> Worker:
        assert isinstance(self.worker, Worker)
        return self.worker

    def run_texts(self, job: TextJob, has_left: Callable[[], bool], reporter: Reporter = SILENT) -> None:
        """Waits for a job to end, and gives it up if its caller `has_left`."""
        assert isinstance(self.worker, TextWorker)
        job.reporter = reporter
        self.worker.add(job)
        try:
            while not (job.ended.wait(LEAVING_CHECK_S) or has_left()):
                pass
        finally:
            job.cancel()
