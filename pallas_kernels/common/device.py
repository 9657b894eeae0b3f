"""What the kernels need to know of the GPU. Importable with any JAX."""

import jax

SHARED_MEMORY_BYTES = 227 * 1024
"""The most that one block can have on Hopper."""

H100_MULTIPROCESSORS = 132


def multiprocessors() -> int:
    """Of the smallest local GPU. Without a GPU, kernels are lowered or interpreted as for an H100."""
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return min((gpu.core_count for gpu in gpus), default=H100_MULTIPROCESSORS)
