import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qwen3_jax as qj
from qwen3_jax.backends import choose_backend, obstacles
from tests.pallas_kernels import support

H100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="NVIDIA H100")
A100 = types.SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="NVIDIA A100")


@pytest.fixture
def pretend(monkeypatch):
    def pretend(device, version="0.11.2"):
        monkeypatch.setattr(obstacles, "_device_of", lambda model: device)
        monkeypatch.setattr(jax, "__version__", version)
        monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))

    return pretend


@pytest.fixture(scope="module")
def model(make_model):
    return make_model("bfloat16", hidden_size=128, mlp_size=192, head_dim=64)


@pytest.mark.parametrize(
    ("device", "version", "batch", "records", "name", "fused", "reason"),
    [
        (H100, "0.11.2", 1, False, "megakernel", True, "fastest"),
        (H100, "0.11.2", 8, False, "pallas", True, "a batch of 8"),
        (H100, "0.11.2", 200, False, "pallas", False, "got 200"),
        (H100, "0.11.2", 1, True, "pallas", False, "do not provide reading"),
        (H100, "0.12.1", 1, False, "xla", False, "this is jax 0.12.1"),
        (H100, "0.11.1", 1, False, "xla", False, "this is jax 0.11.1"),
        (A100, "0.11.2", 1, False, "xla", False, "NVIDIA A100"),
    ],
)
def test_auto_picks_the_best_that_can_run(model, pretend, device, version, batch, records, name, fused, reason):
    pretend(device, version)
    choice = choose_backend("auto", model, batch, records=records)
    assert (choice.name, choice.fused) == (name, fused)
    assert reason in choice.reason
    if name != "megakernel":
        with pytest.raises(qj.Qwen3Error, match=f"'megakernel' cannot run.*{reason}"):
            choose_backend("megakernel", model, batch, records=records)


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
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("transformation", ["vmap", "grad"])
def test_kernels_give_way_to_transformations(model, pretend, transformation):
    pretend(H100)
    got, want = (jax.jit(transformed(name, transformation))(model, TOKENS) for name in ("auto", "xla"))
    assert jnp.abs(want).max() > 0
    assert support.relative_error(got, want) < support.ROUNDING["bfloat16"]
    with pytest.raises(qj.Qwen3Error, match=f"'megakernel' cannot run under {transformation}"):
        transformed("megakernel", transformation)(model, TOKENS)


@support.needs_mosaic
@pytest.mark.parametrize(("batch", "kv_dtype", "record"), [(1, "int8", ()), (3, None, ()), (1, None, ("mlp",))])
def test_generate_lowers_with_kernels(model, pretend, batch, kv_dtype, record):
    pretend(H100)

    def run(model, tokens):
        return qj.generate(model, tokens, max_new_tokens=4, kv_dtype=kv_dtype, record=record).tokens

    text = support.lower_for_cuda(run, model, np.ones((batch, 5), np.int32))
    assert ("megakernel" in text) == (batch == 1 and not record)
