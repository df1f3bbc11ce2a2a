"""The failures that a user can act on. Each message names the cause and, where there is one, the remedy."""

import re


class HipfireError(Exception):
    """`code` is the stable name in JSON output; `exit_code` is the command's status."""

    code = "error"
    exit_code = 1


class ModelError(HipfireError):
    """A model is missing, damaged or unsupported."""

    code = "model_error"


class DeviceError(HipfireError):
    """A device is missing, too small, or failed."""

    code = "device_error"


class UsageError(HipfireError):
    """A flag, setting or prompt is wrong."""

    code = "usage_error"
    exit_code = 2


class ContextError(UsageError):
    """The input does not fit the context."""

    code = "context_length_exceeded"


class PictureError(UsageError):
    """A picture cannot be taken."""

    code = "invalid_image"

    def __str__(self) -> str:
        # On these words Claude Code drops the picture, which it would otherwise send in every turn.
        return f"Could not process image: {self.args[0]}."


class OptionError(UsageError):
    """One option has a bad value. It and any `other` are named as flags, or as a request's `field`."""

    def __init__(self, name: str, complaint: str, field: str | None = None) -> None:
        super().__init__(name, complaint, field)
        self.name, self.complaint, self.field = name, complaint, field

    def __str__(self) -> str:
        end = "" if self.complaint.endswith("?") else "."
        if self.field:
            return f"{self.field} {self.complaint.replace('`', '')}{end}"
        flags = re.sub(
            r"`(\w+)`", lambda name: f"--{name[1].replace('_', '-')}", f"`{self.name}` {self.complaint}"
        )
        return flags + end + " To set the number of threads, use --threads." * (self.name == "temperature")


class UnsupportedError(OptionError):
    """A request asks for something that another engine does and hipfire does not."""

    @classmethod
    def of(cls, field: str, remedy: str = "Leave it out") -> "UnsupportedError":
        return cls(field, f"is not supported, and ignoring it would change the result. {remedy}", field)


class ReadError(ModelError):
    """A file could not be read in mid-pass. That fails the pass's requests, and no others."""


class PinningError(DeviceError):
    """The system will pin no more of the host's memory."""
