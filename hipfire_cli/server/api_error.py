"""HTTP errors, in the shape that OpenAI's clients expect."""

from typing import Any

from hipfire_cli.errors import ContextError

CLIENT_LEFT = 499  # nginx's status for a request that nobody waits for any more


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


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "client_left", "The client closed its connection.")
