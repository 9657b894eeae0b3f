import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import multiply

# A case for each form, and tiles that do not divide the rows.
FORMS = [("cpu", 1, 4100, 272), ("cpu", 1, 40, 24), ("cpu", 8, 1100, 1024), ("cpu", 40, 40, 24), ("gpu", 3, 40, 24)]


def operands(tokens, rows, columns, dtype):
    rng = np.random.default_rng(0)
    x, stack = (rng.standard_normal(shape, np.float32) for shape in ((tokens, 1, columns), (2, 2, rows, columns)))
    stack[0] = stack[1, 1] = np.nan
    return x.astype(dtype), stack.astype(dtype)


def times_one_of(x, stack, layer, expert):
    return multiply(x, Matrix(stack).at(layer).at(expert))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("platform", "tokens", "rows", "columns"), FORMS)
def test_reads_one_matrix_of_a_stack(platform, tokens, rows, columns, dtype, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    x, stack = operands(tokens, rows, columns, dtype)
    got = jax.jit(lambda *args: times_one_of(*args))(x, stack, 1, 0)
    np.testing.assert_allclose(got, x.astype(np.float64) @ stack[1, 0].astype(np.float64).T, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_matrix_is_taken_in_the_type_of_the_tokens(tokens):
    x, stack = operands(tokens, 40, 24, "float32")
    narrow = x.astype(jnp.bfloat16), stack.astype(jnp.bfloat16)
    want = narrow[0].astype(np.float64) @ narrow[1][1, 0].astype(np.float64).T
    np.testing.assert_allclose(jax.jit(times_one_of)(narrow[0], stack, 1, 0), want, atol=1e-4)


def test_a_few_tokens_gradient_is_that_of_one_product():
    x, stack = operands(2, 4100, 24, "float32")
    gradient = jax.grad(lambda x, weights: multiply(x, Matrix(weights)).sum(), argnums=(0, 1))
    assert "scan" not in str(jax.make_jaxpr(gradient)(x[:1], stack[1, 0]))
    by_x, by_weights = jax.jit(gradient)(x, stack[1, 0])
    np.testing.assert_allclose(by_x, np.broadcast_to(stack[1, 0].sum(0), x.shape), atol=1e-3)
    np.testing.assert_allclose(by_weights, np.broadcast_to(x.sum(0), by_weights.shape), atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_derivative_around_vmap_keeps_the_rows_apart(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    x, stack = operands(9, 3, 24, "float32")
    x, mapped = x.reshape(3, 3, 24), jax.jit(jax.vmap(lambda x: times_one_of(x, stack, jnp.int32(1), 0)))
    for found in jax.jvp(mapped, (x,), (x,)):
        np.testing.assert_allclose(found, x @ stack[1, 0].T, atol=1e-4)
