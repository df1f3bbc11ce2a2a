"""The target's hidden states for the examples, made by hipfire's own prefill, and batches of them."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import ml_dtypes
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from xxhash import xxh3_64_digest

from hipfire_cli.engine import Engine
from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import format_size
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Output, Runner
from hipfire_cli.system.files import PRIVATE, replacing
from hipfire_cli.training.modules import Batch
from hipfire_cli.training.recipe import Shape
from hipfire_cli.training.replies import Example

_CHECKSUM_BYTES = 8  # which follow the states in their file
_LENGTH_JITTER = 0.1  # Sequences of like length share a batch, but not the same ones in every epoch.


def prefill_states(runner: Runner, span: Span, layers: Sequence[int]) -> np.ndarray:
    """For each token: these exposed layers' taps, each the mean of its streams, then its hidden state."""
    (*_, hidden, taps), rows = runner.run_prefill(span, Output.HIDDEN), len(span.ids)
    assert hidden is not None
    streams = [runner.backend.download(taps[layer][:rows]) for layer in layers]
    return np.stack(
        [*(each.mean(1) for each in streams), runner.backend.download(hidden[:rows])], 1, dtype=np.float32
    )


class States:
    """The examples' hidden states, in bfloat16 for its range. With a `folder`, they are kept there."""

    def __init__(self, engine: Engine, shape: Shape, folder: Path | None) -> None:
        self._engine: Engine | None = engine
        self._taps, self._folder = shape.taps, folder
        self.token_bytes = 2 * (len(shape.taps) + 1) * shape.width
        engine.loaded.runner.expose(shape.taps)
        if folder:
            folder.mkdir(exist_ok=True)

    def lack_of_room(self, examples: list[Example], sharing: int) -> str | None:
        """Why the disk cannot hold them, with as many from each process that is `sharing` it."""
        if not self._folder:
            return None
        missing = sum(len(example.ids) for example in examples if not self._path(example).exists())
        needed, free = sharing * missing * self.token_bytes, shutil.disk_usage(self._folder).free
        lack = f"The states need {format_size(needed)}, but {self._folder} has {format_size(free)} free."
        return lack if needed > free else None

    def _path(self, example: Example) -> Path:
        assert self._folder
        return self._folder / f"{example.key}.states"

    def of(self, example: Example) -> torch.Tensor:
        """An example's states, as [tokens, taps + 1, width]."""
        if (bits := self._stored(example)) is None:
            bits = self._computed(example).astype(ml_dtypes.bfloat16).view(np.uint8).ravel()
            if self._folder:
                with replacing(self._path(example), PRIVATE) as partial, partial.open("wb") as file:
                    file.writelines((bits.data, xxh3_64_digest(bits.data)))
        return torch.from_numpy(bits).view(torch.bfloat16).view(len(example.ids), len(self._taps) + 1, -1)

    def _stored(self, example: Example) -> np.ndarray | None:
        """The bytes of its states, if they are on disk and undamaged."""
        if not (self._folder and self._path(example).exists()):
            return None
        bits, checksum = np.split(np.fromfile(self._path(example), np.uint8), [-_CHECKSUM_BYTES])
        is_whole = len(bits) == len(example.ids) * self.token_bytes
        return bits if is_whole and xxh3_64_digest(bits.data) == checksum.tobytes() else None

    def _computed(self, example: Example) -> np.ndarray:
        if not self._engine:
            raise ModelError(
                f"{self._path(example)} is damaged. The same command makes it again, and resumes."
            )
        model, sequence, ids = self._engine.loaded, self._engine.scheduler.claim(), example.ids.tolist()
        sequence.rewind(0)
        rows = model.runner.result_rows
        spans = (Span(sequence, ids[start : start + rows]) for start in range(0, len(ids), rows))
        states = np.concatenate([prefill_states(model.runner, span, self._taps) for span in spans])
        model.watch.check()
        return states

    def release_model(self) -> None:
        """Lets the model go once all states are on disk, which leaves the device to the training."""
        self._engine = None

    def delete(self) -> None:
        """Frees the disk. From then on, states are computed each time."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None

    def batches(
        self, examples: list[Example], tokens: int, device: torch.device, seed: int
    ) -> Iterator[Batch]:
        """Yields batches without end. Each has about that many `tokens`, padding included."""
        random = Random(seed)
        while True:
            groups: list[list[Example]] = [[]]
            for example in sorted(
                examples, key=lambda each: len(each.ids) * random.uniform(1, 1 + _LENGTH_JITTER)
            ):
                if groups[-1] and (len(groups[-1]) + 1) * len(example.ids) > tokens:
                    groups.append([])
                groups[-1].append(example)
            random.shuffle(groups)
            for group in groups:
                yield Batch(
                    pad_sequence([torch.from_numpy(each.ids).long() for each in group], True).to(device),
                    pad_sequence([self.of(each).to(device) for each in group], True),
                    torch.tensor([each.prompt_tokens - 1 for each in group], device=device),
                    torch.tensor([len(each.ids) for each in group], device=device),
                )
