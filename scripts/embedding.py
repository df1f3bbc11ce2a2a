"""The suite of side_by_side.py that embeds a file's lines, from the texts to their vectors."""

import itertools
import json
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from figures import RUNS, record
from peer import server_of

from hipfire_cli.engine import Engine
from hipfire_cli.system.machine import usable_cores

CASE = "Embedding, texts a second"
LLAMA_SETTINGS = list(
    itertools.product([(8, 256), (8, 512), (32, 512), (64, 2048), (256, 8192)], ("on", "off"))
)
BATCH_SIZES = 8, 16, 32, 64, 128
TRIAL_S = 2  # that a peer's setting is tried for, about

Embed = Callable[[list[str]], object]


def speed(embed: Embed, texts: list[str]) -> float:
    began = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - began)


def speeds(embed: Embed, texts: list[str]) -> list[float]:
    embed(texts[:64])
    return [speed(embed, texts) for _ in range(RUNS)]


def trial(label: str, embed: Embed, sample: list[str]) -> float:
    embed(sample[:16])
    print(f"{label} gave {(found := speed(embed, sample)):.4g}", file=sys.stderr)
    return found


def served(url: str, texts: list[str]) -> bytes:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    request = urllib.request.Request(f"{url}/v1/embeddings", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return bytes(reply.read())


def both_embedding(folder: Path, model: Path, device: str, lines: Path, checkpoint: str | None) -> None:
    """Both servers get all the texts in one request. sentence-transformers runs the `checkpoint`."""
    texts, tries = lines.read_text("utf-8").splitlines(), {}
    with server_of(sys.executable, "-m", "hipfire_cli", "serve", "-m", model, "--device", device) as url:
        record(CASE, "hipfire", *(ours := speeds(partial(served, url), texts)))
    sample = texts[:: max(int(len(texts) / (TRIAL_S * ours[0])), 1)]
    llama = partial(server_of, folder / "llama-server", "-m", model, "--embeddings", "--cache-ram", 0)
    for (slots, rows), flash in LLAMA_SETTINGS:
        flags = "-np", slots, "-b", rows, "-ub", rows, "-c", 512 * slots, "-fa", flash, "-t", usable_cores()
        with llama(*flags) as url:
            tries[flags] = trial(f"llama.cpp with {flags}", partial(served, url), sample)
    with llama(*max(tries, key=lambda flags: tries[flags])) as url:
        record(CASE, "llama.cpp", *speeds(partial(served, url), texts))
    if checkpoint:
        peer = import_module("sentence_transformers").SentenceTransformer(checkpoint)
        # It sorts its texts by length, which saves more padding among many, so it is tried on all.
        size = max(
            BATCH_SIZES,
            key=lambda size: trial(f"Batches of {size}", partial(peer.encode, batch_size=size), texts),
        )
        record(
            f"{CASE}, by the library",
            "sentence-transformers",
            *speeds(partial(peer.encode, batch_size=size), texts),
        )
        with Engine(model, device=device) as engine:
            record(f"{CASE}, by the library", "hipfire", *speeds(engine.embed, texts))
            cosines = (engine.embed(texts) * peer.encode(texts, normalize_embeddings=True)).sum(1)
        record("Least cosine with sentence-transformers", "hipfire", cosines.min())
