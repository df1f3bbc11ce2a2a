"""HTTP errors, in the shape that OpenAI's clients expect."""

from typing import Any

from hipfire_cli.errors import ContextError, HipfireError, Stopping, UsageError

CLIENT_LEFT = 499  # nginx's status for a request that nobody waits for any more
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """An error response. `param` names the field of the request that is at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": self._anthropic_message()}}

    def _anthropic_message(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets it pass from a model's process to the server's."""
        return Exception.__new__, (type(self), *self.args), vars(self)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        if self.status == 408:
            return {"Connection": "close"}
        return {"Retry-After": "2"} if self.status in (429, 503) else {}


class ContextExceededError(ApiError):
    """`tokens` is the prompt's length, if it was counted."""

    def __init__(self, reason: str, param: str, context: int, tokens: int | None) -> None:
        # Agents look for these words, to know that they should shorten the conversation.
        message = f"This model's maximum context length is {context} tokens. {reason}"
        super().__init__(400, ContextError.code, message, param)
        self.context, self.tokens = context, tokens

    def _anthropic_message(self) -> str:
        # From these words clients know that they should shorten the conversation, and by how much.
        excess = f": {self.tokens} tokens > {self.context - 1} maximum" if self.tokens else ""
        return f"The prompt is too long{excess}. {self}"


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "client_left", "The client closed its connection.")


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.")


def api_error(error: Exception) -> ApiError:
    """Any failure as a response."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Stopping):
        return ApiError(503, "shutting_down", str(error))
    if isinstance(error, HipfireError):
        return ApiError(400 if isinstance(error, UsageError) else 500, error.code, str(error))
    return ApiError(500, "internal_error", f"{error!r}. This is a bug in hipfire.")
