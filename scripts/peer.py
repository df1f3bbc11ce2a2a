"""Drives llama.cpp's llama-bench and llama-server, for side_by_side.py."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SERVER_START_S = 300


def output_of(*command: object) -> Any:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def llama_bench(folder: Path, model: Path, *flags: object) -> dict[tuple[int, int, int], list[float]]:
    """Tokens a second, by prompt length, tokens generated and depth."""
    tests = output_of(folder / "llama-bench", "-m", model, "-o", "json", *flags)
    return {(test["n_prompt"], test["n_gen"], test["n_depth"]): test["samples_ts"] for test in tests}


@contextmanager
def llama_server(folder: Path, model: Path, *flags: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        folder / "llama-server",
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-c",
        4096,
        "-np",
        1,
        *flags,
    ]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            deadline = time.monotonic() + SERVER_START_S
            while not is_healthy(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("llama-server did not start")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def served_speed(url: str, **request: object) -> float:
    return served_timings(url, **request)["predicted_per_second"]


def served_timings(url: str, **request: object) -> dict[str, float]:
    body = json.dumps({"ignore_eos": True, "cache_prompt": False, **request}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url, body, {"Content-Type": "application/json"})
    ) as reply:
        return dict(json.load(reply)["timings"])
