"""The public paths and shapes of a model's parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import DTypeLike

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, Stack
from qwen3_jax.config import DeltaNetConfig, ExpertsConfig, ModelConfig
from qwen3_jax.dtypes import FLOATS
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.quantization.parts import from_parts, in_parts
from qwen3_jax.quantization.scheme import LEVELS, is_matrix

Params = Mapping[str, Any]
"""Nested plain dicts of arrays, laid out as `param_shapes` says. A quantized weight is a `Matrix` or `Mixed`."""
Abstract = jax.ShapeDtypeStruct | Matrix | Mixed
"""A parameter with no values. The arrays of such a `Matrix` are `jax.ShapeDtypeStruct`s too."""

# The wider floats are what a cast of a model's float leaves makes of FP8, exactly.
_LEVEL_TYPES = (*(dtype.name for dtype in LEVELS.values()), *FLOATS)


def param_shapes(config: ModelConfig) -> dict[str, Any]:
    """Nested dicts of shapes. docs/architectures.md says what the options add.

    The rows of `qkv` are, for each key/value head: its query heads, its key, its value, and any gates of its queries.
    """
    hidden, vocab = config.hidden_size, config.vocab_size
    layer = {
        "attention_norm": _norm(config, hidden),
        "attention": _attention(config),
        **({"delta_net": _delta_net(config.delta_net, hidden)} if config.delta_net else {}),
        "mlp_norm": _norm(config, hidden),
        "mlp": _mixture(config, config.experts) if config.experts else _mlp(config, config.mlp_size),
    }
    return {
        "embedding": (vocab, hidden),
        "layers": {name: _stacked(len(config.layers_with(name)), part) for name, part in layer.items()},
        "final_norm": _norm(config, hidden),
        **({} if config.tied_head or not config.has_head else {"head": (vocab, hidden)}),
        **({"head_bias": (vocab,)} if config.head_bias else {}),
    }


def _linear(outputs: int, inputs: int, bias: bool = False) -> dict[str, Any]:
    return {"weight": (outputs, inputs), **({"bias": (outputs,)} if bias else {})}


def _norm(config: ModelConfig, width: int) -> dict[str, Any]:
    return {"gain": (width,), **({"bias": (width,)} if config.norm == "layer" else {})}


def _attention(config: ModelConfig) -> dict[str, Any]:
    hidden, head_dim = config.hidden_size, config.head_dim
    heads = config.num_heads * (2 if config.attention_gate else 1) + 2 * config.num_kv_heads
    return {
        "qkv": _linear(heads * head_dim, hidden, config.qkv_bias),
        "out": _linear(hidden, config.num_heads * head_dim, config.out_bias),
        **({"q_norm": _norm(config, head_dim), "k_norm": _norm(config, head_dim)} if config.qk_norm else {}),
    }


def _delta_net(shape: DeltaNetConfig, hidden: int) -> dict[str, Any]:
    convolved, values = shape.key_heads * shape.conv_channels, shape.value_heads * shape.value_dim
    return {
        "inputs": _linear(convolved + values + 2 * shape.value_heads, hidden),
        "conv": (convolved, shape.conv_width),
        "log_rate": (shape.value_heads,),
        "step_bias": (shape.value_heads,),
        "norm": {"gain": (shape.value_dim,)},
        "out": _linear(hidden, values),
    }


def _mlp(config: ModelConfig, width: int) -> dict[str, Any]:
    hidden, bias = config.hidden_size, config.mlp_bias
    gate = {"gate": _linear(width, hidden, bias)} if config.activation == "swiglu" else {}
    return {**gate, "up": _linear(width, hidden, bias), "down": _linear(hidden, width, bias)}


def _mixture(config: ModelConfig, shape: ExpertsConfig) -> dict[str, Any]:
    shared = {"shared": _mlp(config, shape.shared_size), "shared_gate": _linear(1, config.hidden_size)}
    return {
        "router": _linear(shape.count, config.hidden_size),
        "experts": _stacked(shape.count, _mlp(config, config.mlp_size)),
        **(shared if shape.shared_size else {}),
    }


def _stacked(count: int, shapes: Any) -> Any:
    if isinstance(shapes, tuple):
        return (count, *shapes)
    return {name: _stacked(count, part) for name, part in shapes.items()}


def by_path(params: Params) -> dict[str, Any]:
    """Nested dicts to one dict by paths such as "layers/mlp/up/weight"."""
    return traverse_util.flatten_dict(dict(params), sep="/")


def nested(params: Mapping[str, Any]) -> dict[str, Any]:
    """The way back from `by_path`."""
    return traverse_util.unflatten_dict(params, sep="/")


def shapes_by_path(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return by_path(param_shapes(config))


def layer_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By path, what a draft has that borrows its target's embedding and head."""
    return {
        path: shape for path, shape in shapes_by_path(config).items() if path.startswith(("layers/", "final_norm/"))
    }


def abstract_by_path(config: ModelConfig, dtype: DTypeLike) -> dict[str, Abstract]:
    return {path: jax.ShapeDtypeStruct(shape, dtype) for path, shape in shapes_by_path(config).items()}


def abstract(param: Any) -> Abstract:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), param)


def in_dtype(params: Mapping[str, Abstract], dtype: DTypeLike) -> dict[str, Abstract]:
    """Abstract parameters by path, with those that are not quantized in this type."""
    plain = {path: part for path, part in in_parts(params).items() if not isinstance(part, Matrix)}
    return from_parts(params, {path: jax.ShapeDtypeStruct(part.shape, dtype) for path, part in plain.items()})


