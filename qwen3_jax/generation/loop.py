"""The decoding loop. `generate` runs it to the end at once; the engine runs it a few steps at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float32

from pallas_kernels.common.device import profile
from qwen3_jax import inputs, sharding
from qwen3_jax.backends import Backend, choose_backend, compiler
from qwen3_jax.cache import Cache
from qwen3_jax.generation.capacity import writable_cache
from qwen3_jax.generation.chunks import Progress
from qwen3_jax.generation.edits_by_row import refuse_edits_by_row
from qwen3_jax.generation.next_token import choose_token
from qwen3_jax.generation.prefill import no_residual, prefill_prompt
from qwen3_jax.generation.results import SCORE_FIELDS, Output
from qwen3_jax.generation.sampling_params import LogitsFn, SamplingBatch, checked_params
from qwen3_jax.generation.speculation.choosing import AnyDraft, as_draft, check_draft, declines, speculation_for
from qwen3_jax.generation.speculation.draft import Text
from qwen3_jax.generation.speculation.drafting import Drafting
from qwen3_jax.generation.speculation.prompt import first_drafting, prefill_with_draft
from qwen3_jax.generation.speculation.rounds import Speculation, draft_counts, paused, run_round
from qwen3_jax.generation.state import State, first_state, ids_in_prompt, require_output_memory
from qwen3_jax.generation.step import FOR_DRAFT, Stepped, free_slots, step, token_limit
from qwen3_jax.model import Decoder, vocab_size
from qwen3_jax.model.decoder import has_edits
from qwen3_jax.model.hooks import Activations, checked_sites
from qwen3_jax.sampling import Sampling, is_greedy, may_need_no_branch
from qwen3_jax.sampling.filters import MOST_RANKED_ROWS
from qwen3_jax.sampling.penalties import has_penalty

_BURST_BYTES = 10e9


@dataclasses.dataclass(frozen=True)
class Run:
    backend: Backend
    burst: int
    """See `burst_length`."""
    params: SamplingBatch
    state: State
    cache: Cache
    prompt_end: Float32[Array, "prompts hidden"] | None
    """The residual stream at each prompt's last token. None if the loop reads that, to record it or for a draft."""
    starts_there: bool
    """Whether the first new token is yet to be chosen from `prompt_end`, which spares a pass over the weights."""
    speculation: Speculation | None = None
    drafting: Drafting | None = None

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
    cache: Cache | None = None,
    backend: str = "auto",
    n: int = 1,
    logprobs: int | None = None,
    logits_fn: LogitsFn | None = None,
    record: str | Sequence[str] = (),
    progress: Progress | None = None,
    draft: AnyDraft | None = None,
    draft_tokens: int | None = None,
    **cache_options: Any,
) -> Run:
    """Checks the arguments of `generate` and prefills the prompt. `cache_options` go to `writable_cache`."""
    vocab = vocab_size(model)
    tokens, lengths = inputs.prompt(tokens, lengths, vocab)
    max_new_tokens = inputs.whole_number("max_new_tokens", max_new_tokens, most=2**31 - 1)
    n, record = inputs.whole_number("n", n), checked_sites(record)
    if logprobs is not None:
        logprobs = inputs.whole_number("logprobs", logprobs, least=0, most=vocab)
    inputs.optional_function("progress", progress)
    check_draft(model, draft, draft_tokens)
    if n > 1:
        refuse_edits_by_row(model, f"n={n} reads a prompt in one row and samples in {n}", "Repeat each prompt instead")
    chosen = choose_backend(backend, model, len(tokens) * n, records=bool(record))
    params = checked_params(len(tokens) * n, sampling, key, max_new_tokens, eos_token_ids, logits_fn, vocab)
    cache = writable_cache(model, cache, tokens, lengths, max_new_tokens, **cache_options)
    require_output_memory(model, cache, n, max_new_tokens, logprobs, record)

    overflows = lengths > token_limit(model, cache) - inputs.on_host(cache.lengths)
    last = inputs.namespace(tokens, lengths).take_along_axis(tokens, lengths[:, None] - 1, axis=1)[:, 0]
    speculation = drafting = prompt_end = None
    if draft is not None and not declines(window=cache.window, record=record, logits_fn=params.logits_fn):
        speculation = speculation_for(model, as_draft(draft), draft_tokens, cache.batch * n, narrows=not draft_tokens)
    if speculation and speculation.width:
        cache, draft_cache = prefill_with_draft(model, chosen, speculation.draft, tokens, lengths, cache, progress)
        drafting = first_drafting(model, speculation.draft, Text(tokens, lengths, last), draft_cache, cache.capacity, n)  # type: ignore[arg-type]
    elif tokens.shape[1] == 1:  # It is left to the loop, so that going on from a cache gives what an unbroken run does.
        prompt_end = no_residual(model, cache)
    else:
        prompt_end, cache = prefill_prompt(model, chosen, tokens, lengths - bool(record), cache, progress=progress)
    starts_there = tokens.shape[1] > 1 and not (record or drafting)
    if n > 1:
        cache = cache.repeat(n)
    in_prompt = ids_in_prompt(tokens, lengths, vocab)
    state = first_state(model, cache, last, in_prompt, overflows, max_new_tokens, logprobs, record, draft is not None)
    run = Run(
        chosen, burst_length(model), jax.device_put(params), state, cache, None if record else prompt_end, starts_there
    )
    return dataclasses.replace(run, speculation=speculation if drafting else None, drafting=drafting)


