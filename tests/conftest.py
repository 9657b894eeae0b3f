"""Tiny models that the tests share, so that they also share compiled programs."""

import dataclasses

import jax
import pytest

from qwen3_jax.config import ModelConfig
from qwen3_jax.model import random_model

TINY = ModelConfig(
    vocab_size=320,
    hidden_size=64,
    mlp_size=96,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_dim=32,
    max_context=2048,
)


def pytest_collection_modifyitems(items):
    device = jax.devices()[0]
    if device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0":
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="session")
def tiny_model():
    """A float32 Qwen3 with random norm gains."""
    return random_model(TINY, dtype="float32")


@pytest.fixture(scope="session", autouse=True)
def no_compilation_cache():
    """The command line would keep its programs in the user's home, from this process and from those that it starts."""
    jax.config.update("jax_enable_compilation_cache", False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
        yield


@pytest.fixture(scope="session")
def make_model():
    """`make_model(dtype=, seed=, **changes)`: the tiny model with some fields of its config changed."""

    def make(dtype="float32", seed=0, **changes):
        return random_model(dataclasses.replace(TINY, **changes), seed, dtype=dtype)

    return make


@pytest.fixture
def compilations():
    """A list that gets an entry for each program that XLA compiles during the test."""
    found = []

    def note(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(scope="module")
def quick_compiles():
    """For modules whose models are so small that compiling is all the cost: turns off machine-code optimisation."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
