import dataclasses

import jax
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax import backend
from qwen3_jax.generation import steps
from tests.family import shapes
from tests.pallas_kernels import support
from tests.test_backend import H100

pytestmark = pytest.mark.usefixtures("quick_compiles")

DENSE = dataclasses.replace(shapes.EXPERTS, experts=None)


def abstract(config):
    return jax.eval_shape(lambda: qj.random_model(config, dtype="bfloat16"))


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(backend, "_device_of", lambda model: H100)
    monkeypatch.setattr(jax, "__version__", "0.11.2")


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        ({"experts": shapes.EXPERTS.experts}, True),
        ({"experts": qj.ExpertsConfig(count=6, chosen=2)}, False),
        ({"delta_net": dataclasses.replace(shapes.HYBRID.delta_net, layers=(0,))}, True),
        ({"norm": "rms_plus_one"}, True),
        ({"attention_gate": True}, True),
        ({"rope_dim": 32}, True),
        ({"norm": "layer"}, False),
        ({"activation": "gelu"}, False),
        ({"head_bias": True}, False),
    ],
)
def test_each_option_keeps_the_megakernel_away(hopper, change, fused):
    assert backend.choose_backend("auto", abstract(DENSE), 1).name == "megakernel"
    model = abstract(dataclasses.replace(DENSE, **change))
    choice = backend.choose_backend("auto", model, 1)
    assert (choice.name, choice.fused) == ("pallas", fused)
    assert not backend.choose_backend("auto", model, 8).fused
    with pytest.raises(qj.Qwen3Error, match="'megakernel' cannot run"):
        backend.choose_backend("megakernel", model, 1)


@pytest.mark.parametrize(
    ("config", "kv_dtype"),
    [
        pytest.param(shapes.EXPERTS, "int8", marks=pytest.mark.slow),
        pytest.param(shapes.HYBRID, None, marks=pytest.mark.slow),
        (shapes.WIDE_HYBRID, None),
    ],
)
def test_the_fused_step_is_the_modules(config, kv_dtype):
    """With the operations' references in the place of their kernels."""
    model = qj.random_model(config, dtype="float32")

    def read(fused):
        step = jax.jit(steps.decode, static_argnums=1)
        cache = model.init_cache(1, 8, kv_dtype)
        for token, active in [(5, True), (9, False), (200, True), (17, True)]:
            logits, cache, _ = step(
                model, backend.Choice("xla", fused=fused), np.array([token]), np.array([active]), cache
            )
        return logits, cache.recurrent

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), read(True), read(False))


@support.needs_mosaic
def test_generate_lowers_with_kernels(hopper):
    model = abstract(shapes.WIDE_HYBRID)
    text = support.lower_for_cuda(lambda model: qj.generate(model, [[1]], max_new_tokens=2, kv_dtype="int8"), model)
    assert "expert_matvec" in text
    assert "delta_step" in text
