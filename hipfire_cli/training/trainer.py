"""The optimisation loop. Its schedule follows whichever runs out first: the epochs, or the time."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from hipfire_cli.errors import ModelError
from hipfire_cli.reporter import Reporter
from hipfire_cli.training.modules import Batch, Drafter
from hipfire_cli.training.team import Team

_WARM_UP, _DECAY = 0.03, 0.5  # shares of the schedule, at its start and its end
_SAVE_EVERY_S, _SAVE_EVERY_SHARE = 300.0, 0.1
_PROGRESS_STEPS = 1000
_MOMENTUM = 0.95
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
_ADAM_RMS = 0.2  # of a typical AdamW update, so that one learning rate serves both


class Muon(torch.optim.Optimizer):
    """The Muon optimiser (Jordan et al.): a step is the momentum, with its singular values brought near 1.

    PyTorch's own needs bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
            matrix.sub_(update, alpha=group["lr"] * _ADAM_RMS * math.sqrt(max(matrix.shape)))


def _orthogonalised(x: Tensor) -> Tensor:
    """The nearest orthogonal matrix, roughly, by Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.T).T
    x, (a, b, c) = x / torch.linalg.norm(x).clamp(min=1e-7), _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def learning_rate(width: int, progress: float) -> float:
    """The rate at this point. Wider layers need smaller steps: the peak is 6e-4 at a width of 4096."""
    return 6e-4 * math.sqrt(4096 / width) * min(progress / _WARM_UP + 0.1, 1, (1 - progress) / _DECAY)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cpu":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Trainer:
    def __init__(self, module: Drafter, team: Team) -> None:
        self.module, self._team = module, team
        self.progress, self.steps = 0.0, 0
        self._mixed = _has_bfloat16(module.output.device)
        inner = [each for part in (module.fc, module.layers) for each in part.parameters() if each.ndim == 2]
        others = [each for each in module.parameters() if not any(each is matrix for matrix in inner)]
        self._optimizers = (
            Muon(inner, torch.bfloat16 if self._mixed else torch.float32),
            torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0),
        )

    def state(self) -> dict[str, Any]:
        return {
            "module": self.module.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "progress": self.progress,
            "steps": self.steps,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["module"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.progress, self.steps = state["progress"], state["steps"]

    def run(
        self,
        batches: Iterator[Batch],
        tokens: int,
        deadline: float,
        save: Callable[[], None],
        reporter: Reporter,
    ) -> None:
        """Trains until all processes together have seen that many `tokens`, or until the deadline."""
        team, device = self._team, self.module.output.device
        began = saved_at = time.monotonic()
        start = saved = self.progress
        seen, recent = 0.0, []
        # cuDNN compiles for each new length of a batch, which takes many times as long as the step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        while self.progress < 1:
            batch = next(batches)
            with torch.autocast(device.type, torch.bfloat16, enabled=self._mixed):
                verdict = self.module(batch)
            (verdict.loss / team.size).backward()
            for parameter in self.module.parameters():
                team.sum(cast(torch.Tensor, parameter.grad))
            torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate(self.module.shape.width, self.progress)
                optimizer.step()
                optimizer.zero_grad()
            recent.append(torch.stack(verdict).detach())
            self.steps += 1

            # Every process must stop at the same step, so all go by the leader's clock.
            now = time.monotonic()
            clock = (
                [(now - began) / max(deadline - began, 1e-9), now - saved_at]
                if team.rank == 0
                else [0.0, 0.0]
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
