"""Changes to random weights that keep rounding from growing, so that tokens can be checked. They save no work."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import qwen3_jax as qj
from pallas_kernels.common.matrix import Matrix


def conditioned(model: qj.Decoder) -> qj.Decoder:
    """This uses up `model`."""
    model = _with_steady_routing(model) if model.config.experts else model
    # A tied head would grow with it, and repeat its input.
    return _with_larger_embedding(model) if model.config.delta_net and not model.config.tied_head else model


@jax.jit(donate_argnums=0)
def _with_steady_routing(model: qj.Decoder) -> qj.Decoder:
    """Rounding can tip a choice of experts, and then two back ends compute different things. Here it cannot.

    The router reads only the first channels of the residual stream, in an order of its own in each layer. No layer
    writes to those, and each token's embedding has its own shuffle of values there that lie 3% apart.
    """
    config, params = model.config, model.params
    count, layers = config.experts.count, params["layers"]

    def shuffles(seed: int, rows: int) -> jax.Array:
        return jnp.argsort(jax.random.uniform(jax.random.key(seed), (rows, count)))

    def set_at(module: dict, name: str, index: Any, value: Any) -> None:
        module[name] = module[name].at[index].set(jnp.asarray(value, model.dtype))

    def clear_rows(linear: dict) -> None:
        linear["weight"] = jax.tree.map(lambda array: array.at[..., :count, :].set(0), linear["weight"])

    ranks, largest = 0.97 ** shuffles(0, config.vocab_size), config.hidden_size**-0.5
    if isinstance(table := params["embedding"], Matrix):
        levels = table.values.at[:, :count].set(jnp.round(127 * ranks).astype(jnp.int8))
        params["embedding"] = Matrix(levels, table.scales.at[:, : -(-count // table.group_size)].set(largest / 127))
    else:
        set_at(params, "embedding", np.s_[:, :count], ranks * largest)
    set_at(layers["mlp_norm"], "gain", np.s_[:, :count], 1)
    set_at(layers["mlp"]["router"], "weight", ..., jax.nn.one_hot(shuffles(1, config.num_layers), config.hidden_size))
    for block in (layers.get("attention"), layers.get("delta_net"), *map(layers["mlp"].get, ("experts", "shared"))):
        if block:
            clear_rows(block.get("out") or block["down"])
    return qj.Decoder(config, params)


@jax.jit(donate_argnums=0)
def _with_larger_embedding(model: qj.Decoder) -> qj.Decoder:
    """A random DeltaNet's queries are nearly orthogonal to its keys, so it enlarges the rounding of its input.

    Where the first layers outweigh the embedding, a deep hybrid's logits in bfloat16 are then off by 0.07. Where it is
    three times a layer's output, they are off by 0.01, as a dense model's are, and a lost layer still fails the check.
    """
    params, factor = model.params, 3 * model.config.hidden_size**0.5
    table = params["embedding"]
    params["embedding"] = Matrix(table.values, table.scales * factor) if isinstance(table, Matrix) else table * factor
    return qj.Decoder(model.config, params)
