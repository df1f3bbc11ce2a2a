"""The HIP functions behind stand_in.cpp, a method each. Arguments are integers, as C passed them."""

import ctypes
import itertools
import json
import math
import struct
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rocm.bindings.hip import hipError_t

from .code_object import MAGIC, CodeObject
from .errors import EmulationError
from .listing import linked, table_names
from .memory import GlobalMemory
from .program import Program
from .scheduler import launch
from .stand_in import KERNELS, Machine
from .streams import Event, ExecutableGraph, Graph, HipError, Stream

# hipDeviceProp_t: name, totalGlobalMem, warpSize, multiProcessorCount, integrated, gcnArchName.
PROPERTIES = struct.Struct("<256s32xQ12xi76xi4xi760x256s56x")
# Whether the target, and whether the source, is device memory, for each hipMemcpyKind but the default.
COPY_KINDS = {0: (False, False), 1: (True, False), 2: (False, True), 3: (True, True)}
MAX_LDS_BYTES = 64 << 10
MAX_GRID_YZ = 1 << 16


def put(address, kind, value):
    kind.from_address(address).value = value


def require(condition, error="hipErrorInvalidValue"):
    if not condition:
        raise HipError(error)


@dataclass
class Module:
    code: CodeObject
    listing: str
    tables: list[int]
    functions: list[int]


def listing_of(code):
    for path in (KERNELS / code.target).glob("*.hsaco"):
        if path.stat().st_size == len(code.data) and path.read_bytes() == code.data:
            return path.with_suffix(".s").read_text()
    raise EmulationError(f"no listing in {KERNELS / code.target} belongs to this code object")


