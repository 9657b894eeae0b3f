"""From the input's lines to the output's, with a model in this process."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Generator, Iterator
from typing import Any

from qwen3_jax.batch.input import Line
from qwen3_jax.batch.output import OutputLine
from qwen3_jax.batch.request import LineRequest
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.serve.errors import ApiError
from qwen3_jax.serve.openai import envelopes, shapes
from qwen3_jax.serve.openai.fields import ChatBody, EmbeddingBody, listed
from qwen3_jax.serve.service.logprobs import TextTables, scored_range
from qwen3_jax.serve.service.parsing import adapter_named, sequences_of, with_api_temperature
from qwen3_jax.serve.service.replies import LiveReply
from qwen3_jax.serve.service.time_slices import Json
from qwen3_jax.text.chat.fingerprint import model_fingerprint
from qwen3_jax.text.chat.saved_chat import cache_settings
from qwen3_jax.text.llm import LLM, embedder_of, parts_of
from qwen3_jax.text.options.keywords import Options
from qwen3_jax.text.request import RequestParser
from qwen3_jax.text.running.as_completed import Labelled, ReadAhead
from qwen3_jax.text.running.call import no_token_error
from qwen3_jax.text.scoring.embedding import EmbeddingInput
from qwen3_jax.text.sequence import TextSequence
from qwen3_jax.text.tokenizer.tokenizer import tokenizer_settings

_EMBEDDED_AT_ONCE = 256
"""Lines."""


@dataclasses.dataclass
class _Running:
    request: LineRequest
    sequences: list[TextSequence] = dataclasses.field(default_factory=list)
    ended: int = 0


class Answerer:
    def __init__(self, llm: LLM, name: str, flags: Options):
        """`name` is what a line's `model` may be, and `flags` hold where a line does not set them."""
        self._llm, self._name, self._flags = llm, name, flags
        self._parser, self._runtime = parts_of(llm)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of what decides the answers. So a job may go on from another folder, or wherever the weights are the same."""
        runtime, parsers = self._runtime, {"": self._parser, **self._parser.adapters}
        with_all_adapters = runtime.adapted(next(iter(runtime.adapters.names), None)).model
        settings = cache_settings(runtime)
        settings |= {
            "dtype": settings["dtype"] == "int8",
            "weights": model_fingerprint(with_all_adapters).whole,
            "prompts": [(name, _prompt_settings(parser)) for name, parser in parsers.items()],
            "flags": self._flags,
        }
        for name in (None, *self._parser.adapters):
            with contextlib.suppress(Qwen3Error):  # That is only the fault of lines that embed.
                pipeline = embedder_of(self._llm, name).pipeline
                settings[f"embedding {name}"] = vars(pipeline) | {"after_pooling": len(pipeline.after_pooling)}
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16]

    def answer(self, lines: Iterator[Line], count: int) -> Generator[OutputLine, None, None]:
        """Embeddings are set aside until there are many, since the engine's batch runs empty before them."""
        requests, aside = map(LineRequest.of, lines), list[LineRequest]()

        def generating() -> Iterator[LineRequest]:
            while len(aside) < _EMBEDDED_AT_ONCE and (request := next(requests, None)):
                if isinstance(request.body, EmbeddingBody):
                    aside.append(request)
                else:
                    yield request

        while True:
            yield from self._generate(generating())
            if not aside:
                return
            yield from self._embed(aside)
            aside.clear()

    def _generate(self, requests: Iterator[LineRequest]) -> Iterator[OutputLine]:
        started = itertools.chain.from_iterable(map(self._sequences, requests))
        for running, outcome in ReadAhead[_Running](self._runtime, self._parser).run(started):
            running.ended += 1
            if isinstance(outcome, Qwen3Error):
                running.request.error = outcome
            if running.ended >= len(running.sequences):
                yield self._output(running.request, functools.partial(self._completion, running))

    def _sequences(self, request: LineRequest) -> list[Labelled[_Running]]:
        running, body = _Running(request), request.body
        if not request.error:
            with request.failing():
                options = request.options(self._flags) | {"adapter_name": self._adapter(request)}
                options = options if request.is_short else with_api_temperature(self._parser, options)
                prompts = [body.conversation()] if isinstance(body, ChatBody) else listed(body.prompt)
                running.sequences = sequences_of(self._parser, body, prompts, options, body.n)
        for sequence in running.sequences:  # Only a streamed reply says which token spelled what.
            sequence.streaming = isinstance(body, ChatBody) and body.logprobs
        return [(running, request.error)] if request.error else [(running, each) for each in running.sequences]

    def _completion(self, running: _Running) -> Json:
        sequences, model = running.sequences, self._adapter(running.request) or self._name
        if failed := [sequence for sequence in sequences if sequence.ending == "nan"]:
            raise no_token_error(failed[0])
        results = [sequence.completion(with_logprobs=False) for sequence in sequences]
        if isinstance(body := running.request.body, ChatBody):
            replies = list(map(LiveReply, sequences, itertools.count()))
            for reply, result in zip(replies, results, strict=True):
                reply.events(reply.sequence.pieces, result)
            return shapes.chat_completion(replies, model)
        choices = [
            shapes.text_choice(
                index, each.pieces, scored_range(each, 0, len(each.output)), results[index], TextTables(each.tokenizer)
            )
            for index, each in enumerate(sequences)
        ]
        return shapes.text_envelope(model) | {"choices": choices, "usage": envelopes.usage(results, body.n)}

    def _embed(self, requests: list[LineRequest]) -> Iterator[OutputLine]:
        by_adapter: dict[str | None, dict[LineRequest, list[EmbeddingInput]]] = {}
        for request in requests:
            with request.failing():
                embedder = embedder_of(self._llm, adapter := self._adapter(request))
                request.body.check_dimensions(embedder.pipeline.width)
                inputs = embedder.tokenize(request.body.texts(), "input")
                by_adapter.setdefault(adapter, {})[request] = inputs
        responses: dict[LineRequest, Json] = {}
        for adapter, together in by_adapter.items():
            with contextlib.suppress(Qwen3Error):  # One text's NaN. Each line then runs alone, to find which.
                responses |= self._embeddings(adapter, together)
            for request in together.keys() - responses.keys():
                with request.failing():
                    responses |= self._embeddings(adapter, {request: together[request]})
        return (self._output(request, functools.partial(responses.pop, request)) for request in requests)

    def _embeddings(
        self, adapter: str | None, inputs: dict[LineRequest, list[EmbeddingInput]]
    ) -> dict[LineRequest, Json]:
        vectors = iter(embedder_of(self._llm, adapter).embed([*itertools.chain(*inputs.values())]))
        return {
            request: shapes.embedding_list(request.body, own, [next(vectors) for _ in own], adapter or self._name)
            for request, own in inputs.items()
        }

    def _adapter(self, request: LineRequest) -> str | None:
        try:
            return adapter_named(request.body.model, self._name, self._parser) or self._flags.get("adapter_name")
        except ApiError as error:
            error.args = (f"{error} Or run the job with that as its --name.",)
            raise

    def _output(self, request: LineRequest, response: Callable[[], Json]) -> OutputLine:
        body: Json = {}
        if not request.error:
            with request.failing():
                body = response()
        return OutputLine.of(request.line, request.custom_id, self.fingerprint, request.error or body)


def _prompt_settings(parser: RequestParser) -> dict[str, Any]:
    defaults = parser.defaults
    own = {
        "sampling": vars(defaults.sampling),
        "barred_at_first": sorted(defaults.barred_at_first),
        "unsupported": None,
    }
    return vars(defaults) | own | {"tokenizer": tokenizer_settings(parser.tokenizer)}
