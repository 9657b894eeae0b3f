"""What a pass over some weights costs, by the device's measured profile."""

import math
from typing import Any

import jax

from pallas_kernels.common.device import profile
from qwen3_jax.config import ModelConfig
from qwen3_jax.model.footprint import read_by_a_step
from qwen3_jax.model.parameters.paths import Params, tree_bytes


def pass_cost(config: ModelConfig, params: Params, tokens: int) -> float:
    """Of so many tokens in all rows together, as the bytes that a step of one token would read in that time."""
    cost: float = read_by_a_step(config, params, tokens, tree_bytes)
    if tokens > 1:
        cost += profile().several_tokens_cost * read_by_a_step(config, params, tokens, weights_in)
        cost += profile().token_cost * tokens * read_by_a_step(config, params, 1, weights_in)
    return cost


def weights_in(tree: Any) -> int:
    return sum(math.prod(param.shape) for param in jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "shape")))
