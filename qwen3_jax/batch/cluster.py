"""The same answers from a Ray cluster, which needs the `ray` extra.

Only this process reads the input and writes the output, so the nodes need no common folder. Ray Data hands out blocks
of lines, and gives those of a worker that dies to another.
"""

import contextlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Iterator

import pyarrow
import ray
import ray.data
from ray.exceptions import RayError, RayTaskError

from qwen3_jax.batch.answerer import Answerer
from qwen3_jax.batch.input import Line
from qwen3_jax.batch.output import OutputLine
from qwen3_jax.errors import Qwen3Error

_MOST_LINES = 256
"""In a block. Their answers come back together."""
_BLOCKS_AT_ONCE = 3
"""In a worker, where they share batches. So the last long answers of one block leave no rows empty."""


class Cluster:
    def __init__(self, address: str, load: Callable[[], Answerer], gpus_per_model: int):
        """Each worker calls `load`."""
        _connect(address)
        self._load = load
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._workers, self._resources = _places(nodes, gpus_per_model)
        # A task of its own, so that a fault in the model is found once. Its process then ends, and frees the device.
        with _as_our_errors():
            probe = ray.remote(max_calls=1, **self._resources)(lambda: load().fingerprint)
            self.fingerprint: str = ray.get(probe.remote())

    def answer(self, lines: Iterator[Line], count: int) -> Generator[OutputLine, None, None]:
        size = min(math.ceil(count / self._workers), _MOST_LINES)
        # The object store holds them, and moves them to disk if they are many.
        blocks = [ray.put(_table(some)) for some in iter(lambda: list(itertools.islice(lines, size)), [])]
        if not blocks:
            return
        workers = min(self._workers, len(blocks))
        pool = ray.data.ActorPoolStrategy(
            min_size=1,  # It goes on if a node is lost for good.
            initial_size=workers,
            max_size=workers,
            max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE,
            max_tasks_in_flight_per_actor=min(math.ceil(len(blocks) / workers), _BLOCKS_AT_ONCE),
            enable_true_multi_threading=True,
        )
        with _as_our_errors():
            answers = ray.data.from_arrow_refs(blocks).map_batches(
                _Worker,
                fn_constructor_args=(self._load, self.fingerprint),
                batch_size=None,
                batch_format="pyarrow",
                compute=pool,
                **self._resources,
            )
            for block in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from (OutputLine(**row) for row in block.to_pylist())


class _Worker:
    def __init__(self, load: Callable[[], Answerer], fingerprint: str):
        self._answerer = load()
        if self._answerer.fingerprint != fingerprint:
            raise Qwen3Error("The model is not the same on all nodes. Give each the same files, or a --revision.")

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        lines = (Line(**row) for row in block.to_pylist())
        return _table(list(self._answerer.answer(lines, len(block))))


def _table(rows: list[Line] | list[OutputLine]) -> pyarrow.Table:
    return pyarrow.Table.from_pylist([row._asdict() for row in rows])


def _connect(address: str) -> None:
    if address in ("", "local"):  # Ray would start a cluster, which asks clouds' metadata services where it runs.
        raise Qwen3Error(f"--ray {address!r} is no running cluster. Start one with `ray start`, or leave --ray out.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise Qwen3Error(f"--ray {address}: {error}") from None
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False  # The job has a bar of its own.
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _places(nodes: list[dict[str, float]], gpus_per_model: int) -> tuple[int, dict]:
    """How many models the nodes hold, and what each takes. On a CPU, one model uses all of a node's cores."""
    if any(node.get("GPU") for node in nodes):
        kind, each = "GPU", float(gpus_per_model)
    else:
        kind, each = "CPU", max([1.0, *(node.get("CPU", 0) for node in nodes)])
    if not (count := sum(int(node.get(kind, 0) // each) for node in nodes)):
        raise Qwen3Error(f"A model needs {each:g} {kind}s, and no node of the cluster has as many. Add one that has.")
    return count, {f"num_{kind.lower()}s": each}


@contextlib.contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, Qwen3Error):
            raise Qwen3Error(f"On a node of the cluster: {error.cause}") from None
        raise Qwen3Error(f"Ray could not finish the job. Run it again to go on. {error}") from None