def advance(model: Decoder, run: Run, steps: int = 2**31 - 1) -> Run:
    """Launches up to `steps` more steps, from 1 up. This uses up `run.cache`, while `run.output` stays readable.

    A draft's round counts as the most tokens that it gives a row. The last may go past `steps` by the draft's width.
    """
    arguments = run.params, run.state, run.cache, run.prompt_end, np.bool_(run.starts_there), np.int32(steps)
    tokens = run.cache.batch * (run.speculation.width + 1 if run.speculation else 1)
    # Bursts spare plain steps most of their waits for the host, but each round would have three.
    graphs = compiler.loops_in_graphs(run.backend, has_edits((model, run.speculation))) if run.speculation else {}
    state, cache, drafting = _advance(
        model, run.backend, run.burst, *arguments, run.speculation, run.drafting, token_count=tokens, **graphs
    )
    return dataclasses.replace(run, state=state, cache=cache, drafting=drafting, starts_there=False)


def burst_length(model: Decoder) -> int:
    """How many tokens run between two looks at whether to go on. Ask `advance` for a multiple of it.

    A GPU waits about 30 us for the host at each look, but may run the rest of a burst in vain after an end token.
    """
    if not profile().waits_at_branches:
        return 1
    weight_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
    return next((length for length in (8, 4, 2) if length * weight_bytes <= _BURST_BYTES), 1)


class _Held(NamedTuple):
    """A step's results, which wait if the choice of its token needed a branch. To run the step again, as other models
    do, would put its token into a recurrent state twice."""

    results: tuple[Array, Activations]
    waits: Array


class _Carry(NamedTuple):
    state: State
    cache: Cache
    drafting: Any
    steps: Array
    """How many are left of this launch."""
    held: _Held | None = None


@compiler.jit(static_argnames=("backend", "burst"), donate_argnames=("cache", "drafting"))
@sharding.on_mesh
def _advance(
    model: Decoder,
    backend: Backend,
    burst: int,
    params: SamplingBatch,
    state: State,
    cache: Cache,
    prompt_end: Array | None,
    starts_there: Array,
    count: Array,
    speculation: Speculation | None,
    drafting: Drafting | None,
) -> tuple[State, Cache, Drafting | None]:
    if prompt_end is not None:
        state = lax.cond(starts_there, lambda: _first_token(model, params, state, cache, prompt_end), lambda: state)
        count -= starts_there
    return run_steps(model, backend, burst, params, state, cache, count, speculation, drafting)


def run_steps(
    model: Decoder,
    backend: Backend,
    burst: int,
    params: SamplingBatch,
    state: State,
    cache: Cache,
    count: Array,
    speculation: Speculation | None,
    drafting: Drafting | None,
) -> tuple[State, Cache, Drafting | None]:
    """Up to `count` steps: a draft's rounds while they pay, and plain steps otherwise."""
    carry = _Carry(state, cache, drafting, count)
    if speculation is None:
        return _plain_steps(model, backend, burst, params, carry)[:3]

    def drafts(carry: _Carry) -> Array:
        counts = draft_counts(speculation, params, carry.state, free_slots(model, carry.cache), carry.drafting)
        return (carry.steps > 0) & counts.any()

    def next_round(before: _Carry) -> _Carry:
        state, cache, drafting = run_round(model, backend, speculation, params, *before[:3])
        return _Carry(state, cache, drafting, before.steps - (state.generated - before.state.generated).max())

    def rounds_then_pause(carry: _Carry) -> _Carry:
        # For exact repeats, a lone row's draft reads the same pieces wherever launches end. A batch keeps its bursts.
        needed = drafts(carry) | (carry.drafting.room < (1 if cache.batch == 1 else burst))
        carry = carry._replace(drafting=carry.drafting.caught_up(speculation.draft, model, backend, needed))
        pause = carry.steps
        if speculation.width:
            carry = lax.while_loop(drafts, next_round, carry)
            drafting, pause = paused(carry.state, carry.drafting, jnp.where(carry.steps > 0, burst, 0))
            carry, pause = carry._replace(drafting=drafting), jnp.minimum(pause, carry.steps)
        pause = jnp.minimum(pause, carry.drafting.room)
        after = _plain_steps(model, backend, burst, params, carry._replace(steps=pause), speculation.draft.layers)
        return after._replace(steps=carry.steps - pause)

    return lax.while_loop(lambda carry: _has_steps(params, carry, 1), rounds_then_pause, carry)[:3]


def _has_steps(params: SamplingBatch, carry: _Carry, needed: int) -> Array:
    return (carry.steps >= needed) & (
        carry.state.running & (params.max_new_tokens - carry.state.generated >= needed)
    ).any()