def narrowed(params: Mapping[str, Abstract], stored: Callable[[str], DTypeLike]) -> dict[str, Abstract]:
    """Abstract parameters by path, with each plain matrix in the type in which it is stored, if that is narrower."""

    def narrow(path: str, param: Abstract) -> Abstract:
        if is_matrix(path) and not isinstance(param, Stack) and jnp.dtype(stored(path)).itemsize < param.dtype.itemsize:
            return jax.ShapeDtypeStruct(param.shape, stored(path))
        return param

    return {path: narrow(path, param) for path, param in params.items()}


def narrow_matrices(params: Params) -> dict[str, Any]:
    """By path, the 16-bit matrices of a float32 model. They are widened as they are read."""
    if params["final_norm"]["gain"].dtype != jnp.float32:
        return {}
    plain = {path: param for path, param in by_path(params).items() if not isinstance(param, Stack)}
    return {path: param for path, param in plain.items() if is_matrix(path) and param.dtype.itemsize == 2}


def is_quantized(tree: object) -> bool:
    """Whether any matrix in these parameters, or in this module, is."""
    return any(isinstance(stack, Mixed) or stack.quantized for stack in _stacks_in(tree))


def has_mixed(tree: object) -> bool:
    return any(isinstance(stack, Mixed) for stack in _stacks_in(tree))


def _stacks_in(tree: object) -> list[Stack]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Stack))
    return [node for node in nodes if isinstance(node, Stack)]


def tree_bytes(tree: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_params(config: ModelConfig, params: Params) -> None:
    if not isinstance(config, ModelConfig) or not isinstance(params, Mapping):
        raise Qwen3Error(
            "a Decoder is made of a ModelConfig and nested dicts of arrays, such as model.config and model.params, "
            f"got {type(config).__name__} and {type(params).__name__}"
        )
    expected = shapes_by_path(config)
    found = by_path(params)
    if missing := expected.keys() - found.keys():
        raise Qwen3Error(f"params lacks {', '.join(sorted(missing))}, which this config needs")
    if unused := found.keys() - expected.keys():
        raise Qwen3Error(f"params has {', '.join(sorted(unused))}, for which this config has no place")
    for path, shape in expected.items():
        if not isinstance(found[path], Mixed) and not hasattr(found[path], "shape"):
            raise Qwen3Error(f"params' {path} must be an array, got {type(found[path]).__name__}")
        if isinstance(found[path], Stack) and (fault := quantization_fault(path, found[path])):
            raise Qwen3Error(f"params' {path} {fault}")
        if found[path].shape != shape:
            raise Qwen3Error(f"params' {path} has shape {found[path].shape}, but this config needs {shape}")
    found = in_parts(found)
    dtypes = {jnp.dtype(leaf.dtype).name for leaf in found.values() if not isinstance(leaf, Matrix)}
    if others := dtypes - set(FLOATS):
        raise Qwen3Error(f"params has {' and '.join(sorted(others))} arrays; cast them to one of {', '.join(FLOATS)}")
    narrow = narrow_matrices(params)
    if len({leaf.dtype for path, leaf in found.items() if not isinstance(leaf, Matrix) and path not in narrow}) > 1:
        raise Qwen3Error(f"params mixes {' and '.join(sorted(dtypes))}; cast them all to one type")


def quantization_fault(path: str, matrix: Stack) -> str | None:
    """What is wrong with a quantized parameter, as the rest of a sentence that starts with its name."""
    if not is_matrix(path):
        return "is quantized, which only the embedding, the head and a layer's matrices can be"
    if isinstance(matrix, Mixed):
        faults = (quantization_fault(path, part) for part in matrix.parts if isinstance(part, Matrix))
        return next(filter(None, faults), None) or _pattern_fault(matrix)
    if matrix.fp4 and matrix.packing == 1:
        return f"is FP4, whose levels must be uint8 with two in each byte, but has {matrix.values.dtype}"
    if matrix.scales is None or matrix.index:
        return "is a Matrix without scales, or with an index. Give a weight that is not quantized as a plain array"
    if (levels := jnp.dtype(matrix.values.dtype).name) not in _LEVEL_TYPES:
        return f"has levels in {levels}. They must be int8, float8_e4m3fn, or uint8 with two in each byte"
    if not matrix.values.shape or not matrix.scales.shape or not matrix.groups or matrix.shape[-1] % matrix.groups:
        return f"has scales of shape {matrix.scales.shape}, which do not cut its rows into equal groups"
    needed = (*matrix.shape[:-1], matrix.groups)
    for name, array in matrix.arrays.items():
        if name != "values" and (array.shape != needed or array.dtype.name not in FLOATS):
            return f"has {name} of shape {array.shape} in {array.dtype}, but needs {needed} in {' or '.join(FLOATS)}"
    return None


def _pattern_fault(mixed: Mixed) -> str | None:
    runs = [run for pattern in mixed.patterns for run in pattern]
    if not runs or not all(mixed.patterns) or {number for number, _ in runs} != set(range(len(mixed.parts))):
        return f"has {len(mixed.parts)} parts, which are not those that its patterns name"
    if any(rows < 1 for _, rows in runs) or any(len(part.shape) < 3 for part in mixed.parts):
        return "has a run of no rows, or a part that is no stack"
    _, *experts, _, columns = mixed.shape
    for pattern in set(mixed.patterns):
        for number in dict(pattern):
            rows = int((mixed.parts_of_rows(pattern) == number).sum())
            needed = (len(mixed.layers_of(number)), *experts, rows, columns)
            if mixed.parts[number].shape != needed or mixed.shape[-2] % sum(rows for _, rows in pattern):
                return f"has a part of shape {mixed.parts[number].shape}, which its patterns do not fill"
    return None
