"""Our stacked parameters as a plain Orbax checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as ocp

from qwen3_jax.checkpoint import layout, names
from qwen3_jax.checkpoint.lazy_params import LazyParams
from qwen3_jax.checkpoint.reader import Advance

# A chunk is the least that a reader can fetch, so small ones let a device read little more than its own part.
_CHUNK_BYTES = 4 << 20
_DATA_FILE_BYTES = 256 << 20
# Each save has a fixed cost, so small parameters share one.
_BATCH_BYTES = 256 << 20


def write_orbax(weights: LazyParams, folder: Path, advance: Advance) -> None:
    """Saves a few parameters at a time, as Orbax takes up to twice their size to write them."""
    path, sizes = folder / layout.ORBAX_WEIGHTS, weights.sizes
    with _context():
        try:
            for batch in _batches(sizes):
                ocp.partial.save(path, names.nest({name: weights.fetch(name, None) for name in batch}))
                advance(sum(sizes[name] for name in batch))
            ocp.partial.finalize(path)
        except ValueError as error:
            # TensorStore, which Orbax writes with, reports a full disk and the like in this way.
            if "os_error_code" not in str(error):
                raise
            raise OSError(str(error).split(" [source locations")[0]) from error


def _context() -> Any:
    context = ocp.Context()
    saving = context.array.saving
    # These two are part of the format, whatever Orbax's defaults become.
    saving.use_ocdbt = saving.use_zarr3 = True
    # Weights hardly compress, and load faster as they are.
    saving.use_compression = False
    saving.ocdbt_target_data_file_size = _DATA_FILE_BYTES
    saving.scoped_storage_options_creator = _chunking
    context.memory.deepcopy_host_arrays = False
    return context


def _chunking(key: Any, value: Any) -> Any:
    """A stack of matrices is cut between layers first."""
    shard_axes = (0,) if value.ndim > 2 else ()
    return ocp.options.ArrayOptions.Saving.StorageOptions(chunk_byte_size=_CHUNK_BYTES, shard_axes=shard_axes)


def _batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    for name in sorted(sizes, key=sizes.__getitem__):
        if batch and sum(sizes[other] for other in [*batch, name]) > _BATCH_BYTES:
            yield batch
            batch = []
        batch.append(name)
    yield batch
