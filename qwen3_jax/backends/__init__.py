"""Which back end runs a step, and the bridge from the module's parameters to the fused kernels."""

from qwen3_jax.backends.choice import Choice, choose_backend

__all__ = ["Choice", "choose_backend"]
