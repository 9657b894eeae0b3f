"""Multiplying by levels, alone and in a model, against the same weights as plain arrays."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.multiply import multiply
from qwen3_jax.backends import Backend, choose_backend
from qwen3_jax.generation.dispatch_report import trace_choices
from qwen3_jax.generation.step import step
from qwen3_jax.model.parameters.paths import abstract_by_path, by_path, nested
from qwen3_jax.quantization.scheme import Scheme, quantized_as
from qwen3_jax.text.chat.fingerprint import model_fingerprint
from tests.conftest import TINY
from tests.model.family import shapes
from tests.pallas_kernels.support import needs_mosaic
from tests.sharding.common import assert_close
from tests.weights.quantization.support import plain, random_levels, random_matrix, temporary_bytes, widened

TOKENS = np.array([[5, 300, 17]])
HYBRID = dataclasses.replace(
    shapes.HYBRID, num_layers=2, delta_net=dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))
)


@pytest.fixture(scope="module")
def model():
    return random_levels(TINY)


def abstract(config, levels):
    return qj.Decoder(config, nested(quantized_as(Scheme(levels), abstract_by_path(config, jnp.bfloat16))))


@pytest.mark.sample
@pytest.mark.parametrize(
    ("platform", "tokens", "rows", "columns", "levels", "groups", "dtype"),
    [
        ("cpu", 1, 50, 49 * 32, "int4", 49, jnp.bfloat16),  # Too many groups for one loop.
        ("cpu", 1, 700, 96, "int8", 1, np.float32),
        ("cpu", 1, 700, 96, "fp8", 3, np.float16),
        ("cpu", 1, 40, 30, "int4", 2, np.float32),  # A byte lies in two groups.
        ("cpu", 3, 40, 24, "fp8", 3, jnp.bfloat16),
        ("cpu", 40, 40, 24, "int4", 3, np.float16),
        ("gpu", 3, 40, 24, "int4", 3, jnp.bfloat16),
        ("gpu", 1, 40, 24, "int8", 3, np.float16),
    ],
)
def test_each_form_reads_one_matrix_of_a_stack(platform, tokens, rows, columns, levels, groups, dtype, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    stack = random_matrix((2, rows, columns), levels, groups, dtype)
    stack.scales[0] = np.nan
    x = np.random.default_rng(1).standard_normal((tokens, columns), np.float32)
    found = jax.jit(lambda x, stack, layer: multiply(x, stack.at(layer)))(x, stack, 1)
    assert_close(found, x @ plain(stack)[1].T)


def test_experts_and_linear_layers_decode_as_their_plain_weights_do():
    @jax.jit
    def first_step(model):
        return qj.decode_step(model, TOKENS[:, 0], model.init_cache(1, 8, "int8"))[0]

    model = random_levels(HYBRID)
    assert_close(first_step(model), first_step(widened(model)))


@pytest.mark.sample
def test_edits_activations_and_gradients(model):
    @jax.jit
    @jax.value_and_grad
    def loss(shift, model):
        edited = model.edit(mlp=jax.tree_util.Partial(lambda shift, value, layer, positions: value + shift, shift))
        return (edited.unembed(edited.activations(TOKENS)["residual"][-1]) ** 2).mean()

    shift = np.linspace(-1, 1, TINY.hidden_size, dtype=np.float32)
    jax.tree.map(assert_close, loss(shift, model), loss(shift, widened(model)))


def test_a_gradient_keeps_no_widened_stack():
    config = dataclasses.replace(TINY, num_layers=64, hidden_size=256, mlp_size=1024)
    gradient = jax.grad(lambda x, model: model.hidden(x).sum())
    needed = temporary_bytes(gradient, np.ones((1, 1, 256), np.float32), abstract(config, "int4"))
    assert needed < 64 * 256 * 1024 * 2 / 2  # Half of one stack in bfloat16.


def test_an_id_outside_the_vocabulary_gives_nan(model):
    rows = jax.jit(qj.Decoder.embed)(model, np.array([7, -1, TINY.vocab_size]))
    assert_close(rows[0], plain(model.params["embedding"])[7])
    assert np.isnan(rows[1:]).all()


def test_casting(model):
    def cast(only_floats):
        def leaf(array):
            return array if only_floats and not jnp.issubdtype(array.dtype, jnp.floating) else array.astype(np.float32)

        return jax.device_put(jax.tree.map(leaf, jax.device_get(model)))

    forward = jax.jit(lambda model: model.edit()(TOKENS))
    assert_close(forward(cast(only_floats=True)), forward(widened(model)))
    with pytest.raises(ValueError, match="cast only the leaves of a float type"):
        cast(only_floats=False)(TOKENS)


def test_the_fingerprint_sees_every_array_but_not_how_groups_are_split():
    def fingerprint(matrix):
        return model_fingerprint(types.SimpleNamespace(params={"weight": matrix}, updates={}))

    matrix = random_matrix((2, 4, 16), "int4", 2)
    assert fingerprint(matrix.split(8)) == fingerprint(matrix)
    swapped = [
        dataclasses.replace(matrix, **{name: np.flip(array, axis)})
        for name, array in matrix.arrays.items()
        for axis in range(3)
    ]
    assert len({fingerprint(each) for each in [matrix, *swapped]}) == 10


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("embedding", lambda matrix: Matrix(matrix.values), "without scales"),
        ("embedding", lambda matrix: Matrix(matrix.values.astype(np.int32), matrix.scales), "levels in int32"),
        ("embedding", lambda matrix: Matrix(matrix.values, np.ones((320, 3), np.float16)), "equal groups"),
        ("embedding", lambda matrix: Matrix(matrix.values, matrix.scales, matrix.scales[1:]), r"offsets of shape"),
        ("embedding", lambda matrix: Matrix(matrix.values[:, :16], matrix.scales), r"has shape \(320, 32\)"),
        ("layers/mlp_norm/gain", lambda matrix: matrix, "only the embedding"),
    ],
)
def test_a_faulty_matrix_is_refused_by_its_path(model, path, change, message):
    params = by_path(model.params) | {path: change(random_matrix((320, 64), "int4", 2))}
    with pytest.raises(qj.Qwen3Error, match=f"{path} .*{message}"):
        qj.Decoder(TINY, nested(params))


@needs_mosaic
def test_the_kernels_take_levels_or_say_why_not(monkeypatch):
    def on_kernels(model):
        choices = trace_choices(model, "auto", 4, 1, capacity=8)
        return [choices[operation] == {None} for operation in ("project", "run_experts")]

    monkeypatch.setattr("qwen3_jax.backends.choose.why_no_kernels", lambda model: None)
    model = abstract(shapes.EXPERTS, "int4")
    assert choose_backend("auto", model, 1).name == "megakernel"
    assert on_kernels(model) == [True, True]

    fine = jax.eval_shape(lambda model: qj.quantize(model, "int4", group_size=8), shapes.abstract(shapes.EXPERTS))
    assert on_kernels(fine) == [False, False]
    message = "'megakernel' cannot run: these quantized weights need a multiple of 16 in a group"
    with pytest.raises(qj.Qwen3Error, match=message):
        choose_backend("megakernel", fine, 1)

    exact = jax.eval_shape(lambda model: qj.quantize(model, "int4"), shapes.abstract(shapes.EXPERTS, "float32"))
    assert on_kernels(exact) == [False, False]
    with pytest.raises(qj.Qwen3Error, match="by 16 bits of each activation, and these are float32"):
        choose_backend("megakernel", exact, 1)


def test_a_step_reads_each_matrix_in_its_own_levels():
    model, tokens = random_levels(shapes.EXPERTS), np.int32([[5, 9, 300], [7, 1, 2]])
    logits, *_ = jax.jit(step, static_argnums=1)(
        model, Backend("xla"), tokens, np.int32([3, 3]), model.init_cache(2, 8)
    )
    np.testing.assert_allclose(logits, widened(model)(tokens), atol=1e-4)