def _plain_steps(
    model: Decoder, backend: Backend, burst: int, params: SamplingBatch, carry: _Carry, layers: tuple[int, ...] = ()
) -> _Carry:
    """In bursts with no branch in them for as long as that works, and the rest one by one. `layers` are a draft's."""

    def next_token(params: SamplingBatch, carry: _Carry, branch: bool) -> _Carry:
        return _next_token(model, backend, params, carry, layers, branch=branch)

    def in_bursts(simpler: SamplingBatch, suits: Array, carry: _Carry) -> _Carry:
        def run_burst(before: _Carry) -> tuple[_Carry, Array]:
            after = lax.fori_loop(0, burst, lambda _, carry: next_token(simpler, carry, False), before)
            return after, after.steps == before.steps - burst

        works = (suits | ~carry.state.running).all()
        return lax.while_loop(
            lambda pair: pair[1] & _has_steps(params, pair[0], burst), lambda pair: run_burst(pair[0]), (carry, works)
        )[0]

    scores = {} if params.logprobs is None else {name: getattr(carry.state.output, name) for name in SCORE_FIELDS}
    carry = _with_output(carry, dict.fromkeys(scores))  # No row of a burst then wants them.
    forms = _without_branches(model, burst, params, carry)
    if forms and params.keys is not None and carry.cache.recurrent and carry.cache.batch <= MOST_RANKED_ROWS:
        results = jax.eval_shape(lambda: _forward(model, backend, carry, layers)[::2])
        carry = carry._replace(held=_Held(jax.tree.map(jnp.zeros_like, results), jnp.array(False)))
    for simpler, suits in forms:
        carry = in_bursts(simpler, suits, carry)
    carry = _with_output(carry, scores)
    return lax.while_loop(
        lambda carry: _has_steps(params, carry, 1), functools.partial(next_token, params, branch=True), carry
    )._replace(held=None)


def _without_branches(
    model: Decoder, burst: int, params: SamplingBatch, carry: _Carry
) -> list[tuple[SamplingBatch, Any]]:
    """Simpler forms of `params`, whose steps need no branch, each with the rows that it suits."""
    if burst == 1 and (params.keys is None or not profile().waits_at_branches):
        return []
    if params.keys is None:
        return [(params, True)]
    suits: Any = True
    forms = []
    if params.logprobs is not None:  # The engine's, which has room for every option.
        suits = ~params.needs_extras(carry.state.generated)
        params = dataclasses.replace(params, biases=None, biases_before_penalties=None)
        if carry.cache.batch > MOST_RANKED_ROWS:  # Then it pays not to read every row's history.
            params, suits = dataclasses.replace(params, penalizes=False), suits & ~has_penalty(params.sampling)
        # Each form is one more copy of the model to compile, so a greedy one is only where it gains most.
        if carry.cache.batch == 1:
            forms.append((dataclasses.replace(params, keys=None), suits & is_greedy(params.sampling)))
    return [*forms, (params, suits & may_need_no_branch(params.sampling, model.config.vocab_size))]


def _with_output(carry: _Carry, fields: dict[str, Any]) -> _Carry:
    return carry._replace(
        state=dataclasses.replace(carry.state, output=dataclasses.replace(carry.state.output, **fields))
    )


def _first_token(model: Decoder, params: SamplingBatch, state: State, cache: Cache, prompt_end: Array) -> State:
    logits = jnp.repeat(model.unembed(prompt_end), cache.batch // len(prompt_end), axis=0)
    return choose_token(params, state, logits, {}, cache.lengths >= token_limit(model, cache), branch=True)[0]


# Each loop calls this, and as a jitted function it is traced and lowered once.
_step = jax.jit(step, static_argnames=("backend", "record", "layers"))


def _forward(model: Decoder, backend: Backend, carry: _Carry, layers: tuple[int, ...]) -> Stepped:
    state, rows = carry.state, carry.state.running & ~carry.held.waits if carry.held else carry.state.running
    return _step(
        model, backend, state.token[:, None], rows, carry.cache, tuple(state.output.activations), layers=layers
    )


def _next_token(
    model: Decoder, backend: Backend, params: SamplingBatch, carry: _Carry, layers: tuple[int, ...], *, branch: bool
) -> _Carry:
    """One step. It moves no row if the choice needs a `branch` that it may not take.

    The step is then `held`, or else can be run again: it would fill its slot in the same way.
    """
    state, cache, drafting, steps, held = carry
    logits, after, recorded = _forward(model, backend, carry, layers)
    if held:
        logits, recorded = jax.tree.map(functools.partial(jnp.where, held.waits), held.results, (logits, recorded))
    full = cache.lengths + state.running >= token_limit(model, cache)
    state, moved = choose_token(params, state, logits[:, 0], recorded, full, branch=branch)
    drafting = drafting and drafting.after_step(state.token, moved, recorded.get(FOR_DRAFT))
    held = held and _Held((logits, recorded), ~moved.any())
    return _Carry(state, dataclasses.replace(after, lengths=cache.lengths + moved), drafting, steps - moved.any(), held)
