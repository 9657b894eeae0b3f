"""The decoding loop. `generate` runs it to the end at once; streaming runs the same program a few tokens at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float32, Int8, Int32

from qwen3_jax import inputs, sharding
from qwen3_jax.backend import Choice
from qwen3_jax.cache import Cache
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation import steps
from qwen3_jax.generation.chunks import Progress
from qwen3_jax.generation.results import FinishReason, Output
from qwen3_jax.generation.room import writable_cache
from qwen3_jax.generation.scoring import logprobs_of
from qwen3_jax.generation.stepwise import read_prompt
from qwen3_jax.inputs import Ints
from qwen3_jax.memory import require_memory
from qwen3_jax.model import Decoder
from qwen3_jax.model.activations import Activations, as_pytree, checked_sites, same_shape
from qwen3_jax.sampling import Logits, Sampling, may_need_no_branch, penalize, sample

LogitsFn = Callable[[Logits, Int32[Array, "batch new"], Int32[Array, ""]], Logits]
"""`logits_fn(logits, tokens, step)` gives the logits to choose from. `tokens[:, :step]` are the new tokens so far."""

_IN_PROMPT, _IN_OUTPUT = 1, 2
_END_TOKENS_STEP = 8
_BURST_BYTES = 10e9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """How tokens are chosen and when a row ends. All of it is traced, so other values compile nothing."""

    sampling: Sampling
    key: Any
    max_new_tokens: Int32[ArrayLike, ""]
    eos_token_ids: Int32[Array, " padded"]
    allowed: Bool[ArrayLike, " vocab"] | None
    logits_fn: LogitsFn | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    step: Int32[Array, ""]
    token: Int32[Array, " batch"]
    """Each row's newest token, which is not in the cache yet. At first, the last token of the prompt."""
    history: Int8[Array, "batch vocab"]
    """Where each id last appeared, for the penalties."""
    output: Output


@dataclasses.dataclass(frozen=True)
class Run:
    choice: Choice
    burst: int
    """See `burst_length`."""
    rules: Rules
    state: State
    cache: Cache

    @property
    def output(self) -> Output:
        return self.state.output


def start(
    model: Decoder,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    max_new_tokens: int,
    sampling: Sampling | None = None,
    key: ArrayLike | None = None,
    eos_token_ids: int | Sequence[int] | ArrayLike = (),
    kv_dtype: DTypeLike | None = None,
    capacity: int | None = None,
    window: int | None = None,
    keep_first: int = 0,
    cache: Cache | None = None,
    donate: bool = False,
    backend: str = "auto",
    n: int = 1,
    logprobs: int | None = None,
    logits_fn: LogitsFn | None = None,
    record: str | Sequence[str] = (),
    progress: Progress | None = None,
    buffer_size: int | None = None,
    allowed: np.ndarray | None = None,
    earlier_tokens: np.ndarray | None = None,
) -> Run:
    """Checks the arguments of `generate` and reads the prompt, up to its last token. Three more serve the text floor.

    `buffer_size` is the width of the output, so that one program serves every `max_new_tokens` up to it. Only ids
    that are `allowed` are chosen. `earlier_tokens` are those in `cache`, padded with -1, for the repetition penalty.
    """
    vocab_size = steps.vocab_size(model)
    tokens, lengths = inputs.prompt(tokens, lengths, vocab_size)
    max_new_tokens = inputs.whole_number("max_new_tokens", max_new_tokens, most=2**31 - 1)
    buffer_size = inputs.whole_number("buffer_size", buffer_size or max_new_tokens, least=max_new_tokens)
    n, record = inputs.whole_number("n", n), checked_sites(record)
    if logprobs is not None:
        logprobs = inputs.whole_number("logprobs", logprobs, least=0, most=vocab_size)
    rules = Rules(
        _checked_sampling(sampling, key),
        key,
        np.int32(max_new_tokens),
        _padded_end_tokens(eos_token_ids, vocab_size),
        allowed,
        None if logits_fn is None else as_pytree("logits_fn", logits_fn, ("logits", "tokens", "step")),
    )
    choice = steps.choose(backend, model, len(tokens) * n, record)
    cache = writable_cache(
        model, cache, tokens, lengths, max_new_tokens, donate, kv_dtype, capacity, window, keep_first
    )
    _require_output_memory(model, cache, n, buffer_size, logprobs, record)

    # The loop reads the prompt's last token, so choosing a token is compiled once, and not for each width of prompt.
    if tokens.shape[1] > 1:
        _, cache = read_prompt(model, choice, tokens, lengths - 1, cache, progress=progress)
    if n > 1:
        cache = cache.repeat(n)
    last = inputs.namespace(tokens, lengths).take_along_axis(tokens, lengths[:, None] - 1, axis=1)[:, 0]
    in_prompt = _ids_in_prompt(tokens, lengths, earlier_tokens, vocab_size)
    state = _first_state(model, cache, last, in_prompt, buffer_size, logprobs, record)
    return Run(choice, burst_length(model), jax.device_put(rules), state, cache)


