"""The Muon optimiser (Jordan et al.). PyTorch's own needs bfloat16, which most CPUs emulate slowly."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.775, 2.0315)
_ADAM_RMS = 0.2  # of a typical AdamW update, so that one learning rate serves both


class Muon(torch.optim.Optimizer):
    """For matrices: each step is the momentum with its singular values brought near 1."""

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
    """By Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.T).T
    x, (a, b, c) = x / torch.linalg.norm(x).clamp(min=1e-7), _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
