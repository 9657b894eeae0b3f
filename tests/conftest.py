"""Compiling is most of what the tests cost, so they share tiny models, and on a CPU they compile quickly."""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import os
import signal

import jax
import numpy as np
import pytest

from pallas_kernels.common import trials
from pallas_kernels.gpu import card
from qwen3_jax.config import ModelConfig
from qwen3_jax.weights import random_model
from tests.engine.support import wait_for_the_compiler
from tests.pallas_kernels.cards import building_for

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

# Told without starting JAX, which reads XLA_FLAGS once.
ONLY_CPU = os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"]))
# XLA's older code generator takes half the time. A version that lacks this option ignores it.
QUICK_CODEGEN = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
# Splitting a program among the cores costs a quarter more in all, and the tests keep every core busy anyway.
QUICK_CODEGEN += " --xla_cpu_parallel_codegen_split_count=1"


def pytest_addoption(parser):
    parser.addoption("--full-compiles", action="store_true", help="compile for the CPU as a user's program does")
    parser.addoption("--card", choices=card.CARDS, help="build the kernels for this compute capability, such as 8.6")


def compiles_quickly(config):
    return ONLY_CPU and not config.getoption("--full-compiles")


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and several tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if capability := config.getoption("--card"):
        other_card = contextlib.ExitStack()
        other_card.enter_context(building_for(capability))
        config.add_cleanup(other_card.close)
    if compiles_quickly(config) and QUICK_CODEGEN not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {QUICK_CODEGEN}".strip()
    if ONLY_CPU:  # Tracing makes many objects, and searching them for cycles takes a tenth of the time.
        gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    has_kernels = card.of(jax.devices()[0])
    for item in items:
        if item.get_closest_marker("gpu") and not has_kernels:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU since Ampere"))
        elif "megakernel" in item.nodeid and not card.current().has_tma:
            item.add_marker(pytest.mark.skip(reason="this card has no megakernel"))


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
def fresh_trials(monkeypatch):
    """As in a process that has checked no kernel yet."""
    monkeypatch.setattr(trials, "_failures", {})
    monkeypatch.setattr(trials, "_judged", functools.cache(trials._judged.__wrapped__))


@pytest.fixture
def compilations():
    """A list that gets an entry for each program that XLA compiles during the test."""
    found = []
    wait_for_the_compiler()  # An earlier test may have ended before a program that it asked for.

    def note(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture
def record_property(record_property):
    """Also takes NumPy's and JAX's numbers, which end a run if one of xdist's workers has to send them."""
    return lambda name, value: record_property(name, jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), value))


@pytest.fixture(scope="session", autouse=True)
def quick_compiles(pytestconfig):
    """Turns off the optimisation of machine code, which tiny models never earn back."""
    jax.config.update("jax_disable_most_optimizations", compiles_quickly(pytestconfig))


@pytest.fixture(scope="module")
def optimized(pytestconfig):
    """Turns it on again, for a module whose models are large enough."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", compiles_quickly(pytestconfig))
