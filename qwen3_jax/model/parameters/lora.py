"""A LoRA adapter under PEFT's names, and what it comes to in a model's own parameters."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float32

from pallas_kernels.common.matrix import LowRank, Matrix
from pallas_kernels.common.mixed import Mixed, layer_weights
from qwen3_jax import sharding
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import shapes_by_path
from qwen3_jax.model.parameters.rounding import round_stochastically

ANOTHER_BASE = "Check that the adapter was made for this model"
NOT_FINITE = "holds NaN or infinity, as after training that has diverged. Use an earlier state of the adapter"

VOCABULARY = {"embed_tokens": names.EMBEDDING, "lm_head": names.HEAD}
"""The modules outside the layers that can be adapted. Each counts as a stack of one layer, of `[vocab, hidden]`."""

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoraFactors:
    """One module's, stacked over the `layers` that are adapted. What lies beyond a layer's own rank is not used."""

    a: Float32[Array, "layers rank in"]
    b: Float32[Array, "layers out rank"]
    layers: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    ranks: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    alphas: tuple[float, ...] = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Lora:
    """A pytree of an adapter's weights, from `init_lora` or `load_lora`. A matrix gains `alpha / rank * b @ a`."""

    factors: dict[str, LoraFactors]
    """By a module's name within its layer, such as "self_attn.q_proj"; or "embed_tokens" or "lm_head"."""
    replaced: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Whole tensors in the place of the model's, such as "lm_head.weight": PEFT's `modules_to_save`."""
    rslora: bool = dataclasses.field(default=False, metadata=_STATIC)
    """Whether `alpha` is divided by the square root of the rank."""

    def __repr__(self) -> str:
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(self))
        return f"Lora({', '.join([*self.factors, *self.replaced])}; {size:,} numbers)"


class LoraModule(NamedTuple):
    """One of transformers' linear modules in a layer, or one of `VOCABULARY`."""

    layer: int
    name: str

    def __str__(self) -> str:
        return VOCABULARY.get(self.name, f"model.layers.{self.layer}.{self.name}").removesuffix(".weight")

    @property
    def is_router(self) -> bool:
        return self.name == "mlp.gate"


class TensorPlace(NamedTuple):
    shape: tuple[int, ...]
    pieces: list[tuple[str, names.Piece]]
    """Each with the path of its parameter."""


@functools.lru_cache(maxsize=4)
def tensor_places(config: ModelConfig) -> dict[str, TensorPlace]:
    """By transformers' name. A tied head has a place too, since an adapter may replace it."""
    places: dict[str, TensorPlace] = {}
    for path, pieces in names.pieces_by_path(dataclasses.replace(config, tied_head=False)).items():
        for piece in pieces:
            places.setdefault(piece.tensor, TensorPlace(piece.tensor_shape, [])).pieces.append((path, piece))
    return places


def adaptable_modules(config: ModelConfig) -> dict[LoraModule, TensorPlace]:
    """The layers' matrices, but for routed experts."""
    modules = {}
    for tensor, place in tensor_places(config).items():
        path, piece = place.pieces[0]
        if path.endswith("/weight") and piece.expert is None:
            layer, _, name = tensor.removeprefix("model.layers.").removesuffix(".weight").partition(".")
            modules[LoraModule(int(layer), name)] = place
    return dict(sorted(modules.items()))


def resized(config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]) -> ModelConfig:
    """By an adapter with whole tensors of these shapes, if the embedding and the head are both among them."""
    embedding, head = (shapes.get(name) for name in VOCABULARY.values())
    if not embedding or not embedding[0] or (config.has_head and head != embedding):
        return config
    return dataclasses.replace(config, vocab_size=embedding[0])


def has_one_matrix(factors: Mapping[str, LoraFactors], config: ModelConfig) -> bool:
    """As in PEFT, a tied model whose embedding and head are both adapted has one matrix under them."""
    return config.tied_head and factors.keys() >= VOCABULARY.keys()


def whole_tensors(lora: Lora, config: ModelConfig) -> dict[str, Array]:
    """`lora.replaced`, with that one matrix under both of its names."""
    if has_one_matrix(lora.factors, config):
        for name in lora.replaced.keys() & VOCABULARY.values():
            return dict.fromkeys(VOCABULARY.values(), lora.replaced[name]) | lora.replaced
    return lora.replaced


def check_lora(lora: Lora, config: ModelConfig | None = None) -> None:
    if not isinstance(lora, Lora):
        raise Qwen3Error(f"lora must be what init_lora or load_lora gives, got {type(lora).__name__}")
    for name, factors in lora.factors.items():
        a, b, layers = factors.a.shape, factors.b.shape, len(factors.layers)
        if (len(a), len(b)) != (3, 3) or (a[0], b[0], a[1]) != (layers, layers, b[2]):
            raise Qwen3Error(
                f"the adapter's {name} must have an a of [{layers}, rank, in] and a b of [{layers}, out, rank], "
                f"got {list(a)} and {list(b)}"
            )
    if config is None:
        return
    shapes = {tensor: array.shape for tensor, array in whole_tensors(lora, config).items()}
    places = tensor_places(resized(config, shapes))
    for name, factors in lora.factors.items():
        tensors = (f"{LoraModule(layer, name)}.weight" for layer in factors.layers)
        shapes |= dict.fromkeys(tensors, (factors.b.shape[-2], factors.a.shape[-1]))
    for tensor, shape in shapes.items():
        if tensor not in places or places[tensor].shape != shape:
            found = f"is {list(places[tensor].shape)}" if tensor in places else "does not exist"
            raise Qwen3Error(f"the adapter is for a {tensor} of {list(shape)}, which here {found}. {ANOTHER_BASE}")


