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


class Stopping(DeviceError):
    """The model was stopped before a request ended."""

    def __str__(self) -> str:
        return "The model was stopped before it had answered."


class UsageError(HipfireError):
    """A flag, setting or prompt is wrong."""

    code = "usage_error"
    exit_code = 2


class ContextError(UsageError):
    """The input does not fit the context."""

    code = "context_length_exceeded"


class LongTextError(ContextError):
    """A text to embed or rerank has more `tokens` than the `limit`, even if it was to be `cut`."""

    def __init__(self, index: int, tokens: str, limit: int, cut: bool = False) -> None:
        super().__init__(index, tokens, limit, cut)
        self.index, self.tokens, self.limit, self.cut = index, tokens, limit, cut

    def worded(self, text: str, switch: str) -> str:
        remedy = "A cut would leave none of it" if self.cut else f"Split it, or have it cut with {switch}"
        return f"{text} has {self.tokens} tokens, but the limit is {self.limit}. {remedy}."

    def __str__(self) -> str:
        return self.worded(f"Text {self.index}", "truncate")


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
