import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.expert_matmul import run_experts
from tests.pallas_kernels import support

EXPERTS = 12


def operands(tokens, hidden, width, dtype):
    """Routing is skewed. The other layer and the experts that nobody chooses are NaN."""
    rng = np.random.default_rng(0)
    chosen = np.argsort(rng.random((tokens, EXPERTS - 1)) * np.arange(1, EXPERTS))[:, :3].astype(np.int32)

    def stack(rows, columns):
        weights = np.full((2, EXPERTS, rows, columns), np.nan, jnp.dtype(dtype))
        for expert in np.unique(chosen):
            weights[1, expert] = support.normal(rng, (rows, columns), "float32") / columns**0.5
        return weights

    x = support.normal(rng, (tokens, hidden), dtype)
    return x, chosen, stack(width, hidden), stack(width, hidden), stack(hidden, width)


def in_float64(x, chosen, *stacks):
    out = np.empty((*chosen.shape, x.shape[1]))
    for expert in np.unique(chosen):
        gate, up, down = (stack[1, expert].astype(np.float64) for stack in stacks)
        rows = x[np.nonzero(chosen == expert)[0]].astype(np.float64)
        opened = rows @ gate.T
        out[chosen == expert] = (opened / (1 + np.exp(-opened)) * (rows @ up.T)) @ down.T
    return out


def run(implementation):
    return functools.partial(run_experts, layer=1, implementation=implementation)


def on_gpu(*case):
    return pytest.param(support.with_poisoned_outputs, "pallas", *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("wrap", "implementation", "tokens", "hidden", "width", "dtype"),
    [
        (jax.jit, "xla", 37, 128, 64, "bfloat16"),
        pytest.param(support.interpreted, "pallas", 2, 128, 64, "bfloat16", marks=support.needs_mosaic),
        on_gpu(1, 128, 64, "float16"),
        on_gpu(8, 2048, 768, "bfloat16"),
        on_gpu(50, 256, 192, "bfloat16"),
        on_gpu(100, 2048, 512, "float16"),
        on_gpu(200, 384, 320, "bfloat16"),
        on_gpu(1500, 2048, 768, "bfloat16"),
    ],
)
def test_each_token_gets_its_own_experts(wrap, implementation, tokens, hidden, width, dtype):
    arrays = operands(tokens, hidden, width, dtype)
    assert support.relative_error(wrap(run(implementation))(*arrays), in_float64(*arrays)) < support.ROUNDING[dtype]


@pytest.mark.parametrize(
    ("wrap", "implementation", "tokens", "chosen"),
    [
        (jax.jit, "xla", 3, 2),
        pytest.param(support.interpreted, "pallas", 9, 1, marks=[support.needs_mosaic, pytest.mark.slow]),
        on_gpu(1, 2),
        on_gpu(11, 1),
        on_gpu(3, 3),
        on_gpu(300, 3),
    ],
)
def test_a_shared_expert_comes_last(wrap, implementation, tokens, chosen):
    """Nearly all tokens have the same first expert, which so takes several blocks."""
    x, experts, *stacks = operands(tokens, 128, 64, "bfloat16")
    shared, experts = experts[0, -1], experts[:, :chosen]
    experts[1:, 0], gain = experts[1:2, 0], support.normal(np.random.default_rng(1), (2, 128), "float32")
    got = wrap(functools.partial(run(implementation), shared=[stack[:, shared] for stack in stacks], gain=gain))(
        x, experts, *stacks
    )
    x = x / np.sqrt(np.square(x.astype(np.float64)).mean(1, keepdims=True)) * gain[1]
    want = in_float64(x.astype(jnp.bfloat16), np.column_stack([experts, np.full(tokens, shared)]), *stacks)
    assert support.relative_error(got, want) < support.ROUNDING["bfloat16"]


@support.needs_mosaic
def test_the_largest_blocks_lower():
    assert "expert_matmul" in support.lower_for_cuda(run("pallas"), *operands(600, 256, 128, "bfloat16"))


@pytest.mark.parametrize(
    ("hidden", "dtype", "reason"), [(192, "bfloat16", "got 192 and 64"), (128, "float32", "weights, got float32")]
)
def test_what_the_kernel_cannot_take_is_refused(hidden, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        run("pallas")(*operands(2, hidden, 64, dtype))
