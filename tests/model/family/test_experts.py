import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from pallas_kernels.common import routing
from pallas_kernels.expert_matmul import reference as experts
from pallas_kernels.expert_matmul import run_experts
from tests.model.family import shapes
from tests.support import tune

RNG = np.random.default_rng(0)
GATE, UP, DOWN = (RNG.standard_normal(shape, np.float32) / 4 for shape in [(6, 8, 16), (6, 8, 16), (6, 16, 8)])


def by_blocks(weights, x, chosen):
    return run_experts(x, chosen, *(weight[None] for weight in weights), layer=0)


def by_every_expert(weights, x, chosen):
    gate, up = (jnp.einsum("eoi,ti->teo", weight, x, precision="highest") for weight in weights[:2])
    every = jnp.einsum("eoi,tei->teo", weights[2], jax.nn.silu(gate) * up, precision="highest")
    return jnp.take_along_axis(every, chosen[..., None], axis=1)


@pytest.mark.parametrize("tokens", [2, 37])
def test_values_and_gradients_for_any_routing(tokens, monkeypatch):
    tune(monkeypatch, expert_blocks=4)
    x = RNG.standard_normal((tokens, 16), np.float32)

    def with_gradients(function):
        def run(chosen):
            out, back = jax.vjp(lambda *inputs: function(*inputs, chosen), (GATE, UP, DOWN), x)
            return out, back(jnp.cos(out))

        return jax.jit(run)

    ours, plain = with_gradients(by_blocks), with_gradients(by_every_expert)
    spread = np.argsort(RNG.random((tokens, 6)))[:, :2]
    for chosen in (spread, np.broadcast_to([5, 0], spread.shape), np.broadcast_to([2, 3], spread.shape)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours(chosen), plain(chosen))


@pytest.mark.parametrize("count", [8, 128, 512])
@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_work_follows_the_chosen_experts_and_not_their_count(tokens, count):
    rows = experts.block_rows(tokens * 8, count)
    blocks = jax.eval_shape(lambda chosen: routing.in_blocks(chosen, count, rows), np.zeros((tokens, 8), np.int32))
    assert blocks.owners.size * rows < 2 * tokens * 8


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_a_decode_step_copies_no_layer_of_experts(dtype):
    config = dataclasses.replace(shapes.EXPERTS, experts=qj.ExpertsConfig(count=256, chosen=2))
    model = jax.eval_shape(lambda: qj.random_model(config, dtype=dtype))
    step = jax.jit(lambda model, token: qj.decode_step(model, token, model.init_cache(1, 16), backend="xla")[0])
    temporary = step.lower(model, np.zeros(1, np.int32)).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 256 * 64 * 128 // 4  # An eighth of one bfloat16 matrix of every expert.


@pytest.mark.parametrize(("tokens", "sorts"), [(1, False), (4096, True)])
def test_a_gpu_ranks_a_prompts_scores_by_sorting(tokens, sorts):
    traced = jax.jit(routing.route, static_argnums=(1, 2)).trace(np.zeros((tokens, 128), np.float32), 8, True)
    assert ("top_k" in traced.lower(lowering_platforms=("cuda",)).as_text()) == sorts


def test_counting_ranks_a_nan_first():
    values, places = routing.top_k_by_counting(jnp.array([[1, np.nan, 3, 2]]), 2)
    np.testing.assert_array_equal((values[0], places[0]), ([np.nan, 3], [1, 2]))
