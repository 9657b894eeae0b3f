"""What `qwen3-jax check` runs."""

import functools
import platform
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from pallas_kernels import contract
from pallas_kernels.common.trials import Trial, Verdict, judge
from pallas_kernels.gpu import card
from qwen3_jax.backends import megakernel
from qwen3_jax.backends.choose import which_have_run, why_none_on
from qwen3_jax.cli import terminal
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.generation import decode_step, prefill
from qwen3_jax.sharding import default_device
from qwen3_jax.weights import random_model

_SMALL = ModelConfig(
    vocab_size=1024,
    hidden_size=1024,
    mlp_size=2048,
    num_layers=2,
    num_heads=8,
    num_kv_heads=4,
    head_dim=128,
    max_context=2048,
)
_STEP_BOUND = 5e-2
"""Of the logits after two layers in bfloat16, relative to the largest."""
_COMPILING_THREADS = 8


def check_kernels() -> None:
    device = default_device()
    if reason := why_none_on(device):
        raise Qwen3Error(f"There are no kernels to check: {reason}. Models run on the xla back end here.")
    gpu = card.current()
    terminal.show_table(
        {
            "software": f"Python {platform.python_version()}, jax {jax.__version__}",
            "CUDA": " ".join(device.client.platform_version.split()),
            "device": f"{device.device_kind}, with {card.multiprocessors()} multiprocessors",
            "built for": f"compute capability {gpu.capability}, with {gpu.shared_memory // 1024} KB of shared memory",
            "kernels": which_have_run(),
        }
    )
    trials = contract.trials()
    with ThreadPoolExecutor(_COMPILING_THREADS) as threads:
        passed = [_report(*pair) for pair in zip(map(str, trials), threads.map(Trial.judge, trials), strict=True)]
    passed += [_report(f"a model's step on {backend}", verdict) for backend, verdict in _steps().items()]
    if not all(passed):
        raise Qwen3Error(
            f"{passed.count(False)} of {len(passed)} checks failed. Please report this, with the lines above."
        )
    terminal.show(f"All {len(passed)} checks passed.\n")


def _report(name: str, verdict: Verdict) -> bool:
    terminal.show(
        f"FAILED  {name} {verdict.failure}\n" if verdict.failure else f"ok      {name}: {verdict.error:.0e}\n"
    )
    return not verdict.failure


def _steps() -> dict[str, Verdict]:
    model = random_model(_SMALL, dtype="bfloat16")
    tokens = np.arange(200, dtype=np.int32)[None]
    _, cache = prefill(model, tokens, model.init_cache(1, 256), backend="xla")

    def logits(backend: str) -> jax.Array:
        return decode_step(model, tokens[:, -1], cache, backend=backend)[0]

    backends = ["pallas"] if megakernel.why_unsupported(model, 1, records=False) else ["pallas", "megakernel"]
    return {backend: judge(functools.partial(logits, backend), logits("xla"), _STEP_BOUND) for backend in backends}
