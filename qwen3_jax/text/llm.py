"""A model with its tokenizer."""

import copy
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, overload

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model import Decoder
from qwen3_jax.text import display, scoring
from qwen3_jax.text.chat import saved_chat
from qwen3_jax.text.chat.chat import Chat
from qwen3_jax.text.files import user_path
from qwen3_jax.text.job import Job
from qwen3_jax.text.request import Options, Prompt, RequestReader, as_batch
from qwen3_jax.text.results import Completion, Score, Stream
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.summary import describe


class LLM:
    """Strings in, strings out. Made by `load`."""

    def __init__(self, name: str, source: Path, reader: RequestReader, runtime: Runtime):
        self._name, self._reader, self._runtime = name, reader, runtime
        self.source = source
        """The folder with the tokenizer and the other small files."""
        self.tokenizer = reader.tokenizer

    @property
    def model(self) -> Decoder:
        return self._runtime.model

    def with_model(self, model: Decoder) -> Self:
        """This tokenizer and these settings around another model of the same config, say an edited or tuned one."""
        if not isinstance(model, Decoder) or model.config != self.model.config:
            raise Qwen3Error(
                "with_model needs a Decoder with the config of llm.model, such as Decoder(llm.model.config, params); "
                f"got {getattr(model, 'config', type(model).__name__)}."
            )
        other = copy.copy(self)
        other._runtime = self._runtime.with_model(model)
        return other

    # A str is also a sequence of str, so the first and last of these overlap.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, n: None = None, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[Options]) -> list[Completion]: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, n: int | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, *, n: int | None = None, **options: Unpack[Options]) -> Any:
        """Continues a string, or answers a list of messages. A list of either is a batch, and gives a list.

        Options, whose defaults come from the checkpoint's `generation_config.json`:
            max_new_tokens: 1,024 if the checkpoint names none, and at most what the context leaves.
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty: as in `Sampling`; 0 is greedy.
            stop: a string, or several, at which the text ends.
            seed: fresh on each call if None.
            enable_thinking, tools: passed to the chat template.
            logprobs: k, for each token's log-probability and its k likeliest alternatives.
            logits_fn: a JAX function (logits, tokens, step) -> logits, run in the compiled loop.
            n: samples for each prompt, from one prefill. Gives one list, a prompt's samples side by side.
        """
        prompts, is_batch = as_batch(prompt)
        request = self._reader.read(prompts, options, n=1 if n is None else n)
        results = Job(self._runtime, self.tokenizer, request).finish()
        return results if is_batch or n is not None else results[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream[Completion]:
        """`generate` for one prompt, as pieces of text that join to its result's `text`."""
        prompts, is_batch = as_batch(prompt)
        if is_batch:
            raise Qwen3Error(f"stream takes one prompt, got a batch of {len(prompts)}. Use generate for a batch.")
        job = Job(self._runtime, self.tokenizer, self._reader.read(prompts, options))

        def pieces() -> Generator[str, None, Completion]:
            yield from job.pieces()
            return job.results()[0]

        return Stream(pieces())

    def score(
        self, prompt: Prompt, continuations: Sequence[str], **options: Unpack[scoring.ScoreOptions]
    ) -> list[Score]:
        """How likely each continuation is after the prompt, which is read once. Each is tokenized by itself.

        Takes `logprobs`, `enable_thinking` and `tools`, as `generate` does.
        """
        return scoring.score_continuations(self._runtime, self._reader, prompt, continuations, options)

    def chat(self, system: str | None = None, **options: Unpack[Options]) -> Chat:
        """A new conversation. `options` are `generate`'s, and hold for each turn that does not set them itself."""
        if system is not None and not isinstance(system, str):
            raise Qwen3Error(f"system must be a str, got {system!r:.80}.")
        messages = [] if system is None else [{"role": "system", "content": system}]
        return Chat(self._runtime, self._reader, messages, options)

    def open_chat(self, path: str | os.PathLike[str], **options: Unpack[Options]) -> Chat:
        """A conversation that `Chat.save` stored with this model. `options` replace the stored ones."""
        saved = saved_chat.read(user_path(path), self._runtime)
        return Chat(self._runtime, self._reader, saved.messages, saved.options | options, saved.prefix)

    def __repr__(self) -> str:
        return f"LLM({self._name!r}, dtype={self.model.dtype})"

    def _repr_html_(self) -> str:
        return display.summary(self._name, describe(self._runtime, self._reader.defaults))
