import contextlib
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from pallas_kernels import project
from pallas_kernels.gpu import card as gpu
from qwen3_jax.backends import choose_backend
from qwen3_jax.dtypes import resolve_dtype
from qwen3_jax.generation.dispatch_report import explain_steps, trace_choices
from tests.pallas_kernels import support

H100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="NVIDIA H100")
A100 = types.SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="NVIDIA A100")
B200 = types.SimpleNamespace(platform="gpu", compute_capability="10.0", device_kind="NVIDIA B200")
T4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5", device_kind="Tesla T4")


@pytest.fixture
def pretend(monkeypatch):
    def pretend(device, version="0.11.2"):
        monkeypatch.setattr("qwen3_jax.backends.choose._device_of", lambda model: device)
        monkeypatch.setattr(gpu, "current", lambda: gpu.of(device))
        monkeypatch.setattr(jax, "__version__", version)
        monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))

    return pretend


@pytest.fixture(scope="module")
def model(make_model):
    return make_model("bfloat16", hidden_size=128, mlp_size=192, head_dim=64)


@pytest.mark.parametrize(
    ("device", "version", "batch", "records", "name", "reason"),
    [
        (H100, "0.11.2", 1, False, "megakernel", "fastest"),
        (H100, "0.11.2", 8, False, "pallas", "a batch of 8"),
        (H100, "0.11.2", 200, False, "pallas", "a batch of 200"),
        (H100, "0.11.2", 1, True, "pallas", "cannot read or edit"),
        (H100, "0.11.1", 1, False, "xla", "this is jax 0.11.1"),
        (T4, "0.11.2", 1, False, "xla", "Tesla T4"),
    ],
)
def test_auto_picks_the_best_that_can_run(model, pretend, device, version, batch, records, name, reason):
    pretend(device, version)
    choice = choose_backend("auto", model, batch, records=records)
    assert choice.name == name
    assert reason in choice.reason
    if name != "megakernel":
        with pytest.raises(qj.Qwen3Error, match=f"'megakernel' cannot run.*{reason}"):
            choose_backend("megakernel", model, batch, records=records)


@pytest.mark.parametrize(
    ("device", "version", "reason", "has_megakernel"),
    [(A100, "0.11.2", "capability 8.0", False), (B200, "0.11.2", "10.0", True), (H100, "0.12.1", "jax 0.12.1", True)],
)
def test_auto_checks_the_kernels_where_we_have_not_run_them(model, pretend, device, version, reason, has_megakernel):
    pretend(device, version)
    choice = choose_backend("auto", model, 1)
    assert (choice.name, choice.implementation) == ("pallas", "checked_pallas")
    assert reason in choice.reason
    assert choose_backend("pallas", model, 1).implementation == "prefer_pallas"
    with contextlib.nullcontext() if has_megakernel else pytest.raises(qj.Qwen3Error, match=r"9\.0 or later, got 8"):
        assert choose_backend("megakernel", model, 1).name == "megakernel"


@support.needs_mosaic
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only there does no kernel compile")
def test_a_kernel_that_does_not_compile_gives_way_to_its_reference(fresh_trials):
    x, weights = np.ones((1, 128), np.float32), np.ones((8, 128), np.float32)
    with pytest.warns(UserWarning, match="project runs in plain JAX here, as its kernel does not run") as caught:
        results = [project(factor * x, weights, implementation="checked_pallas") for factor in (1, 2)]
    assert len(caught) == 1
    np.testing.assert_array_equal(results, np.full((2, 1, 8), [[[128]], [[256]]]))


def test_a_card_without_bfloat16_keeps_its_range_and_says_what_that_costs(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [T4])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.warns(UserWarning, match="Tesla T4 has no bfloat16 arithmetic"):
        assert resolve_dtype("auto") == jnp.bfloat16
    with warnings.catch_warnings(action="error"):
        assert resolve_dtype("bfloat16") == jnp.bfloat16


@pytest.mark.parametrize(("shared", "name"), [(0, "megakernel"), (1, "pallas")])
def test_auto_asks_the_driver_about_mps(model, pretend, monkeypatch, shared, name):
    def attribute(value, number, device):
        value._obj.value = shared * (number == 133)

    pretend(H100)
    monkeypatch.setattr(gpu, "_gpus", lambda: [types.SimpleNamespace(local_hardware_id=0, core_count=132)])
    monkeypatch.setattr(gpu, "_driver", lambda: types.SimpleNamespace(cuDeviceGetAttribute=attribute))
    monkeypatch.setattr(gpu, "under_mps", gpu.under_mps.__wrapped__)
    assert choose_backend("auto", model, 1).name == name
    assert choose_backend("megakernel", model, 1).name == "megakernel"


