"""One run of `hipfire train`: replies, states, training, the drafter's files, and its measurement."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.engine import Engine
from hipfire_cli.errors import UsageError
from hipfire_cli.hub.cards import parse_name
from hipfire_cli.loading.model import Model
from hipfire_cli.loading.neighbours import ALONE, Neighbours
from hipfire_cli.reporter import SILENT, Reporter, format_size
from hipfire_cli.settings import LoadConfig
from hipfire_cli.system.machine import usable_cores
from hipfire_cli.training.evaluation import Evaluation, evaluate
from hipfire_cli.training.folder import Folder
from hipfire_cli.training.modules import MODULES, Drafter
from hipfire_cli.training.recipe import CONTEXT, LARGEST_VOCABULARY, Recipe, Shape
from hipfire_cli.training.replies import Example, Prompt, choose_held_out, stored_examples, write_replies
from hipfire_cli.training.states import States
from hipfire_cli.training.team import Team
from hipfire_cli.training.trainer import Trainer
from hipfire_cli.weights.convert import FORMAT_VERSION_KEY
from hipfire_cli.weights.file_watch import content_digest
from hipfire_cli.weights.requantize import float_rows
from hipfire_cli.weights.tensor import Tensor

# The share of --minutes by which each part ends.
_REPLIES_END, _STATES_END, _TRAINING_END, _MEASURING_END = 0.4, 0.55, 0.88, 0.98
_BATCH_TOKENS = {"cpu": 768, "cuda": 4096}
_ROWS_AT_ONCE = 4096
_VOCABULARY_STEP = 1024


@dataclass(frozen=True)
class Report:
    """What a job made. `tokens` counts those of the replies that were trained on."""

    model: str
    device: str
    kind: str
    path: str
    replies: int
    tokens: int
    steps: int
    held_out: Evaluation


class TrainingJob:
    """One run of `train`, `started` by the monotonic clock. Of several processes, the first reports."""

    def __init__(
        self,
        recipe: Recipe,
        config: LoadConfig,
        reporter: Reporter,
        started: float,
        neighbours: Neighbours = ALONE,
    ) -> None:
        self._recipe, self._started, self._folder = recipe, started, Folder(recipe.output)
        self._team = team = Team.from_environment()
        self._reporter = reporter if team.rank == 0 else SILENT
        self._threads = config.threads or max(usable_cores() // team.local_size, 1)
        own = replace(
            config, device=team.own_device(config.device), threads=self._threads, mtp_k=None, mtp_ngram=False
        )
        self._open: Callable[..., Engine] = partial(
            Engine,
            settings=own,
            context=config.context or CONTEXT,
            note=self._reporter.note,
            neighbours=neighbours,
        )

    def _deadline(self, share: float) -> float:
        return self._started + 60 * share * self._recipe.minutes if self._recipe.minutes else math.inf

    def run(self, prompts: list[Prompt]) -> Report | None:
        with self._folder.claimed(self._team.rank):
            held_out, replies, tokens, steps = self._train(prompts)
            if self._team.rank:
                return None
            with self._open(draft=self._recipe.output.absolute(), spec="auto") as engine:
                measured = evaluate(engine, held_out, self._deadline(_MEASURING_END), self._reporter)
            self._folder.finished.touch()
        kind, path = self._recipe.kind, str(self._recipe.output)
        return Report(engine.model, engine.device, kind, path, replies, tokens, steps, measured)

    def _train(self, prompts: list[Prompt]) -> tuple[list[Prompt], int, int, int]:
        recipe, team, folder = self._recipe, self._team, self._folder
        with ExitStack() as stack:
            engine = stack.enter_context(self._open(spec="off", parallel=DECODE_ROWS))
            loaded, network = engine.loaded, engine.loaded.runner.network
            shape = Shape.of(recipe, network.embedding.width, len(network.layers), network.embedding.rows)
            digests = set(folder.begin(content_digest(loaded.source.model), shape, choose_held_out(prompts)))
            held_out = list(
                {prompt.digest: prompt for prompt in prompts if prompt.digest in digests}.values()
            )
            if not held_out:
                raise UsageError(
                    f"The prompts lack all that {recipe.output} holds out. Add to them; do not replace them."
                )
            device = self._torch_device(loaded)
            stack.enter_context(team.joined(device))
            saved, finished = team.leader_s(
                (None, False) if team.rank else (folder.load_checkpoint(), folder.finished.exists())
            )

            own = [prompt for prompt in prompts if prompt.digest not in digests][team.rank :: team.size]
            examples = self._examples(engine, own, shape, add=finished or not saved)
            states = States(
                engine, shape, None if recipe.states == "online" else folder.work / f"states-{team.rank}"
            )
            examples = self._with_states(states, examples)
            counts, replies, read = self._count(examples, shape)
            tokens = self._draft_vocabulary(counts, saved["tokens"] if saved else None)
            trainer, target = (
                Trainer(_new_module(loaded, shape, tokens).to(device), team),
                _repository(loaded),
            )
            if recipe.states == "offline":
                states.release_model()
                engine.close()
                del engine, loaded, network
            if saved:
                trainer.restore(saved | {"progress": 0.0} if finished else saved)
                self._reporter.note(f"Going on from step {trainer.steps}.")
            else:
                trainer.module.fit_scales(team.leader_s(states.of(examples[0])).to(device))

            def save() -> None:
                if team.rank == 0:
                    folder.save_checkpoint(trainer.state() | {"tokens": tokens})

            deadline = self._deadline(_TRAINING_END)
            torch.manual_seed(seed := trainer.steps * team.size + team.rank)
            batches = states.batches(examples, _BATCH_TOKENS[device.type], device, seed)
            trainer.run(batches, recipe.epochs * read, deadline, save, self._reporter)
            if team.rank == 0:
                folder.export(trainer.module, tokens, target)
            states.delete()
        return held_out, replies, int(counts.sum()), trainer.steps

    def _torch_device(self, loaded: Model) -> torch.device:
        """The device to train on. PyTorch calls AMD cards `cuda` too."""
        torch.set_num_threads(self._threads)
        if loaded.runner.backend.kind != "cpu" and torch.cuda.is_available():
            kind, index = loaded.runner.backend.id.split(":")
            device = torch.device("cuda", int(index) if (kind == "hip") == bool(torch.version.hip) else 0)
            torch.cuda.set_device(device)
            return device
        if loaded.runner.backend.kind != "cpu":
            self._reporter.note("This build of PyTorch cannot use the card, so the training runs on the CPU.")
        return torch.device("cpu")

    def _examples(self, engine: Engine, prompts: list[Prompt], shape: Shape, *, add: bool) -> list[Example]:
        """The replies to train on. None is added in the middle of a round's training."""
        found = stored_examples(self._folder.work, prompts)
        if add or not found:
            missing = [prompt for prompt in prompts if prompt.key not in found]
            path, deadline = (
                self._folder.work / f"replies-{self._team.rank}.jsonl",
                self._deadline(_REPLIES_END),
            )
            found |= {
                each.key: each for each in write_replies(engine, missing, path, deadline, self._reporter)
            }
        return [example for example in found.values() if 1 < len(example.ids) <= engine.context]

    def _with_states(self, states: States, examples: list[Example]) -> list[Example]:
        """The examples whose states can be had, which offline are those that were made in time."""
        mode, size = (
            self._recipe.states,
            self._team.local_size * states.token_bytes * sum(len(each.ids) for each in examples),
        )
        if lack := states.lack_of_room(examples, self._team.local_size):
            if mode == "offline":
                raise UsageError(f"{lack} Leave out --states offline. The replies are kept.")
            self._reporter.note(f"{lack} They are made for each batch instead.")
            states.delete()
        elif mode == "online":
            self._reporter.note(
                f"States are made for each batch. Kept, they would take {format_size(size)} of disk."
            )
        else:
            self._reporter.note(
                f"States take {format_size(size)} of disk until training ends. --states online takes none."
            )
        for done, example in enumerate(examples if mode == "offline" else ()):
            if done and time.monotonic() > self._deadline(_STATES_END):
                self._reporter.note(f"There was time for the states of {done} of {len(examples)} replies.")
                return examples[:done]
            states.of(example)
            self._reporter.progress("Making states", done + 1, len(examples))
        return examples

    def _count(self, examples: list[Example], shape: Shape) -> tuple[torch.Tensor, int, int]:
        """Counts, over all processes, each token in the replies, the replies, and their whole length."""
        own = torch.tensor([not examples, len(examples), sum(len(each.ids) for each in examples)])
        idle, replies, read = self._team.sum(own).tolist()
        if idle:
            raise UsageError(
                "There is no reply to train on. Give more prompts or --minutes, a lower -n, or a larger -c."
            )
        written = np.concatenate([each.ids[each.prompt_tokens :] for each in examples])
        counts = self._team.sum(torch.from_numpy(np.bincount(written, minlength=shape.target_vocabulary)))
        self._reporter.note(f"Training on {replies} replies of {int(counts.sum())} tokens.")
        return counts, replies, read

    def _draft_vocabulary(self, counts: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
        """The likeliest tokens, by id. By default there is room for as many again as the replies have."""
        roomy = math.ceil(2 * max(int(counts.count_nonzero()), 1) / _VOCABULARY_STEP) * _VOCABULARY_STEP
        size = min(self._recipe.vocabulary or min(roomy, LARGEST_VOCABULARY), len(counts))
        if earlier is None:
            return counts.argsort(descending=True, stable=True)[:size].sort().values
        if self._recipe.vocabulary and size != len(earlier):
            raise UsageError(
                f"The training in {self._recipe.output} was begun with --vocabulary {len(earlier)}."
            )
        return earlier


def _new_module(loaded: Model, shape: Shape, tokens: torch.Tensor) -> Drafter:
    tensors = loaded.source.model.tensors
    embedding = tensors.get("token_embd.weight") or tensors["token_embd"]
    output = tensors.get("output.weight") or tensors.get("output") or embedding
    torch.manual_seed(0)
    module = MODULES[shape.kind](
        shape, _rows(embedding, torch.arange(shape.target_vocabulary)), _rows(output, tokens).float()
    )
    module.logit_cap = loaded.runner.network.logit_cap
    return module


def _rows(tensor: Tensor, indices: torch.Tensor) -> torch.Tensor:
    parts = (float_rows(tensor, part.numpy()) for part in torch.split(indices, _ROWS_AT_ONCE))
    return torch.cat([torch.from_numpy(part).bfloat16() for part in parts])


def _repository(loaded: Model) -> str | None:
    """Where other engines find the model, if hipfire converted it from there."""
    named = parse_name(loaded.source.name, loaded.config.data_directory)
    return named.source.repository if named and FORMAT_VERSION_KEY in loaded.source.model.metadata else None
