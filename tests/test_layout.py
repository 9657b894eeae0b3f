"""The rules that keep the source easy to find one's way in."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATHS = [path for package in ("qwen3_jax", "pallas_kernels") for path in (ROOT / package).rglob("*.py")]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in PATHS
}


@functools.cache
def imported_by(module):
    """Imports inside a function, or only for the type checker, count too."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in inner}
    return found & SOURCES.keys()


def room(module, depth=2):
    return ".".join(module.split(".")[:depth])


@pytest.mark.parametrize("depth", range(2, 1 + max(module.count(".") + 1 for module in SOURCES)))
def test_no_imports_run_in_a_circle(depth):
    """Among the files and folders at any one depth. A folder's `__init__.py` counts as one of its files."""
    graph = collections.defaultdict(set)
    for module in SOURCES:
        graph[room(module, depth)] |= {room(other, depth) for other in imported_by(module)} - {room(module, depth)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20


def test_a_folder_can_be_taken_in_at_a_glance():
    files = collections.Counter(path.parent for path in PATHS if path.stem != "__init__")
    assert {folder: count for folder, count in files.items() if count > 18} == {}


def test_the_kernels_know_nothing_of_the_floors_above():
    kernels = [module for module in SOURCES if module.startswith("pallas_kernels")]
    assert {other.split(".")[0] for module in kernels for other in imported_by(module)} == {"pallas_kernels"}


def test_the_server_knows_only_the_text_floor():
    server = [module for module in SOURCES if room(module) == "qwen3_jax.serve"]
    known = {room(other) for module in server for other in imported_by(module)}
    assert known == {"qwen3_jax.serve", "qwen3_jax.text", "qwen3_jax.errors"}


def test_a_batch_job_needs_none_of_the_servers_packages():
    needed = {"qwen3_jax.batch.job", "qwen3_jax.batch.answerer"}
    while more := set().union(*map(imported_by, needed)) - needed:
        needed |= more
    imports = (node for module in needed for node in ast.walk(SOURCES[module]))
    lines = [ast.unparse(node) for node in imports if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in lines if re.search("fastapi|starlette|uvicorn|prometheus", line)] == []


def test_no_two_classes_share_a_name():
    names = [node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
