"""Parses clang's assembly listing into labels and instructions."""

import re
from dataclasses import dataclass

from .errors import Unsupported

ENCODING_SUFFIX = re.compile(r"(_e32|_e64)?(_dpp)?$")
FAR_BRANCH = re.compile(r"s_getpc_b64 .+\n\.Lpost_getpc\d+:\n(?s:.+?)\((\.\w+)-(?s:.+?)s_setpc_b64 .+")
# It follows a table's name. A pattern that began with the name would be tried at each of a listing's words.
TABLE_HALF = re.compile(r"@rel32@(lo|hi)\+\d+")


@dataclass
class Instruction:
    """A decoder takes the modifiers that it understands. Any that are left over are an error."""

    name: str
    operands: list[str]
    modifiers: dict[str, str]

    def flag(self, modifier):
        return self.modifiers.pop(modifier, None) is not None

    def number(self, modifier, default=0):
        return int(self.modifiers.pop(modifier, str(default)), 0)

    def numbers(self, modifier, count, default=0):
        """A list such as op_sel:[1,0], filled out to `count`."""
        given = [int(digits) for digits in re.findall(r"\d+", self.modifiers.pop(modifier, ""))]
        return given + [default] * (count - len(given))

    def expect(self, count):
        if len(self.operands) != count:
            raise Unsupported(f"expected {count} operands")
        return self.operands


def parse(text):
    name, _, rest = text.partition(" ")
    operands = rest.split(", ")
    operands[-1], *modifiers = operands[-1].split(" ")
    pairs = (modifier.partition(":")[::2] for modifier in modifiers)
    return Instruction(ENCODING_SUFFIX.sub("", name, count=1), operands if rest else [], dict(pairs))


def table_names(listing):
    return {before.rpartition(", ")[2] for before in TABLE_HALF.split(listing)[:-1:2]}


def linked(listing, addresses):
    """A table's or a far branch's address is the program counter, here always 0, plus a distance."""
    listing = re.sub(r"s_getpc_b64 (.+)", r"s_mov_b64 \1, 0", FAR_BRANCH.sub(r"s_branch \1", listing))
    parts = TABLE_HALF.split(listing)
    for place in range(1, len(parts), 2):
        parts[place - 1], _, name = parts[place - 1].rpartition(", ")
        parts[place] = f", {addresses[name] >> 32 * (parts[place] == 'hi') & 0xFFFFFFFF:#x}"
    return "".join(parts)


def kernel_lines(listing, name):
    """A kernel's instructions and labels, without comments or directives. Labels end in a colon."""
    start = listing.index(f"\n{name}:")
    lines = listing[start : listing.index(f".amdhsa_kernel {name}\n", start)].splitlines()
    bare = (line.partition(";")[0].strip() for line in lines)
    return [line for line in bare if line and (line.endswith(":") or not line.startswith("."))]
