"""The 0.6B with an adapter, an edit, a recording or a mesh, through public names alone."""

import functools

import jax
import numpy as np

import qwen3_jax as qj
from benchmarks.gpu.decoding import model_of, prepared, step_timer
from benchmarks.gpu.harness import Measure


def adapter() -> Measure:
    """Of rank 16, on every matrix."""
    model, random = model_of("0.6b"), np.random.default_rng(0)
    lora = qj.init_lora(model, rank=16, targets="all-linear")
    lora = jax.tree.map(lambda factor: factor + 0.02 * random.standard_normal(factor.shape, np.float32), lora)
    timer = functools.partial(step_timer, model.with_lora(lora), 128, backend="pallas")
    return prepared({f"0.6b {rows}x128 adapter": functools.partial(timer, rows) for rows in (1, 8)})


def hooks_and_mesh() -> Measure:
    model, timer = model_of("0.6b"), functools.partial(step_timer, context=128, backend="pallas")
    direction = np.random.default_rng(0).normal(0, 0.01, model.config.hidden_size).astype(np.float32)
    edited = model.edit(residual=lambda value, layer, positions: value + direction)
    sharded = qj.random_model(model.config, dtype="bfloat16", mesh=jax.make_mesh((1, 1), ("data", "model")))
    return prepared(
        {
            "0.6b plain": lambda: timer(model),
            "0.6b edited": lambda: timer(edited),
            "0.6b recorded": lambda: timer(model, record="residual"),
            "0.6b on a mesh of one": lambda: timer(sharded),
        }
    )
