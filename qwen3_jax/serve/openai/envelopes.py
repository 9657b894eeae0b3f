"""What stands around the choices of a response, and around an error."""

import secrets
import time
from collections.abc import Sequence

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.service.time_slices import Json
from qwen3_jax.text.results.types import Completion

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(results: Sequence[Completion], n: int) -> Json:
    """The samples of a prompt lie side by side, and it counts once."""
    prompt, made = sum(each.prompt_tokens for each in results[::n]), sum(len(each.tokens) for each in results)
    cached = sum(min(each.cached_tokens for each in results[first : first + n]) for first in range(0, len(results), n))
    counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
