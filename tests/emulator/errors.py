class EmulationError(Exception):
    pass


class Unsupported(EmulationError):
    """The emulator does not know this instruction, operand or modifier."""


class Fault(EmulationError):
    """The kernel did something that is wrong on a card."""
