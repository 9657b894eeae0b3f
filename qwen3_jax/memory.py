"""Refusing what cannot fit, before it is allocated."""

import contextlib
import os
import re
from pathlib import Path

import jax

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.sharding import default_device

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MEMORY_INFO = Path("/proc/meminfo")
_UNKNOWN_BYTES = 8 * 2**30


def require_memory(what: str, nbytes: int) -> None:
    """Raises if `nbytes` on each device are more than the default device has."""
    device = default_device()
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


def free_device_memory(device: jax.Device) -> int:
    """Bytes that arrays may still take. Where the platform does not say, it is a guess."""
    total = device_memory(device) or _UNKNOWN_BYTES
    if device.platform != "cpu":
        return total - (device.memory_stats() or {}).get("bytes_in_use", 0)
    free = total - sum(array.nbytes for array in jax.live_arrays("cpu"))
    with contextlib.suppress(OSError):  # Only Linux has it.
        if available := re.search(r"MemAvailable: *(\d+) kB", _MEMORY_INFO.read_text()):
            free = min(free, 1024 * int(available[1]))
    return free
