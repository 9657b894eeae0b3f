"""`/v1/embeddings`"""

import asyncio
import base64
import contextlib

import numpy as np
from fastapi import Response

from qwen3_jax.serve.errors import ApiError, json_response
from qwen3_jax.serve.fields import EmbeddingBody, listed
from qwen3_jax.serve.service import Service


async def answer(service: Service, body: EmbeddingBody, cleanup: contextlib.ExitStack) -> Response:
    texts, width = listed(body.input), service.runtime.model.config.hidden_size
    service.admit(body.model, len(texts), cleanup)
    if body.dimensions and body.dimensions > width:
        raise ApiError(400, f"dimensions is {body.dimensions}, but the model has only {width}.", param="dimensions")
    rows = await asyncio.to_thread(service.reader.encode_prompts, texts, "input")
    vectors = (await service.embed(rows))[:, : body.dimensions]
    # Clients count on OpenAI's having length 1.
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)

    def written(vector: np.ndarray) -> object:
        return (
            vector.tolist()
            if body.encoding_format == "float"
            else base64.b64encode(vector.astype("<f4").tobytes()).decode()
        )

    data = [{"object": "embedding", "index": index, "embedding": written(each)} for index, each in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, rows)))
    return json_response({"object": "list", "data": data, "model": service.name, "usage": usage})
