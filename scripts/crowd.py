"""Check that one client's oversized requests do not hurt eight others, in a server with a cap on memory.

    python scripts/crowd.py [MODEL] [--device cpu]

Eight clients chat without pause while a ninth sends each input, at a size that does harm unchecked and at ten
times that. Each line gives its status, the longest that a chat then took beyond the longest in a calm crowd,
and the server's peak memory so far. It fails on a wrong answer, a wait of over a second, a 500 or a crash.
"""

import argparse
import http.client
import json
import re
import resource
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import hostile
import psutil

CHAT = "/v1/chat/completions"
MOST_WAIT_S, MOST_BYTES, CLIENTS = 1.0, 3 << 30, 8
PATIENCE_S = 12  # Then the ninth client leaves, with a status of 0.

Json = dict[str, Any]


def chat(text: str, **more: object) -> Json:
    return {
        "messages": [{"role": "user", "content": text}],
        "think": False,
        "temperature": 0,
        "max_tokens": 4,
    } | more


def inputs(scale: int) -> Iterator[tuple[str, str, Json]]:
    yield "chained $refs", CHAT, chat("Hi", json_schema=hostile.chained_references(3000 * scale))
    yield "nested objects", CHAT, chat("Hi", json_schema=hostile.nested_objects(1000 * scale))
    yield "chained rules", CHAT, chat("Hi", grammar=hostile.chained_rules(12000 * scale))
    for count in 500, 8000:
        yield f"{count} properties", CHAT, chat("Hi", json_schema=hostile.optional_properties(count * scale))
    yield "a long text", "/tokenize", {"content": "a " * 3_950_000 * scale}
    yield "its pieces", "/tokenize", {"content": "a " * 3_950_000 * scale, "with_pieces": True}
    yield "a full body", CHAT, chat("a " * 1_650_000 * scale)
    yield "many values", CHAT, chat("Hi", metadata={"a": [[]] * 50_000 * scale})
    scored = {"prompt": [5] * 8000 * scale, "echo": True, "logprobs": 64, "n": 8, "max_tokens": 0}
    yield "a scored prompt", "/v1/completions", scored
    yield "128 choices", CHAT, chat("Hi", n=128, max_tokens=100 * scale, ignore_eos=True)
    yield (
        "an unread stream",
        CHAT,
        chat("Hi", stream=True, top_logprobs=20, max_tokens=4000 * scale, ignore_eos=True),
    )


class Crowd:
    def __init__(self, address: str) -> None:
        self._address, self._done = address, threading.Event()
        self._asked = [chat(f"Write close_{index}: Close the file.") for index in range(CLIENTS)]
        self._lone = list(map(self._answer, self._asked))

    def _answer(self, asked: Json) -> object:
        status, data = self.post(CHAT, json.dumps(asked).encode())
        return status, json.loads(data).get("choices")

    def post(
        self, path: str, data: bytes, *, read: bool = True, wait_s: float | None = None
    ) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(self._address, timeout=wait_s)
        try:
            if not read:
                connection.connect()
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.request("POST", path, data)
            response = connection.getresponse()
            if not read and response.status == 200:
                time.sleep(2 * PATIENCE_S)
                return response.status, b""
            return response.status, response.read()
        finally:
            connection.close()

    def _keep_asking(self, index: int) -> float:
        longest = 0.0
        while not (longest and self._done.is_set()):
            began = time.perf_counter()
            if (answer := self._answer(self._asked[index])) != self._lone[index]:
                raise SystemExit(f"A chat got {answer}, and alone {self._lone[index]}.")
            longest = max(longest, time.perf_counter() - began)
        return longest

    def beside(self, path: str, body: Json | None) -> tuple[int, float]:
        """The ninth client's status, and the longest time that a chat took meanwhile."""
        data = json.dumps(body).encode()
        self._done.clear()
        with ThreadPoolExecutor(CLIENTS) as pool:
            longest = pool.map(self._keep_asking, range(CLIENTS))
            try:
                time.sleep(0.2 if body else 3)
                status = (
                    self.post(path, data, read=not body.get("stream"), wait_s=PATIENCE_S)[0] if body else 0
                )
            except TimeoutError:
                status = 0
            finally:
                self._done.set()
            return status, max(longest)


def peak_mib(pid: int) -> int:
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="flash-next:tiny")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    command = [sys.executable, "-m", "hipfire_cli", "serve", "-m", given.model, "--device", given.device]
    command += ["--port", "0", "-c", "8192", "--json", "-q"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            crowd = Crowd(json.loads(server.stdout.readline())["url"].split("/")[2])
            pids = server.pid, psutil.Process(server.pid).children()[0].pid
            for pid in (
                pids if given.device == "cpu" else ()
            ):  # A GPU's driver reserves far more than it uses.
                resource.prlimit(pid, resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
            calm, sound = crowd.beside("", None)[1], True
            print(f"In a calm crowd a chat takes at most {calm:.2f} s.")
            for scale in 1, 10:
                for name, path, body in inputs(scale):
                    status, longest = crowd.beside(path, body)
                    wait, peak = max(longest - calm, 0), sum(map(peak_mib, pids))
                    print(f"{name:>18} x {scale:<2}  {status}  {wait:5.2f} s  {peak} MiB", flush=True)
                    sound &= status < 500 and wait <= MOST_WAIT_S
        finally:
            server.terminate()
    sys.exit(not sound)


if __name__ == "__main__":
    main()
