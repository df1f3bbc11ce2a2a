"""Puts each layer's routed experts on the device or in host memory."""

from collections import Counter
from dataclasses import replace

import numpy as np

from hipfire_cli.backends.base import Backend
from hipfire_cli.backends.memory import Buffer, HostMatrix, Matrix, Transfer


class Placement:
    """The first `device_layers` layers that load keep their experts on the device; None is all of them."""

    def __init__(self, backend: Backend, device_layers: int | None = None, landing_bytes: int = 0) -> None:
        self._backend = backend
        self._device_layers = device_layers
        self._landing: Buffer | None = backend.allocate((landing_bytes,), np.uint8) if landing_bytes else None
        self._bytes: Counter[str] = Counter()

    @property
    def layer_bytes(self) -> tuple[int, ...]:
        return tuple(self._bytes.values())

    def upload(self, layer: str, matrix: HostMatrix) -> Matrix:
        start = self._bytes[layer]
        self._bytes[layer] += matrix.tiled_bytes
        if self._landing is None or len(self._bytes) <= (self._device_layers or 0):
            return self._backend.upload_matrix(matrix)
        placed = self._backend.pin_matrix(matrix)
        return replace(placed, transfer=Transfer(placed.data, self._landing[start : self._bytes[layer]]))
