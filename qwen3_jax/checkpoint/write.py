"""Converting a checkpoint, and saving a model: a whole folder, or none."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.commit import atomic
from qwen3_jax.checkpoint.commit.destination import check_destination, check_disk_space, explained, resolve_destination
from qwen3_jax.checkpoint.commit.hosts import on_first_process
from qwen3_jax.checkpoint.companions import Companions
from qwen3_jax.checkpoint.folder import Checkpoint, open_checkpoint
from qwen3_jax.checkpoint.load import load_weights
from qwen3_jax.checkpoint.locate.source import Source
from qwen3_jax.checkpoint.orbax import paths
from qwen3_jax.checkpoint.orbax.manifest import write_manifest
from qwen3_jax.checkpoint.safetensors.writer import write_safetensors
from qwen3_jax.checkpoint.tensors.lazy_params import LazyParams
from qwen3_jax.checkpoint.tensors.reader import Reader, params_in, read_region, whole
from qwen3_jax.config import config_fields
from qwen3_jax.dtypes import resolve_dtype
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import Format, read_json_object
from qwen3_jax.interrupts import uninterrupted
from qwen3_jax.model import Decoder
from qwen3_jax.model.parameters.paths import abstract, by_path, check_params, nested, tree_bytes
from qwen3_jax.progress import progress_bar
from qwen3_jax.quantization.parts import in_parts
from qwen3_jax.quantization.scheme import Scheme, is_matrix, optional_scheme
from qwen3_jax.weights import quantize
from qwen3_jax.weights.adapt import merge_into


class LoadedModel(Protocol):
    """What `save` needs of an `LLM`."""

    @property
    def model(self) -> Decoder: ...

    @property
    def companions(self) -> Companions: ...


def convert(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    to: Format = "orbax",
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    adapter: Source | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Writes a checkpoint again in the format `to`, with its tokenizer and other small files; returns the folder.

    The weights keep their bits, unless `dtype` or `quantize` is given.
    With an adapter, the model is loaded whole, merged, and then quantized if that is asked for. Without one, the
    accelerator is used only to quantize. Under `jax.distributed`, the same holds as for `save`.
    """
    destination = _folder_for(to, destination)
    wanted_dtype = None if dtype is None else resolve_dtype(dtype)
    scheme = optional_scheme(quantize)
    checkpoint = open_checkpoint(source, revision, adapter=adapter)
    checkpoint.companions.fetch()
    with explained(destination):
        check_destination(destination, checkpoint.folder, overwrite)
    weights = (_merged if checkpoint.adapter else _as_read)(checkpoint, wanted_dtype, scheme, progress)
    weights = _with_mtp_head(weights, lambda: checkpoint, wanted_dtype, progress)
    _write(weights, checkpoint.companions, destination, to, overwrite=overwrite, progress=progress)
    return destination


def _as_read(checkpoint: Checkpoint, dtype: np.dtype | None, scheme: Scheme | None, progress: bool) -> LazyParams:
    return _of_reader(checkpoint.open_weights(progress, scheme), dtype)


def _with_mtp_head(
    weights: LazyParams, source: Callable[[], Checkpoint], dtype: np.dtype | None, progress: bool
) -> LazyParams:
    """It is never quantized here, as loading rounds it. The model is worth writing even if the head is faulty."""
    try:
        reader = source().open_mtp_head(progress) if weights.config.delta_net else None
    except Qwen3Error as error:
        warnings.warn(f"the MTP head is left out, as it cannot be read: {error}", stacklevel=3)
        return weights
    return dataclasses.replace(weights, mtp_head=_of_reader(reader, dtype)) if reader else weights


def _of_reader(reader: Reader, dtype: np.dtype | None) -> LazyParams:
    params = reader.stored_params() if dtype is None else params_in(reader, dtype)
    parts = in_parts(params)

    def fetch(path: str, layer: int | None) -> Any:
        region = whole(parts[path].shape)
        if layer is None:
            return read_region(reader, path, region, parts[path])
        one_layer = read_region(reader, path, (slice(layer, layer + 1), *region[1:]), parts[path])
        return jax.tree.map(lambda array: array[0], one_layer)

    return LazyParams(reader.config, params, fetch, reader.repeats_tied_head, reader.two_level)


def _merged(checkpoint: Checkpoint, dtype: np.dtype | None, scheme: Scheme | None, progress: bool) -> LazyParams:
    # Weights that lie on levels go back to them, or to the same finer ones. Only much coarser levels dither the update.
    levels = checkpoint.quantized
    if scheme and levels and (levels in ("int4", "fp4") or scheme.name != "int4"):
        raise Qwen3Error(
            f"{checkpoint.name} is in {levels} already, so quantizing it to {scheme.name} would round the adapter "
            "away. Leave out quantize, start from the unquantized base, or load this one with adapter="
        )
    if dtype is None:
        stored = in_parts(checkpoint.open_weights(progress).stored_params()).values()
        dtype = np.dtype(jnp.result_type(*(param.dtype for param in stored if not isinstance(param, Matrix))))
    model = load_weights(checkpoint, dtype, None, None, progress)
    params = by_path(model.params)
    merge_into(params, model.updates, None)
    model = Decoder(model.config, nested(params))
    return _of_model(quantize(model, scheme.name) if scheme else model, spans_hosts=False)


