"""An Orbax folder's arrays, read with TensorStore, the library that Orbax stores them with.

Orbax's own `load` holds each array twice on the host and reports no progress.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
import tensorstore as ts

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, Stack
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.locate.shards import MissingWeights
from qwen3_jax.checkpoint.orbax import paths
from qwen3_jax.checkpoint.orbax.manifest import Forms, Manifest
from qwen3_jax.checkpoint.tensors.reader import MISMATCH_ADVICE, Read, Region, cast_into, stored_region
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import refuse_lfs_pointer
from qwen3_jax.model.parameters.mtp import mtp_shapes
from qwen3_jax.model.parameters.paths import Abstract, quantization_fault, shapes_by_path
from qwen3_jax.quantization.parts import in_parts, part_path


class OrbaxReader:
    """Making one checks the sizes of the files and the shapes of the arrays."""

    def __init__(self, folder: Path, config: ModelConfig, manifest: Manifest, mtp_head: bool = False) -> None:
        paths.check_readable(folder)
        _check_files(folder, manifest)
        self.config = config = dataclasses.replace(config, has_head=not manifest.headless)
        self.repeats_tied_head = manifest.repeats_tied_head
        self._folder = folder
        weights = folder / (layout.ORBAX_MTP if mtp_head else layout.ORBAX_WEIGHTS)
        with self._explained("the list of arrays"):
            base = {"driver": "file", "path": f"{weights / layout.ORBAX_TREE}/"}
            store = ts.KvStore.open({"driver": "ocdbt", "base": base}).result()
            keys = [key.decode() for key in store.list().result() if key.endswith(b"/zarr.json")]
        stored = {key.removesuffix("/zarr.json").replace(".", "/") for key in keys}
        shapes = mtp_shapes(config) if mtp_head else shapes_by_path(config)
        forms = manifest.forms.get(weights.name, Forms())
        arrays = {path: _arrays_of(path, stored, forms) for path in shapes}
        expected = set(jax.tree.leaves(arrays))
        if missing := expected - stored:
            raise Qwen3Error(f"{folder} lacks the array {min(missing)}, which config.json calls for. {MISMATCH_ADVICE}")
        if unused := stored - expected:
            raise Qwen3Error(
                f"{folder} has the array {min(unused)}, for which config.json has no place. {MISMATCH_ADVICE}"
            )
        self._arrays = {name: self._open(store, name) for name in expected}
        self._params = {path: jax.tree.map(self._abstract, names) for path, names in arrays.items()}
        self._parts = in_parts(self._params)
        self.two_level = {path for path in forms.two_level if isinstance(self._parts.get(path), Matrix)}
        for path, param in self._params.items():
            if isinstance(param, Stack) and (fault := quantization_fault(path, param)):
                raise Qwen3Error(f"{folder} is damaged: {path} {fault}")
            if param.shape != shapes[path]:
                raise Qwen3Error(
                    f"{folder}: the array {path} has the shape {list(param.shape)}, "
                    f"but config.json calls for {list(shapes[path])}. {MISMATCH_ADVICE}"
                )

    def stored_params(self) -> dict[str, Abstract]:
        return self._params

    def reads(self, path: str, region: Region, out: Any) -> Iterator[Read]:
        if not isinstance(param := self._parts[path], Matrix):
            yield from self._chunk_reads(path, region, out)
            return
        for name, array in param.arrays.items():
            yield from self._chunk_reads(f"{path}/{name}", stored_region(region, param, array), out.arrays[name])

    def _abstract(self, name: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._arrays[name].shape, self._arrays[name].dtype.numpy_dtype)

    def _chunk_reads(self, path: str, region: Region, out: np.ndarray) -> Iterator[Read]:
        """One read for each stored chunk that the region touches."""
        chunk_shape = cast(tuple[int, ...], self._arrays[path].chunk_layout.read_chunk.shape)
        for block in itertools.product(*map(_cut_at_multiples, region, chunk_shape)):
            within = [
                slice(cut.start - part.start, cut.stop - part.start) for cut, part in zip(block, region, strict=True)
            ]
            yield functools.partial(self._read_block, path, block, out[*within])

    def _read_block(self, path: str, block: Region, out: np.ndarray) -> int:
        stored = self._arrays[path][block].translate_to[0]
        with self._explained(f"the array {path}"):
            if stored.dtype.numpy_dtype == out.dtype:
                ts.array(out, copy=False, write=True).write(stored).result()
            else:
                cast_into(out, stored.read().result(), f"{self._folder}: the array {path}")
        return out.nbytes

    def _open(self, store: ts.KvStore, path: str) -> ts.TensorStore:
        # By default a chunk that is missing would be read as zeros.
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        with self._explained(f"the array {path}"):
            return ts.open(spec, kvstore=store / f"{path.replace('/', '.')}/", read=True).result()

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # How TensorStore reports every failure.
            reason = str(error).split(" [")[0]
            raise Qwen3Error(f"{self._folder} is damaged: {what} cannot be read ({reason}). Copy it again") from error


def _arrays_of(path: str, stored: set[str], forms: Forms) -> Any:
    """The name of a parameter's array, or if it is quantized a `Matrix` or a `Mixed` stack of names."""
    if patterns := forms.patterns.get(path):
        numbers = sorted({number for pattern in patterns for number, _ in pattern})
        return Mixed(tuple(_arrays_of(part_path(path, number), stored, forms) for number in numbers), patterns)
    if f"{path}/values" not in stored:
        return path
    names: list[Any] = [f"{path}/{name}" for name in ("values", "scales", "offsets")]
    return Matrix(names[0], names[1], names[2] if names[2] in stored else None, fp4=path in forms.fp4)


def _check_files(folder: Path, manifest: Manifest) -> None:
    for name, size in manifest.weight_files.items():
        if not (path := folder / name).is_file():
            raise MissingWeights(f"{folder} is incomplete: {name} is missing. Copy or convert it again")
        # Orbax's own notes are text, whose line ends a copy may change; they are not read here.
        if (found := path.stat().st_size) != size and (path.parent.name == "d" or path.suffix == ".ocdbt"):
            refuse_lfs_pointer(path)
            raise Qwen3Error(
                f"{path} is {'truncated' if found < size else 'damaged'}: it has {found:,} bytes, not {size:,}. "
                "Copy or convert the checkpoint again"
            )


def _cut_at_multiples(part: slice, step: int) -> list[slice]:
    starts = range(part.start - part.start % step, part.stop, step)
    return [slice(max(start, part.start), min(start + step, part.stop)) for start in starts]
