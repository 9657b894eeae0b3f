"""The model as the routes use it: a bounded queue in front, and each text's progress behind."""

import asyncio
import contextlib
import functools
import itertools
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.service import time_slices
from qwen3_jax.serve.service.logprobs import ScoredToken, scored_range, scored_token
from qwen3_jax.serve.service.metrics import Metrics
from qwen3_jax.serve.service.parsing import Asked, adapter_named, sequences_of, spelled_as, with_api_temperature
from qwen3_jax.serve.service.replies import Event, LiveReply
from qwen3_jax.text.grammar.constraint import is_constrained
from qwen3_jax.text.llm import LLM, embedder_of, parts_of
from qwen3_jax.text.options.keywords import checked_options
from qwen3_jax.text.results.types import Completion
from qwen3_jax.text.running.call import Call, no_token_error
from qwen3_jax.text.scoring import likelihood, packing
from qwen3_jax.text.scoring.embedding import Embedder, EmbeddingInput
from qwen3_jax.text.scoring.reranker import Reranker
from qwen3_jax.text.sequence import TextSequence

Row = TypeVar("Row")
Result = TypeVar("Result")

_LARGE_BODY_BYTES = 256 * 2**10
_MOST_PIECES = 256
"""In one update, so that a reader who has fallen behind keeps no other request waiting."""


class Exchange(NamedTuple):
    """One request, until its response has ended."""

    body_bytes: int
    cleanup: contextlib.ExitStack
    """For what it holds. This is closed however the request ends."""

    def while_open(self, items: Iterable[Row]) -> Iterator[Row]:
        """For a thread, which cannot be cancelled: the items end early if the client hangs up."""
        closed = threading.Event()
        self.cleanup.callback(closed.set)
        return itertools.takewhile(lambda _: not closed.is_set(), items)


class Update(NamedTuple):
    """What one of a request's texts has gained."""

    choice: int
    pieces: list[tuple[str, int]]
    """As in `TextSequence`."""
    logprobs: list[ScoredToken] | None
    result: Completion | None
    """With its last update."""


