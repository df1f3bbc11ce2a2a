"""Run a template that came in a model file: no access to Python, and limits on time, memory and output.

Jinja's sandbox sees to the first. But one filter, method or comparison can take any time or memory, even
while the template is compiled, so it runs in a process of its own, which the system holds to the limits.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

MAX_SECONDS = 5.0
MAX_BYTES = 1 << 30
MAX_LENGTH = 1 << 26


class TemplateError(Exception):
    """The template is faulty, or went past a limit."""


class Refusal(TemplateError):
    """The template called `raise_exception`: it does not accept these messages or options."""


class Template:
    """Its process starts on first use, and again after one that was stopped."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, variables: Mapping[str, object]) -> str:
        request = json.dumps([self._source, variables], default=_plain)
        with self._lock:
            # A worker is kept only once it has answered, so that Ctrl-C leaves no stale answer behind.
            worker, self._worker = self._worker, None
            worker = worker if worker and worker.is_running() else _Worker()
            outcome, text = worker.ask(request)
            self._worker = worker
        if outcome != "text":
            raise Refusal(text) if outcome == "refusal" else TemplateError(text)
        return str(text)


@lru_cache(maxsize=4)
def compile_template(source: str) -> Template:
    return Template(source)


def render(template: Template, variables: Mapping[str, object]) -> str:
    return template.render(variables)


class _Worker:
    def __init__(self) -> None:
        script, limits = Path(__file__).with_name("sandbox_worker.py"), [MAX_BYTES, MAX_SECONDS, MAX_LENGTH]
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", script, json.dumps(limits)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        weakref.finalize(self, _stop, self._process)

    def is_running(self) -> bool:
        """In a forked child it is not, since that cannot wait for its parent's process."""
        return self._process.poll() is None

    def ask(self, request: str) -> list[str]:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(f"{request}\n".encode())
            process.stdin.flush()
        if (answer := process.stdout.readline()).endswith(b"\n"):
            return list(json.loads(answer))
        if process.wait() == -signal.SIGPROF:
            raise TemplateError(f"it ran for more than {MAX_SECONDS:g} s")
        raise TemplateError(f"its process ended with status {process.returncode}")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _plain(value: object) -> object:
    """A caller's message may hold things that JSON has no form for, such as a client library's objects."""
    if isinstance(value, Mapping):
        return dict(value)
    return getattr(value, "__dict__", None) or (list(value) if isinstance(value, Iterable) else str(value))
