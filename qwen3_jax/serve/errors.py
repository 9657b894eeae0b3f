"""Every refusal and fault, with its status. Each protocol gives it a shape."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from qwen3_jax.errors import (
    CacheMemoryError,
    ContextLengthError,
    DeadEndError,
    InvalidAnswerError,
    NanLogitsError,
    Qwen3Error,
)

LOG = logging.getLogger("uvicorn.error")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
NOT_AN_OBJECT = "The body must be one JSON object in UTF-8, sent with Content-Type: application/json."


class ApiError(Qwen3Error):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case NanLogitsError():
            return ApiError(500, str(error))
        case CacheMemoryError():
            return ApiError(503, str(error))
        case ContextLengthError():  # Some clients go by the code, and others by these first words.
            return ApiError(400, f"The prompt is too long. {error}", code="context_length_exceeded")
        case DeadEndError():
            return ApiError(400, str(error), code="dead_end")
        case InvalidAnswerError():
            return ApiError(400, str(error), code="invalid_answer")
        case Qwen3Error():
            return ApiError(400, str(error))
        case RecursionError():
            return ApiError(400, "The request is nested too deeply.")
    return ApiError(500, f"The server failed with a {type(error).__name__}. Its log has more.")


def invalid_body(faults: Sequence[Mapping[str, Any]], body: Any) -> ApiError:
    """From pydantic's errors, whose paths start within the body."""
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    if fault["type"] == "json_invalid" or not (fault["loc"] or isinstance(body, dict)):
        return ApiError(400, NOT_AN_OBJECT)
    path = ""
    for step in fault["loc"]:  # Pydantic names the members of unions in the path too, which no client has sent.
        if step in (body if isinstance(body, dict) else range(len(body)) if isinstance(body, list) else ()):
            path, body = path + (f"[{step}]" if isinstance(step, int) else f".{step}"), body[step]
    details = fault.get("ctx", {})
    if inner := fault["loc"][-1] if fault["type"] == "missing" else details.get("field"):
        path += f".{inner}"
    if not (param := path.lstrip(".")[:200]):
        return ApiError(400, f"{fault['msg'].removeprefix('Value error, ')}.")
    if fault["type"] in ("unserved", "none_required"):
        message = f"{param} is not served. {details.get('advice', 'Leave it out.')}"
        return ApiError(400, message, param=param, code="unsupported_parameter")
    return ApiError(400, f"{param}: {fault['msg'].removeprefix('Value error, '):.500}.", param=param)