def check_finite(lora: Lora) -> None:
    """Before an adapter goes into weights or files. Traced values cannot be checked."""
    for name, arrays in (lora.factors | lora.replaced).items():
        leaves = [leaf for leaf in jax.tree.leaves(arrays) if not isinstance(leaf, jax.core.Tracer)]
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise Qwen3Error(f"the adapter's {name} {NOT_FINITE}")


def replace_tensors(params: dict[str, Any], lora: Lora, config: ModelConfig, mesh: Mesh | None) -> ModelConfig:
    """Changes `params`, which are by path, and gives their config. This may untie the head, and resize it."""
    replaced = whole_tensors(lora, config)
    if config.tied_head and (replaced.keys() & VOCABULARY.values() or lora.factors.keys() & VOCABULARY):
        config, params["head"] = dataclasses.replace(config, tied_head=False), params["embedding"]
    config = resized(config, {tensor: values.shape for tensor, values in replaced.items()})
    changes: dict[str, dict[names.Piece, Array]] = {}
    for tensor, values in replaced.items():
        for path, piece in tensor_places(config)[tensor].pieces:
            changes.setdefault(path, {})[piece] = values
    dtype = params["final_norm/gain"].dtype
    for path, tensors in changes.items():
        form = {"pieces": (*tensors,), "shape": shapes_by_path(config)[path], "dtype": dtype}
        params[path] = sharding.remade(mesh, path, _written, params[path], [*tensors.values()], **form)
    return config


def _written(param: Any, tensors: list[Array], pieces: tuple[names.Piece, ...], shape: tuple, dtype: np.dtype) -> Array:
    if param.shape != shape:
        param = jnp.zeros(shape, dtype)
    elif isinstance(param, Mixed):
        param = jax.lax.map(functools.partial(layer_weights, param), jnp.arange(param.shape[0]))
    param = Matrix.of(param).weights().astype(dtype)
    for piece, tensor in zip(pieces, tensors, strict=True):
        leading = [index for index in (piece.layer, piece.expert) if index is not None]
        rows = tensor[piece.tensor_start : piece.tensor_start + piece.rows].astype(jnp.float32)
        rows = round_stochastically(rows, dtype, seed_from=(rows,))
        rows = rows.reshape(-1, *param.shape[len(leading) + 1 :])
        param = param.at[*leading, piece.param_start : piece.param_start + piece.rows].set(rows)
    return param


@jax.jit(static_argnames=("rslora", "config"))
def low_rank_updates(factors: dict[str, LoraFactors], rslora: bool, config: ModelConfig) -> dict[str, LowRank]:
    """By the path of each weight. Fused modules, such as q, k and v, stand side by side along the rank."""
    parts: dict[str, list[LowRank]] = {}
    for name, each in factors.items():
        if name in VOCABULARY:
            ((path, _),) = tensor_places(config)[VOCABULARY[name]].pieces
            parts[path] = [LowRank(each.a[0], each.b[0] * _scales(each, rslora))]
            continue
        places = [tensor_places(config)[f"{LoraModule(layer, name)}.weight"] for layer in each.layers]
        in_stack = np.array([place.pieces[0][1].layer for place in places])
        b = each.b * _scales(each, rslora)[:, None]
        for path in dict(places[0].pieces):
            layers, outputs, _ = shapes_by_path(config)[path]
            rows = _rows_in_order(b, [piece for at, piece in places[0].pieces if at == path], outputs)
            stacked = (jnp.zeros((layers, *x.shape[1:]), jnp.float32).at[in_stack].set(x) for x in (each.a, rows))
            parts.setdefault(path, []).append(LowRank(*stacked))
    return {
        path: LowRank(jnp.concatenate([x.a for x in side], axis=-2), jnp.concatenate([x.b for x in side], axis=-1))
        for path, side in parts.items()
    }


def _scales(factors: LoraFactors, rslora: bool) -> Float32[np.ndarray, "layers rank"]:
    scales = np.zeros(factors.a.shape[:2], np.float32)
    for row, rank, alpha in zip(scales, factors.ranks, factors.alphas, strict=True):
        row[:rank] = alpha / (math.sqrt(rank) if rslora else rank)
    return scales


def _rows_in_order(b: Array, pieces: list[names.Piece], outputs: int) -> Float32[Array, "layers outputs rank"]:
    """A tensor's rows where a parameter has them, with zeros for those of other tensors."""
    sources = np.full(outputs, b.shape[1])
    for piece in pieces:
        sources[piece.param_start : piece.param_start + piece.rows] = piece.tensor_start + np.arange(piece.rows)
    return b if np.array_equal(sources, np.arange(b.shape[1])) else b.at[:, sources].get(mode="fill", fill_value=0)
