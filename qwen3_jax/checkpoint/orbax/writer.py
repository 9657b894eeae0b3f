"""Our stacked parameters as a plain Orbax checkpoint."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as ocp

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.tensors.lazy_params import LazyParams
from qwen3_jax.checkpoint.tensors.reader import Advance
from qwen3_jax.interrupts import uninterrupted
from qwen3_jax.model.parameters.paths import nested

# A chunk is the least that a reader can fetch, so small ones let a device read little more than its own part.
_CHUNK_BYTES = 4 << 20
_DATA_FILE_BYTES = 256 << 20


def write_orbax(weights: LazyParams, folder: Path, advance: Advance) -> None:
    """Saves one parameter at a time, and finishes it even after Ctrl-C.

    Orbax takes up to twice a parameter's size to write it. And it cannot stop: when one of several arrays fails, or the
    caller is interrupted, its threads write on, into a folder that is being removed or that a retry is filling.
    """
    with _context(), _failure_as_one_error():
        for subfolder, part in zip(layout.ORBAX_FOLDERS, weights.parts, strict=False):
            for name, size in part.sizes.items():
                with uninterrupted():
                    ocp.partial.save(folder / subfolder, nested({name: _as_dicts(part.fetch(name, None))}))
                advance(size)
            with uninterrupted():
                ocp.partial.finalize(folder / subfolder)


def _as_dicts(param: Any) -> Any:
    """So that Orbax reads it back without this package."""
    return param.arrays if isinstance(param, Matrix) else param


@contextlib.contextmanager
def _failure_as_one_error() -> Iterator[None]:
    """Each of Orbax's threads logs the traceback of a failure that is then raised anyway."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("absl")
    logger.addFilter(has_no_traceback)
    try:
        yield
    except ValueError as error:
        # TensorStore, which Orbax writes with, reports a full disk and the like in this way.
        if "os_error_code" not in str(error):
            raise
        raise OSError(str(error).split(" [source locations")[0]) from error
    finally:
        logger.removeFilter(has_no_traceback)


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
