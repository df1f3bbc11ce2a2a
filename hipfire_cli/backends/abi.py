"""The kernels' constants and argument structs, read from the header that they were compiled with."""

import ctypes
import re
from typing import Any

from hipfire_cli.kernel_files import CONSTANTS, HEADER

_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(.+)\])?;")
_SCALARS = {"int": ctypes.c_int32, "i64": ctypes.c_int64, "float": ctypes.c_float}

FORMATS, TABLE_FORMATS, SLIM_FORMATS, Q4KM_FORMATS = (
    {int(type_id): name for name, type_id in re.findall(r"ROW\((\w+), (\d+)\)", rows)}
    for rows in HEADER.split("#define")[1:]
)

WAVE = CONSTANTS["WAVE"]
GROUP = CONSTANTS["GROUP"]
TILE = CONSTANTS["TILE"]
DECODE_ROWS = CONSTANTS["DECODE_ROWS"]
NARROW_ROWS = CONSTANTS["NARROW_ROWS"]
HEADROOM = CONSTANTS["HEADROOM"]
GATED_HEADROOM = CONSTANTS["GATED_HEADROOM"]
TAP_SLOTS = CONSTANTS["TAP_SLOTS"]
PLAIN_THREADS = CONSTANTS["PLAIN_THREADS"]
DECODE_THREADS = CONSTANTS["MAX_SLICES"] * WAVE


class Arguments(ctypes.Structure):
    """A C struct that keeps alive the buffers that it points to."""

    operands: dict[str, Any]


def _read_structs() -> dict[str, type[Arguments]]:
    structs: dict[str, type[Arguments]] = {}
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", HEADER, re.DOTALL):
        fields = []
        for type_name, pointer, field, length in _FIELD.findall(body):
            kind: Any = ctypes.c_void_p if pointer else _SCALARS.get(type_name) or structs[type_name]
            if length:
                kind *= sum(CONSTANTS.get(term) or int(term) for term in length.split(" + "))
            fields.append((field, kind))
        structs[name] = type(Arguments)(name, (Arguments,), {"_fields_": fields})  # type: ignore[misc]
    return structs


STRUCTS = _read_structs()
_FIELD_NAMES = {name: {field[0] for field in struct._fields_} for name, struct in STRUCTS.items()}


def pack(struct: str, /, **fields: object) -> Arguments:
    """Fields left out are zero. A buffer or matrix stands for its `packed` form, and a list for an array."""
    if not fields.keys() <= _FIELD_NAMES[struct]:
        raise TypeError(f"{struct} has no field {fields.keys() - _FIELD_NAMES[struct]}")
    arguments = STRUCTS[struct](**{name: _packed(value) for name, value in fields.items()})
    arguments.operands = fields
    return arguments


def _packed(value: object) -> object:
    return tuple(map(_packed, value)) if isinstance(value, list) else getattr(value, "packed", value)


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return divide_up(count, step) * step
