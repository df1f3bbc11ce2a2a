"""The optimisation loop. Its schedule follows whichever runs out first: the epochs, or the time."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import Reporter
from hipfire_cli.training.modules import Batch, Drafter
from hipfire_cli.training.team import Team

_WARM_UP, _DECAY = 0.03, 0.5  # shares of the schedule, at its start and its end
_SAVE_EVERY_S, _SAVE_EVERY_SHARE = 300.0, 0.1
_PROGRESS_STEPS = 1000


def learning_rate(width: int, progress: float) -> float:
    """Wider layers need smaller steps. The peak is 6e-4 at a width of 4096."""
    return 6e-4 * math.sqrt(4096 / width) * min(progress / _WARM_UP + 0.1, 1, (1 - progress) / _DECAY)


class Trainer:
    def __init__(self, module: Drafter, team: Team) -> None:
        self.module, self._team = module, team
        self.progress, self.steps = 0.0, 0
        self._optimizer = torch.optim.AdamW(
            module.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True
        )

    def state(self) -> dict[str, Any]:
        return {
            "module": self.module.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "progress": self.progress,
            "steps": self.steps,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["module"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.progress, self.steps = state["progress"], state["steps"]

    def run(
        self,
        batches: Iterator[Batch],
        tokens: int,
        deadline: float,
        save: Callable[[], None],
        reporter: Reporter,
    ) -> None:
        """Until all processes together have seen that many `tokens`, or the deadline."""
        team, device = self._team, self.module.output.device
        forward = (
            DistributedDataParallel(self.module, broadcast_buffers=False) if team.size > 1 else self.module
        )
        began = saved_at = time.monotonic()
        start = saved = self.progress
        seen, recent = 0.0, []
        while self.progress < 1:
            batch = next(batches)
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate(self.module.shape.width, self.progress)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
                verdict = forward(batch)
            verdict.loss.backward()
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            recent.append(torch.stack(verdict).detach())
            self.steps += 1

            # Every process must stop at the same step, so all go by the leader's clock.
            now = time.monotonic()
            clock = (
                [(now - began) / max(deadline - began, 1e-9), now - saved_at] if team.rank == 0 else [0, 0]
            )
            new, spent, unsaved_s = team.sum(torch.tensor([int(batch.lengths.sum()), *clock])).tolist()
            seen += new
            self.progress = min(start + max(seen / tokens, (1 - start) * spent), 1.0)
            reporter.progress("Training", int(self.progress * _PROGRESS_STEPS), _PROGRESS_STEPS)
            if self.progress >= min(saved + _SAVE_EVERY_SHARE, 1) or unsaved_s > _SAVE_EVERY_S:
                loss, right = torch.stack(recent).nanmean(0).tolist()
                if not all(parameter.isfinite().all() for parameter in self.module.parameters()):
                    raise ModelError(
                        "Training diverged: a weight is not finite. The last checkpoint is kept."
                    )
                save()
                reporter.note(
                    f"{self.progress:4.0%}  step {self.steps}  loss {loss:.3f}  first drafts {right:.0%}"
                )
                saved, saved_at, recent = self.progress, time.monotonic(), []
