"""The public paths and shapes of a model's parameters."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import traverse_util

from qwen3_jax.config import ModelConfig
from qwen3_jax.dtypes import resolve_dtype
from qwen3_jax.errors import Qwen3Error

Params = Mapping[str, Any]
"""Nested plain dicts of arrays, laid out as `param_shapes` says."""


def param_shapes(config: ModelConfig) -> dict[str, Any]:
    """Nested dicts of shapes. The rows of `qkv` are, for each key/value head: its query heads, its key, its value."""
    layers, hidden, head_dim = config.num_layers, config.hidden_size, config.head_dim

    def linear(outputs: int, inputs: int, bias: bool) -> dict[str, tuple[int, ...]]:
        return {"weight": (layers, outputs, inputs), **({"bias": (layers, outputs)} if bias else {})}

    attention = {
        "qkv": linear((config.num_heads + 2 * config.num_kv_heads) * head_dim, hidden, config.qkv_bias),
        "out": linear(hidden, config.num_heads * head_dim, config.out_bias),
    }
    if config.qk_norm:
        attention |= {"q_norm": {"gain": (layers, head_dim)}, "k_norm": {"gain": (layers, head_dim)}}
    return {
        "embedding": (config.vocab_size, hidden),
        "layers": {
            "attention_norm": {"gain": (layers, hidden)},
            "attention": attention,
            "mlp_norm": {"gain": (layers, hidden)},
            "mlp": {
                "gate": linear(config.mlp_size, hidden, config.mlp_bias),
                "up": linear(config.mlp_size, hidden, config.mlp_bias),
                "down": linear(hidden, config.mlp_size, config.mlp_bias),
            },
        },
        "final_norm": {"gain": (hidden,)},
        **({} if config.tied_head else {"head": (config.vocab_size, hidden)}),
    }


def shapes_by_path(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return traverse_util.flatten_dict(param_shapes(config), sep="/")


def check_params(config: ModelConfig, params: Params) -> None:
    expected = shapes_by_path(config)
    found = traverse_util.flatten_dict(dict(params), sep="/")
    if missing := expected.keys() - found.keys():
        raise Qwen3Error(f"params lacks {', '.join(sorted(missing))}, which this config needs")
    if unused := found.keys() - expected.keys():
        raise Qwen3Error(f"params has {', '.join(sorted(unused))}, for which this config has no place")
    for path, shape in expected.items():
        if found[path].shape != shape:
            raise Qwen3Error(f"params' {path} has shape {found[path].shape}, but this config needs {shape}")
    dtypes = {resolve_dtype(leaf.dtype).name for leaf in jax.tree.leaves(found)}
    if len(dtypes) > 1:
        raise Qwen3Error(f"params mixes {' and '.join(sorted(dtypes))}; cast them all to one type")
