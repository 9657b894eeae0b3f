"""The model as the routes use it: a bounded queue in front, and each text's progress behind."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.metrics import Metrics
from qwen3_jax.text import scoring
from qwen3_jax.text.call import Call
from qwen3_jax.text.calls import new_call
from qwen3_jax.text.llm import LLM, parts_of
from qwen3_jax.text.request import CheckedRequest
from qwen3_jax.text.results import Completion, TokenLogprob


class Update(NamedTuple):
    """What one of a request's texts has gained."""

    choice: int
    text: str
    logprobs: list[TokenLogprob] | None
    result: Completion | None
    """With its last update."""


class Service:
    def __init__(self, llm: LLM, name: str, max_queue: int):
        self.name, self.tokenizer = name, llm.tokenizer
        self.reader, runtime = parts_of(llm)
        self.runtime = runtime.for_a_server()
        self.metrics = Metrics()
        self.queued = 0
        """Texts, running or waiting."""
        self._max_queue = max_queue
        # Scores and embeddings take memory beside the cache's, so they go one request at a time.
        self._scorer = ThreadPoolExecutor(1, "qwen3-jax scorer")

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"The model {name!r:.80} is not served here. Ask for {self.name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def admit(self, model: str | None, texts: int, cleanup: contextlib.ExitStack) -> None:
        """Comes before any work on a request."""
        self.check_model(model)
        if texts > self._max_queue:
            raise ApiError(400, f"The request has {texts:,} texts, and {self._max_queue:,} is the most. Split it.")
        if self.queued + texts > self._max_queue:
            raise ApiError(429, f"The queue of {self._max_queue:,} texts is full. Try again soon.", code="queue_full")
        self.queued += texts
        cleanup.callback(self._leave, texts)

    async def read(self, prompts: Sequence[Any], options: Any, n: int) -> list[CheckedRequest]:
        return await asyncio.to_thread(self.reader.read, prompts, options, n)

    async def score(self, rows: Sequence[list[int]], alternatives: int) -> list[list[TokenLogprob]]:
        arguments = self.runtime, self.reader, rows, alternatives
        return await asyncio.wrap_future(self._scorer.submit(scoring.score_tokens, *arguments))

    async def embed(self, rows: Sequence[list[int]]) -> np.ndarray:
        return await asyncio.wrap_future(self._scorer.submit(scoring.embed_tokens, self.runtime, rows))

    async def generate(
        self, requests: Sequence[CheckedRequest], cleanup: contextlib.ExitStack, *, streamed: bool
    ) -> AsyncIterator[Update]:
        """Returns once the engine has taken them, so that its refusal is still in time to be the response's status."""
        call = new_call(self.runtime, self.tokenizer, requests, streamed=streamed)
        cleanup.callback(call.close)
        await call.await_more()
        return self._follow(call)

    async def _follow(self, call: Call) -> AsyncIterator[Update]:
        """A slow reader holds no row back: its text is made all the same, and it gets more in each update."""
        sent = dict.fromkeys(range(len(call.transcripts)), (0, 0))
        while True:
            is_done = call.done
            for choice, (pieces, tokens) in list(sent.items()):
                transcript = call.transcripts[choice]
                has_ended = transcript.has_ended  # First, as the engine's thread may be adding to it.
                if transcript.met_nan:
                    raise call.failure(choice)
                new, count = transcript.pieces[pieces:], len(transcript.tokens)
                if not (new or has_ended):
                    continue
                sent[choice], result = (pieces + len(new), count), None
                if has_ended:
                    del sent[choice]
                    self.metrics.note(result := transcript.completion())
                yield Update(choice, "".join(piece for piece, _ in new), transcript.logprobs(tokens, count), result)
            if is_done or not sent:
                return
            await call.await_more()

    def _leave(self, texts: int) -> None:
        self.queued -= texts
