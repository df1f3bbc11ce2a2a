"""Decides which requests run, and which of their rows share each pass. No reply depends on any of it."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.decoding.loop import Proposal
from hipfire_cli.engine.generation import Result, result_of
from hipfire_cli.engine.job import Job
from hipfire_cli.engine.rereading import Rereading
from hipfire_cli.errors import DeviceError, ModelError, ReadError, UsageError
from hipfire_cli.loading.model import Model
from hipfire_cli.runtime.lanes import SLICE_S
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import Candidates

CLOSED = "This engine is closed."

Rows = Callable[[], list[Iterable[Candidates]]]  # It waits for a pass, and gives each span's.


class Scheduler:
    """Runs jobs in steps. Their senders take turns at the sequences; when memory is short, the last wait.

    A job's own failure ends it alone. Any other ends them all, and is raised. An interrupt ends those that
    are running.
    """

    def __init__(self, model: Model) -> None:
        self.runner, self.pool, self._check = model.runner, model.pool, model.watch.check
        self.jobs: list[Job] = []  # oldest first
        self.closed = False
        self.passes = self.rows = 0  # of decode, so far
        self.suspensions = 0  # of a request for an older one
        self._rereading = Rereading(self.pool, self._check)
        self._advanced: dict[Job, None] = {}
        self._windows: list[dict[Job, Proposal]] = []  # of this step, by pass
        self._first_pass: Rows | ReadError | None = None
        self._began = 0.0

    def submit(self, job: Job) -> None:
        self._require_open()
        self._check()
        self.jobs.append(job)
        job.submitted = time.perf_counter()

    def run(self, *jobs: Job) -> list[Result]:
        """Submits these jobs, and steps until they have ended."""
        for job in jobs:
            self.submit(job)
        while not all(job.done for job in jobs):
            self.step()
        return [result_of(job.outcome) for job in jobs]

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job.sequence]

    @property
    def has_prompts(self) -> bool:
        """Whether the next step may read a prompt before its pass starts."""
        running = self.running
        return len(running) < min(len(self.jobs), self.pool.size) or any(
            job.loop and job.loop.unread for job in running
        )

    def step(self) -> list[Job]:
        """Runs both parts of a step."""
        self._require_open()
        with self._shared_failures():
            self.start()
            return self.finish()

    def start(self) -> None:
        """Reads some of the prompts, drafts a window of each reply, and starts their pass on the device."""
        began = time.perf_counter()
        for job in [job for job in self.jobs if job.cancelled]:
            self._end(job)
        with self._shared_failures():
            replying = [job for job in self.running if job.loop and not job.loop.unread]
            self._place()
            self._read_prompts()
            self._began = time.perf_counter()
            for job in replying:
                job.decode_s += self._began - began
            self._windows = self._propose()
            self._first_pass = self._start_pass(self._windows[0]) if self._windows else None

    def finish(self) -> list[Job]:
        """Waits for that pass, and verifies its windows. Returns the jobs whose replies grew or ended."""
        windows, first, self._windows, self._first_pass = self._windows, self._first_pass, [], None
        with self._shared_failures():
            ended: list[Job] = []
            for index, proposals in enumerate(windows):
                ended += self._verify(
                    proposals, first if first and not index else self._start_pass(proposals)
                )
            for job in (job for proposals in windows for job in proposals):
                job.decode_s += time.perf_counter() - self._began
            for job in ended:
                with self._own_failures(job):
                    if job.reuse and job.loop:
                        job.loop.end_reply(len(job.prompt) + job.reply.length)
                        if job.has_next_turn:
                            self._rereading.add(job.loop)
                    self._end(job, finished=True)
        self.pool.prefixes.save_next()
        advanced, self._advanced = self._advanced, {}
        return list(advanced)

    @property
    def can_catch_up(self) -> bool:
        """Whether no request is there, and a finished reply has yet to be read again."""
        return not self.jobs and bool(self._rereading.waiting)

    def catch_up(self) -> bool:
        """Takes a short step of that, if it can. Returns whether it can take another."""
        if self.can_catch_up:
            self._rereading.step()
        return self.can_catch_up

    def claim(self) -> Sequence:
        """An empty sequence with the whole context, for passes of the caller's own until the next step."""
        self._require_open()
        self.runner.wait()
        for job in self.running:
            self._suspend(job)
        sequence = self.pool.acquire(range(self.pool.context), self.pool.context, reuse=False)
        assert sequence
        self.pool.release(sequence, keep=False)
        return sequence

    def close(self) -> None:
        self.closed = True
        self._end_all(self.jobs, UsageError(CLOSED))

    def _require_open(self) -> None:
        if self.closed:
            raise UsageError(CLOSED)

    def _in_turn(self) -> list[Job]:
        """Each sender's first job, then each one's second, and so on. Otherwise, as they have waited."""
        counts, places = Counter[object](), {}
        for job in self.jobs:
            counts[sender := job.sender or job] += 1
            since = job.sender.since if job.sender and not job.loop else job.submitted
            places[job] = counts[sender], job.loop is None, since
        return sorted(self.jobs, key=places.__getitem__)

    def _place(self) -> None:
        jobs = [] if all(job.has_room for job in self.jobs) else self._in_turn()
        for age, job in enumerate(jobs):
            if job.has_room:
                continue
            if outgrown := job.sequence is not None:
                self._suspend(job)
            while not self._resume(job):
                younger = [other for other in jobs[age:] if other.sequence]
                self.suspensions += bool(younger) or outgrown
                if not younger:
                    return
                self._suspend(younger[-1])

    def _resume(self, job: Job) -> bool:
        tokens = job.suspended.tokens if job.suspended else job.prompt
        began, encoder = time.perf_counter(), self.runner.encoder
        if job.pictures.frames and encoder and not self.pool.set_aside(encoder.device_bytes):
            return False
        sequence = self.pool.acquire(
            tokens, job.most, reuse=job.reuse, scope=job.request.scope, suspended=job.suspended
        )
        if not sequence:
            return False
        self._rereading.drop(sequence)
        job.sequence, job.suspended = sequence, None
        if job.loop:
            job.loop.sequence = sequence
            sequence.show(job.pictures)
            return True
        job.prefill_s = time.perf_counter() - began
        with self._own_failures(job):
            job.begin(sequence)
        return True

    def _suspend(self, job: Job) -> None:
        assert job.sequence
        if job.loop:
            job.loop.stop_reading()
        job.suspended = job.sequence.snapshot()
        self.pool.release(job.sequence, keep=False)
        job.sequence = None

    def _read_prompts(self) -> None:
        """Reads short prompts whole, up to a usual chunk's worth, while their slice of time lasts.

        The oldest of the others gets a slice of its own, and so does each that has paused.
        """
        allowance, slice_s, long_one_read = self.runner.result_rows, SLICE_S, False
        for job in self.running:
            loop, began = job.loop, time.perf_counter()
            assert loop
            if not loop.unread:
                continue
            if loop.unread <= allowance and not loop.paused:
                allowance -= loop.unread
                while time.perf_counter() - began < slice_s and self._read_some(job):
                    pass
                slice_s -= time.perf_counter() - began
            elif loop.paused or not long_one_read:
                long_one_read |= loop.unread > allowance
                self._read_some(job)

    def _read_some(self, job: Job) -> bool:
        """Reads a chunk or a part of one. Returns whether it was whole, and the job can go on."""
        before = job.loop.unread if job.loop else 0
        with self._own_failures(job):
            job.read()
        return bool(job.loop and 0 < job.loop.unread < before and not (job.loop.paused or job.cancelled))

    def _propose(self) -> list[dict[Job, Proposal]]:
        """Each reply's next window, in one pass unless fixed depths ask for too many rows."""
        ready = [
            (job, job.loop) for job in self.running if job.loop and not (job.loop.unread or job.cancelled)
        ]
        passes: list[dict[Job, Proposal]] = []
        requests, rows = min(len(ready), DECODE_ROWS), DECODE_ROWS
        for job, loop in ready:
            try:
                proposal = loop.propose(job.most - len(loop.sequence.tokens), requests)
            except Exception as error:
                self._fail(job, error)
                continue
            if (rows := rows + len(proposal.span.ids)) > DECODE_ROWS:
                rows = len(proposal.span.ids)
                passes.append({})
            passes[-1][job] = proposal
        return passes

    def _start_pass(self, proposals: dict[Job, Proposal]) -> Rows | ReadError:
        spans = [proposal.span for proposal in proposals.values()]
        self.passes, self.rows = self.passes + 1, self.rows + sum(len(span.ids) for span in spans)
        try:
            return self.runner.start_candidates(*spans)
        except ReadError as error:
            return error
        except Exception:
            self._check()
            raise

    def _verify(self, proposals: dict[Job, Proposal], started: Rows | ReadError) -> Iterator[Job]:
        """Waits for a pass. Yields the jobs whose replies end in it."""
        if isinstance(started, ReadError):
            for job in proposals:
                self._fail(job, started)
            return
        try:
            found = started()
        finally:
            self._check()
        for (job, proposal), rows in zip(proposals.items(), found, strict=True):
            self._advanced[job] = None
            try:
                if job.settle(proposal, rows):
                    yield job
            except Exception as error:
                self._fail(job, error)

    @contextmanager
    def _shared_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end_all(self.jobs, error)
            raise
        except BaseException:
            self._end_all(self.running, None)
            raise

    @contextmanager
    def _own_failures(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, DeviceError):
            raise error
        self._check()  # A changed file is the cause of whatever went wrong.
        self.runner.wait()
        self._end(job, error)

    def _end_all(self, jobs: list[Job], error: Exception | None) -> None:
        for job in list(jobs):
            self._end(job, error)
        with suppress(DeviceError):  # The first failure is the one to report.
            self.runner.wait()  # A pass may still be running, on the other devices at least.

    def _end(self, job: Job, error: Exception | None = None, *, finished: bool = False) -> None:
        if job not in self.jobs:
            return
        self.jobs.remove(job)
        self._advanced[job] = None
        if job.sender:
            job.sender.since = time.perf_counter()
        sequence, job.sequence, job.suspended = job.sequence, None, None
        if sequence and job.loop:
            job.loop.stop_reading()
        if sequence:
            self.pool.release(sequence, keep=job.reuse and not isinstance(error, DeviceError | ModelError))
        job.end(error, finished=finished)
