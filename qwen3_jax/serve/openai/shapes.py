"""The bodies of responses, which batch jobs write too. In each, an iterator stands for a list, as in `json_pieces`."""

import base64
from collections.abc import Iterable, Sequence

import numpy as np

from qwen3_jax.serve.openai import envelopes
from qwen3_jax.serve.openai.fields import EmbeddingBody
from qwen3_jax.serve.service import logprobs
from qwen3_jax.serve.service.logprobs import ScoredToken, TextTables
from qwen3_jax.serve.service.replies import LiveReply, Part
from qwen3_jax.serve.service.time_slices import Json
from qwen3_jax.text.results.types import Completion
from qwen3_jax.text.scoring.embedding import EmbeddingInput

THINKING_KEYS = ("reasoning_content", "reasoning")
"""Clients read one or the other."""


def chat_completion(replies: list[LiveReply], model: str) -> Json:
    head = envelopes.envelope("chatcmpl", "chat.completion", model)
    return head | {"choices": list(map(_reply_choice, replies)), "usage": reply_usage(replies)}


def _reply_choice(reply: LiveReply) -> Json:
    texts, calls = reply.of_kind("text"), [tool_call(part, part.text) for part in reply.of_kind("call")]
    message: Json = {"role": "assistant", "content": "".join(part.text for part in texts) or (None if calls else "")}
    if thinking := "".join(part.text for part in reply.of_kind("thinking")):
        message |= dict.fromkeys(THINKING_KEYS, thinking)
    if calls:
        message["tool_calls"] = calls
    scored = reply_logprobs(reply, [token for part in texts for token in part.logprobs])
    return {"index": reply.choice, "message": message, "logprobs": scored, "finish_reason": reply.reason}


def tool_call(part: Part, arguments: str) -> Json:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.tool, "arguments": arguments}}


def reply_logprobs(reply: LiveReply, tokens: Sequence[ScoredToken]) -> Json | None:
    is_wanted = reply.sequence.params.logprobs is not None
    return {"content": logprobs.entries(reply.sequence.tokenizer, tokens)} if is_wanted else None


def reply_usage(replies: list[LiveReply]) -> Json:
    details = {"reasoning_tokens": sum(reply.thinking_tokens for reply in replies)}
    return envelopes.usage([reply.result for reply in replies], len(replies)) | {"completion_tokens_details": details}


def text_envelope(model: str) -> Json:
    return envelopes.envelope("cmpl", "text_completion", model)


def text_choice(
    index: int,
    pieces: list[tuple[str, int]],
    scored: list[ScoredToken] | None,
    result: Completion | None,
    tables: TextTables,
) -> Json:
    """A whole text, or a part of one, of which only the last has a `result`."""
    table, reason = None if scored is None else tables.of(scored), result.finish_reason if result else None
    return {"index": index, "finish_reason": reason, "text": "".join(piece for piece, _ in pieces), "logprobs": table}


def embedding_list(
    body: EmbeddingBody, inputs: Sequence[EmbeddingInput], vectors: Iterable[np.ndarray], model: str
) -> Json:
    def written(whole: np.ndarray) -> object:
        vector = whole[: body.dimensions]
        # Clients count on OpenAI's having length 1.
        vector = vector / np.linalg.norm(vector).clip(np.finfo(np.float32).tiny)
        return (
            vector.tolist()
            if body.encoding_format == "float"
            else base64.b64encode(vector.astype("<f4").tobytes()).decode()
        )

    data = ({"object": "embedding", "index": index, "embedding": written(each)} for index, each in enumerate(vectors))
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(each.tokens) for each in inputs))
    return {"object": "list", "data": data, "model": model, "usage": usage}