def advance(model: Decoder, run: Run, steps: int) -> Run:
    """Launches up to `steps` more tokens. This uses up `run.cache`, while `run.output` stays readable."""
    state, cache = _advance(model, run.choice, run.burst, run.rules, run.state, run.cache, np.int32(steps))
    return dataclasses.replace(run, state=state, cache=cache)


def burst_length(model: Decoder) -> int:
    """How many tokens run between two looks at whether to go on. Ask `advance` for a multiple of it.

    A GPU waits about 30 us for the host at each look, but may run the rest of a burst in vain after an end token.
    """
    if jax.default_backend() != "gpu":
        return 1
    weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
    return next((length for length in (8, 4, 2) if length * weight_bytes <= _BURST_BYTES), 1)


@jax.jit(static_argnames=("choice", "burst"), donate_argnames="cache")
@sharding.on_mesh
def _advance(
    model: Decoder, choice: Choice, burst: int, rules: Rules, state: State, cache: Cache, count: Array
) -> tuple[State, Cache]:
    """Up to `count` steps: in bursts with no branch in them for as long as that works, and the rest one by one."""
    last_step = state.step + jnp.minimum(count, rules.max_new_tokens - state.step)

    def has_steps(state: State, needed: int) -> Array:
        return (last_step - state.step >= needed) & (state.output.finish_reasons == FinishReason.RUNNING).any()

    def step(carry: tuple[State, Cache], branch: bool = True) -> tuple[State, Cache]:
        return _next_token(model, choice, rules, *carry, branch=branch)

    def run_burst(carry: tuple[State, Cache, Array]) -> tuple[State, Cache, Array]:
        state, cache = lax.fori_loop(0, burst, lambda _, inner: step(inner, branch=False), carry[:2])
        return state, cache, state.step == carry[0].step + burst

    # A sampled step of a burst may have to be run again, which would put its token into a recurrent state twice.
    sampled = rules.key is not None
    if (burst > 1 or (jax.default_backend() == "gpu" and sampled)) and not (sampled and cache.recurrent):
        start = (state, cache, may_need_no_branch(rules.sampling))
        state, cache, _ = lax.while_loop(lambda carry: carry[2] & has_steps(carry[0], burst), run_burst, start)
    return lax.while_loop(lambda carry: has_steps(carry[0], 1), step, (state, cache))


# Both loops call this, and as a jitted function it is traced and lowered once.
_decode = jax.jit(steps.decode, static_argnums=(1, 5))


def _next_token(
    model: Decoder, choice: Choice, rules: Rules, state: State, cache: Cache, *, branch: bool
) -> tuple[State, Cache]:
    """One step. If every row has ended, or the choice needs a `branch` that it may not take, nothing is taken from it.

    Unless the cache has a recurrent state, the step can then be run again: it would fill its slot in the same way.
    """
    output = state.output
    running = output.finish_reasons == FinishReason.RUNNING
    logits, after, recorded = _decode(model, choice, state.token, running, cache, tuple(output.activations))
    key = None if rules.key is None else jax.random.fold_in(rules.key, state.step)
    token, sound, settled = sample(_adjusted(logits, rules, state), rules.sampling, key, rows=running, branch=branch)
    moved = running & settled
    cache = dataclasses.replace(after, lengths=cache.lengths + moved)

    endings = {
        FinishReason.NAN: ~sound,
        FinishReason.STOP: (token[:, None] == rules.eos_token_ids).any(-1),
        FinishReason.LENGTH: state.step + 1 >= rules.max_new_tokens,
        FinishReason.CACHE_FULL: cache.lengths >= steps.token_limit(model, cache),
    }
    reasons = output.finish_reasons
    for reason, applies in endings.items():
        reasons = jnp.where(moved & (reasons == FinishReason.RUNNING) & applies, np.int32(reason), reasons)

    output = _appended(output, state.step, moved & sound, token, logits, recorded)
    is_new = moved[:, None] & (jnp.arange(logits.shape[-1]) == token[:, None])
    return State(
        step=state.step + moved.any(),
        token=jnp.where(moved, token, state.token),
        history=jnp.where(is_new, _IN_OUTPUT, state.history),
        output=dataclasses.replace(output, finish_reasons=reasons),
    ), cache


def _adjusted(logits: Logits, rules: Rules, state: State) -> Logits:
    logits = penalize(logits, rules.sampling, seen=state.history != 0, generated=state.history == _IN_OUTPUT)
    if rules.logits_fn is not None:
        logits = same_shape("logits_fn", rules.logits_fn(logits, state.output.tokens, state.step), logits)
    return logits if rules.allowed is None else jnp.where(rules.allowed, logits, -jnp.inf)


