"""What the decoding loop is told of each row: how to choose its tokens, and when it ends."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32, UInt32

from qwen3_jax import inputs
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import Ints
from qwen3_jax.model.hooks import as_pytree
from qwen3_jax.sampling import Logits, Sampling
from qwen3_jax.sampling.noise import row_keys
from qwen3_jax.sampling.options import by_row

LogitsFn = Callable[[Logits, Int32[Array, "batch new"], Int32[Array, ""]], Logits]
"""`logits_fn(logits, tokens, step)` gives the logits to choose from. `tokens[:, :step]` are the new tokens so far."""

_END_TOKENS_STEP = 8
_FOR_GOOD = _NO_ID = 2**31 - 1
_BEYOND_ANY_LOGIT = 1e9


class Biases(NamedTuple):
    """Each value is added to the logit of its id, `until` its row has made that many tokens."""

    ids: Int32[Array, "batch padded"]
    values: Float32[Array, "batch padded"]
    until: Int32[Array, "batch padded"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingBatch:
    """All of it is traced, so other values compile nothing, and the host may change them between two launches."""

    sampling: Sampling
    """With a value for each row."""
    keys: UInt32[Any, "batch 2"] | None
    """None if every row is greedy."""
    max_new_tokens: Int32[Any, " batch"]
    end_tokens: Int32[Any, "batch padded"]
    biases: Biases | None = None
    allowed: UInt32[Any, "#batch words"] | None = None
    """The ids that may be chosen, as `as_bits` gives them."""
    logits_fn: LogitsFn | None = None
    biases_before_penalties: Biases | None = None
    logprobs: Bool[Any, " batch"] | None = None
    """Which rows want them. With None, all do if the output has room for any."""
    penalizes: bool = dataclasses.field(default=True, metadata={"static": True})
    """False leaves the penalties out of the program."""

    def restricted(self, masks: UInt32[Array, "batch words"]) -> Self:
        return dataclasses.replace(self, allowed=masks if self.allowed is None else masks & self.allowed)

    def needs_extras(self, generated: Int32[Array, " batch"]) -> Bool[Array, " batch"]:
        """Whether a row has any bias left to apply, or wants log-probabilities."""
        assert self.biases and self.biases_before_penalties and self.logprobs is not None
        until = jnp.maximum(self.biases.until, self.biases_before_penalties.until)
        return (until > generated[:, None]).any(1) | self.logprobs


class TableWidths(NamedTuple):
    """The room that a batch has for each row's options. Nearly all fit the defaults, and so share a program."""

    alternatives: int = 20
    end_tokens: int = 64
    biases: int = 512

    @classmethod
    def fitting(cls, rows: Sequence["SamplingParams"]) -> Self:
        return cls(*map(max, zip(cls(), *(row.table_widths for row in rows), strict=True)))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SamplingParams:
    """One row's part of `SamplingBatch`, on the host."""

    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    key: tuple[int, int] = (0, 0)
    max_new_tokens: int
    min_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    bias_before_penalties: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """Where transformers adds its `sequence_bias`."""
    barred_at_first: frozenset[int] = frozenset()
    """Ids that cannot be the first new token."""
    logprobs: int | None = None
    """As in `generate`."""
    forced: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """By their places among the new tokens, the row's next ones, up to its limit. Only a mask can prevent one."""

    @functools.cached_property
    def table_widths(self) -> TableWidths:
        """Each is its default times a power of 4."""
        needed = self.logprobs or 0, len(self.end_tokens), max(len(self.biases), len(self.bias_before_penalties))
        return TableWidths(*map(_widened, TableWidths(), needed))

    @functools.cached_property
    def biases(self) -> list[tuple[int, float, int]]:
        if self.forced:  # Each outweighs all the later ones together, until its own place has passed.
            last = max(self.forced)
            return [(id, _BEYOND_ANY_LOGIT * 4 ** (last - place), place + 1) for place, id in self.forced.items()]
        early_ends = [(token, -np.inf, self.min_new_tokens) for token in self.end_tokens] if self.min_new_tokens else []
        return early_ends + [(token, -np.inf, 1) for token in self.barred_at_first] + _for_good(self.logit_bias)


def sampling_batch(rows: Sequence[SamplingParams], widths: TableWidths, allowed: Any = None) -> SamplingBatch:
    """It has the same form whatever these rows ask for."""
    end_tokens = np.full((len(rows), widths.end_tokens), -1, np.int32)
    for ends, row in zip(end_tokens, rows, strict=True):
        ends[: len(row.end_tokens)] = list(row.end_tokens)
    return SamplingBatch(
        sampling=by_row([row.sampling for row in rows]),
        keys=np.array([row.key for row in rows], np.uint32),
        max_new_tokens=np.array([row.max_new_tokens for row in rows], np.int32),
        end_tokens=end_tokens,
        biases=_biases([row.biases for row in rows], widths.biases),
        allowed=allowed,
        biases_before_penalties=_biases([_for_good(row.bias_before_penalties) for row in rows], widths.biases),
        logprobs=np.array([row.logprobs is not None for row in rows]),
    )


def checked_params(
    batch: int,
    sampling: Sampling | None,
    key: ArrayLike | None,
    max_new_tokens: int,
    eos_token_ids: object,
    logits_fn: LogitsFn | None,
    vocab_size: int,
) -> SamplingBatch:
    """The same for every row, but for the keys."""

    def for_each_row(value: Any) -> Any:
        return (jnp if isinstance(value, jax.Array) else np).broadcast_to(value, (batch, *value.shape))

    shared = _checked_sampling(sampling, key), np.int32(max_new_tokens), _padded_end_tokens(eos_token_ids, vocab_size)
    logits_fn = checked_logits_fn(logits_fn)
    by_rows, limits, end_tokens = jax.tree.map(for_each_row, shared)
    return SamplingBatch(
        by_rows, None if key is None else row_keys(key, batch), limits, end_tokens, logits_fn=logits_fn
    )


def as_bits(allowed: np.ndarray) -> UInt32[np.ndarray, "*batch words"]:
    """Id `i` of a boolean mask becomes bit `i % 32` of word `i // 32`."""
    padding = [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)]
    return np.packbits(np.pad(allowed, padding), axis=-1, bitorder="little").view("<u4")


def _for_good(biases: Mapping[int, float]) -> list[tuple[int, float, int]]:
    return [(token, value, _FOR_GOOD) for token, value in biases.items()]


def _biases(rows: Sequence[list[tuple[int, float, int]]], width: int) -> Biases:
    shape = len(rows), width
    tables: Any = np.full(shape, _NO_ID, np.int32), np.zeros(shape, np.float32), np.zeros(shape, np.int32)
    for index, row in enumerate(rows):
        for table, column in zip(tables, zip(*row, strict=True), strict=False):
            table[index, : len(row)] = column
    return Biases(*tables)


def _widened(width: int, needed: int) -> int:
    return width if needed <= width else _widened(4 * width, needed)


def checked_logits_fn(logits_fn: LogitsFn | None) -> LogitsFn | None:
    return None if logits_fn is None else as_pytree("logits_fn", logits_fn, ("logits", "tokens", "step"))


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
