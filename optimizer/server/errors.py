"""A refused request, and how each protocol words one."""

import logging
from typing import Any

from optimizer.runtime import InputError, OptimizeError

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
log = logging.getLogger("optimizer.server")


class HttpError(Exception):
    """`code` and `parameter` are for OpenAI's clients."""

    def __init__(self, status: int, message: str, code: str | None = None, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.parameter = status, code, parameter

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": "1"} if self.status in (429, 503) else {}

    def body_for(self, path: str) -> dict[str, Any]:
        if path in ("/v1/rerank", "/v2/rerank"):
            return {"message": str(self)}
        if not path.startswith("/v1/"):
            return {"error": str(self)}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).replace("`max_new_tokens`", "`max_tokens`")
        return {"error": {"message": message, "type": kind, "param": self.parameter, "code": self.code}}


def as_http_error(error: Exception) -> HttpError:
    """Return what the client is told. A fault of the server's own is logged."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InputError):
        return HttpError(400, str(error))
    cause = str(error) if isinstance(error, OptimizeError) else f"{type(error).__name__}: {error}"
    log.error("error: a request failed: %s", cause)
    return HttpError(500, "the server failed on this request. Its log says why.")
