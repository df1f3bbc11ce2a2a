"""Reads an AMDGPU ELF: its metadata note, its kernel descriptors and its loaded image."""

import ctypes
import struct
from collections import namedtuple
from dataclasses import dataclass

import msgpack

MAGIC = b"\x7fELF"
HEADER_BYTES = 64
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
DESCRIPTOR = struct.Struct("<III36xIIH")
SYMBOL_TABLE, NOTE, NO_BITS = 2, 7, 8
ALLOCATED = 2

Section = namedtuple("Section", "name kind flags address offset size link info alignment entry_size")


@dataclass(frozen=True)
class Kernel:
    """The fields after `metadata` are the descriptor's, which is what the hardware reads."""

    name: str
    metadata: dict
    lds_bytes: int
    scratch_bytes: int
    argument_bytes: int
    resources1: int
    resources2: int
    properties: int

    @property
    def wave32(self):
        return bool(self.properties >> 10 & 1)

    @property
    def takes_only_the_argument_pointer(self):
        return self.properties & 0x7F == 0b1000

    @property
    def rounds_to_even_and_keeps_denormals(self):
        return self.resources1 >> 12 & 0xFF == 0xF0

    @property
    def overflows_halves_to_infinity(self):
        return not self.resources1 >> 26 & 1

    @property
    def has_ieee_nans_and_clamps_them_to_zero(self):
        """IEEE_MODE and DX10_CLAMP. RDNA4 has neither, and gives their bits other meanings."""
        return bool(self.resources1 >> 23 & self.resources1 >> 21 & 1)

    @property
    def vgprs(self):
        return ((self.resources1 & 0x3F) + 1) * 8

    @property
    def user_sgprs(self):
        return self.resources2 >> 1 & 0x1F

    @property
    def block_axes(self):
        """The axes of the block index that the kernel asked for."""
        return [axis for axis in range(3) if self.resources2 >> 7 + axis & 1]


class CodeObject:
    def __init__(self, data):
        self.data = data
        table, count = section_table(data)
        self.sections = [Section(*SECTION.unpack_from(data, table + i * SECTION.size)) for i in range(count)]
        self.image = self._load()
        self.symbols = dict(self._symbols())
        metadata = self._metadata()
        self.target = metadata["amdhsa.target"].rpartition("--")[2]
        self.kernels = {
            entry[".name"]: Kernel(
                entry[".name"],
                entry,
                *DESCRIPTOR.unpack_from(self.image, self.symbols[entry[".symbol"]].start),
            )
            for entry in metadata["amdhsa.kernels"]
        }

    @classmethod
    def at(cls, address):
        """hipModuleLoadData gets no length. The linker puts the section table last."""
        table, count = section_table(ctypes.string_at(address, HEADER_BYTES))
        return cls(ctypes.string_at(address, table + count * SECTION.size))

    def _section(self, kind):
        return next(section for section in self.sections if section.kind == kind)

    def _contents(self, section):
        return self.data[section.offset : section.offset + section.size]

    def _load(self):
        loaded = [section for section in self.sections if section.flags & ALLOCATED]
        image = bytearray(max(section.address + section.size for section in loaded))
        for section in loaded:
            if section.kind != NO_BITS:
                image[section.address : section.address + section.size] = self._contents(section)
        return image

    def _symbols(self):
        table = self._section(SYMBOL_TABLE)
        names = self._contents(self.sections[table.link])
        for name, _, _, _, address, size in SYMBOL.iter_unpack(self._contents(table)):
            yield names[name : names.index(0, name)].decode(), slice(address, address + size)

    def _metadata(self):
        note = self._contents(self._section(NOTE))
        owner_bytes, size = struct.unpack_from("<II", note)
        start = 12 + (owner_bytes + 3) // 4 * 4
        return msgpack.unpackb(note[start : start + size])


def section_table(header):
    """The table's offset and its number of entries."""
    return struct.unpack_from("<Q12xH", header, 40)
