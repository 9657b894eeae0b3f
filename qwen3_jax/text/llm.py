"""A model with its tokenizer."""

import asyncio
import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, Self, Unpack, overload

import numpy as np

from qwen3_jax.checkpoint.companions import Companions, find_companions
from qwen3_jax.checkpoint.draft import MtpCheckpoint, load_draft_weights
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.checkpoint.locate.source import Location
from qwen3_jax.checkpoint.sentence_transformers import Pipeline, read_pipeline
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import user_path
from qwen3_jax.generation.edits_by_row import refuse_edits_by_row
from qwen3_jax.generation.speculation.choosing import AnyDraft
from qwen3_jax.model import Decoder, Lora
from qwen3_jax.text.chat import saved_chat
from qwen3_jax.text.chat.chat import Chat
from qwen3_jax.text.chat.replies import as_replies
from qwen3_jax.text.model_files import with_named_adapters
from qwen3_jax.text.options.help import describes
from qwen3_jax.text.options.keywords import Options, ScoreOptions
from qwen3_jax.text.request import Prompt, Request, RequestParser, as_batch
from qwen3_jax.text.results import display
from qwen3_jax.text.results.types import Completion, Score
from qwen3_jax.text.running.as_completed import as_completed
from qwen3_jax.text.running.call import Call
from qwen3_jax.text.running.stream import Stream
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.scoring import likelihood
from qwen3_jax.text.scoring.activations import text_activations
from qwen3_jax.text.scoring.embedding import Embedder
from qwen3_jax.text.scoring.reranker import Reranker
from qwen3_jax.text.sequence import TextSequence
from qwen3_jax.text.summary import describe
from qwen3_jax.text.tokenizer.messages import Message


