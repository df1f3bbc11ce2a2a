"""Loads, stores and atomics: global, LDS, scratch and scalar."""

from functools import partial

import numpy as np

from .errors import Fault, Unsupported
from .operands import reader, registers, vector_writer, writer

WORDS = {f"b{32 * count}": count for count in (1, 2, 3, 4)}
SCALAR_WORDS = {**WORDS, "b256": 8, "b512": 16}
NARROW = {"u8": np.uint8, "i8": np.int8, "u16": np.uint16, "i16": np.int16}
ATOMICS = {
    "add_u32": ("u32", np.add),
    "sub_u32": ("u32", np.subtract),
    "min_u32": ("u32", np.minimum),
    "max_u32": ("u32", np.maximum),
    "min_i32": ("i32", np.minimum),
    "max_i32": ("i32", np.maximum),
    "and_b32": ("u32", np.bitwise_and),
    "or_b32": ("u32", np.bitwise_or),
    "xor_b32": ("u32", np.bitwise_xor),
}
CACHE_HINTS = ("glc", "slc", "dlc", "th", "scope")


def offset_of(instruction):
    for hint in CACHE_HINTS:
        instruction.flag(hint)
    return instruction.number("offset")


def summed(terms, offset, dtype):
    readers = [reader(text, kind) for text, kind in terms if text != "off"]
    start = np.full(() if readers else (1, 1), offset).astype(dtype)

    def read_address(waves):
        total = start
        for read in readers:
            total = total + read(waves)
        return total

    return read_address


def addressing(space, instruction, operands):
    """The memory's name in Waves, and a reader of each lane's address. `operands` leaves out the data."""
    offset = offset_of(instruction)
    if space == "ds":
        (vector,) = operands
        return "lds", summed([(vector, "u32")], offset, np.uint32)
    vector, scalar = operands
    if space == "scratch":
        return "scratch", summed([(vector, "u32"), (scalar, "u32")], offset, np.uint32)
    return "memory", summed(
        [(scalar, "u64"), (vector, "u64" if scalar == "off" else "u32")], offset, np.uint64
    )


def by_lane(waves, values):
    """Undoes Waves.of_enabled."""
    if waves.enabled is None:
        return values.reshape(waves.shape)
    spread = np.zeros(waves.shape, values.dtype)
    spread[waves.enabled] = values
    return spread


def loading(memory, read_address, size, deliver):
    def step(waves):
        if len(addresses := waves.of_enabled(read_address(waves))):
            deliver(waves, by_lane(waves, getattr(waves, memory).load(waves, addresses, size)))

    return step


def storing(memory, read_address, read_items):
    def step(waves):
        if len(addresses := waves.of_enabled(read_address(waves))):
            getattr(waves, memory).store(waves, addresses, waves.of_enabled(read_items(waves)))

    return step


def into_words(first, count):
    writers = [vector_writer(first + i) for i in range(count)]

    def deliver(waves, items):
        words = items.view(np.uint32)
        for i, write in enumerate(writers):
            write(waves, words[:, i::count])

    return deliver


def from_words(text, count):
    first, item = registers(text, "v", count), np.dtype(f"V{4 * count}")

    def read(waves):
        items = np.empty(waves.shape, item)
        words = items.view(np.uint32)
        for i in range(count):
            words[:, i::count] = waves.vector(first + i)
        return items

    return read


def load_words(space, count, instruction):
    target, *address = instruction.operands
    deliver = into_words(registers(target, "v", count), count)
    return loading(*addressing(space, instruction, address), 4 * count, deliver)


def load_narrow(space, dtype, half, instruction):
    """Extends to the whole register, or to one half of it, leaving the other."""
    target, *address = instruction.operands
    write = writer(target, "u32") if half is None else writer(target, "u16", half)
    memory, read_address = addressing(space, instruction, address)
    return loading(
        memory, read_address, dtype().itemsize, lambda waves, items: write(waves, items.view(dtype))
    )


def store_words(space, count, instruction):
    vector, source, *scalar = instruction.operands
    return storing(*addressing(space, instruction, [vector, *scalar]), from_words(source, count))


def store_narrow(space, size, half, instruction):
    vector, source, *scalar = instruction.operands
    read = reader(source, "u16", half)
    memory, read_address = addressing(space, instruction, [vector, *scalar])
    return storing(memory, read_address, lambda waves: read(waves).astype(f"u{size}").view(f"V{size}"))


def two_addresses(instruction, address, step_bytes):
    offsets = [instruction.number(name) * step_bytes for name in ("offset0", "offset1")]
    return [summed([(address, "u32")], offset, np.uint32) for offset in offsets]


def load_twice(count, stride, instruction):
    target, address = instruction.expect(2)
    first, readers = (
        registers(target, "v", 2 * count),
        two_addresses(instruction, address, 4 * count * stride),
    )

    deliveries = into_words(first, count), into_words(first + count, count)

    def step(waves):
        # The target may hold the address, so both are read first.
        for i, addresses in enumerate([waves.of_enabled(read(waves)) for read in readers]):
            if len(addresses):
                items = by_lane(waves, waves.lds.load(waves, addresses, 4 * count))
                deliveries[i](waves, items)

    return step


