"""The failures that a user can act on. Each message names the cause and, where there is one, the remedy."""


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
