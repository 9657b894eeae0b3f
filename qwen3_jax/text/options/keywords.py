"""The keywords of a call, and the checks that need neither a tokenizer nor a model."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, get_type_hints

import jax
import pydantic

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import optional_function, whole_number
from qwen3_jax.text.options.defaults import MOST_NEW_TOKENS
from qwen3_jax.text.options.help import refuse_unknown
from qwen3_jax.text.schemas import Schema, is_pydantic_class, tool_schemas
from qwen3_jax.text.tokenizer.efforts import checked_effort
from qwen3_jax.text.tokenizer.messages import Tool

_LARGEST_BIAS = 1e30


class TemplateOptions(TypedDict, total=False):
    """Those that go to the chat template."""

    enable_thinking: bool | None
    """Whether Qwen3 thinks before it answers."""
    reasoning_effort: str | None
    """One of none, minimal, low, medium, high, xhigh and max. It goes to a template that knows levels. Otherwise
    minimal, low and medium are thinking budgets of 256, 1,024 and 8,192 tokens."""
    tools: Sequence[Tool | Callable[..., Any]] | None
    """What the model may call: JSON schemas in OpenAI's form, or Python functions."""
    continue_final_message: bool | None
    """Go on with the last message, instead of answering it."""
    template_variables: Mapping[str, Any] | None
    """Further variables for the chat template."""


class ScoreOptions(TemplateOptions, total=False):
    """The keywords of `score` and `score_pairs`."""

    logprobs: int | None
    """Give each token's log-probability, and this many likeliest alternatives (it may be 0)."""


class AnswerOptions(TypedDict, total=False):
    """Each says what the answer must be. Thinking stays free."""

    json_schema: Schema | type[pydantic.BaseModel] | None
    """The answer is JSON that follows this schema or pydantic class."""
    regex: str | None
    """The answer matches this pattern."""
    choices: Sequence[str] | None
    """The answer is one of these strings."""


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`."""

    temperature: float | None
    """0 is greedy."""
    top_k: int | None
    """Sample among this many likeliest tokens; 0 is off."""
    top_p: float | None
    """Sample among the fewest tokens that have this much probability; 1 is off."""
    min_p: float | None
    """Drop the tokens that are less likely than this share of the best; 0 is off."""
    repetition_penalty: float | None
    """Divides the logit of each token in the prompt or the output; 1 is off."""
    presence_penalty: float | None
    """Is subtracted from the logit of each token in the output; 0 is off."""
    frequency_penalty: float | None
    """Is subtracted once for each time that the token is in the output; 0 is off."""


class Options(ScoreOptions, AnswerOptions, SamplingOptions, total=False):
    """The keywords of `generate`, `stream`, `send` and `Request`. None leaves one at the checkpoint's default."""

    max_new_tokens: int | None
    """If the checkpoint names none, a reply runs until its turn ends, and a plain text gets 1,024. A default also ends
    where the context or the cache does."""
    min_new_tokens: int | None
    """No end token is chosen before there are this many."""
    thinking_budget: int | None
    """After this many new tokens a reply's thinking is closed, and its answer follows."""
    logit_bias: Mapping[int, float] | None
    """From token ids to what is added to their logits."""
    stop: Sequence[str] | str | None
    """Strings at which the text ends. They skip a reply's thinking."""
    stop_token_ids: Sequence[int] | None
    """Ids at which the text ends."""
    ignore_eos: bool | None
    """Go on past the checkpoint's end tokens."""
    seed: int | None
    """Fresh for each call by default."""
    tool_choice: str | Tool | None
    """One of "auto", "none" and "required", or a tool's name. The last two are enforced."""
    parallel_tool_calls: bool | None
    """If False, a reply has one call at most."""
    logits_fn: Callable[..., jax.Array] | None
    """A JAX function `(logits, tokens, step) -> logits`, which runs in the compiled loop."""
    cache_salt: str | None
    """Only requests with the same salt share cached pages."""
    adapter_name: str | None
    """One of the model's named `adapters`."""


ANSWER_OPTIONS, TEMPLATE_OPTIONS = tuple(AnswerOptions.__annotations__), tuple(TemplateOptions.__annotations__)
FOR_REPLIES = (*TEMPLATE_OPTIONS, "thinking_budget")
"""These have no meaning for a plain text."""


def checked_options(options: Mapping[str, Any], allowed: type = Options) -> dict[str, Any]:
    """The options that are set."""
    if "do_sample" in options:
        raise Qwen3Error("There is no option 'do_sample'. A temperature above 0 samples, and 0 is greedy.")
    refuse_unknown(options, allowed)
    given = {name: value for name, value in options.items() if value is not None}
    optional_function("logits_fn", given.get("logits_fn"))
    return {name: _CHECKS[name](name, value) if name in _CHECKS else value for name, value in given.items()}


def overridden(general: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """`general | own`, in which any of `ANSWER_OPTIONS` takes the place of the others too."""
    replaced = ANSWER_OPTIONS if any(own.get(name) is not None for name in ANSWER_OPTIONS) else ()
    return {name: value for name, value in general.items() if name not in replaced} | dict(own)


def _checked_ids(name: str, ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    listed = ids if isinstance(ids, list | tuple | set | frozenset | range) else [ids]
    return [whole_number(f"each of {name}", token, least=0) for token in listed]


def _checked_biases(_: str, biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise Qwen3Error(f"logit_bias must be a dict from token ids to numbers, got {biases!r:.80}.")
    checked = {}
    for key, value in biases.items():
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20  # As JSON has its keys.
        token = whole_number("each key of logit_bias", int(key) if is_spelled else key, least=0)
        number: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
        if not (-_LARGEST_BIAS <= number <= _LARGEST_BIAS or number == -math.inf):
            raise Qwen3Error(f"logit_bias[{token}] must be a finite number, or -inf to bar the id, got {value!r:.80}.")
        checked[token] = float(number)
    return checked


def _must_be(wanted: str, is_right: Callable[[Any], bool]) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not is_right(value):
            raise Qwen3Error(f"{name} must be {wanted}, got {value!r:.80}.")
        return value

    return check


_BY_TYPE = {
    bool | None: _must_be("True or False", lambda value: isinstance(value, bool)),
    str | None: _must_be("a str", lambda value: isinstance(value, str)),
}
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **{name: _BY_TYPE[kind] for name, kind in get_type_hints(Options).items() if kind in _BY_TYPE},
    "max_new_tokens": functools.partial(whole_number, most=MOST_NEW_TOKENS),
    "min_new_tokens": functools.partial(whole_number, least=0, most=MOST_NEW_TOKENS),
    "thinking_budget": functools.partial(whole_number, least=0),
    "reasoning_effort": lambda _, effort: checked_effort(effort),
    "seed": functools.partial(whole_number, least=0, most=2**64 - 1),
    "logprobs": functools.partial(whole_number, least=0),
    "logit_bias": _checked_biases,
    "stop_token_ids": _checked_ids,
    "tools": lambda _, tools: tool_schemas(tools),
    "tool_choice": _must_be("'auto', 'none', 'required' or a tool's name", lambda it: isinstance(it, str | Mapping)),
    "json_schema": _must_be("a dict or a pydantic class", lambda it: isinstance(it, Mapping) or is_pydantic_class(it)),
    "choices": _must_be(
        "a list of strings, with at least one",
        lambda it: isinstance(it, list | tuple) and bool(it) and all(isinstance(each, str) for each in it),
    ),
}
"""`Sampling` checks its own values."""