def _appended(
    output: Output, step: Array, rows: Bool[Array, " batch"], token: Array, logits: Logits, recorded: Activations
) -> Output:
    """`output` with entry `step` filled in for `rows`."""

    def put(buffer: Array, entry: Array, batch_axis: int = 0) -> Array:
        old = lax.dynamic_index_in_dim(buffer, step, batch_axis + 1, keepdims=False, allow_negative_indices=False)
        entry = jnp.where(rows.reshape(-1, *[1] * (entry.ndim - batch_axis - 1)), entry, old)
        return lax.dynamic_update_index_in_dim(buffer, entry, step, batch_axis + 1, allow_negative_indices=False)

    noted = {"tokens": token}
    if output.top_tokens is not None:
        logprobs = logprobs_of(token, logits, alternatives=output.top_tokens.shape[-1])
        noted |= zip(("logprobs", "top_tokens", "top_logprobs"), logprobs, strict=True)
    # A step's activations have a time axis of 1, which is next to last at every site.
    activations = {site: put(buffer, recorded[site][..., 0, :], 1) for site, buffer in output.activations.items()}
    filled = {name: put(getattr(output, name), entry) for name, entry in noted.items()}
    return dataclasses.replace(output, lengths=output.lengths + rows, activations=activations, **filled)


@jax.jit(static_argnames=("width", "alternatives", "record"))
@sharding.on_mesh
def _first_state(
    model: Decoder,
    cache: Cache,
    last: Array,
    in_prompt: Array,
    width: int,
    alternatives: int | None,
    record: tuple[str, ...],
) -> State:
    batch = cache.batch

    def activations(site: str) -> Float32[Array, "layers batch new ..."]:
        layers, *entry = _recorded_shape(model, cache, site)
        return jnp.zeros((layers, batch, width, *entry), jnp.float32)

    full = cache.lengths >= steps.token_limit(model, cache)
    output = Output(
        tokens=jnp.zeros((batch, width), jnp.int32),
        lengths=jnp.zeros(batch, jnp.int32),
        finish_reasons=jnp.where(full, np.int32(FinishReason.CACHE_FULL), np.int32(FinishReason.RUNNING)),
        logprobs=None if alternatives is None else jnp.zeros((batch, width), jnp.float32),
        top_tokens=None if alternatives is None else jnp.zeros((batch, width, alternatives), jnp.int32),
        top_logprobs=None if alternatives is None else jnp.zeros((batch, width, alternatives), jnp.float32),
        activations={site: activations(site) for site in record},
    )
    samples = batch // len(last)
    history = in_prompt.astype(jnp.int8) * _IN_PROMPT
    return State(jnp.int32(0), jnp.repeat(last, samples), jnp.repeat(history, samples, axis=0), output)


def _recorded_shape(model: Decoder, cache: Cache, site: str) -> tuple[int, ...]:
    """Of one token's activation in every layer."""
    config = model.config
    if site == "attention_weights":
        return config.num_kv_layers, config.num_heads, cache.capacity
    return config.num_layers, config.hidden_size


def _require_output_memory(
    model: Decoder, cache: Cache, n: int, width: int, alternatives: int | None, record: tuple[str, ...]
) -> None:
    batch = cache.batch * n
    numbers = 1 + 2 * (alternatives or 0) + sum(math.prod(_recorded_shape(model, cache, site)) for site in record)
    require_memory(f"an output of {batch} rows and {width} new tokens", 4 * numbers * batch * width)


def _ids_in_prompt(tokens: Ints, lengths: Ints, earlier: np.ndarray | None, vocab_size: int) -> ArrayLike:
    xp = inputs.namespace(tokens, lengths)
    ids = xp.where(np.arange(tokens.shape[1]) < lengths[:, None], tokens, -1)
    if earlier is not None:
        ids = xp.concatenate([ids, np.asarray(earlier, np.int32)], axis=1)
    # Padding, -1, lands in a last column that is then cut off.
    found, places = xp.zeros((len(ids), vocab_size + 1), bool), (np.arange(len(ids))[:, None], ids)
    if xp is jnp:
        return found.at[places].set(True)[:, :-1]
    found[places] = True
    return found[:, :-1]


def _checked_sampling(sampling: Sampling | None, key: object) -> Sampling:
    sampling = Sampling() if sampling is None else sampling
    if not isinstance(sampling, Sampling):
        raise Qwen3Error(f"sampling must be a Sampling, such as Sampling(temperature=0.6), got {sampling!r}")
    if key is None:
        if inputs.traced(sampling.temperature) or sampling.temperature > 0:
            raise Qwen3Error("sampling with a temperature above 0, or a traced one, needs key=jax.random.key(seed)")
        return sampling
    if isinstance(key, np.ndarray | jax.Array):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.shape == () if typed else (key.shape, key.dtype) == ((2,), np.uint32):
            return sampling
    raise Qwen3Error(f"key must be a single key, such as jax.random.key(0), got {key!r}")


def _padded_end_tokens(eos_token_ids: object, vocab_size: int) -> Ints:
    if isinstance(eos_token_ids, set | frozenset):
        eos_token_ids = list(eos_token_ids)
    ids = inputs.token_ids("eos_token_ids", () if eos_token_ids is None else eos_token_ids, vocab_size).reshape(-1)
    return inputs.namespace(ids).pad(ids, (0, _END_TOKENS_STEP - len(ids) % _END_TOKENS_STEP), constant_values=-1)
