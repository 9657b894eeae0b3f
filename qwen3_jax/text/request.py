"""Checking a call's prompts and options, which needs no weights."""

import dataclasses
import hashlib
import numbers
import secrets
import struct
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import jax
import numpy as np
from jax.experimental import multihost_utils

from qwen3_jax.errors import ContextLengthError, Qwen3Error
from qwen3_jax.generation.sampling_params import SamplingParams
from qwen3_jax.inputs import token_ids, whole_number
from qwen3_jax.sampling import Sampling
from qwen3_jax.text.grammar.constraint import constraint_of
from qwen3_jax.text.options.defaults import MOST_NEW_TOKENS, SAMPLING_NAMES, GenerationDefaults
from qwen3_jax.text.options.keywords import FOR_REPLIES, TEMPLATE_OPTIONS, Options, checked_options, overridden
from qwen3_jax.text.parsing.stop_strings import checked_stop_strings
from qwen3_jax.text.sequence import TextSequence
from qwen3_jax.text.tokenizer.efforts import BUDGETS
from qwen3_jax.text.tokenizer.messages import Message, checked_messages
from qwen3_jax.text.tokenizer.tags import END_THINK, TAGS, THINK
from qwen3_jax.text.tokenizer.tokenizer import (
    Tokenizer,
    chat_template,
    encode_pieces,
    fewest_tokens,
    last_turn_start,
    prompt_ends_with,
    render_pieces,
    special_tokens,
    turn_end,
)

Prompt = str | Sequence[Message] | Sequence[int]

DEFAULT_NEW_TOKENS = 1024
"""For a plain text, which may never end. A reply runs until its turn does."""


class Request:
    """A prompt with options of its own, which override those of the call that it is passed to."""

    def __init__(self, prompt: Prompt, **options: Unpack[Options]):
        self.prompt = prompt
        """A string, a list of messages, or token ids."""
        self.options = checked_options(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r:.40}" for name, value in self.options.items())
        return f"Request({self.prompt!r:.80}{options})"


