"""The forward pass and gradients of whole sequences, on random bfloat16 weights. Needs optax."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import qwen3_jax as qj
from benchmarks.gpu.decoding import model_of
from benchmarks.gpu.harness import Figures, Measure, median_seconds

_LOGIT_TOLERANCE, _GRADIENT_TOLERANCE = 0.05, 0.1
"""Of the norm of the float32 model's logits, and of each of its gradients. Attention there is plain JAX."""
_SEGMENT = 500
_COMPILE_QUICKLY = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def _tokens(model: qj.Decoder, length: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length), dtype=np.int32))


def _loss(model: qj.Decoder, tokens: jax.Array, **options: Any) -> jax.Array:
    return -model.logprobs(tokens, **{"remat": True} | options).mean()


def _loss_from_logits(model: qj.Decoder, tokens: jax.Array) -> jax.Array:
    logprobs = jax.nn.log_softmax(model(tokens, remat=True)[:, :-1])
    return -jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1).mean()


def _packed_loss(model: qj.Decoder, tokens: jax.Array) -> jax.Array:
    return _loss(model, tokens, segment_ids=jnp.arange(tokens.shape[1]) // _SEGMENT)


@jax.jit
def _worst_error(found: Any, expected: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return jnp.stack([jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel()) for a, b in pairs]).max()


def _milliseconds(run: Callable[..., Any], *arguments: Any, repeats: int = 5) -> float:
    return 1e3 * median_seconds(lambda: jax.block_until_ready(run(*arguments)), repeats)


def _peak_gigabytes() -> float:
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9


def forward_and_gradient(size: str, length: int) -> Measure:
    model = qj.random_model(f"qwen3-{size}", dtype="bfloat16")
    exact, tokens = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), model), _tokens(model, length)
    forward, gradient, packed = qj.Decoder.__call__, jax.grad(_loss), jax.grad(_packed_loss)
    cases = {
        "forward": (forward, forward, _LOGIT_TOLERANCE),
        "gradient": (gradient, gradient, _GRADIENT_TOLERANCE),
        "gradient from logits": (jax.grad(_loss_from_logits), gradient, _GRADIENT_TOLERANCE),
        "gradient in segments": (packed, packed, _GRADIENT_TOLERANCE),
    }
    with ThreadPoolExecutor(8) as threads:
        timed = {name: threads.submit(jax.jit(case[0]).lower(model, tokens).compile) for name, case in cases.items()}
        references = {
            f: threads.submit(jax.jit(f, compiler_options=_COMPILE_QUICKLY).lower(exact, tokens).compile)
            for f in (forward, gradient, packed)
        }
    errors = {}
    for name, (_, reference, tolerance) in cases.items():
        errors[name] = float(
            _worst_error(timed[name].result()(model, tokens), references[reference].result()(exact, tokens))
        )
        assert errors[name] < tolerance, errors

    def measure() -> Figures:
        times = {f"{size} {name} {length}": _milliseconds(run.result(), model, tokens) for name, run in timed.items()}
        return times | {f"{size} {name} {length} error": error for name, error in errors.items()}

    return measure


def long_gradient(size: str, length: int) -> Measure:
    model = model_of(size)
    run = functools.partial(jax.jit(jax.value_and_grad(_loss)), model, _tokens(model, length))
    loss, gradient = jax.device_get(run())
    assert abs(loss - np.log(model.config.vocab_size)) < 2, loss
    assert all(0 < np.abs(leaf[:2].astype(np.float32)).max() < np.inf for leaf in jax.tree.leaves(gradient))
    name = f"{size} gradient {length}"
    return lambda: {name: _milliseconds(run, repeats=1), f"{name} peak GB": _peak_gigabytes()}


def lora_step(size: str, quantize: str, length: int) -> Measure:
    """Adam on an adapter of rank 16 on every matrix. The peak is that of the whole process."""
    model = qj.random_model(f"qwen3-{size}", dtype="bfloat16", quantize=quantize)
    tokens, optimizer = _tokens(model, length), optax.adam(1e-4)
    lora = qj.init_lora(model, rank=16, targets="all-linear")
    state, losses = optimizer.init(lora), []

    @jax.jit
    def step(model: qj.Decoder, lora: qj.Lora, state: Any, tokens: jax.Array) -> tuple:
        loss, gradient = jax.value_and_grad(lambda lora: _loss(model.with_lora(lora), tokens))(lora)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(lora, updates), state, loss

    def advance() -> None:
        nonlocal lora, state
        lora, state, loss = step(model, lora, state, tokens)
        losses.append(float(loss))

    def measure() -> Figures:
        name, milliseconds = f"{size} {quantize} LoRA step {length}", _milliseconds(advance, repeats=3)
        assert (np.diff(losses) < 0).all(), losses
        return {name: milliseconds, f"{name} peak GB": _peak_gigabytes()}

    advance()
    return measure
