"""`/v1/embeddings`"""

from fastapi import Response

from qwen3_jax.serve.http import sending
from qwen3_jax.serve.openai.fields import EmbeddingBody
from qwen3_jax.serve.openai.shapes import embedding_list
from qwen3_jax.serve.service.service import Exchange, Service


async def answer(service: Service, body: EmbeddingBody, exchange: Exchange) -> Response:
    texts = body.texts()
    adapter = service.admit(body.model, len(texts), exchange)
    embedder = await service.prepare(exchange, service.embedder, adapter)
    body.check_dimensions(embedder.pipeline.width)
    inputs = await service.prepare(exchange, embedder.tokenize, exchange.while_open(texts), "input")
    vectors = await service.embed(embedder, inputs)
    return await sending.whole(service.pacer, embedding_list(body, inputs, vectors, adapter or service.name))