@dataclasses.dataclass(frozen=True)
class RequestParser:
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    context: int | None
    """None with a window, where a text may be of any length."""
    vocab_size: int
    """The model's."""
    max_context: int
    """The model's, with a window too."""
    embedding_folder: Path
    """Where any of sentence-transformers' files lie."""
    adapters: Mapping[str, "RequestParser"] = dataclasses.field(default_factory=dict)
    """For the requests of each named one."""

    def for_adapter(self, name: str | None) -> "RequestParser":
        if name is not None and name not in self.adapters:
            known = f"Use one of {', '.join(self.adapters)}" if self.adapters else "Load it with adapters="
            raise Qwen3Error(f"adapter_name is {name!r:.80}, but the model has no such adapter. {known}.")
        return self if name is None else self.adapters[name]

    def parse(
        self,
        prompts: Sequence[Prompt | Request],
        options: Options,
        n: int = 1,
        *,
        cut_to_fit: bool = False,
        first: int = 0,
    ) -> list[TextSequence]:
        """The `n` samples of a prompt lie side by side.

        With `cut_to_fit`, a `max_new_tokens` beyond the context or the cache is no error, and the text ends with them.
        `first` is the place of these prompts in their call, on which their seeds depend.
        """
        shared, n = checked_options(options), whole_number("n", n, least=1)
        call_seed = shared["seed"] if "seed" in shared else _fresh_seed()
        requests = []
        for index, each in enumerate(prompts, first):
            prompt, own = (each.prompt, checked_options(each.options)) if isinstance(each, Request) else (each, {})
            name = "prompt" if len(prompts) == 1 else f"prompt[{index}]"
            try:
                given = overridden(shared, own)
                request = self.for_adapter(given.get("adapter_name"))._parse_one(prompt, name, given, cut_to_fit)
            except Qwen3Error as error:
                raise error if len(prompts) == 1 or name in str(error) else type(error)(f"{name}: {error}") from None
            source = (own["seed"], 0) if "seed" in own else (call_seed, index)
            for sample in range(n):
                params = dataclasses.replace(request.params, key=_key(*source, sample))
                requests.append(dataclasses.replace(request, params=params))
        return requests

    def encode_prompt(self, prompt: Prompt, name: str, options: Mapping[str, Any]) -> list[int]:
        for_template = {key: options[key] for key in TEMPLATE_OPTIONS if options.get(key) is not None}
        if options.get("tool_choice") == "none":
            for_template.pop("tools", None)
        if not (isinstance(prompt, str) or _are_ids(prompt)):
            messages: Any = prompt
            if options.get("thinking_budget") == 0:
                for_template.setdefault("enable_thinking", False)
            tokens = self.encode_chat(messages, name, **for_template)
            if messages[-1]["role"] == "assistant" and "continue_final_message" not in for_template:
                warnings.warn(
                    "The messages end with the assistant's, so the model starts another turn after it. Pass "
                    "continue_final_message=True to have it go on with that one, or False to keep this.",
                    stacklevel=5,
                )
            return tokens
        if for_replies := [key for key in FOR_REPLIES if options.get(key) is not None]:
            raise Qwen3Error(
                f"{for_replies[0]} acts through the chat template, but {name} is a plain string or token "
                "ids, which are continued as they are. Pass messages: [{'role': 'user', 'content': ...}]."
            )
        if isinstance(prompt, str):
            return self.encode(prompt, name, add_special_tokens=True)
        return self.ids(prompt, name)

    def ids(self, given: Any, name: str) -> list[int]:
        if (ids := token_ids(name, _as_array(name, given), self.vocab_size)).ndim != 1 or not ids.size:
            raise Qwen3Error(f"{name} must be one row of token ids, got shape {ids.shape}.")
        return ids.tolist()

    def encode_chat(self, messages: Sequence[Message], name: str, **options: Any) -> list[int]:
        pieces = render_pieces(self.tokenizer, messages, **options)
        return self._encode("".join(pieces), name, lambda: encode_pieces(self.tokenizer, pieces))

    def encode_prompts(self, prompts: Sequence[Prompt], name: str) -> list[list[int]]:
        return [self.encode_prompt(prompt, f"{name}[{index}]", {}) for index, prompt in enumerate(prompts)]

    def encode(self, text: str, name: str, *, add_special_tokens: bool) -> list[int]:
        return self._encode(text, name, lambda: self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _encode(self, text: str, name: str, encode: Callable[[], list[int]]) -> list[int]:
        if self.context and len(text) > self.context and fewest_tokens(self.tokenizer, text) > self.context:
            raise self._too_long(f"{name} has {len(text):,} characters")
        tokens = encode()
        if not text or not tokens:
            raise Qwen3Error(f"{name} is empty. Give some text.")
        self._check_ids(name, tokens)
        return tokens

    def check_fits(self, tokens: int, what: str) -> None:
        if self.context and tokens > self.context:
            raise self._too_long(what)

    def sampling_of(self, options: Mapping[str, Any]) -> Sampling:
        changes = {key: options[key] for key in SAMPLING_NAMES if key in options}
        return dataclasses.replace(self.defaults.sampling, **changes)

    def _parse_one(self, prompt: Any, name: str, given: dict[str, Any], cut_to_fit: bool) -> TextSequence:
        if given.get("tool_choice") == "none":
            given.pop("tools", None)
        sampling = self.sampling_of(given)
        stops = checked_stop_strings(given.get("stop", self.defaults.stop))
        for key in ("logit_bias", "stop_token_ids"):
            self._check_ids(key, given.get(key, ()))
        whole_number("logprobs", given.get("logprobs", 0), least=0, most=self.vocab_size)
        tokens = self.encode_prompt(prompt, name, given)
        messages = None if isinstance(prompt, str) or _are_ids(prompt) else prompt
        for unsupported in self.defaults.unsupported:
            unsupported.refuse_if_it_acts(sampling, len(tokens))
        asked = given.get("max_new_tokens")
        limit = self._token_limit(len(tokens), asked, is_reply=messages is not None, cut_to_fit=cut_to_fit)
        if (least := given.get("min_new_tokens", 0)) > limit:
            raise Qwen3Error(f"min_new_tokens is {least}, but max_new_tokens is {limit}. Raise that, or ask for fewer.")
        ends = self._end_tokens(stops, given, is_reply=messages is not None)
        constraint = constraint_of(given, self.tokenizer, self.vocab_size, tokens, ends, is_reply=messages is not None)
        if constraint and "stop" not in given:  # The checkpoint's would cut the answer short.
            stops = ()
        bias = given.get("logit_bias", {})
        params = SamplingParams(
            sampling=sampling,
            max_new_tokens=limit,
            min_new_tokens=given.get("min_new_tokens", 0 if constraint else self._fewest_tokens(len(tokens))),
            end_tokens=ends,
            logit_bias={**self.defaults.logit_bias, **bias},
            bias_before_penalties={
                id: value for id, value in self.defaults.bias_before_penalties.items() if id not in bias
            },
            barred_at_first=self.defaults.barred_at_first.difference(bias),
            logprobs=given.get("logprobs"),
        )
        return TextSequence(
            prompt=tokens,
            params=params,
            limit_is_default=asked is None or cut_to_fit,
            pause_at=self._thinking_pause(tokens, given),
            logits_fn=given.get("logits_fn"),
            adapter_name=given.get("adapter_name"),
            cache_salt=given.get("cache_salt", ""),
            # Templates write an earlier reply otherwise than it was prompted, so the next prompt agrees only up to it.
            snapshot_at=0 if messages is None else last_turn_start(self.tokenizer, tokens, ignored=TAGS),
            tokenizer=self.tokenizer,
            stops=stops,
            options=given,
            messages=messages,
            constraint=constraint,
            in_thinking=messages is not None and self._is_in_thinking(tokens, messages, given),
        )

    def _thinking_pause(self, prompt: list[int], given: Mapping[str, Any]) -> int | None:
        budget, effort = given.get("thinking_budget"), given.get("reasoning_effort")
        if budget is None and effort and not chat_template(self.tokenizer, given.get("tools")).knows_efforts:
            budget = BUDGETS.get(effort)
        if budget is None or prompt_ends_with(self.tokenizer, prompt, END_THINK):
            return None
        return max(budget, 1)  # The first token shows whether the model thinks at all.

    def _is_in_thinking(self, prompt: list[int], messages: Sequence[Message], given: Mapping[str, Any]) -> bool:
        """Models that always think have the opening tag at the end of their prompt."""
        begun = checked_messages(messages[-1:])[0]["content"] if given.get("continue_final_message") else ""
        has_begun = begun.lstrip().startswith(THINK) and END_THINK not in begun
        return has_begun or prompt_ends_with(self.tokenizer, prompt, THINK)

    def _check_ids(self, name: str, ids: Any) -> None:
        if (largest := max(ids, default=0)) >= self.vocab_size:
            raise Qwen3Error(f"{name} has the id {largest}, but the model's ids are 0..{self.vocab_size - 1}.")

    def _end_tokens(self, stops: tuple[str, ...], given: Mapping[str, Any], *, is_reply: bool) -> frozenset[int]:
        # A stop string that spells just a special token is an end token. Tags are part of the text.
        special = special_tokens(self.tokenizer)
        ends = [
            *given.get("stop_token_ids", ()),
            *(special[stop] for stop in stops if stop in special and stop not in TAGS),
        ]
        if not given.get("ignore_eos"):
            ends += self.defaults.eos_token_ids
            # Fine-tunes often keep the end tokens of their base model, which knew no turns.
            if is_reply and (end := turn_end(self.tokenizer, given.get("tools"))) is not None:
                ends.append(end)
        return frozenset(ends)

    def _token_limit(self, length: int, asked: int | None, *, is_reply: bool, cut_to_fit: bool) -> int:
        if asked is not None and not cut_to_fit:
            self.check_fits(
                length + asked, f"The prompt's {length} tokens plus max_new_tokens={asked} make {length + asked}"
            )
            return asked
        self.check_fits(length + 1, f"The prompt has {length} tokens and needs room for one more")
        default = asked or self.defaults.max_new_tokens
        if default is None and (max_length := self.defaults.max_length):
            if length >= max_length:
                raise Qwen3Error(
                    f"The prompt has {length} tokens, but the checkpoint's max_length is {max_length}. Pass "
                    "max_new_tokens, which takes its place."
                )
            default = min(max_length - length, MOST_NEW_TOKENS)
        default = default or (self.max_context if is_reply else DEFAULT_NEW_TOKENS)
        return min(default, self.context - length) if self.context else default

    def _fewest_tokens(self, length: int) -> int:
        least = self.defaults.min_new_tokens
        return max(self.defaults.min_length - length, 0) if least is None else least

    def _too_long(self, what: str) -> ContextLengthError:
        return ContextLengthError(
            f"{what}, but the model's context is {self.context} tokens. Use less, or load the model with a window "
            "or with RoPE scaling."
        )


def as_batch(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch. A list of dicts is one conversation, and one of ids one text."""
    if isinstance(prompt, str | Request) or _are_ids(prompt):
        return [prompt], False
    if isinstance(prompt, Sequence) and not prompt:
        raise Qwen3Error("prompt is an empty list. Give some text, messages, or a list of either.")
    if isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping):
        return [prompt], False
    if isinstance(prompt, Sequence) and all(isinstance(row, Sequence | Request) or _are_ids(row) for row in prompt):
        return list(prompt), True
    raise Qwen3Error(
        f"prompt must be a str, a list of messages, token ids, a Request, or a list of those, got {prompt!r:.80}."
    )


def _are_ids(prompt: Any) -> bool:
    if isinstance(prompt, np.ndarray | jax.Array):
        return prompt.dtype.kind in "iu"
    return isinstance(prompt, list | tuple | range) and bool(prompt) and isinstance(prompt[0], numbers.Integral)


def _as_array(name: str, ids: Any) -> np.ndarray:
    try:
        return np.asarray(ids)
    except ValueError:
        raise Qwen3Error(f"{name} must be one row of token ids, got {ids!r:.80}.") from None


def _fresh_seed() -> int:
    """Several hosts must all draw the same tokens."""
    halves = np.array([secrets.randbits(32), secrets.randbits(32)], np.uint32)
    high, low = multihost_utils.broadcast_one_to_all(halves) if jax.process_count() > 1 else halves
    return int(high) << 32 | int(low)


def _key(seed: int, prompt: int, sample: int) -> tuple[int, int]:
    """Made on the host, so that nothing is compiled."""
    return struct.unpack("<II", hashlib.sha256(struct.pack("<QQQ", seed, prompt, sample)).digest()[:8])
