"""Exceptions as HTTP errors, in the shape that each API's clients read."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from refllm.errors import Cancelled, ContextOverflowError, RefllmError

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "unavailable_error",
}
_MESSAGES_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}  # where they differ
_OVERFLOW = "exceed_context_size_error"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def printable(text: str) -> str:
    """Replace lone surrogates, which a file name that is not UTF-8 has and JSON cannot carry."""
    return text.encode(errors="replace").decode()


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.details: dict[str, Any] = {}
        self.kind = kind or _TYPES.get(status, "invalid_request_error")

    @property
    def message(self) -> str:
        return printable(str(self)[:2000])

    def body(self) -> dict[str, Any]:
        """As llama-server's: OpenAI's shape, with the status for a code."""
        error = {"message": self.message, "type": self.kind, "param": self.param, "code": self.status}
        return {"error": error | self.details}

    def responses_body(self) -> dict[str, Any]:
        """Clients of the Responses API need the code to be a string or null."""
        code = "context_length_exceeded" if self.kind == _OVERFLOW else None
        return {"error": self.body()["error"] | {"code": code}}

    def messages_body(self) -> dict[str, Any]:
        message = self.message
        if self.kind == _OVERFLOW:  # in the words that Anthropic's clients look for
            sizes = (
                ": {n_prompt_tokens} tokens > {n_ctx} maximum".format(**self.details) if self.details else ""
            )
            message = f"prompt is too long{sizes}; {message}"
        kind = _MESSAGES_TYPES.get(self.status) or _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, path: str) -> JSONResponse:
        """In the shape of the API that the path belongs to."""
        if path.startswith("/v1/messages"):
            body = self.messages_body()
        else:
            body = self.responses_body() if path.startswith(("/v1/responses", "/responses")) else self.body()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def http_error(error: Exception) -> HttpError:
    """Map an exception to 4xx if the request caused it, and to 5xx if the server did."""
    match error:
        case HttpError():
            return error
        case ValidationError():
            return _invalid_field(error)
        case ContextOverflowError():
            # Agents look for these words, llama-server's, to know that they must shorten the history.
            return HttpError(400, f"the request exceeds the available context size: {error}", kind=_OVERFLOW)
        case Cancelled():
            return HttpError(503, "the server is shutting down")
        case RefllmError() if isinstance(error, ValueError):
            return HttpError(400, str(error))
        case RefllmError() | MemoryError():
            message = str(error) or "out of memory"
            logger.error("a request failed: %s", message)
            return HttpError(500, message)
    logger.error("a request failed", exc_info=error)
    return HttpError(500, f"internal error ({type(error).__name__}); the server's log has the details")


def _invalid_field(error: ValidationError) -> HttpError:
    first = error.errors(include_input=False, include_url=False)[0]
    message = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return HttpError(400, message)
    name, *inside = first["loc"]
    where = f"{name}" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inside)
    return HttpError(400, f"{where}: {message}", str(name))
