"""Runs the built-in model on a device or a split, against its reference and against itself."""

import math
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hipfire_cli.backends.abi import DECODE_ROWS, NARROW_ROWS
from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import HipfireError, UsageError
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.hub.cards import MODELS_FOLDER
from hipfire_cli.hub.resolve import resolve_model
from hipfire_cli.measure.scoring import score
from hipfire_cli.reporter import SILENT
from hipfire_cli.runtime.feed import Span
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.settings import Settings
from hipfire_cli.system.child import Channel, Child, ChildEnded
from hipfire_cli.system.files import scratch_folder

MODEL = "flash-next:tiny"
REFERENCE = MODELS_FOLDER / "flash-next-tiny.golden.npz"
CONTEXT = 1024
# The mean of sum(p * |difference in log p|): over all positions, and over the first EARLY.
LIMITS = {"trunk": (0.040, 0.030), "mtp": (0.055, 0.025)}
EARLY = 128
PROMPT = "Write close: Close the file."
REFERENCE_TOKENS_PER_REPLY_TOKEN = 16
_LAST_LINES = 3  # of what a process that died had printed


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def checks(device: str, tokens: int) -> Iterator[Check]:
    """Runs each check. Of the user's settings only HIPFIRE_GRAPHS applies: limits are for the defaults."""
    notes: list[str] = []
    settings = Settings(graphs=Settings.from_environment().graphs)
    with np.load(REFERENCE) as stored:
        reference = dict(stored)
    ids = reference["ids"][:tokens].tolist()
    # The built-in model fits any one device, so a list of them is given equal shares.
    layers, count = (
        trunk_layers(Keys(resolve_model(MODEL, settings.data_directory, SILENT).model)),
        device.count(",") + 1,
    )
    if count > layers:
        raise UsageError(f"the built-in model has {layers} layers, so it can test no more devices than that")
    split = [(layers + index) // count for index in range(count)]
    with Engine(
        MODEL, device=device, split=split, context=CONTEXT, spec="mtp", settings=settings, note=notes.append
    ) as engine:
        yield Check("load", True, " ".join(notes) or engine.device)
        for name, part, rows in (
            ("prefill", "trunk", None),
            ("decode", "trunk", NARROW_ROWS),
            ("MTP head", "mtp", None),
        ):
            with scratch_folder() as folder:
                score(engine, ids, rows=rows, head=part == "mtp", logits=Path(folder, "logits.npy"))
                logits = np.load(Path(folder, "logits.npy"))
            yield accuracy(
                name, logits, reference[f"{part}_ids"], reference[f"{part}_logprobs"], LIMITS[part]
            )
        yield row_exactness(engine.loaded.runner, ids)
        yield _speculation(engine, max(len(ids) // REFERENCE_TOKENS_PER_REPLY_TOKEN, 3))


def accuracy(
    name: str, logits: np.ndarray, top_ids: np.ndarray, top_logprobs: np.ndarray, limits: tuple[float, float]
) -> Check:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    logprobs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    found, expected = np.take_along_axis(logprobs, top_ids[: len(logits)], 1), top_logprobs[: len(logits)]
    errors = (np.exp(expected) * np.abs(found - expected)).sum(1)
    early = min(EARLY, len(errors))
    spans = {len(errors): limits[0], early: round(limits[1] * _allowance(early), 3)}
    measured = [(errors[:count].mean(), count, limit) for count, limit in spans.items()]
    detail = ", ".join(f"{error:.4f} over {count} tokens (limit {limit})" for error, count, limit in measured)
    return Check(name, all(error <= limit for error, _, limit in measured), f"error {detail}")


def _allowance(count: int) -> float:
    """The factor on a limit for so few positions. At least half of a limit is room for chance."""
    return (1 + math.sqrt(EARLY / count)) / 2


def row_exactness(runner: Runner, ids: list[int]) -> Check:
    """Checks that a card's matrix unit keeps one row's sums apart from the rows beside it."""
    prompt, rows = ids[:-DECODE_ROWS], ids[-DECODE_ROWS:]
    sequence = runner.new_sequence(len(ids))
    for start in range(0, len(prompt), runner.chunk_rows):
        runner.prefill(Span(sequence, prompt[start : start + runner.chunk_rows]))
    together = {
        count: runner.logits(Span(sequence, rows[:count])).tobytes() for count in range(2, DECODE_ROWS + 1)
    }
    alone = b""
    for token in rows:
        alone += runner.logits(Span(sequence, [token])).tobytes()
        sequence.commit(1)
    if differing := [str(count) for count, logits in together.items() if not alone.startswith(logits)]:
        return Check("rows", False, f"passes of {', '.join(differing)} rows differ from passes of one")
    return Check("rows", True, f"passes of 2 to {DECODE_ROWS} rows equal passes of one, byte for byte")


def _speculation(engine: Engine, tokens: int) -> Check:
    plain, drafted = (
        engine.generate(PROMPT, options).result()
        for options in (
            Options(think=False, temperature=0, max_tokens=tokens, spec="off"),
            Options(think=False, temperature=0, max_tokens=tokens, spec="mtp", fixed_depth=True),
        )
    )
    same, counts = plain.token_ids == drafted.token_ids, drafted.speculation
    verdict = "equal" if same else "differ from"
    kept = f"{counts.accepted} of {counts.drafted} drafts kept"
    return Check(
        "speculation", same, f"{len(drafted.token_ids)} greedy ids {verdict} plain decoding's; {kept}"
    )


def serve(parent: Channel, device: str, tokens: int) -> None:
    """The process that `check_device` starts. It sends each check, and then None."""
    try:
        for check in checks(device, tokens):
            parent.send(check)
    except HipfireError as error:
        parent.send(Check("run", False, str(error)))
    parent.send(None)


def check_device(device: str, tokens: int, timeout_s: float) -> list[Check]:
    """Runs the checks in a process of their own, since a GPU fault can abort or hang it.

    Returns those that finished, and then a failed one named `run` if the rest did not.
    """
    found = []
    with (
        tempfile.TemporaryFile() as log,
        closing(Child(f"{__name__}:serve", device, tokens, log=log)) as child,
    ):
        deadline = time.monotonic() + timeout_s
        (timer := threading.Timer(timeout_s, child.kill)).start()
        try:
            while check := child.receive():
                found.append(check)
        except ChildEnded as end:
            log.seek(0)
            said = log.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
            found.append(
                Check(
                    "run",
                    False,
                    f"no result after {timeout_s:g} s"
                    if time.monotonic() >= deadline
                    else "; ".join([str(end), *said]),
                )
            )
        finally:
            timer.cancel()
    return found
