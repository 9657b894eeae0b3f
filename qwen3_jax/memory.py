"""Refusing what cannot fit, before it is allocated."""

import contextlib
import os
from pathlib import Path

import jax

from qwen3_jax.errors import Qwen3Error

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_memory(what: str, nbytes: int) -> None:
    """Raises if `nbytes` on each device are more than a device has."""
    device = jax.local_devices()[0]
    limit = device_memory(device)
    if limit is not None and nbytes > limit:
        raise Qwen3Error(
            f"{what} needs {nbytes / 1e9:,.2f} GB, but the device ({device.device_kind}) has {limit / 1e9:,.2f} GB "
            "for JAX. Use a smaller size or type, or shard it over more devices"
        )


def device_memory(device: jax.Device) -> int | None:
    """Bytes, or None where the platform does not say."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf.
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError, ValueError):  # Absent outside a container, and "max" without a limit.
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits, default=None)
