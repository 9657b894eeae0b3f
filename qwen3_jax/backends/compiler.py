"""XLA's options for the model's programs, and `jax.jit` with them."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.common.device import profile
from pallas_kernels.common.multiply import GPU_FEW_TOKENS
from qwen3_jax.backends.choose import Backend
from qwen3_jax.inputs import is_outermost

_GPU_OPTIONS = {
    "xla_gpu_enable_dynamic_slice_fusion": True,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
}
"""A layer's matrix is then not copied: cuBLAS's products can be given a slice of a stack, Triton's cannot, and to merge
two products XLA would join their weights at every step."""
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
"""Widening one token's weights takes nearly as long as reading them. A processor without such vectors ignores it."""
_LOOPS_IN_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_cub_radix_sort": False,
}
"""XLA leaves WHILE out by default. A loop with one of CUB's sorts in it would stay on the host.

Each loop's condition must compute something. XLA records one that only returns a flag of the carry with no order among
the graph's other nodes, and results are then wrong. So loops stay on the host beside an edit or a `logits_fn`.
"""


def options_for(token_count: int) -> dict[str, Any]:
    if profile().is_cpu:
        return _CPU_OPTIONS if token_count == 1 else {}
    return _GPU_OPTIONS if token_count > GPU_FEW_TOKENS and profile().platform == "gpu" else {}


def beside_launches(backend: Backend, *, runs_user_code: bool = False) -> dict[str, Any]:
    """Further options, for a program that compiles while others run and that changes a large pool in place.

    Autotuning takes most of the time to compile, and holds up every launch meanwhile; with kernels there is little for
    it to gain. Rematerialization takes the pool for three, warns that it does not fit, and recomputes in vain.
    """
    if profile().platform != "gpu":
        return {}
    tuning = {} if backend.name == "xla" else {"xla_gpu_autotune_level": 0}
    return {"xla_disable_hlo_passes": "rematerialization", **tuning, **loops_in_graphs(backend, runs_user_code)}


def loops_in_graphs(backend: Backend, runs_user_code: bool) -> dict[str, Any]:
    """With its loops inside one CUDA graph, a program neither waits for the host at a branch nor holds it.

    A launch then takes milliseconds to prepare, since each node of the graph is given the addresses of the new buffers.
    """
    return _LOOPS_IN_GRAPHS if profile().platform == "gpu" and backend.name != "xla" and not runs_user_code else {}


def jit(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The result also takes `token_count`, how many go through the model at a time in all rows, and any more options.

    JAX takes XLA's options only on an outermost `jit`, so under a user's own this one goes without.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def jitted(**for_xla: Any) -> Callable[..., Any]:
            return jax.jit(function, compiler_options=for_xla or None, **options)

        @functools.wraps(function)
        def run(*args: Any, token_count: int, **further: Any) -> Any:
            return jitted(**options_for(token_count) | further if is_outermost() else {})(*args)

        return run

    return decorate
