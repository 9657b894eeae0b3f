"""`/v1/models`"""

import time

from qwen3_jax.serve.service.service import Service
from qwen3_jax.serve.service.time_slices import Json

_STARTED = int(time.time())


def card(service: Service, name: str) -> Json:
    """With vLLM's fields for the context's length and for an adapter's base, which routers and front ends read."""
    parent = service.name if service.adapter(name) else None
    fields = {"id": name, "object": "model", "created": _STARTED, "owned_by": "qwen3-jax"}
    return fields | {"max_model_len": service.parser.max_context, "parent": parent}
