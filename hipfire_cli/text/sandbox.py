"""A sandbox for the Jinja templates in model files, with limits on time, memory and output.

Jinja's own sandbox keeps Python out of reach. But one filter, method or comparison can take any time or
memory, even during compilation, so a template runs in a subprocess that the system holds to the limits.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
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


class SandboxedTemplate:
    """A template with its own subprocess, which starts on first use and again after it was killed."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._renderer: _Renderer | None = None

    def render(self, variables: Mapping[str, object], marks: Sequence[tuple[str, str]] = ()) -> str:
        """Each of `marks` is a pattern, and what to put before it wherever the template itself spells it."""
        request = json.dumps([self._source, marks, variables], default=plain)
        with self._lock:
            # A renderer is kept only once it has answered, so that Ctrl-C leaves no stale answer behind.
            renderer, self._renderer = self._renderer, None
            renderer = renderer if renderer and renderer.is_running() else _Renderer()
            outcome, text = renderer.ask(request)
            self._renderer = renderer
        if outcome != "text":
            raise Refusal(text) if outcome == "refusal" else TemplateError(text)
        return str(text)


@lru_cache(maxsize=4)
def compile_template(source: str) -> SandboxedTemplate:
    return SandboxedTemplate(source)


class _Renderer:
    """The subprocess that runs `sandbox_process.py`."""

    def __init__(self) -> None:
        script, limits = Path(__file__).with_name("sandbox_process.py"), [MAX_BYTES, MAX_SECONDS, MAX_LENGTH]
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
        """False in a forked child too, which cannot wait for its parent's subprocess."""
        return self._process.poll() is None

    def ask(self, request: str) -> list[str]:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines([request.encode(), b"\n"])
            process.stdin.flush()
        if (answer := process.stdout.readline()).endswith(b"\n"):
            return list(json.loads(answer))
        if process.wait() == -signal.SIGPROF:
            raise TemplateError(f"it ran for more than {MAX_SECONDS:g} s")
        raise TemplateError(f"its process ended with status {process.returncode}")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def plain(value: object) -> object:
    """A caller's message may hold things that JSON has no form for, such as a client library's objects."""
    if isinstance(value, Mapping):
        return dict(value)
    return getattr(value, "__dict__", None) or (list(value) if isinstance(value, Iterable) else str(value))