class Runtime:
    def __init__(self, machine):
        self.machine = machine
        self.card = machine.cards[0] if machine.cards else None
        self.memory = GlobalMemory()
        self.objects = {0: Stream()}
        self.handles = itertools.count(0x1000, 0x10)
        self.faulted = False
        self.last_error = 0

    def call(self, name, arguments):
        """A fault is told on stderr, and fails every later call, as a lost device does."""
        self.record(call=name)
        try:
            require(name not in self.machine.failures, self.machine.failures.get(name))
            require(self.card or name.endswith("GetVersion"), "hipErrorNoDevice")
            require(not self.faulted, "hipErrorLaunchFailure")
            return getattr(self, name)(*arguments) or 0
        except HipError as error:
            self.last_error = hipError_t[error.args[0]].value
        except EmulationError as error:
            print(f"emulator: {error}", file=sys.stderr)
            self.faulted, self.last_error = True, hipError_t.hipErrorLaunchFailure.value
        return self.last_error

    def record(self, **fields):
        if self.machine.log:
            with Path(self.machine.log).open("a") as log:
                print(json.dumps(fields), file=log)

    def create(self, output, made):
        self.objects[handle := next(self.handles)] = made
        put(output, ctypes.c_void_p, handle)
        return handle

    def find(self, handle, kind):
        require(isinstance(self.objects.get(handle), kind), "hipErrorInvalidHandle")
        return self.objects[handle]

    def destroy(self, handle, kind):
        self.find(handle, kind)
        del self.objects[handle]

    # Devices.

    def hipInit(self, flags):
        require(flags == 0)

    def hipRuntimeGetVersion(self, output):
        put(output, ctypes.c_int, self.machine.version)

    hipDriverGetVersion = hipRuntimeGetVersion

    def hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def hipGetDeviceCount(self, output):
        put(output, ctypes.c_int, len(self.machine.cards))

    def hipGetDevicePropertiesR0600(self, output, index):
        require(index < len(self.machine.cards), "hipErrorInvalidDevice")
        card = self.machine.cards[index]
        fields = card.name.encode(), card.memory, 32, card.processors, card.integrated, card.target.encode()
        ctypes.memmove(output, PROPERTIES.pack(*fields), PROPERTIES.size)

    def hipSetDevice(self, index):
        require(index < len(self.machine.cards), "hipErrorInvalidDevice")
        self.card = self.machine.cards[index]

    def hipDeviceSynchronize(self):
        for stream in [made for made in self.objects.values() if isinstance(made, Stream)]:
            stream.drain()

    # Memory.

    def free_bytes(self):
        return self.card.memory - sum(
            held.size
            for held in self.memory.allocations.values()
            if held.card is self.card and not held.pinned
        )

    def hipMemGetInfo(self, free, total):
        put(free, ctypes.c_size_t, self.free_bytes())
        put(total, ctypes.c_size_t, self.card.memory)

    def hipMalloc(self, output, size):
        require(size <= self.free_bytes(), "hipErrorOutOfMemory")
        put(output, ctypes.c_void_p, size and self.memory.allocate(size, card=self.card).address)

    def hipHostMalloc(self, output, size, flags):
        self.record(pinned=size)
        put(output, ctypes.c_void_p, size and self.memory.allocate(size, True, self.card).address)

    def hipHostGetDevicePointer(self, output, host, flags):
        require(flags == 0 and self.is_pinned(host))
        put(output, ctypes.c_void_p, host)

    def hipFree(self, address, pinned=False):
        if address:
            require(address in self.memory.allocations and self.is_pinned(address) == pinned)
            self.hipDeviceSynchronize()
            self.memory.free(address)

    def hipHostFree(self, address):
        self.hipFree(address, pinned=True)

    def is_pinned(self, address):
        held = self.memory.below(address)
        return bool(held and held.pinned and address < held.address + held.size)

    def is_pageable(self, address):
        return not self.memory.on_device(address) and not self.is_pinned(address)

    def host_address(self, address, size):
        if self.is_pageable(address):
            return address
        held = self.memory.holder(address, size, "copy")
        return held.bytes.ctypes.data + address - held.address

    def hipMemcpyAsync(self, target, source, size, kind, stream):
        """With pageable memory at either end, the copy is done before the call returns."""
        ends = tuple(map(self.memory.on_device, (target, source)))
        require(COPY_KINDS.get(kind, ends) == ends, "hipErrorInvalidMemcpyDirection")
        pageable = self.is_pageable(target) or self.is_pageable(source)
        self.record(copied=size, to_device=ends[0], pageable=pageable)
        queue = self.find(stream, Stream)
        queue.submit(
            lambda: ctypes.memmove(self.host_address(target, size), self.host_address(source, size), size)
        )
        if pageable:
            queue.drain()

    def hipMemsetAsync(self, target, value, size, stream):
        require(not self.is_pageable(target))
        self.find(stream, Stream).submit(
            lambda: ctypes.memset(self.host_address(target, size), value & 255, size)
        )

    # Streams and events.

    def hipStreamCreateWithFlags(self, output, flags):
        self.create(output, Stream(self.memory, self.card))

    def hipStreamSynchronize(self, stream):
        self.find(stream, Stream).drain()

    def hipStreamQuery(self, stream):
        require(self.find(stream, Stream).captured is None, "hipErrorStreamCaptureUnsupported")
        return hipError_t.hipErrorNotReady.value

    def hipStreamDestroy(self, stream):
        self.hipStreamSynchronize(stream)
        self.destroy(stream, Stream)

    def hipEventCreate(self, output):
        self.create(output, Event())

    def hipEventRecord(self, event, stream):
        self.find(event, Event).record(self.find(stream, Stream))

    def hipEventSynchronize(self, event):
        self.find(event, Event).waiter()()

    def hipStreamWaitEvent(self, stream, event, flags):
        require(flags == 0)
        require(self.find(stream, Stream).captured is None, "hipErrorStreamCaptureUnsupported")
        self.find(stream, Stream).submit(self.find(event, Event).waiter())

    def hipEventElapsedTime(self, output, start, stop):
        start, stop = self.find(start, Event), self.find(stop, Event)
        require(start.stream and stop.stream, "hipErrorInvalidHandle")
        require(not start.outstanding and not stop.outstanding, "hipErrorNotReady")
        put(output, ctypes.c_float, 1000 * (stop.time - start.time))

    def hipEventDestroy(self, event):
        self.destroy(event, Event)

    # Kernels.

    def hipModuleLoadData(self, output, image):
        require(ctypes.string_at(image, len(MAGIC)) == MAGIC, "hipErrorInvalidImage")
        code = CodeObject.at(image)
        require(code.target == self.card.target.partition(":")[0], "hipErrorNoBinaryForGpu")
        listing = listing_of(code)
        # Each table is an allocation of its own, so that a read past its end is caught.
        tables = {
            name: self.memory.place(code.image[code.symbols[name]]).address for name in table_names(listing)
        }
        self.create(output, Module(code, linked(listing, tables), [*tables.values()], []))

    def hipModuleGetFunction(self, output, module, name):
        module, name = self.find(module, Module), ctypes.string_at(name).decode()
        require(name in module.code.kernels, "hipErrorNotFound")
        program = Program(module.code.kernels[name], module.code.target, module.listing)
        module.functions.append(self.create(output, program))

    def hipModuleUnload(self, module):
        for function in self.find(module, Module).functions:
            self.destroy(function, Program)
        for table in self.find(module, Module).tables:
            self.memory.free(table)
        self.destroy(module, Module)

    def hipModuleLaunchKernel(self, function, *rest):
        grid, block, (lds, stream, parameters, extra) = rest[:3], rest[3:6], rest[6:]
        program = self.find(function, Program)
        kernel, card = program.kernel, self.find(stream, Stream).card
        require(card is None or card is self.card, "hipErrorInvalidHandle")
        require(min(grid + block) > 0 and max(grid[1:]) < MAX_GRID_YZ, "hipErrorInvalidConfiguration")
        require(math.prod(block) <= kernel.metadata[".max_flat_workgroup_size"], "hipErrorLaunchFailure")
        require(kernel.lds_bytes + lds <= MAX_LDS_BYTES)
        require(parameters and not extra, "hipErrorNotSupported")
        # As in the real runtime, the code object says how many bytes to take.
        (argument,) = kernel.metadata[".args"]
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, argument[".size"])

        def work():
            options = self.machine.schedule, self.machine.finds_races, lds
            self.record(
                kernel=kernel.name,
                instructions=launch(program, grid, block, arguments, self.memory, *options),
            )

        self.find(stream, Stream).submit(work)

    # Graphs.

    def hipStreamBeginCapture(self, stream, mode):
        require(stream, "hipErrorStreamCaptureUnsupported")
        require(self.find(stream, Stream).captured is None, "hipErrorIllegalState")
        self.objects[stream].captured = Graph()

    def hipStreamEndCapture(self, stream, output):
        require(self.find(stream, Stream).captured is not None, "hipErrorIllegalState")
        self.create(output, self.objects[stream].captured)
        self.objects[stream].captured = None

    def hipGraphInstantiateWithFlags(self, output, graph, flags):
        self.create(output, ExecutableGraph(self.find(graph, Graph)))

    def hipGraphLaunch(self, executable, stream):
        nodes = self.find(executable, ExecutableGraph)
        for work in nodes[: len(nodes) // 2] if self.machine.broken_graphs else nodes:
            self.find(stream, Stream).submit(work)

    def hipGraphDestroy(self, graph):
        self.destroy(graph, Graph)

    def hipGraphExecDestroy(self, executable):
        self.destroy(executable, ExecutableGraph)


@cache
def runtime():
    return Runtime(Machine.from_environment())


@cache
def _spelt(error):
    return ctypes.create_string_buffer(hipError_t(error).name.encode())


def call(name, *arguments):
    if name == "error_name":  # which answers even when all else fails
        return put(arguments[0], ctypes.c_void_p, ctypes.addressof(_spelt(arguments[1]))) or 0
    return runtime().call(name, arguments)
