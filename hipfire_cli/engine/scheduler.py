"""Which requests run, and which of their rows share each pass. No request's tokens depend on any of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.decoding.loop import Loop, Proposal
from hipfire_cli.decoding.window import Window
from hipfire_cli.engine.rereading import Rereading
from hipfire_cli.errors import DeviceError, ModelError, UsageError
from hipfire_cli.runtime.pacing import SLICE_S
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.runtime.sequence_pool import SequencePool
from hipfire_cli.runtime.snapshot import Snapshot

ABANDONED = "This generation was abandoned when the engine began another request."
CLOSED = "This engine is closed."


class Client(Protocol):
    """What a job does that is no business of the scheduler's."""

    def start(self, sequence: Sequence) -> Loop: ...

    def prompt_read(self, done: int, total: int) -> None: ...

    def add(self, window: Window) -> int | None:
        """The reply's length in tokens, if it ends in this window."""

    def end(self, error: Exception | None, *, finished: bool) -> None:
        """The last call. With no error, a job that is not `finished` was cancelled or interrupted."""


@dataclass(eq=False)
class Job:
    """A request's place in the scheduler. Its prompt and reply are at most `most` tokens."""

    prompt: list[int]
    most: int
    reuse: bool
    has_next_turn: bool = True  # as far as is known; then with `reuse`, its reply is worth reading again
    cancelled: bool = False  # Any thread may set it.

    loop: Loop | None = None
    sequence: Sequence | None = None
    suspended: Snapshot | None = None
    cached_tokens: int = 0
    prefill_s: float = 0.0
    decode_s: float = 0.0  # with others' work in the same steps, and without the time between steps

    @property
    def has_room(self) -> bool:
        """For any window."""
        sequence = self.sequence
        return bool(sequence and min(len(sequence.tokens) + DECODE_ROWS - 1, self.most) <= sequence.capacity)


