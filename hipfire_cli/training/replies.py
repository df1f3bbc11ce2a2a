"""The training data: the user's prompts, and the model's own replies to them, which are kept for resuming."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.engine import Engine, Options
from hipfire_cli.engine.batch import read_requests
from hipfire_cli.engine.generation import result_of
from hipfire_cli.engine.job import Job
from hipfire_cli.errors import ContextError, UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.request.chat_request import Content
from hipfire_cli.system.files import PRIVATE, writing
from hipfire_cli.text.infill import Infill
from hipfire_cli.text.messages import has_pictures

_HELD_OUT_SHARE, _MOST_HELD_OUT = 20, 64


@dataclass(frozen=True)
class Prompt:
    line: int
    content: Content
    options: Options
    digest: str  # of the content
    key: str  # of the reply: it covers the options, and tells a repeated line from the first


@dataclass(frozen=True)
class Example:
    key: str
    ids: NDArray[np.int32]
    prompt_tokens: int


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def read_prompts(
    lines: Iterable[str | UsageError], defaults: Options, note: Callable[[str], None]
) -> list[Prompt]:
    """Reads all the prompts, so that a bad line is an error now, and not an hour into the job."""
    prompts, seen = [], Counter[str]()
    for line, content, options in read_requests(lines, defaults, note):
        if isinstance(content, Infill):
            raise UsageError(f"Line {line} of the prompts has a suffix, which training does not take.")
        if options.images or any(
            has_pictures(each["content"]) for each in content if isinstance(each, Mapping)
        ):
            raise UsageError(
                f"Line {line} of the prompts has a picture, and drafters are trained on text alone."
            )
        # Options that are not set stay out, so that a later version's new ones change no key.
        request = _digest(
            content,
            {name: value for name, value in asdict(options).items() if value != getattr(Options, name)},
        )
        seen[request] += 1
        prompts.append(Prompt(line, content, options, _digest(content), _digest(request, seen[request])))
    if len({prompt.digest for prompt in prompts}) < 2:
        raise UsageError("Training needs at least two different prompts, since some are held out.")
    return prompts


def choose_held_out(prompts: list[Prompt]) -> list[str]:
    """Picks the prompts to hold out by their digests, so that the lines' order does not matter."""
    digests = sorted({prompt.digest for prompt in prompts})
    return digests[: min(max(len(digests) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)]


def stored_examples(folder: Path, prompts: list[Prompt]) -> dict[str, Example]:
    """The replies that any process has stored. A line that a kill cut short is answered again."""
    wanted, found = {prompt.key for prompt in prompts}, {}
    for path in sorted(folder.glob("replies-*.jsonl")):
        with path.open("rb") as file:
            for line in file:
                with suppress(KeyError, OverflowError, TypeError, ValueError):
                    if (entry := json.loads(line))["key"] in wanted:
                        ids = np.array(entry["ids"], np.int32)
                        found[entry["key"]] = Example(entry["key"], ids, int(entry["prompt_tokens"]))
    return found


def write_replies(
    engine: Engine, prompts: list[Prompt], path: Path, deadline: float, reporter: Reporter
) -> Iterator[Example]:
    """Yields the replies that end before the deadline, and appends each to `path`."""
    waiting, too_long, done = prompts[::-1], 0, 0
    running: dict[Job, str] = {}
    path.touch(PRIVATE)
    with writing(path), path.open("a") as file:
        file.write("\n" * (file.tell() > 0))
        while (waiting or running) and time.monotonic() < deadline:
            if waiting and len(running) < engine.loaded.pool.size:
                prompt = waiting.pop()
                try:
                    request = engine.request(prompt.content, prompt.options)
                except ContextError:
                    too_long += 1
                    continue
                except UsageError as error:
                    raise UsageError(f"Line {prompt.line} of the prompts: {error}") from error
                running[job := Job(engine.loaded, request, lazy=True)] = prompt.key
                engine.scheduler.submit(job)
                continue
            engine.scheduler.step()
            for job in [each for each in running if each.done]:
                key, ids, done = running.pop(job), job.prompt, done + 1
                whole = ids + result_of(job.outcome).token_ids
                print(
                    json.dumps({"key": key, "prompt_tokens": len(ids), "ids": whole}), file=file, flush=True
                )
                reporter.progress("Writing replies", done + too_long, len(prompts))
                yield Example(key, np.array(whole, np.int32), len(ids))
    for job in running:
        job.cancel()
    reporter.progress("Writing replies", 1, 1)
    if too_long:
        reporter.note(f"{too_long} prompts do not fit the context of {engine.context}, and are left out.")
