"""Small random operands for the trials. They are large enough to wrap a kernel's ring and to end within a tile.

What an operation must not read is NaN: another layer, and the unused slots of a cache.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.key_values import PAGE_STEP, KeyValues
from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.position import Position
from pallas_kernels.common.recurrent import DeltaWeights

Calls = list[dict[str, Any]]

_CAPACITY = 8192
_STARTS: Any = np.array([7001, 60], np.int32)
_EXPERTS = 4


class WeightFormat(NamedTuple):
    values: str
    group_size: int = 0
    scaling: tuple[str, ...] = ()
    """The types of the scales and offsets."""

    @staticmethod
    def of(matrix: Matrix) -> "WeightFormat":
        scaling = tuple(array.dtype.name for array in matrix.scaling)
        return WeightFormat(
            "fp4" if matrix.fp4 else matrix.values.dtype.name,
            math.gcd(matrix.group_size, 128) * matrix.quantized,
            scaling,
        )

    def __str__(self) -> str:
        kind = "int4" if self.values == "uint8" else self.values
        return f"{kind} weights" + f" in groups of {self.group_size}" * bool(self.scaling)


class CacheFormat(NamedTuple):
    dtype: str
    head_dim: int
    paged: bool

    @staticmethod
    def of(kv: KeyValues) -> "CacheFormat":
        return CacheFormat(kv.keys.dtype.name, kv.keys.shape[-1], kv.page_table is not None)

    def __str__(self) -> str:
        return f"{self.dtype} {'pages' if self.paged else 'cache'} with heads of {self.head_dim}"


class Tokens(NamedTuple):
    number: int
    dtype: str

    @staticmethod
    def like(count: int, dtype: DTypeLike, forms: tuple[int, ...]) -> "Tokens":
        """`forms` has the most tokens of each form of a kernel."""
        return Tokens(next((most for most in forms if count <= most), forms[-1]), jnp.dtype(dtype).name)

    def __str__(self) -> str:
        return f"{self.number} x {self.dtype}"


def projection(tokens: Tokens, weights: WeightFormat, rank: int) -> Calls:
    """Blocks share out the first size's channels, and cannot share out the second's."""
    draw, features = _Draw(), 200

    def call(channels: int) -> dict[str, Any]:
        update = LowRank(draw.stack(rank, channels) / channels**0.5, draw.stack(features, rank) / 8)
        return {
            "x": draw.normal(tokens.number, channels, dtype=tokens.dtype),
            "weights": draw.matrix(weights, features, channels),
            "layer": np.array(1, np.int32),
            "gain": draw.stack(channels),
            "update": LowRank(*(part.astype(np.float32) for part in update)) if rank else None,
            "operand_dtype": tokens.dtype,
        }

    uneven = 13 * max(weights.group_size, 64)
    return [
        call(6144) | {"bias": draw.stack(features), "residual": draw.normal(tokens.number, features)},
        call(uneven) | {"gate": draw.matrix(weights, features, uneven)},
    ]


def scores(experts: int, chosen: int, normalized: bool) -> Calls:
    return [{"scores": 3 * _Draw().normal(5, experts), "chosen": chosen, "normalized": normalized}]


def experts(tokens: Tokens, weights: WeightFormat) -> Calls:
    draw, hidden, width = _Draw(), 1024, 384
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    stacks = {name: draw.matrix(weights, _EXPERTS, *shape) for name, shape in shapes.items()}
    chosen = np.argsort(draw.normal(tokens.number, _EXPERTS))[:, :2].astype(np.int32)
    x = draw.normal(tokens.number, hidden, dtype=tokens.dtype)
    shared = [draw.matrix(weights, *shape) for shape in shapes.values()]
    return [{"x": x, "chosen": chosen, **stacks, "shared": shared, "layer": 1, "operand_dtype": tokens.dtype}]


def one_tokens_experts(weights: WeightFormat) -> Calls:
    [call] = experts(Tokens(1, "bfloat16"), weights)
    return [{"x": call["x"], "weights": call["up"], "gate": call["gate"], "chosen": call["chosen"][0], "layer": 1}]


def cache_write(tokens: Tokens, cache: CacheFormat) -> Calls:
    draw, starts = _Draw(), _STARTS
    new = {name: draw.normal(2, tokens.number, 1, cache.head_dim, dtype=tokens.dtype) for name in ("keys", "values")}
    return [{"kv": draw.cache(cache, starts), **new, "starts": starts, "counts": _counts(tokens), "layer": 1}]


def decode_queries(tokens: Tokens, group: int, cache: CacheFormat, masked: bool) -> Calls:
    draw, lengths = _Draw(), _STARTS
    q, mask = draw.normal(2, group, cache.head_dim, dtype=tokens.dtype), draw.normal(2, _CAPACITY) > 0
    return [
        {"q": q, "kv": draw.cache(cache, lengths), "lengths": lengths, "mask": mask if masked else None, "layer": 1}
    ]


def prefill_queries(tokens: Tokens, group: int, cache: CacheFormat, causal: bool) -> Calls:
    draw, offsets, counts = _Draw(), _STARTS, _counts(tokens)
    q = draw.normal(2, tokens.number, group, cache.head_dim, dtype=tokens.dtype)
    kv = draw.cache(cache, offsets + counts)
    return [{"q": q, "kv": kv, "offsets": offsets, "counts": counts, "layer": 1, "causal": causal}]


def projected_heads(tokens: Tokens, group: int, cache: CacheFormat, rotated_dim: int) -> Calls:
    draw, slots = _Draw(), _STARTS
    angles = 3 * draw.normal(2, tokens.number, rotated_dim // 2)
    return [
        {
            "qkv": draw.normal(2, tokens.number, 1, group + 2, cache.head_dim),
            "stack": draw.cache(cache, slots),
            "layer": 1,
            "position": Position(slots, slots + _counts(tokens), np.cos(angles), np.sin(angles)),
            **{name: draw.stack(cache.head_dim, dtype=tokens.dtype) for name in ("q_gain", "k_gain")},
            "eps": 1e-6,
            "out_dtype": tokens.dtype,
        }
    ]


def delta_inputs(tokens: Tokens, group: int, width: int, head_dim: int) -> Calls:
    draw, heads, channels = _Draw(), 2, (2 + group) * head_dim
    rate = np.abs(draw.stack(heads, group))
    weights = DeltaWeights(draw.stack(heads, width, channels), rate, draw.stack(heads, group), draw.stack(head_dim))
    return [
        {
            "inputs": draw.normal(2, tokens.number, heads, channels + group * (head_dim + 2)),
            "past": draw.stack(2, heads, width - 1, channels),
            "state": draw.stack(2, heads, group, head_dim, head_dim),
            "layer": 1,
            "active": np.int32([tokens.number] * 2),
            "weights": weights._replace(gain=weights.gain.astype(tokens.dtype)),
            "eps": 1e-6,
            "operand_dtype": tokens.dtype,
        }
    ]


def _counts(tokens: Tokens) -> Any:
    return np.int32([tokens.number, -(-tokens.number // 3)])


class _Draw:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: str = "float32") -> Any:
        return self.rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))

    def stack(self, *shape: int, dtype: str = "float32", scale: float = 1.0) -> Any:
        """Of two layers, of which the second is to be used."""
        layer = self.normal(*shape) * scale
        return np.stack([np.full_like(layer, np.nan), layer]).astype(jnp.dtype(dtype))

    def matrix(self, format: WeightFormat, *shape: int) -> Matrix:
        *rows, columns = shape
        if not format.scaling:
            return Matrix(self.stack(*shape, dtype=format.values, scale=columns**-0.5))
        if format.values == "fp4":
            return dataclasses.replace(self.matrix(format._replace(values="uint8"), *shape), fp4=True)
        stored = (2, *rows, columns // 2 if format.values == "uint8" else columns)
        bits: Any = self.rng.integers(0, 256, stored, np.uint8)
        levels: Any = (np.where(bits & 127 == 127, 0, bits) if "float" in format.values else bits).view(
            jnp.dtype(format.values)
        )
        scale = columns**-0.5 / (8 if format.values == "uint8" else 64)
        return Matrix(
            levels, *(self.stack(*rows, columns // format.group_size, dtype=t, scale=scale) for t in format.scaling)
        )

    def cache(self, format: CacheFormat, lengths: Any) -> KeyValues:
        """Of two rows and one head."""
        unused = np.where(np.arange(_CAPACITY) < lengths[:, None, None], 0, np.nan).astype(np.float32)
        parts = [self.stack(2, 1, _CAPACITY, format.head_dim) for _ in "kv"]
        if format.dtype == "int8":
            levels = [np.nan_to_num(30 * part).clip(-127, 127).astype(np.int8) for part in parts]
            kv = KeyValues(
                *levels, *((np.abs(part[..., 0]) / 100 + 0.02 + unused).astype(np.float16) for part in parts)
            )
        else:
            kv = KeyValues(*((part + unused[..., None]).astype(jnp.dtype(format.dtype)) for part in parts))
        if not format.paged:
            return kv
        pages = [part.reshape(2, -1, 1, PAGE_STEP, *part.shape[4:])[:, ::-1] for part in kv.stored]
        table: Any = np.arange(pages[0].shape[1], dtype=np.int32)[::-1].reshape(2, -1)
        return dataclasses.replace(KeyValues(*pages), page_table=table)
