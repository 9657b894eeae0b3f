"""The kernels' decoding and prefill through public names alone, so that an earlier release can run beside this one."""

import functools
import time
from typing import Any
from unittest import mock

import jax
import numpy as np

import qwen3_jax as qj
from benchmarks.gpu.decoding import model_of, prefill_timer, prepared, step_timer
from benchmarks.gpu.harness import Measure
from benchmarks.gpu.shapes import config_json
from qwen3_jax.config import parse_config


def decode_and_prefill(size: str) -> Measure:
    model = model_of(size)
    return prepared(
        {
            f"{size} 1x128 megakernel": lambda: step_timer(model, 128, backend="megakernel"),
            f"{size} 8x128 pallas": lambda: step_timer(model, 128, 8, backend="pallas"),
            f"{size} prefill 4096": lambda: prefill_timer(model, 4096),
        }
    )


def compilation(size: str) -> Measure:
    """The processor's seconds from tracing to a program, which other processes disturb less than they do the clock."""
    config = parse_config(config_json(size))
    with mock.patch("qwen3_jax.memory.device_memory", return_value=None):  # Only its shapes are needed.
        model = jax.eval_shape(lambda: qj.random_model(config, dtype="bfloat16"))

    def seconds(function: Any, shape: tuple[int, ...], backend: str) -> float:
        cache = jax.eval_shape(lambda model: model.init_cache(shape[0], 4096), model)
        start = time.process_time()
        step = jax.jit(functools.partial(function, backend=backend, donate=True), donate_argnums=2)
        step.lower(model, np.zeros(shape, np.int32), cache).compile()
        return time.process_time() - start

    figures = {
        f"{size} compiling the megakernel s": seconds(qj.decode_step, (1,), "megakernel"),
        f"{size} compiling 8 rows s": seconds(qj.decode_step, (8,), "pallas"),
        f"{size} compiling prefill s": seconds(qj.prefill, (1, 4096), "pallas"),
    }
    return lambda: figures
