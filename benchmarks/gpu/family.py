"""Decoding with experts and with linear attention, at batch 1 on random bfloat16 weights."""

import numpy as np

import qwen3_jax as qj
from benchmarks.gpu.decoding import check_tokens, random_prompt
from benchmarks.gpu.harness import Figures, Measure, median_seconds
from benchmarks.gpu.shapes import config_json
from qwen3_jax.config import parse_config
from qwen3_jax.text.summary import step_weight_bytes

_CONTEXT, _TOKENS = 128, 256


def decode(size: str) -> Measure:
    """Times whole calls of `generate`, which spares compiling a second, shorter one to subtract."""
    model = qj.random_model(parse_config(config_json(size)), dtype="bfloat16")
    prompt = random_prompt(model, 1, _CONTEXT + 1)
    _, cache = qj.prefill(model, prompt[:, :-1], model.init_cache(1, 512))

    def generate() -> np.ndarray:
        return np.asarray(
            qj.generate(model, prompt[:, -1:], max_new_tokens=_TOKENS, cache=cache, backend="pallas").tokens
        )

    check_tokens(model, prompt, checked := generate())

    def measure() -> Figures:
        seconds = median_seconds(lambda: np.testing.assert_array_equal(generate(), checked), repeats=3)
        return {f"{size} 1x128 pallas": seconds / _TOKENS * 1e3, f"{size} active GB": step_weight_bytes(model) / 1e9}

    return measure
