import dataclasses

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.backends import choose_backend, fused_step, obstacles
from qwen3_jax.model.hooks import DELTA_INPUTS
from tests.family import shapes
from tests.pallas_kernels import support
from tests.test_backend import H100

DENSE = dataclasses.replace(shapes.EXPERTS, experts=None)


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(obstacles, "_device_of", lambda model: H100)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


@pytest.mark.parametrize(
    ("change", "at_batch_1", "fused_batch"),
    [
        ({"experts": shapes.EXPERTS.experts}, "megakernel", True),
        ({"experts": qj.ExpertsConfig(count=6, chosen=2)}, "a multiple of 8 rows.* for experts.router", False),
        ({"experts": qj.ExpertsConfig(count=64, chosen=33)}, "at most 32 of 1024 experts", True),
        ({"delta_net": dataclasses.replace(shapes.WIDE_HYBRID.delta_net, layers=(0,))}, "megakernel", True),
        ({"delta_net": dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))}, "heads of 128", False),
        ({"norm": "rms_plus_one"}, "megakernel", True),
        ({"attention_gate": True}, "megakernel", True),
        ({"head_dim": 128, "rope_dim": 64}, "megakernel", True),
        ({"rope_dim": 32}, "a multiple of 64 channels", False),
        ({"norm": "layer"}, "LayerNorm", False),
        ({"activation": "gelu"}, "GELU", False),
        ({"head_bias": True}, "bias on the head", False),
    ],
)
def test_what_each_option_runs_on(hopper, change, at_batch_1, fused_batch):
    model = shapes.abstract(dataclasses.replace(DENSE, **change))
    choice = choose_backend("auto", model, 1)
    assert choose_backend("auto", model, 8).fused == fused_batch
    if at_batch_1 == "megakernel":
        assert choice.name == "megakernel"
        return
    assert choice.name == "pallas"
    with pytest.raises(qj.Qwen3Error, match=f"'megakernel' cannot run.*{at_batch_1}"):
        choose_backend("megakernel", model, 1)


@support.needs_mosaic
@pytest.mark.parametrize(
    ("name", "batch", "kernels"),
    [
        ("pallas", 1, ["expert_matvec", "delta_step"]),
        ("pallas", 3, ["expert_matmul", "delta_step"]),
        ("megakernel", 1, ["megakernel"]),
    ],
)
def test_a_step_lowers_with_kernels(hopper, name, batch, kernels):
    def step(model):
        return qj.decode_step(model, [1] * batch, model.init_cache(batch, 8, "int8"), backend=name)

    text = support.lower_for_cuda(step, shapes.abstract(shapes.WIDE_HYBRID))
    assert all(kernel in text for kernel in kernels)


@support.needs_mosaic
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_prompt_takes_the_experts_kernel_in_16_bits(hopper, dtype):
    def read(model):
        return qj.prefill(model, [[1] * 20], model.init_cache(1, 64))

    text = support.lower_for_cuda(read, shapes.abstract(shapes.EXPERTS, dtype))
    assert ("expert_matmul" in text) == (dtype == "bfloat16")


@support.needs_mosaic
def test_a_hybrid_goes_back_without_kernels_under_vmap(hopper):
    model = shapes.abstract(shapes.WIDE_HYBRID)
    choice, state = choose_backend("auto", model, 1), jax.eval_shape(lambda m: m.init_cache(1, 8).recurrent, model)
    recorded = {DELTA_INPUTS: np.zeros((2, 1, 3, 2, 772), np.float32)}

    def replay(model, state, kept):
        return fused_step.replay(model, choice, state, recorded, kept)

    assert "delta_step" in support.lower_for_cuda(replay, model, state, np.int32([1]))
    mapped = jax.jit(jax.vmap(replay, (None, None, 0))).trace(model, state, np.int32([[1], [2]]))
    assert "mosaic_gpu" not in mapped.lower(lowering_platforms=("cuda",)).as_text()
