import os

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from qwen3_jax.cli import terminal


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """JAX's cache as a new process finds it, for a user whose cache folder is `tmp_path`."""
    before = {name: value for name, value in jax.config.values.items() if "cache" in name}
    for name in before:
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "qwen3-jax" / "compiled"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def compile_in_a_run(run, monkeypatch):
    """Runs a command that compiles one small program. Gives whether that came from the disk, and stderr."""
    events = []

    def note(event, **details):
        events.append(event)

    def compile_in_a_run(*flags):
        events.clear()
        compilation_cache.reset_cache()
        errors = run("info", "--model", "qwen3-0.6b", *flags).err
        assert results.pop() == 3
        return "/jax/compilation_cache/cache_hits" in events, errors

    results = []
    monkeypatch.setattr(terminal, "show_table", lambda facts: results.append(jax.jit(lambda x: x + 1)(np.int32(2))))
    jax.monitoring.register_event_listener(note)
    yield compile_in_a_run
    jax.monitoring.unregister_event_listener(note)


def test_a_second_run_finds_the_programs_of_the_first_unless_told_not_to(compile_in_a_run, cache_folder):
    assert compile_in_a_run() == (False, "")
    assert compile_in_a_run() == (True, "")
    assert cache_folder.stat().st_mode & 0o077 == 0
    assert 0 < jax.config.jax_compilation_cache_max_size <= 2**30
    assert compile_in_a_run("--no-compilation-cache") == (False, "")


def test_a_damaged_entry_is_replaced(compile_in_a_run, cache_folder):
    compile_in_a_run()
    for entry in cache_folder.glob("*-cache"):
        os.truncate(entry, 100)
    found, errors = compile_in_a_run()
    assert not found and errors.startswith("warning: ")
    assert compile_in_a_run() == (True, "")


def test_a_folder_that_cannot_be_made_is_one_warning(compile_in_a_run, cache_folder):
    cache_folder.parent.write_text("a file")
    (line,) = compile_in_a_run()[1].splitlines()
    assert line.startswith(f"warning: cannot write to {cache_folder}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_compilation_cache_dir", "mine"),
        ("jax_enable_compilation_cache", False),
        ("jax_persistent_cache_min_compile_time_secs", 100),
    ],
)
def test_what_the_user_has_set_for_jax_stays(compile_in_a_run, cache_folder, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(name.upper(), str(value))
    jax.config.update(name, value)  # As JAX does when it is imported.
    compile_in_a_run()
    assert jax.config.values[name] == value
    assert not list(cache_folder.glob("*-cache"))
