"""The processes that train together: one, or those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from hipfire_cli.errors import UsageError

_PATIENCE = timedelta(days=7)  # Each writes its own replies first, and waits for the slowest.


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the `local_size` on this machine
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Team":
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(*(int(os.environ[name]) for name in names))

    def own_device(self, device: str) -> str:
        """This process's value for `--device`. Each process of a machine has a card of its own."""
        if self.local_size == 1 or device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
            return device
        if ":" in device or "," in device:
            raise UsageError(
                f"Under torchrun each process takes its own card, so --device cannot be {device}."
            )
        kind = ("hip" if torch.version.hip else "cuda") if device == "auto" else device
        return f"{kind}:{self.local_rank}"

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        distributed.init_process_group(
            "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=_PATIENCE
        )
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def sum(self, values: Tensor) -> Tensor:
        """Adds up the values of all processes, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def leader_s(self, value: Any) -> Any:
        """What process 0 passed. Machines need not share a disk."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, device=torch.device("cpu"))
        return values[0]
