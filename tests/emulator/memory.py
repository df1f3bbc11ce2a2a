"""Bounds-checked memory: allocations in the global address space, and each block's LDS."""

import bisect
import mmap

import numpy as np

from .errors import Fault

POISON_BYTE = 0xFF  # a NaN in every float type
# Device addresses mean nothing to the host, and lie so far apart that no 32-bit offset reaches a neighbour.
FIRST_DEVICE_ADDRESS = 1 << 52
DEVICE_SPACING = 1 << 36


class Region:
    """Poisoned bytes that can be read and written as items of any size, at any offset."""

    def __init__(self, size):
        self.size = size
        self.bytes = np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8)[:size]
        self.bytes.fill(POISON_BYTE)
        self._items = {}

    def items(self, size):
        if size not in self._items:
            self._items[size] = np.ndarray(self.size - size + 1, f"V{size}", self.bytes, strides=1)
        return self._items[size]


class Allocation(Region):
    def __init__(self, size, address=None):
        """Without an address it is pinned host memory, which the device sees where the host does."""
        super().__init__(size)
        self.pinned, self.card = address is None, None
        self.address = self.bytes.ctypes.data if self.pinned else address


class GlobalMemory:
    def __init__(self):
        self.allocations = {}
        self.user = None  # the card whose work is running, which can reach only its own allocations
        self._starts = []
        self._next_address = FIRST_DEVICE_ADDRESS

    def allocate(self, size, pinned=False, card=None):
        self._next_address += DEVICE_SPACING
        allocation = Allocation(size, None if pinned else self._next_address)
        self.allocations[allocation.address], allocation.card = allocation, card
        bisect.insort(self._starts, allocation.address)
        return allocation

    def place(self, data):
        allocation = self.allocate(len(data))
        allocation.bytes[:] = np.frombuffer(data, np.uint8)
        return allocation

    def free(self, address):
        self._starts.remove(address)
        del self.allocations[address]

    @staticmethod
    def on_device(address):
        return address >= FIRST_DEVICE_ADDRESS

    def below(self, address):
        """The last allocation that starts at or before `address`, if any."""
        place = bisect.bisect_right(self._starts, address)
        return self.allocations[self._starts[place - 1]] if place else None

    def holder(self, address, size, verb="access"):
        allocation = self.below(address)
        if allocation and address + size <= allocation.address + allocation.size:
            if allocation.card and self.user and allocation.card is not self.user:
                raise Fault(f"{verb} of {size} bytes at {address:#x}, in another card's memory")
            return allocation
        where = "in no allocation"
        if allocation and (offset := address - allocation.address) < allocation.size + DEVICE_SPACING // 16:
            where = f"at offset {offset} of an allocation of {allocation.size}"
        raise Fault(f"out-of-bounds {verb} of {size} bytes at {address:#x}, {where}")

    def _parts(self, addresses, size, verb):
        """Each allocation that is touched: its items, the addresses that lie in it, and their offsets."""
        # For a short array these are several times as quick as min and max.
        low, high = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())
        allocation = self.holder(low, size, verb)
        if high + size <= allocation.address + allocation.size:
            return [(allocation.items(size), slice(None), (addresses - allocation.address).view(np.int64))]
        inside = addresses <= allocation.address + allocation.size - size
        return [
            (items, places[part], offsets)
            for places in (np.flatnonzero(inside), np.flatnonzero(~inside))
            for items, part, offsets in self._parts(addresses[places], size, verb)
        ]

    def load(self, waves, addresses, size):
        parts = self._parts(addresses, size, "read")
        if len(parts) == 1:
            items, _, offsets = parts[0]
            return items[offsets]
        values = np.empty(len(addresses), f"V{size}")
        for items, part, offsets in parts:
            values[part] = items[offsets]
        return values

    def store(self, waves, addresses, values):
        for items, part, offsets in self._parts(addresses, values.itemsize, "write"):
            items[offsets] = values[part]


class WindowedMemory:
    """Equal windows addressed from 0: one per block for LDS, one per lane for scratch."""

    def __init__(self, name, size, owners):
        """`owners` is the window of each lane, as [waves, 1] or [waves, 32]."""
        self.name, self.size = name, size
        self.starts = owners * size
        self.region = Region((int(owners.max()) + 1) * size)

    def pass_barrier(self):
        """For subclasses that watch accesses."""

    def offsets(self, waves, addresses, size, verb):
        if (last := addresses.item(addresses.argmax())) + size > self.size:
            raise Fault(f"out-of-bounds {verb} of {size} bytes at {last} in {self.size} bytes of {self.name}")
        return waves.of_enabled(self.starts[waves.running]) + addresses

    def load(self, waves, addresses, size):
        offsets = self.offsets(waves, addresses, size, "read")
        return self.region.items(size)[offsets]

    def store(self, waves, addresses, values):
        offsets = self.offsets(waves, addresses, values.itemsize, "write")
        self.region.items(values.itemsize)[offsets] = values
