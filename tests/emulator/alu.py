"""The table of arithmetic instructions, and the decoder that binds a row of it to operands."""

from collections import namedtuple

import numpy as np

from .errors import Unsupported
from .lanes import with_dpp
from .operands import TYPES, is_constant, reader, writer

Operation = namedtuple("Operation", "outputs inputs function saturates")
OPERATIONS = {}


def define(names, signature, function, saturates=False):
    """`signature` is "outputs = inputs", each a type, in the order of the listing's operands.

    An operand that the listing leaves out is type@register, or type@N for operand N again.
    With `saturates`, the clamp modifier is allowed on integers and `function` must work on wider ones.
    """
    outputs, inputs = (side.split() for side in signature.split("="))
    for name in names.split():
        OPERATIONS[name] = Operation(outputs, inputs, function, saturates)


def bind(instruction, operation):
    """The text and type of each output, and of each input."""
    slots = [slot.partition("@")[::2] for slot in operation.outputs + operation.inputs]
    listed = iter(instruction.expect(sum(not implied for _, implied in slots)))
    texts = {str(place): text for place, text in enumerate(instruction.operands)}
    bound = [(texts.get(implied, implied) or next(listed), kind) for kind, implied in slots]
    return bound[: len(operation.outputs)], bound[len(operation.outputs) :]


def unit_interval(a):
    """A NaN and -0 both give +0."""
    return np.where(a > 0, np.minimum(a, 1), 0)


def clamped(operation):
    function, dtype = operation.function, TYPES.get(operation.outputs[0])
    if dtype is not None and dtype.kind == "f":
        return lambda *values: unit_interval(function(*values))
    if not operation.saturates:
        raise Unsupported("unknown modifier clamp")
    limits = np.iinfo(dtype)
    return lambda *values: function(*(v.astype(np.int64) for v in values)).clip(limits.min, limits.max)


def prepare(instruction):
    """A function that computes the results, the readers of its inputs, and a function that stores them."""
    operation = OPERATIONS[instruction.name]
    outputs, inputs = bind(instruction, operation)
    if instruction.name.startswith("s_") and outputs[0][0] == "null":
        raise Unsupported("a null destination, which cancels a scalar instruction")
    *input_halves, output_half = instruction.numbers("op_sel", len(inputs) + 1)
    readers = [reader(*operand, high) for operand, high in zip(inputs, input_halves, strict=True)]
    writers = [writer(*outputs[0], output_half), *(writer(*operand) for operand in outputs[1:])]
    function = clamped(operation) if instruction.flag("clamp") else operation.function

    def store_each(waves, results):
        for write, values in zip(writers, results, strict=True):
            write(waves, values)

    store = writers[0] if len(writers) == 1 else store_each
    if instruction.modifiers:
        readers[0], store = with_dpp(instruction, readers[0], store, outputs)
    elif len(outputs) == 1 and not all(is_constant(text) for text, _ in inputs):
        for place, (text, kind) in enumerate(inputs):
            if is_constant(text) and kind in TYPES:
                readers[place] = without_axes(readers[place])
    return function, readers, store


def without_axes(read_constant):
    """NumPy takes a short cut for such an operand."""
    value = read_constant(None).reshape(())
    return lambda waves: value


def joined(function, readers, store):
    """Most of the emulator's time passes here, so the usual counts of inputs are spelt out."""
    match readers:
        case [a]:
            return lambda waves: store(waves, function(a(waves)))
        case [a, b]:
            return lambda waves: store(waves, function(a(waves), b(waves)))
        case [a, b, c]:
            return lambda waves: store(waves, function(a(waves), b(waves), c(waves)))
    return lambda waves: store(waves, function(*[read(waves) for read in readers]))


def decode(instruction):
    return joined(*prepare(instruction))


def decode_dual(first, second):
    """VOPD: both halves read their inputs before either writes.

    RDNA4's guide forbids the first half to overwrite an input of the second. LLVM emits such pairs on
    purpose when they issue in one cycle, so they are run as on RDNA3.
    """
    (function, readers, store_first), run_second = prepare(first), decode(second)

    def step(waves):
        held = function(*[read(waves) for read in readers]).copy()
        run_second(waves)
        store_first(waves, held)

    return step
