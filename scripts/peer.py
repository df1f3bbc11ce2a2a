"""Drives llama.cpp's llama-bench, and either engine's server, for side_by_side.py."""

import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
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


def llama_best(folder: Path, model: Path, *flags: object) -> list[float]:
    """Tokens a second by the fastest of the settings that `flags` list. Later ones may run out of memory."""
    words = [str(word) for word in (folder / "llama-bench", "-m", model, "-o", "jsonl", *flags)]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not (tests := [json.loads(line) for line in done.stdout.splitlines()]):
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    for test in tests:
        print(f"llama.cpp with -ub {test['n_ubatch']} gave {test['avg_ts']:.4g}", file=sys.stderr)
    return list(max(tests, key=lambda test: test["avg_ts"])["samples_ts"])


def llama_server(folder: Path, model: Path, *flags: object) -> AbstractContextManager[str]:
    return server_of(folder / "llama-server", "-m", model, "-c", 4096, "-np", 1, *flags)


@contextmanager
def server_of(*command: object) -> Iterator[str]:
    """Runs either engine's server on loopback, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command += ("--host", "127.0.0.1", "--port", port)
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            deadline = time.monotonic() + SERVER_START_S
            while not is_healthy(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start")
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


def clients_speed(server: str, clients: int, tokens: int, seed: int, **more: object) -> float:
    """Tokens a second over all clients, each of which streams a reply to its own prompt of 32 tokens.

    A random model repeats itself when greedy, and equal rows share their experts, so it samples hot.
    """

    def stream(client: int) -> None:
        prompt = random.Random(f"{seed} {client}").sample(range(1000, 2000), 32)
        sampler = {"temperature": 2, "top_k": 20, "top_p": 1, "min_p": 0}
        request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "cache_prompt": False}
        body = json.dumps(
            request | sampler | more | {"stream": True, "stream_options": {"include_usage": True}}
        )
        with urllib.request.urlopen(
            urllib.request.Request(
                f"{server}/v1/completions", body.encode(), {"Content-Type": "application/json"}
            )
        ) as reply:
            last = reply.read().split(b"data: ")[-2]
        if json.loads(last).get("usage", {}).get("completion_tokens") != tokens:
            sys.exit(f"A reply did not have {tokens} tokens: {last!r}")

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(stream, range(clients)))
    return clients * tokens / (time.perf_counter() - began)
