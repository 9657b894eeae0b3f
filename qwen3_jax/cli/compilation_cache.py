"""Keeping compiled programs between runs, in JAX's persistent compilation cache."""

import contextlib
import os
from pathlib import Path

from qwen3_jax.cli import terminal

_SETTINGS = {
    "jax_compilation_cache_max_size": 2**30,
    # The first token waits for several programs that each compile in less than JAX's threshold of a second.
    "jax_persistent_cache_min_compile_time_secs": 0,
    # XLA's own files in the folder would be outside that size, and JAX would not catch their errors.
    "jax_persistent_cache_enable_xla_caches": "none",
}


def configure(keep: bool) -> None:
    """Call it before anything is compiled. What the user has set for JAX stays."""
    import jax

    if not keep:
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir is None and _make_folder():
        for name, value in (_SETTINGS | {"jax_compilation_cache_dir": str(_folder())}).items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)


def clear_if_faulty(warning: str) -> None:
    """JAX only warns of an entry that it cannot read, such as one cut short by Ctrl-C, and would never replace it."""
    if "persistent compilation cache entry" not in warning:
        return
    import jax

    if jax.config.jax_compilation_cache_dir == str(_folder()):
        for path in _folder().glob("*-*"):
            with contextlib.suppress(OSError):
                path.unlink()


def _folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "qwen3-jax", "compiled")


def _make_folder() -> bool:
    folder = _folder()
    # A user without a home keeps the tilde, and the folder would appear in the working directory.
    if folder.is_absolute():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Whoever can write here can run code as this user.
        if os.path.isdir(folder) and os.access(folder, os.W_OK):
            return True
    terminal.show_message(
        f"warning: cannot write to {folder}, so compiled programs are not kept. "
        "Set XDG_CACHE_HOME to another folder, or pass --no-compilation-cache."
    )
    return False