def save(
    model_or_llm: Decoder | LoadedModel,
    path: str | os.PathLike[str],
    *,
    to: Format = "orbax",
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Stores a model's weights and config, and an `LLM`'s tokenizer, small files and MTP head too; returns the folder.

    Under `jax.distributed`, every process calls this to write Orbax, with a path that they all share.
    """
    destination = _folder_for(to, path)
    if to == "orbax" and Path(path).suffix == ".safetensors":
        raise Qwen3Error(f"{path} would be an Orbax folder. For safetensors, give a folder's name and to='safetensors'")
    model = model_or_llm if isinstance(model_or_llm, Decoder) else getattr(model_or_llm, "model", None)
    if not isinstance(model, Decoder):
        raise Qwen3Error(f"save takes a Decoder or an LLM, got {type(model_or_llm).__name__}")
    if model.edits:
        raise Qwen3Error(f"edits ({', '.join(model.edits)}) are functions, which cannot be saved; save the plain model")
    if model.updates:
        raise Qwen3Error("the model has an adapter. Save merge_lora(base, lora), or only the adapter with save_lora")
    check_params(model.config, model.params)
    arrays = jax.tree.leaves(model.params)
    if any(isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct) for array in arrays):
        raise Qwen3Error("the model has shapes but no values; call save outside jit, grad and eval_shape")
    spans_hosts = any(isinstance(array, jax.Array) and not array.is_fully_addressable for array in arrays)
    if spans_hosts and to != "orbax":
        raise Qwen3Error("a model that spans several hosts can be saved only with to='orbax'; convert that afterwards")
    companions = getattr(model_or_llm, "companions", None)
    weights = _of_model(model, spans_hosts)
    if companions:
        weights = _with_mtp_head(weights, lambda: open_checkpoint(companions.model, None), None, progress)
    if weights.mtp_head and to == "safetensors" and not model.quantized:  # Those cannot hold every format.
        weights = dataclasses.replace(weights, mtp_head=weights.mtp_head.dequantized(model.dtype))
    _write(weights, companions, destination, to, overwrite=overwrite, progress=progress)
    return destination


def _of_model(model: Decoder, spans_hosts: bool) -> LazyParams:
    params = by_path(model.params)
    parts = in_parts(params)

    def fetch(path: str, layer: int | None) -> Any:
        return parts[path] if spans_hosts else jax.tree.map(lambda array: _to_host(array, layer), parts[path])

    return LazyParams(model.config, {path: abstract(param) for path, param in params.items()}, fetch)


def _to_host(param: jax.Array | np.ndarray, layer: int | None) -> np.ndarray:
    if layer is not None:
        return np.asarray(param[layer])
    if isinstance(param, np.ndarray) or [device.platform for device in param.devices()] == ["cpu"]:
        return np.asarray(param)
    # `np.asarray(param)` would keep its host copy for as long as the model lives.
    copy = np.empty(param.shape, param.dtype)
    for shard in param.addressable_shards:
        if shard.replica_id == 0:
            copy[shard.index] = jax.device_put(shard.data, shard.device, may_alias=False)
    return copy


def _write(
    weights: LazyParams,
    companions: Companions | None,
    destination: Path,
    to: Format,
    *,
    overwrite: bool,
    progress: bool,
) -> None:
    source = companions.model.folder if companions else None
    # Orbax writes only with every process of a distributed program taking part.
    all_processes = to == "orbax" and jax.process_count() > 1
    folder, total = atomic.staging_folder(destination), tree_bytes([part.params for part in weights.parts])

    def begin() -> None:
        with explained(destination):
            check_destination(destination, source, overwrite)
            cleanup.enter_context(atomic.staged(destination))
            # Again, as staging puts back a folder that a killed run had moved aside.
            check_destination(destination, source, overwrite)
            check_disk_space(destination, total)
            _write_small_files(weights, companions, folder)

    def finish() -> None:
        with explained(destination):
            if to == "orbax":
                write_manifest(folder, weights)
                _check_opens(folder)
            # Again, as files may have been put there in the meantime.
            check_destination(destination, source, overwrite)
            atomic.commit(destination)

    with contextlib.ExitStack() as cleanup:
        on_first_process(begin, all_processes)
        with explained(destination), progress_bar("Writing weights", total, enabled=progress) as bar:
            if to == "orbax":
                with uninterrupted():  # Importing Orbax takes over a second, and half an import cannot be retried.
                    from qwen3_jax.checkpoint.orbax.writer import write_orbax

                write_orbax(weights, folder, bar.update)
            else:
                write_safetensors(weights, folder, bar.update)
        on_first_process(finish, all_processes)


def _declared_dtype(params: Mapping[str, Any]) -> np.dtype:
    """Other programs round every weight to this, so it is the widest matrix's, such as one with a merged adapter."""
    if isinstance(params["embedding"], Matrix):
        return params["final_norm/gain"].dtype
    plain = (param.dtype for path, param in params.items() if is_matrix(path) and not isinstance(param, Matrix))
    return np.dtype(jnp.result_type(*plain))


def _write_small_files(weights: LazyParams, companions: Companions | None, folder: Path) -> None:
    original = read_json_object(companions.model.folder / layout.CONFIG) if companions else None
    if original and "vision_config" in original:
        warnings.warn("only the text model is written: the vision tensors are left out", stacklevel=2)
    fields = config_fields(weights.config, _declared_dtype(weights.stacks).name, original)
    (folder / layout.CONFIG).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    if companions:
        companions.copy_to(folder)


def _check_opens(folder: Path) -> None:
    """Orbax can leave its arrays unlisted and report success. Such a folder must not replace a good one."""
    try:
        (checkpoint := open_checkpoint(folder, None)).open_weights(progress=False)
        checkpoint.open_mtp_head(progress=False)
    except Qwen3Error as error:
        raise OSError(f"what Orbax wrote does not open: {error}") from error


def _folder_for(to: str, destination: str | os.PathLike[str]) -> Path:
    if to not in ("orbax", "safetensors"):
        raise Qwen3Error(f"to must be 'orbax' or 'safetensors', got {to!r}")
    folder = resolve_destination(destination)
    if to == "orbax":
        paths.check_writable(folder)
    return folder