def with_an_adapter(model):
    return model.with_lora(qj.init_lora(model))


def with_edits(model):
    return model.edit(**dict.fromkeys(["attention", "mlp", "residual"], lambda value, layer, positions: 2 * value))


def on_a_mesh(model):
    return qj.Decoder(model.config, model.params, jax.make_mesh((1,), ("model",), devices=jax.devices()[:1]))


@support.needs_mosaic
@pytest.mark.parametrize("feature", [with_an_adapter, with_edits, on_a_mesh])
def test_a_feature_costs_no_operation_its_kernel(model, pretend, feature):
    pretend(H100)
    choices = trace_choices(feature(model), "auto", 8, 1, capacity=64)
    assert choices == {"project": {None}, "attention_step": {None}}


@support.needs_mosaic
def test_the_explanation_names_each_operation_and_reason(make_model, pretend):
    pretend(H100)
    model = make_model("bfloat16", hidden_size=128, mlp_size=192, head_dim=64, sliding_window=8)
    explained = explain_steps(model, "auto", capacity=1024)
    assert explained["8 rows"] == (
        "kernels for project, write_kv, decode_attention; "
        "no kernel for attention_step, as the fused attention kernel has no sliding window"
    )
    assert "no kernel for project, as the matmul kernel needs a batch of 1 to 256" in explained["a prompt of 1,024"]


def test_a_head_that_no_kernel_takes(make_model, pretend):
    pretend(H100)
    model = make_model(head_dim=24)
    assert choose_backend("auto", model, 1).name == "xla"
    with pytest.raises(qj.Qwen3Error, match=r"'pallas' cannot run.*got 24"):
        qj.generate(model, [[1]], backend="pallas")


def test_64_bit_mode_keeps_the_kernels_away(model, pretend):
    pretend(H100)
    with jax.enable_x64():
        assert choose_backend("auto", model, 1).name == "xla"
        with pytest.raises(qj.Qwen3Error, match="jax_enable_x64 is on"):
            choose_backend("pallas", model, 1)


def test_an_unknown_name(model):
    with pytest.raises(qj.Qwen3Error, match="got 'cuda'"):
        qj.generate(model, [[1]], backend="cuda")


def next_logits(name):
    def run(model, tokens):
        _, cache = qj.prefill(model, tokens[None, :-1], model.init_cache(1, 64), backend=name)
        return qj.decode_step(model, tokens[-1:], cache, backend=name)[0][0]

    # Jitted inside the transformation, so that nothing about the arguments gives the transformation away.
    return jax.jit(run)


def transformed(name, transformation):
    if transformation == "vmap":
        return lambda model, tokens: jax.vmap(next_logits(name), (None, 0))(model, tokens)
    return lambda model, tokens: jax.grad(lambda model: next_logits(name)(model, tokens[0])[7])(model).embedding[...]


TOKENS = np.arange(10, dtype=np.int32).reshape(2, 5)


@support.needs_mosaic
@pytest.mark.parametrize("transformation", ["vmap", "grad"])
def test_kernels_give_way_to_transformations(model, pretend, transformation):
    pretend(H100)
    got, want = (jax.jit(transformed(name, transformation))(model, TOKENS) for name in ("auto", "xla"))
    assert jnp.abs(want).max() > 0
    assert support.relative_error(got, want) < support.ROUNDING["bfloat16"]
    with pytest.raises(qj.Qwen3Error, match=f"'megakernel' cannot run under {transformation}"):
        transformed("megakernel", transformation)(model, TOKENS)


@support.needs_mosaic
@pytest.mark.parametrize(
    ("batch", "kv_dtype", "record"),
    [(1, "int8", ()), (3, None, ()), pytest.param(1, None, ("mlp",), marks=pytest.mark.slow)],
)
def test_generate_lowers_with_kernels(model, pretend, batch, kv_dtype, record):
    pretend(H100)

    def run(model, tokens):
        return qj.generate(model, tokens, max_new_tokens=4, kv_dtype=kv_dtype, record=record).tokens

    text = support.lower_for_cuda(run, model, np.ones((batch, 5), np.int32))
    assert ("megakernel" in text) == (batch == 1 and not record)
