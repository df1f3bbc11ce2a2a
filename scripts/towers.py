"""The suite of side_by_side.py that times a vision tower, from a frame's pixels to its rows on the host."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from figures import RUNS, record
from PIL import Image

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.families.towers import read_tower
from hipfire_cli.families.towers.qwen import QwenTower
from hipfire_cli.runtime.picture_encoder import PictureEncoder
from hipfire_cli.system.machine import usable_cores
from hipfire_cli.weights.gguf_file import open_gguf

QWEN_SIDES, OTHER_SIZE = (1024, 2048), (400, 1600)
_BATCH = re.compile(r"n_chunks = (\d+).*?encoding done in (\d+) ms", re.DOTALL)


def llama_times(folder: Path, model: Path, tower: Path, images: list[Path], *flags: object) -> list[float]:
    """Each frame's milliseconds, by its own log."""
    command = [folder / "llama-mtmd-cli", "-m", model, "--mmproj", tower, "-p", "Hi", "-n", 1, "--jinja"]
    command += ["--image", ",".join(map(str, images)), "-c", 8192 * len(images), "-t", usable_cores(), *flags]
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not (batches := _BATCH.findall(done.stdout + done.stderr)):
        sys.exit(f"llama-mtmd-cli failed:\n{done.stderr[-2000:]}")
    print("llama.cpp", *flags, "gave", *(ms for _, ms in batches), file=sys.stderr)
    return [int(ms) / int(frames) for frames, ms in batches for _ in range(int(frames))]


def both_with_pictures(folder: Path, model: Path, file: Path, device: str) -> None:
    """The first frame warms each engine up. The peer is timed with flash attention and without."""
    tower, random = read_tower(open_gguf(file), open_gguf(model)), np.random.default_rng(0)
    whole = isinstance(tower, QwenTower)
    for size in [(side, side) for side in QWEN_SIDES] if whole else [OTHER_SIZE]:
        images = [
            Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
            for _ in range(1 + 2 * RUNS * whole)
        ]
        frames = [np.asarray(frame) for image in images for frame in tower.frames(image)]
        with closing(open_backend(device)) as backend:
            encoder, times = PictureEncoder(tower, lambda: backend, device), []
            for frame in frames:
                began = time.perf_counter()
                list(encoder.rows_of(frame))
                times.append(1000 * (time.perf_counter() - began))
        tokens = frames[0][..., 0].size // (tower.merge * tower.side) ** 2
        record(case := f"A frame of {tokens} tokens, ms", "hipfire", *times[1:])
        record(f"A frame of {tokens} tokens, MB of scratch", "hipfire", tower.scratch_bytes(tokens) / 1e6)
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, f"{at}.bmp") for at in range(len(images))]
            for image, path in zip(images, paths, strict=True):
                image.save(path)
            tries = [llama_times(folder, model, file, paths, "-fa", on)[1:] for on in ("on", "off")]
        record(case, "llama.cpp", *min(tries, key=np.median))
