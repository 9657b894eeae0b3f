import dataclasses

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.backends import choose_backend
from qwen3_jax.generation.dispatch_report import trace_choices
from qwen3_jax.generation.step import Stepped, rewind
from qwen3_jax.model.hooks import DELTA_INPUTS
from tests.backends.test_backend import H100
from tests.model.family import shapes
from tests.pallas_kernels import support

DENSE = dataclasses.replace(shapes.EXPERTS, experts=None)


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr("qwen3_jax.backends.choose._device_of", lambda model: H100)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


@support.needs_mosaic
@pytest.mark.parametrize(
    ("change", "at_batch_1", "references_in_a_batch"),
    [
        ({"experts": shapes.EXPERTS.experts}, "megakernel", []),
        (
            {"experts": qj.ExpertsConfig(count=6, chosen=2)},
            "a multiple of 8 rows.* for experts.router",
            ["project", "route"],
        ),
        ({"experts": qj.ExpertsConfig(count=64, chosen=33)}, "at most 32 of 1024 experts", ["route"]),
        ({"delta_net": dataclasses.replace(shapes.WIDE_HYBRID.delta_net, layers=(0,))}, "megakernel", []),
        ({"delta_net": dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))}, "heads of 128", ["delta_step"]),
        ({"norm": "rms_plus_one"}, "megakernel", []),
        ({"attention_gate": True}, "megakernel", []),
        ({"head_dim": 128, "rope_dim": 64}, "megakernel", []),
        ({"rope_dim": 32}, "a multiple of 64 channels", ["attention_step"]),
        ({"norm": "layer"}, "LayerNorm", ["attention_step"]),
        ({"activation": "gelu"}, "GELU", []),
        ({"head_bias": True, "out_bias": True, "mlp_bias": True}, "add a bias", []),
    ],
)
def test_what_each_option_runs_on(hopper, change, at_batch_1, references_in_a_batch):
    model = shapes.abstract(dataclasses.replace(DENSE, **change))
    choice, choices = choose_backend("auto", model, 1), trace_choices(model, "auto", 8, 1, capacity=8)
    assert [operation for operation, reasons in choices.items() if reasons != {None}] == references_in_a_batch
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
        after = Stepped(None, model.init_cache(1, 8), recorded)
        return rewind(model, choice, qj.Snapshot(np.int32([0]), state), after, kept).recurrent

    assert "delta_step" in support.lower_for_cuda(replay, model, state, np.int32([1]))
    mapped = jax.jit(jax.vmap(replay, (None, None, 0))).trace(model, state, np.int32([[1], [2]]))
    assert "mosaic_gpu" not in mapped.lower(lowering_platforms=("cuda",)).as_text()