class LLM:
    """Strings in, strings out. Made by `load`."""

    def __init__(
        self, name: str, source: Path, parser: RequestParser, runtime: Runtime, companions: Companions | None = None
    ):
        self._name, self._parser, self._runtime = name, parser, runtime
        self.source = source
        """The folder with the config and the other small files."""
        self.companions = companions or find_companions(Location(source), None)
        """Where each of those files is, as an adapter may bring its own."""
        self.tokenizer = parser.tokenizer
        self._pipelines: dict[Path, Pipeline] = {}

    @property
    def model(self) -> Decoder:
        return self._runtime.model

    def with_model(self, model: Decoder) -> Self:
        """This tokenizer and these settings around another model of the same config, say an edited or tuned one."""
        untied = dataclasses.replace(self.model.config, tied_head=False)  # As an adapter may leave it.
        if not isinstance(model, Decoder) or dataclasses.replace(model.config, tied_head=False) != untied:
            raise Qwen3Error(
                "with_model needs a Decoder with the config of llm.model, such as Decoder(llm.model.config, params); "
                f"got {getattr(model, 'config', type(model).__name__)}."
            )
        other = copy.copy(self)
        other._runtime = self._runtime.with_model(model)
        return other

    @property
    def draft(self) -> AnyDraft | None:
        return self._runtime.draft

    def with_draft(self, draft: AnyDraft | Literal["mtp"] | None, draft_tokens: int | None = None) -> Self:
        """This model with another draft, as `qj.generate` takes it, with its checkpoint's "mtp" head, or with none."""
        if isinstance(draft, str) and draft == "mtp":
            files = MtpCheckpoint(open_checkpoint(self.companions.model, None))
            draft = load_draft_weights(files, self.model, self._runtime.options.progress)
        other = copy.copy(self)
        other._runtime = self._runtime.with_draft(draft, draft_tokens)
        return other

    def with_adapters(self, adapters: Mapping[str, Lora | str | os.PathLike[str]]) -> Self:
        """This model with these named adapters in the place of its own, for `adapter_name`.

        Each is a `Lora`, a folder or a hub id. Other values of the same ranks and modules compile nothing.
        """
        other, settings = copy.copy(self), (self.companions, self.model.config, self._runtime.options)
        other._parser, loras = with_named_adapters(adapters, self._parser, *settings)
        other._runtime = self._runtime.with_adapters(loras)
        return other

    # A str is also a sequence of str, so the first and last of these overlap.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt | Request, *, n: None = None, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt | Request, *, n: int, **options: Unpack[Options]) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt | Request], *, n: int | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...
    @describes(Options)
    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Continues a string or token ids, or answers a list of messages. A `Request` adds options to one of those.

        A list of any of them, of any length, gives a list in the same order. All threads' requests share batches.
        `n` gives that many samples for each prompt, side by side in one list; the prompt is prefilled once.
        """
        requests, is_list = self._parse(prompt, n, options)
        results = Call(self._runtime, requests).finish()
        return results if is_list else results[0]

    async def agenerate(self, prompt: Any, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """`generate` for a task. Cancelling the task ends its requests."""
        requests, is_list = await asyncio.to_thread(self._parse, prompt, n, options)
        results = await Call(self._runtime, requests).afinish()
        return results if is_list else results[0]

    def reply(
        self,
        messages: Sequence[Message] | Request | Sequence[Sequence[Message] | Request],
        *,
        n: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """`generate` for a conversation or a list of them, as a `Reply` with its thinking and tool calls apart."""
        requests, is_list = self._parse(messages, n, options)
        with as_replies(requests) as replies:
            results = replies(Call(self._runtime, requests).finish())
        return results if is_list else results[0]

    async def areply(self, messages: Any, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """`reply` for a task. Cancelling the task ends its requests."""
        requests, is_list = await asyncio.to_thread(self._parse, messages, n, options)
        with as_replies(requests) as replies:
            results = replies(await Call(self._runtime, requests).afinish())
        return results if is_list else results[0]

    def as_completed(
        self, prompts: Iterable[Prompt | Request], **options: Unpack[Options]
    ) -> Iterator[tuple[int, Completion | Qwen3Error]]:
        """`generate` over any iterable: each prompt's index with its result, or with its own error, as it ends.

        At most 1,024 prompts are read ahead. Leaving the loop ends those that still run.
        """
        return as_completed(self._runtime, self._parser, prompts, options)

    def stream(self, prompt: Prompt | Request, **options: Unpack[Options]) -> Stream[Completion]:
        """`generate` for one prompt, as pieces of text that join to its result's `text`."""
        prompts, is_batch = as_batch(prompt)
        if is_batch:
            raise Qwen3Error(f"stream takes one prompt, got a batch of {len(prompts)}. Use generate for a batch.")
        return Stream(Call(self._runtime, self._parser.parse(prompts, options), streamed=True))

    def release(self) -> None:
        """Gives the memory of the cache's pages back. The next call takes what it needs again."""
        self._runtime.engine.release()

    def _parse(self, prompt: Any, n: int | None, options: Options) -> tuple[list[TextSequence], bool]:
        """Also says whether the caller expects a list."""
        prompts, is_batch = as_batch(prompt)
        return self._parser.parse(prompts, options, n=1 if n is None else n), is_batch or n is not None

    def score(self, prompt: Prompt, continuations: Sequence[str], **options: Unpack[ScoreOptions]) -> list[Score]:
        """How likely each continuation is after the prompt, which is read once. Each is tokenized by itself.

        Takes `logprobs`, and those options of `generate` that go to the chat template.
        """
        self._refuse_edits_by_row(continuations)
        return likelihood.score_continuations(self._runtime, self._parser, prompt, continuations, options)

    def score_pairs(self, pairs: Sequence[likelihood.Pair], **options: Unpack[ScoreOptions]) -> list[Score]:
        """`score` for any number of `(context, continuation)`, in their order. They are read without a cache."""
        self._refuse_edits_by_row(pairs)
        return likelihood.score_pairs(self._runtime, self._parser, pairs, options)

    def score_text(self, text: str, *, context: int | None = None) -> Score:
        """How likely each token but the first is. After `context` tokens, by default the model's, it starts afresh."""
        return likelihood.score_text(self._runtime, self._parser, text, context)

    def embed(
        self, texts: str | Sequence[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """A float32 vector for each text: `[texts, width]`, or `[width]` for a str.

        It is what the checkpoint's sentence-transformers files call for, or without them the last token's hidden state
        after the final norm. `prompt`, or the checkpoint's with that `prompt_name`, replaces its default prompt.
        """
        self._refuse_edits_by_row(texts)
        return embedder_of(self)(texts, prompt, prompt_name)

    def activations(
        self,
        texts: Prompt | Sequence[Prompt],
        names: str | Iterable[str] = "residual",
        *,
        layers: int | Sequence[int] | None = None,
    ) -> Any:
        """Each text's `model.activations`, at its length: `[layers, tokens, hidden]`; for several names, a dict.

        `layers` indexes the first axis. Texts are padded to a few widths, so that little is compiled.
        """
        self._refuse_edits_by_row(as_batch(texts)[0])
        return text_activations(self._runtime, self._parser, texts, names, layers)

    def rerank(self, query: str, documents: Sequence[str], *, instruction: str | None = None) -> np.ndarray:
        """With Qwen3's reranker, how well each document answers the query: from 0 to 1, in the documents' order.

        `instruction` says what counts as an answer. The default is for a web search.
        """
        self._refuse_edits_by_row(documents)
        reranker = Reranker(self._runtime, self._parser)
        return reranker.score(reranker.tokenize(query, documents, instruction))

    def _refuse_edits_by_row(self, texts: object) -> None:
        if not (isinstance(texts, str) or (isinstance(texts, Sized) and len(texts) <= 1)):
            refuse_edits_by_row(self.model, "texts that are scored or embedded share rows", "Pass one at a time")

    def chat(self, system: str | None = None, **options: Unpack[Options]) -> Chat:
        """A new conversation. `options` are `generate`'s, and hold for each turn that does not set them itself."""
        if system is not None and not isinstance(system, str):
            raise Qwen3Error(f"system must be a str, got {system!r:.80}.")
        messages = [] if system is None else [{"role": "system", "content": system}]
        return Chat(self._runtime, self._parser, messages, options)

    def open_chat(self, path: str | os.PathLike[str], **options: Unpack[Options]) -> Chat:
        """A conversation that `Chat.save` stored with this model. `options` replace the stored ones."""
        saved = saved_chat.read(user_path(path), self._runtime, options)
        return Chat(self._runtime, self._parser, saved.messages, saved.options, saved.prefix)

    def __repr__(self) -> str:
        return f"LLM({self._name!r}, dtype={self.model.dtype})"

    def _repr_html_(self) -> str:
        return display.summary(self._name, describe(self._runtime, self._parser.defaults))


def parts_of(llm: LLM) -> tuple[RequestParser, Runtime]:
    """For the server, which checks a request and runs it in separate steps."""
    return llm._parser, llm._runtime


def embedder_of(llm: LLM, adapter: str | None = None, runtime: Runtime | None = None) -> Embedder:
    """Its modules are read at first use, as a model with some that are not implemented can still generate and score."""
    parser = llm._parser.for_adapter(adapter)
    if (folder := parser.embedding_folder) not in llm._pipelines:
        llm._pipelines[folder] = read_pipeline(folder, llm.model.config.hidden_size)
    return Embedder((runtime or llm._runtime).adapted(adapter), parser, llm._pipelines[folder])