class Scheduler:
    """Requests get sequences in order of arrival. When memory is short, the youngest wait on the host.

    `check` raises if the model's files have changed, which spoils whatever was computed.
    """

    def __init__(self, runner: Runner, pool: SequencePool, check: Callable[[], None]) -> None:
        self.runner, self.pool, self._check = runner, pool, check
        self.jobs: dict[Job, Client] = {}  # oldest first
        self.closed = False
        self.passes = self.rows = 0  # of decode, so far
        self.suspensions = 0  # of a request for an older one
        self._rereading = Rereading(pool, check)
        self._exclusive: Job | None = None
        self._advanced: dict[Job, Client] = {}

    def submit(self, job: Job, client: Client, *, exclusive: bool = False) -> None:
        """An `exclusive` job abandons the one before it that was so too."""
        self._require_open()
        if exclusive:
            self._abandon_exclusive()
            self._exclusive = job
        self.jobs[job] = client

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job.sequence]

    def step(self) -> list[Client]:
        """Reads some of the prompts, and runs a window of each reply. Returns whose reply grew or ended.

        A request's own failure ends it alone. Any other ends them all and is raised. An interrupt ends
        those that are running.
        """
        self._require_open()
        began = time.perf_counter()
        for job in [job for job in self.jobs if job.cancelled]:
            self._end(job)
        try:
            replying = [job for job in self.jobs if job.sequence and job.loop and not job.loop.unread]
            self._place()
            self._read_prompts()
            for job in replying:
                job.decode_s += time.perf_counter() - began
            self._decode()
        except BaseException as error:
            failure = error if isinstance(error, Exception) else None
            for job in list(self.jobs) if failure else self.running:
                self._end(job, failure)
            with suppress(DeviceError):  # The first failure is the one to report.
                self.runner.wait()  # A pass may still be running, on the other devices at least.
            raise
        self.pool.prefixes.save_next()
        advanced, self._advanced = self._advanced, {}
        return list(advanced.values())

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
        self._abandon_exclusive()
        self.runner.wait()
        for job in self.running:
            self._suspend(job)
        sequence = self.pool.acquire(range(self.pool.context), self.pool.context, reuse=False)
        assert sequence
        self.pool.release(sequence, keep=False)
        return sequence

    def close(self) -> None:
        self.closed = True
        for job in list(self.jobs):
            self._end(job, UsageError(CLOSED))
        self.pool.prefixes.close()

    def _require_open(self) -> None:
        if self.closed:
            raise UsageError(CLOSED)

    def _abandon_exclusive(self) -> None:
        if self._exclusive:
            self._end(self._exclusive, UsageError(ABANDONED))

    def _place(self) -> None:
        jobs = list(self.jobs)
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
        began = time.perf_counter()
        sequence = self.pool.acquire(tokens, job.most, reuse=job.reuse, suspended=job.suspended)
        if not sequence:
            return False
        self._rereading.drop(sequence)
        job.sequence, job.suspended = sequence, None
        if job.loop:
            job.loop.sequence = sequence
            return True
        job.prefill_s = time.perf_counter() - began
        with self._own_failures(job):
            job.loop = self.jobs[job].start(sequence)
            began = time.perf_counter()
            job.cached_tokens = job.loop.begin(job.prompt)
            job.prefill_s += time.perf_counter() - began
        return True

    def _suspend(self, job: Job) -> None:
        assert job.sequence
        if job.loop:
            job.loop.stop_reading()
        job.suspended = job.sequence.snapshot()
        self.pool.release(job.sequence, keep=False)
        job.sequence = None

    def _read_prompts(self) -> None:
        """Short prompts are read whole, up to a usual chunk's worth, while their slice of time lasts. The
        oldest of the others gets a slice of its own, and so does each that has paused.
        """
        allowance, slice_s, long_one_read = self.runner.result_rows, SLICE_S, False
        for job in self.running:
            loop, began = job.loop, time.perf_counter()
            assert loop
            if not loop.unread:
                continue
            if loop.unread <= allowance and not loop.paused:
                allowance -= loop.unread
                while time.perf_counter() - began < slice_s and self._read_some(job, loop):
                    pass
                slice_s -= time.perf_counter() - began
            elif loop.paused or not long_one_read:
                long_one_read |= loop.unread > allowance
                self._read_some(job, loop)

    def _read_some(self, job: Job, loop: Loop) -> bool:
        """Returns whether it read a whole chunk, and can go on."""
        began, total, before = time.perf_counter(), len(job.prompt) - 1 - job.cached_tokens, loop.unread
        with self._own_failures(job):
            left = loop.read()
            job.prefill_s += time.perf_counter() - began
            self._check()
            self.jobs[job].prompt_read(max(total - left, 0), total)
        return bool(job.loop and 0 < loop.unread < before and not (loop.paused or job.cancelled))

    def _decode(self) -> None:
        """One pass takes them all, unless there are too many rows, as fixed depths can ask for."""
        ready = [
            (job, job.loop) for job in self.running if job.loop and not (job.loop.unread or job.cancelled)
        ]
        began, requests = time.perf_counter(), min(len(ready), DECODE_ROWS)
        passes: list[dict[Job, Proposal]] = []
        rows = DECODE_ROWS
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
        lengths = {job: length for proposals in passes for job, length in self._verify(proposals)}
        for job, _ in ready:
            job.decode_s += time.perf_counter() - began
        for job, length in lengths.items():
            with self._own_failures(job):
                if job.reuse and job.loop:
                    job.loop.end_reply(len(job.prompt) + length)
                    if job.has_next_turn:
                        self._rereading.add(job.loop)
                self._end(job, finished=True)

    def _verify(self, proposals: dict[Job, Proposal]) -> Iterator[tuple[Job, int]]:
        """Runs one pass. Yields the jobs whose replies end in it, with their lengths."""
        spans = [proposal.span for proposal in proposals.values()]
        try:
            found = self.runner.candidates(*spans)
        finally:
            self._check()
        self.passes, self.rows = self.passes + 1, self.rows + sum(len(span.ids) for span in spans)
        for (job, proposal), rows in zip(proposals.items(), found, strict=True):
            client = self._advanced[job] = self.jobs[job]
            assert job.loop
            try:
                if (length := client.add(job.loop.settle(proposal, rows))) is not None:
                    yield job, length
            except Exception as error:
                self._fail(job, error)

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

    def _end(self, job: Job, error: Exception | None = None, *, finished: bool = False) -> None:
        if job not in self.jobs:
            return
        client = self._advanced[job] = self.jobs.pop(job)
        sequence, job.sequence, job.suspended = job.sequence, None, None
        if sequence and job.loop:
            job.loop.stop_reading()
        if sequence:
            self.pool.release(sequence, keep=job.reuse and not isinstance(error, DeviceError | ModelError))
        if job is self._exclusive:
            self._exclusive = None
        client.end(error, finished=finished)
        job.loop = None  # It refers to the sequence, whose memory a kept result must not hold.
