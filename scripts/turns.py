"""Check a server whose two models do not fit together, and time what routing a request costs.

    python scripts/turns.py [MODEL] [--seconds 300]

Two cards give the model a context that takes most of the RAM's plan. Eight clients alternate between them on
the CPU, and a model's process is killed twice. It fails on a reply that is neither whole nor an error that
names the cause, on a client that starves, on growing memory, or on a process that outlives the server.
"""

import argparse
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from peer import output_of

from hipfire_cli.engine import Engine, Options
from hipfire_cli.resident.registry import running
from hipfire_cli.settings import Settings
from hipfire_cli.system.machine import private_memory

HIPFIRE = sys.executable, "-m", "hipfire_cli"
CLIENTS, MOST_GROWTH_MB, ROUNDS = 8, 8, 40
PROMPT = "Write close: Close the file."
FIELDS: dict[str, Any] = {
    "think": False,
    "temperature": 0,
    "ignore_eos": True,
    "max_tokens": 64,
    "spec": "off",
}


@contextmanager
def server(*flags: str) -> Iterator[tuple[psutil.Process, str]]:
    command = *HIPFIRE, "serve", "--device", "cpu", "--port", "0", "--json", "-q", *flags
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout
            yield psutil.Process(child.pid), json.loads(child.stdout.readline())["url"].split("/")[2]
        finally:
            child.kill()


def stream(address: str, model: str) -> Iterator[str]:
    """A reply's pieces. An error is raised as a RuntimeError with its code."""
    connection = http.client.HTTPConnection(address)
    body = {"model": model, "messages": [{"role": "user", "content": PROMPT}], "stream": True} | FIELDS
    connection.request("POST", "/v1/chat/completions", json.dumps(body | {"cache_prompt": False}))
    with connection.getresponse() as response:
        for line in response:
            if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                if error := (event := json.loads(data)).get("error"):
                    raise RuntimeError(error["code"])
                yield from filter(None, [event["choices"][0]["delta"].get("content")])
    connection.close()


def take_turns(seconds: float) -> bool:
    with server("-m", "a", "-m", "b") as (process, address), ThreadPoolExecutor(CLIENTS) as pool:
        expected, end = "".join(stream(address, "a")), time.monotonic() + seconds
        outcomes, waits, memory, most = Counter[str](), list[float](), list[float](), 0

        def alternate(turn: int) -> None:
            while (began := time.monotonic()) < end:
                try:
                    outcomes[
                        "whole" if "".join(stream(address, "ab"[turn % 2])) == expected else "wrong"
                    ] += 1
                except RuntimeError as error:
                    outcomes[str(error)] += 1
                waits.append(time.monotonic() - began)
                turn += 1

        clients, kills = pool.map(alternate, range(CLIENTS)), [end - seconds / 3, end - 2 * seconds / 3]
        while time.monotonic() < end:
            loaded = [each for each in running(Settings.from_environment()).values() if each.device]
            memory.append(private_memory(process.pid) / 1e6)
            most = max(most, len(loaded))
            if kills and time.monotonic() > kills[-1] and loaded and loaded[0].callers:
                psutil.Process(loaded[0].pid).kill()
                kills.pop()
            time.sleep(0.2)
        list(clients)
        children = process.children(recursive=True)
    left = [each for each in psutil.wait_procs(children, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]
    early, late = memory[len(memory) // 5], memory[-1]
    print(f"Replies: {dict(outcomes)}. The longest took {max(waits):.1f} s. At most {most} loaded at once.")
    print(f"The router held {early:.1f} MB, then {late:.1f}. {len(left)} processes outlived it.")
    is_clear = outcomes.keys() <= {"whole", "device_error"} and max(waits) < seconds / 5
    return is_clear and most == 1 and late - early < MOST_GROWTH_MB and not (left or kills)


def timed(pieces: Iterator[object]) -> tuple[float, float]:
    """The milliseconds to the first piece, and from that to the last."""
    began = time.perf_counter()
    times = [time.perf_counter() for _ in pieces]
    return 1000 * (times[0] - began), 1000 * (times[-1] - times[0])


def routing(model: str) -> None:
    """Against an `Engine` in this process, so HTTP, JSON and this client's own work count as routing."""
    threads = max(psutil.cpu_count() or 1, 2) - 1
    with (
        server("-m", model, "-m", "a", "--threads", str(threads)) as (_, address),
        Engine(model, device="cpu", threads=threads) as engine,
    ):
        rounds = [
            (*timed(iter(engine.generate(PROMPT, Options(**FIELDS)))), *timed(stream(address, model)))
            for _ in range(1 + ROUNDS)
        ][1:]
    first = statistics.median(each[2] - each[0] for each in rounds)
    rest = statistics.median(each[3] / each[1] - 1 for each in rounds)
    print(f"The server adds {first:.1f} ms to the first token, and {rest:.1%} to the rest of a stream.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="smollm2:135m")
    parser.add_argument("--seconds", type=float, default=300)
    given = parser.parse_args()
    shown = output_of(*HIPFIRE, "show", given.model, "--device", "cpu", "--json")
    plan, file = shown["memory"], shown["files"][0]
    context = int(0.6 * plan["available"] * plan["context"] / plan["caches"])
    with tempfile.TemporaryDirectory() as home:
        os.environ["HIPFIRE_HOME"] = home
        (cards := Path(home, "cards")).mkdir()
        for name, tokens in ("a", context), ("b", context), ("plain", plan["context"]):
            (cards / f"{name}.toml").write_text(f"context = {tokens}\n[source]\nfile = {json.dumps(file)}")
        routing("plain")
        sys.exit(not take_turns(given.seconds))


if __name__ == "__main__":
    main()