class Service:
    def __init__(self, llm: LLM, name: str, max_queue: int):
        self.name = name
        self.parser, runtime = parts_of(llm)
        if name in self.parser.adapters:
            raise Qwen3Error(f"The model and one of its adapters are both called {name!r}. Give another --name.")
        self.runtime = runtime.for_a_server()
        self.metrics, self.pacer = Metrics(self.runtime), time_slices.Pacer()
        self.queued = 0
        """Texts, running or waiting."""
        self.metrics.queued.set_function(lambda: self.queued)
        self._llm, self._max_queue = llm, max_queue
        # Each kind of slow work has a few threads of its own. That bounds its memory, and no plain request waits for
        # it. Work that has not started is dropped when its client hangs up.
        self._plain = ThreadPoolExecutor(4, "qwen3-jax prompts")
        self._large = ThreadPoolExecutor(1, "qwen3-jax large prompts")
        self._bodies = ThreadPoolExecutor(1, "qwen3-jax bodies")
        self._grammars = ThreadPoolExecutor(2, "qwen3-jax grammars")
        self._answers = ThreadPoolExecutor(2, "qwen3-jax answers")
        self._scorer = ThreadPoolExecutor(1, "qwen3-jax scorer")

    @property
    def names(self) -> list[str]:
        """What a request's `model` may be: the base's name, or an adapter's."""
        return [self.name, *self.parser.adapters]

    def embedder(self, adapter: str | None) -> Embedder:
        """The first use reads files, and is refused if they call for what is not implemented."""
        return embedder_of(self._llm, adapter, self.runtime)

    def reranker(self, adapter: str | None) -> Reranker:
        return Reranker(self.runtime.adapted(adapter), self.parser.for_adapter(adapter))

    def adapter(self, model: str | None) -> str | None:
        """The one that a request's `model` names, if any."""
        return adapter_named(model, self.name, self.parser)

    def admit(self, model: str | None, texts: int, exchange: Exchange) -> str | None:
        """Comes before any work on a request. Gives its `adapter`."""
        adapter = self.adapter(model)
        if texts > self._max_queue:
            raise ApiError(400, f"The request has {texts:,} texts, and {self._max_queue:,} is the most. Split it.")
        if self.queued + texts > self._max_queue:
            raise ApiError(429, f"The queue of {self._max_queue:,} texts is full. Try again soon.", code="queue_full")
        self.queued += texts
        exchange.cleanup.callback(self._leave, texts)
        return adapter

    async def prepare(self, exchange: Exchange, function: Callable[..., Result], *arguments: Any) -> Result:
        """For work that grows with the request's body, as tokenizing does."""
        return await _run(self._large if exchange.body_bytes > _LARGE_BODY_BYTES else self._plain, function, *arguments)

    async def check_body(self, check: Callable[[bytes], None], body: bytes) -> None:
        """In a thread of its own, so that no refusal waits for a large prompt."""
        await _run(self._bodies, check, body)

    async def parse(self, exchange: Exchange, asked: Asked, prompts: Sequence[Any], n: int) -> list[TextSequence]:
        options = with_api_temperature(self.parser, asked.options() | {"adapter_name": self.adapter(asked.model)})
        checked = functools.partial(sequences_of, self.parser, asked, prompts, options, n)
        if is_constrained(options) and exchange.body_bytes <= _LARGE_BODY_BYTES:
            return await _run(self._grammars, checked)
        return await self.prepare(exchange, checked)

    async def tokenize(self, exchange: Exchange, asked: Asked, messages: Callable[[], list[Any]]) -> list[int]:
        """The prompt that `reply` would run."""
        parser = self.parser.for_adapter(self.admit(asked.model, 1, exchange))

        def tokens() -> list[int]:
            with spelled_as(asked.spellings()):
                return parser.encode_prompt(messages(), "The prompt", checked_options(asked.options()))

        return await self.prepare(exchange, tokens)

    async def reply(
        self, exchange: Exchange, asked: Asked, messages: Callable[[], list[Any]], n: int = 1
    ) -> tuple[list[LiveReply], AsyncIterator[tuple[LiveReply, Event]]]:
        """The replies are whole once their events have been read. `messages` is called in a thread."""
        self.admit(asked.model, n, exchange)
        requests = await self.parse(exchange, asked, [await self.prepare(exchange, messages)], n)
        replies = await self.prepare(exchange, lambda: list(map(LiveReply, requests, range(n))))
        # Only a streamed sequence says which token spelled what, and so which are the answer's.
        updates = await self.generate(exchange, requests, asked, by_token=requests[0].params.logprobs is not None)

        async def events() -> AsyncIterator[tuple[LiveReply, Event]]:
            async for update in updates:
                for event in replies[update.choice].events(update.pieces, update.result):
                    yield replies[update.choice], event

        return replies, events()

    async def generate(
        self, exchange: Exchange, requests: Sequence[TextSequence], asked: Asked, *, by_token: bool = False
    ) -> AsyncIterator[Update]:
        """Waits for the engine to take them, so that its refusal is still in time to be the response's status.

        A stream that has to queue begins without that, so that it can be kept alive.
        """
        call = Call(self.runtime, list(requests), streamed=asked.stream or by_token)
        exchange.cleanup.callback(call.close)
        taken = asyncio.create_task(call.await_more())
        exchange.cleanup.callback(taken.cancel)
        await asyncio.wait([taken], timeout=time_slices.SILENT_SECONDS if asked.stream else None)
        if taken.done():
            taken.result()
        return self._follow(call, taken)

    async def score(self, rows: Sequence[list[int]], alternatives: int, adapter: str | None) -> list[list[ScoredToken]]:
        def scores(some: list[list[int]]) -> list[list[ScoredToken]]:
            found = likelihood.score_tokens(self.runtime.adapted(adapter), self.parser, some, alternatives)
            return [[scored_token(token) for token in row] for row in found]

        return await self.in_passes(scores, rows, [len(row) for row in rows])

    async def embed(self, embedder: Embedder, inputs: Sequence[EmbeddingInput]) -> list[Any]:
        return await self.in_passes(embedder.embed, inputs, [len(each.tokens) for each in inputs])

    async def in_passes(
        self, function: Callable[[list[Row]], Any], rows: Sequence[Row], lengths: list[int]
    ) -> list[Any]:
        """One pass of the model at a time, between which other requests get a turn and a hang-up ends the work."""
        results: dict[int, Any] = {}
        for _, members in packing.packed(lengths, self.runtime.packed_width):
            found = await _run(self._scorer, function, [rows[index] for index in members])
            results.update(zip(members, found, strict=True))
        return [results[index] for index in range(len(rows))]

    async def _follow(self, call: Call, taken: asyncio.Task) -> AsyncIterator[Update]:
        """A slow reader holds no row back: its text is made all the same, and it gets more in each update."""
        await taken
        sent = dict.fromkeys(range(len(call.sequences)), (0, 0))
        while sent:
            is_behind = call.done
            for choice, (pieces, tokens) in list(sent.items()):
                sequence = call.sequences[choice]
                if sequence.ending == "nan":
                    raise no_token_error(sequence)
                new = sequence.pieces[pieces : pieces + _MOST_PIECES]
                if not (new or sequence.ending):
                    continue
                has_more = pieces + len(new) < len(sequence.pieces)
                count = new[-1][1] if has_more else len(sequence.output)
                sent[choice], result, is_behind = (pieces + len(new), count), None, is_behind or has_more
                if sequence.ending and not has_more:
                    del sent[choice]
                    self.metrics.note(result := await self._completion(sequence))
                yield Update(choice, new, scored_range(sequence, tokens, count), result)
                await asyncio.sleep(0)  # A large batch must not keep other requests waiting.
            if sent and not is_behind:
                await call.await_more()

    async def _completion(self, sequence: TextSequence) -> Completion:
        complete = functools.partial(sequence.completion, with_logprobs=False)
        # An answer to a schema is parsed and checked here.
        return await _run(self._answers, complete) if sequence.constraint else complete()

    def _leave(self, texts: int) -> None:
        self.queued -= texts


async def _run(threads: Executor, function: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.wrap_future(threads.submit(function, *arguments))
