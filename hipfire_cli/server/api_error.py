"""HTTP errors, in the shape that OpenAI's clients expect."""

from typing import Any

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


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "client_left", "The client closed its connection.")
