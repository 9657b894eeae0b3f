"""Checking a call's prompts and options, which needs no weights."""

import dataclasses
import difflib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import jax
import numpy as np
from jax.experimental import multihost_utils

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import optional_function, whole_number
from qwen3_jax.sampling import Sampling
from qwen3_jax.text.defaults import MOST_NEW_TOKENS, SAMPLING_NAMES, GenerationDefaults
from qwen3_jax.text.stop_strings import checked_stop_strings
from qwen3_jax.text.tokenizer.messages import Message, Tool
from qwen3_jax.text.tokenizer.tokenizer import Tokenizer, fewest_tokens, special_tokens, turn_end

Prompt = str | Sequence[Message]

DEFAULT_NEW_TOKENS = 1024
_WHOLE_NUMBERS = {"max_new_tokens": (1, MOST_NEW_TOKENS), "seed": (0, 2**64 - 1), "logprobs": (0, None)}


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `send`. None leaves one at its default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    enable_thinking: bool | None
    tools: Sequence[Tool] | None
    logprobs: int | None
    logits_fn: Callable[..., jax.Array] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[list[int]]
    max_new_tokens: int
    sampling: Sampling
    key: np.ndarray | None
    """None when greedy."""
    stops: tuple[str, ...]
    end_tokens: list[frozenset[int]]
    """For each prompt."""
    logprobs: int | None
    logits_fn: Callable[..., jax.Array] | None
    n: int

    @property
    def eos_token_ids(self) -> list[int]:
        """Those that end every row, which are all that the device looks for."""
        return sorted(frozenset.intersection(*self.end_tokens))


@dataclasses.dataclass(frozen=True)
class RequestReader:
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    context: int | None
    """None with a window, where a text may be of any length."""

    def read(self, prompts: Sequence[Prompt], options: Options, n: int = 1) -> Request:
        given = checked_options(options)
        changes = {name: given[name] for name in SAMPLING_NAMES if name in given}
        sampling = dataclasses.replace(self.defaults.sampling, **changes)
        stops = checked_stop_strings(given.get("stop", self.defaults.stop))
        names = ["prompt"] if len(prompts) == 1 else [f"prompt[{index}]" for index in range(len(prompts))]
        encoded = [self.encode_prompt(prompt, name, options) for prompt, name in zip(prompts, names, strict=True)]
        return Request(
            prompts=encoded,
            max_new_tokens=self._token_limit(max(map(len, encoded)), given.get("max_new_tokens")),
            sampling=sampling,
            key=_key(given.get("seed")) if sampling.temperature > 0 else None,
            stops=stops,
            end_tokens=self._end_tokens(prompts, stops, given.get("tools")),
            logprobs=given.get("logprobs"),
            logits_fn=given.get("logits_fn"),
            n=whole_number("n", n, least=1),
        )

    def encode_prompt(self, prompt: Prompt, name: str, options: Options) -> list[int]:
        tools, enable_thinking = options.get("tools"), options.get("enable_thinking")
        if isinstance(prompt, str):
            if tools is not None or enable_thinking is not None:
                raise Qwen3Error(
                    f"enable_thinking and tools act through the chat template, but {name} is a plain string, which is "
                    "continued as it is. Pass messages: [{'role': 'user', 'content': ...}]."
                )
            return self.encode(prompt, name, add_special_tokens=True)
        text = self.tokenizer.render_chat(prompt, tools=tools, enable_thinking=enable_thinking)
        return self.encode(text, name, add_special_tokens=False)

    def encode(self, text: str, name: str, *, add_special_tokens: bool) -> list[int]:
        if self.context and len(text) > self.context and fewest_tokens(self.tokenizer, text) > self.context:
            raise self._too_long(f"{name} has {len(text):,} characters")
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if not text or not tokens:
            raise Qwen3Error(f"{name} is empty. Give some text.")
        return tokens

    def check_fits(self, tokens: int, what: str) -> None:
        if self.context and tokens > self.context:
            raise self._too_long(what)

    def _end_tokens(
        self, prompts: Sequence[Prompt], stops: tuple[str, ...], tools: Sequence[Tool] | None
    ) -> list[frozenset[int]]:
        # Special tokens never reach the text, so a stop string that spells one has to end the row by its id.
        special = special_tokens(self.tokenizer) if stops else {}
        spelled = [special[stop] for stop in stops if stop in special]
        of_text = of_reply = frozenset([*self.defaults.eos_token_ids, *spelled])
        # Fine-tunes often keep the end tokens of their base model, which knew no turns.
        has_replies = not all(isinstance(prompt, str) for prompt in prompts)
        if has_replies and (end := turn_end(self.tokenizer, tools)) is not None:
            of_reply = of_text | {end}
        return [of_text if isinstance(prompt, str) else of_reply for prompt in prompts]

    def _token_limit(self, longest: int, asked: int | None) -> int:
        if asked is not None:
            self.check_fits(
                longest + asked, f"The prompt's {longest} tokens plus max_new_tokens={asked} make {longest + asked}"
            )
            return asked
        self.check_fits(longest + 1, f"The prompt has {longest} tokens and needs room for one more")
        default = self.defaults.max_new_tokens or DEFAULT_NEW_TOKENS
        return min(default, self.context - longest) if self.context else default

    def _too_long(self, what: str) -> Qwen3Error:
        return Qwen3Error(
            f"{what}, but the model's context is {self.context} tokens. Use less, or load the model with a window "
            "or with RoPE scaling."
        )


def as_batch(prompt: Prompt | Sequence[Prompt]) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch. A list of dicts is one conversation."""
    if isinstance(prompt, str):
        return [prompt], False
    if isinstance(prompt, Sequence) and not prompt:
        raise Qwen3Error("prompt is an empty list. Give some text, messages, or a list of either.")
    if isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping):
        return [prompt], False
    if isinstance(prompt, Sequence) and all(isinstance(row, Sequence) for row in prompt):
        return list(prompt), True
    raise Qwen3Error(
        f"prompt must be a str, a list of messages, or a list of either, got {prompt!r:.80}. "
        "qj.generate takes token ids."
    )


def checked_options(options: Mapping[str, Any], allowed: type = Options) -> dict[str, Any]:
    """The options that are set."""
    known = list(allowed.__annotations__)
    for name in options:
        if name == "do_sample":
            raise Qwen3Error("There is no option 'do_sample'. A temperature above 0 samples, and 0 is greedy.")
        if name not in known:
            closest = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {closest[0]}?" if closest else f"The options are {', '.join(known)}."
            raise Qwen3Error(f"There is no option {name!r}. {advice}")
    given = {name: value for name, value in options.items() if value is not None}
    for name, (least, most) in _WHOLE_NUMBERS.items():
        if name in given:
            given[name] = whole_number(name, given[name], least=least, most=most)
    optional_function("logits_fn", given.get("logits_fn"))
    return given


def _key(seed: int | None) -> np.ndarray:
    """The bits of `jax.random.key(seed)`, made on the host so that nothing is compiled."""
    key = np.array(divmod(secrets.randbits(64) if seed is None else seed, 2**32), np.uint32)
    return multihost_utils.broadcast_one_to_all(key) if seed is None and jax.process_count() > 1 else key
