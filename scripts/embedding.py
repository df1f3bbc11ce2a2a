"""The suite of side_by_side.py that embeds a file's lines, from the texts to their vectors."""

import json
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from figures import RUNS, record
from peer import server_of

from hipfire_cli.engine import Engine
from hipfire_cli.system.machine import usable_cores

CASE = "Embedding, texts a second"
LLAMA_SETTINGS = [
    (slots, rows, on) for slots, rows in ((32, 512), (64, 2048), (256, 8192)) for on in ("on", "off")
]
BATCH_SIZES = 16, 32, 64, 128


def speeds(label: str, embed: Callable[[list[str]], object], texts: list[str]) -> list[float]:
    embed(texts[:256])
    found = []
    for _ in range(RUNS):
        began = time.perf_counter()
        embed(texts)
        found.append(len(texts) / (time.perf_counter() - began))
    print(f"{label} gave {np.median(found):.4g}", file=sys.stderr)
    return found


def served(url: str, texts: list[str]) -> bytes:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    request = urllib.request.Request(f"{url}/v1/embeddings", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return bytes(reply.read())


def both_embedding(folder: Path, model: Path, device: str, lines: Path, checkpoint: str | None) -> None:
    """Both servers get all the texts in one request. sentence-transformers runs the `checkpoint`."""
    texts, tries = lines.read_text("utf-8").splitlines(), []
    with server_of(sys.executable, "-m", "hipfire_cli", "serve", "-m", model, "--device", device) as url:
        record(CASE, "hipfire", *speeds("hipfire", partial(served, url), texts))
    for slots, rows, flash in LLAMA_SETTINGS:
        flags = "-np", slots, "-b", rows, "-ub", rows, "-c", 512 * slots, "-fa", flash, "-t", usable_cores()
        with server_of(folder / "llama-server", "-m", model, "--embeddings", "--cache-ram", 0, *flags) as url:
            tries.append(speeds(f"llama.cpp with {flags}", partial(served, url), texts))
    record(CASE, "llama.cpp", *max(tries, key=np.median))
    if checkpoint:
        peer = import_module("sentence_transformers").SentenceTransformer(checkpoint)
        tries = [
            speeds(f"Batches of {size}", partial(peer.encode, batch_size=size), texts) for size in BATCH_SIZES
        ]
        record(f"{CASE}, by the library", "sentence-transformers", *max(tries, key=np.median))
        with Engine(model, device=device) as engine:
            record(f"{CASE}, by the library", "hipfire", *speeds("Engine", engine.embed, texts))
            cosines = (engine.embed(texts) * peer.encode(texts, normalize_embeddings=True)).sum(1)
        record("Least cosine with sentence-transformers", "hipfire", cosines.min())