def store_twice(count, stride, instruction):
    address, *sources = instruction.expect(3)
    pairs = zip(two_addresses(instruction, address, 4 * count * stride), sources, strict=True)
    first, second = (storing("lds", read, from_words(source, count)) for read, source in pairs)

    def step(waves):
        first(waves)
        second(waves)

    return step


def atomic_addresses(waves, read_address):
    addresses = waves.of_enabled(read_address(waves))
    if (addresses % 4).any():
        raise Fault("misaligned atomic")
    return addresses


def lds_atomic(kind, combine, returns, instruction):
    *target, address, source = instruction.expect(2 + returns)
    _, read_address = addressing("ds", instruction, [address])
    read, write = reader(source, kind), writer(target[0] if returns else "null", kind)

    def step(waves):
        if not len(addresses := atomic_addresses(waves, read_address)):
            return
        values = waves.of_enabled(read(waves))
        words, places = (
            waves.lds.region.bytes.view(values.dtype),
            waves.lds.offsets(waves, addresses, 4, "atomic") // 4,
        )
        if not returns:
            combine.at(words, places, values)
            return
        before = np.empty_like(values)
        for lane, place in enumerate(places):
            before[lane], words[place] = words[place], combine(words[place], values[lane])
        write(waves, by_lane(waves, before))

    return step


def global_add(instruction):
    """The form that returns the value before has one more operand."""
    *target, vector, source, scalar = instruction.operands
    _, read_address = addressing("global", instruction, [vector, scalar])
    read, write = reader(source, "u32"), writer(target[0] if target else "null", "u32")

    def step(waves):
        if not len(addresses := atomic_addresses(waves, read_address)):
            return
        values = waves.of_enabled(read(waves))
        before = np.empty_like(values)
        for lane in np.arange(len(values))[:, None]:
            before[lane] = waves.memory.load(waves, addresses[lane], 4).view(np.uint32)
            waves.memory.store(waves, addresses[lane], (before[lane] + values[lane]).view("V4"))
        write(waves, by_lane(waves, before))

    return step


def load_scalar(dtype, count, instruction):
    """Ignores EXEC. A card drops the low bits of the base and of each offset before it adds them."""
    target, base, offset = instruction.expect(3)
    if offset.startswith("-"):
        raise Unsupported("a negative offset in a scalar load")
    read_base, read_offset, fixed = reader(base, "u64"), reader(offset, "u32"), offset_of(instruction)
    read_address = summed([(base, "u64"), (offset, "u32")], fixed, np.uint64)
    first, size = registers(target, "s", count), dtype().itemsize

    def step(waves):
        if fixed % size or np.count_nonzero((read_base(waves) | read_offset(waves)) % size):
            raise Fault("misaligned scalar read")
        addresses = read_address(waves).ravel()
        words = waves.memory.load(waves, addresses, size * count).view(dtype).astype(np.uint32)
        waves.write_back()
        waves.sgprs[first : first + count, waves.running, 0] = words.reshape(-1, count).T

    return step


DECODERS = {"global_atomic_add_u32": global_add}
for space in ("global", "scratch", "ds"):
    for name, count in WORDS.items():
        DECODERS[f"{space}_load_{name}"] = partial(load_words, space, count)
        DECODERS[f"{space}_store_{name}"] = partial(store_words, space, count)
    for name, dtype in NARROW.items():
        DECODERS[f"{space}_load_{name}"] = partial(load_narrow, space, dtype, None)
        for half, d16 in enumerate(("d16", "d16_hi")):
            form = f"{name}_{d16}" if space == "ds" else f"{d16}_{name.replace('u16', 'b16')}"
            DECODERS[f"{space}_load_{form}"] = partial(load_narrow, space, dtype, half)
    for name, size in (("b8", 1), ("b16", 2)):
        upper = f"{name}_d16_hi" if space == "ds" else f"d16_hi_{name}"
        DECODERS[f"{space}_store_{name}"] = partial(store_narrow, space, size, 0)
        DECODERS[f"{space}_store_{upper}"] = partial(store_narrow, space, size, 1)

for form, stride in (("2addr", 1), ("2addr_stride64", 64)):
    for name in ("b32", "b64"):
        DECODERS[f"ds_load_{form}_{name}"] = partial(load_twice, WORDS[name], stride)
        DECODERS[f"ds_store_{form}_{name}"] = partial(store_twice, WORDS[name], stride)

for name, row in ATOMICS.items():
    DECODERS[f"ds_{name}"] = partial(lds_atomic, *row, False)
    DECODERS[f"ds_{name.replace('_', '_rtn_')}"] = partial(lds_atomic, *row, True)

DECODERS |= {f"s_load_{name}": partial(load_scalar, np.uint32, count) for name, count in SCALAR_WORDS.items()}
DECODERS |= {f"s_load_{name}": partial(load_scalar, dtype, 1) for name, dtype in NARROW.items()}
