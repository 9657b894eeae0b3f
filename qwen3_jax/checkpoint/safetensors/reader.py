"""A Hugging Face folder's tensors, checked against the config and read as our stacked parameters."""

import dataclasses
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint.locate import shards, unsupported_formats
from qwen3_jax.checkpoint.safetensors.quantized import stacks
from qwen3_jax.checkpoint.safetensors.quantized.finding import with_packed_matrices
from qwen3_jax.checkpoint.safetensors.quantized.packed import PackedMatrix, StoredWeight
from qwen3_jax.checkpoint.tensors.reader import MISMATCH_ADVICE, THREADS, NoDraft, Read, Region, cast_into
from qwen3_jax.checkpoint.tensors.tensor_file import FLOAT_CODES, FP8, StoredTensor, list_tensors
from qwen3_jax.config import MAX_EXPERTS, ModelConfig, Packing
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import Abstract, shapes_by_path

Pieces = dict[str, list[names.Piece]]

# Small enough that a type conversion finds its rows still in the processor's cache.
_RUN_ELEMENTS = 1 << 20
# Each run of a transposed tensor is a pass over all of it, so these are longer.
_TRANSPOSED_RUN_ELEMENTS = 1 << 23
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class SafetensorsReader:
    """Making one reads the headers, and any zero points and orders of columns, and refuses every fault they show.

    Quantized matrices keep their levels. Qwen's FP8 ones do only with `keep_fp8`.
    """

    def __init__(self, folder: Path, config: ModelConfig, packings: tuple[Packing, ...], keep_fp8: bool) -> None:
        # A tied model may store a head all the same.
        pieces = names.pieces_by_path(dataclasses.replace(config, tied_head=False)) if packings else {}
        self._find_tensors(folder, lambda name: not name.startswith(names.NOT_TEXT), pieces, packings)
        self.repeats_tied_head = config.tied_head and names.HEAD in self._tensors
        self.config = self._settle_head(config) if self.repeats_tied_head else config
        if not config.tied_head and not config.head_bias and not any("lm_head." in name for name in self._tensors):
            self.config = dataclasses.replace(config, has_head=False)
        self._lay_out(names.pieces_by_path(self.config), shapes_by_path(self.config), packings, keep_fp8)

    def stored_params(self) -> dict[str, Abstract]:
        return dict(self._params)

    def reads(self, path: str, region: Region, out: Any) -> Iterator[Read]:
        for piece in self._pieces[path]:
            leading = [index for index in (piece.layer, piece.expert) if index is not None]
            if not all(part.start <= index < part.stop for index, part in zip(leading, region, strict=False)):
                continue
            rows, *columns = region[len(leading) :]
            place = [index - part.start for index, part in zip(leading, region, strict=False)]
            tensor, last = self._tensors[piece.tensor], min(rows.stop, piece.param_start + piece.rows)
            step = _run_rows(tensor)
            for start in range(max(rows.start, piece.param_start), last, step):
                run = operator.itemgetter((*place, slice(start - rows.start, min(start + step, last) - rows.start)))
                tensor_row = start - piece.param_start + piece.tensor_start
                yield functools.partial(_read_run, tensor, tensor_row, columns, jax.tree.map(run, out))

    def _find_tensors(
        self, folder: Path, is_wanted: Callable[[str], bool], pieces: Pieces, packings: tuple[Packing, ...]
    ) -> None:
        # A snapshot's link whose target is gone counts as a missing file.
        files = shards.choose_shards(folder, (path.name for path in folder.iterdir() if path.exists()))
        self._place = folder / files[0] if len(files) == 1 else folder
        stored = _tensors_by_name([folder / name for name in files], is_wanted)
        unsupported_formats.refuse_mlx(stored.values())
        self._tensors = with_packed_matrices(stored, pieces, packings)

    def _lay_out(
        self, pieces: Pieces, shapes: dict[str, tuple[int, ...]], packings: tuple[Packing, ...], keep_fp8: bool
    ) -> None:
        self._pieces = pieces
        self._check_tensors()
        parts = self._parts()
        self._params: dict[str, Abstract] = {path: _plain(parts[path], shapes[path]) for path in parts}
        if any(keep_fp8 or packing.format != "fp8" for packing in packings):
            self._params |= stacks.quantized_stacks(parts, shapes)

    def _parts(self) -> dict[str, list[StoredWeight]]:
        """For each parameter, the tensors that it is made of."""
        return {
            path: [self._tensors[name] for name in dict.fromkeys(piece.tensor for piece in pieces)]
            for path, pieces in self._pieces.items()
        }

    def _settle_head(self, config: ModelConfig) -> ModelConfig:
        """A tied model may store its one matrix under either name, or under both."""
        head = self._tensors[names.HEAD]
        embedding = self._tensors.setdefault(names.EMBEDDING, head)
        if embedding is head or _same_values(head, embedding):
            del self._tensors[names.HEAD]
            return config
        warnings.warn(
            f"{head} differs from the embedding although tie_word_embeddings is true, so the head is left untied, "
            "as in transformers",
            stacklevel=2,
        )
        self.repeats_tied_head = False
        return dataclasses.replace(config, tied_head=False)

    def _check_tensors(self) -> None:
        shapes = {piece.tensor: piece.tensor_shape for pieces in self._pieces.values() for piece in pieces}
        for name, shape in shapes.items():
            self._check(name, shape)

        # Old checkpoints store RoPE's frequencies, which follow from the config.
        unused = [name for name in self._tensors if name not in shapes and not name.endswith("rotary_emb.inv_freq")]
        for name in unused:
            if name.startswith(("model.layers.", "model.norm.", "model.embed_tokens.", "lm_head.")):
                raise Qwen3Error(
                    f"{self._tensors[name]} has no place in the model that config.json describes. {MISMATCH_ADVICE}"
                )
        if unused:
            warnings.warn(f"{self._tensors[unused[0]]} and {len(unused) - 1} more are not used", stacklevel=2)

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            advice = self._why_lacking()
            raise Qwen3Error(f"{self._place} lacks the tensor {name}, which config.json calls for. {advice}")
        tensor = self._tensors[name]
        if isinstance(tensor, StoredTensor) and tensor.dtype_code not in FLOAT_CODES:
            found = "is FP8" if tensor.dtype == FP8 else f"has the type {tensor.dtype_code}"
            raise Qwen3Error(f"{tensor} {found}, but config.json has no quantization_config that covers it")
        if tensor.shape != shape:
            raise Qwen3Error(
                f"{tensor} has the shape {list(tensor.shape)}, but config.json calls for {list(shape)}. "
                f"{MISMATCH_ADVICE}"
            )

    def _why_lacking(self) -> str:
        lacking = {piece.tensor for pieces in self._pieces.values() for piece in pieces} - self._tensors.keys()
        embeddings = [name for name in self._tensors if name.endswith(".embed_tokens.weight")]
        if names.EMBEDDING in lacking and embeddings:
            return f"It has {embeddings[0]}, so the model was saved inside a wrapper. Unwrap it, and save it again"
        if packed := [name for name in self._tensors if name.endswith((".qweight", ".weight_packed"))]:
            return f"It has {packed[0]}, which is quantized. Give config.json the quantization_config that says how"
        return f"{MISMATCH_ADVICE}, and that no shard is missing"


class DraftReader(SafetensorsReader):
    """Of a draft that is no whole model. Each tensor that `is_own` must have a place among the `pieces`."""

    repeats_tied_head = False

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        packings: tuple[Packing, ...],
        is_own: Callable[[str], bool],
        pieces: Pieces,
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        self.config = config
        self._find_tensors(folder, is_own, pieces, packings)
        if not self._tensors:
            raise NoDraft(f"{self._place} has none of the draft's tensors")
        if unused := self._tensors.keys() - {piece.tensor for each in pieces.values() for piece in each}:
            found = self._tensors[min(unused)]
            raise Qwen3Error(f"{found} has no place in the draft that config.json describes. {MISMATCH_ADVICE}")
        self._lay_out(pieces, shapes, packings, keep_fp8=False)


def _plain(parts: list[StoredWeight], shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    found = {part.dtype for part in parts}
    dtype = found.pop() if len(found) == 1 and np.dtype(np.float64) not in found else np.dtype(np.float32)
    return jax.ShapeDtypeStruct(shape, dtype)


def _run_rows(tensor: StoredWeight) -> int:
    transposed = isinstance(tensor, PackedMatrix) and tensor.transposed
    return max(1, (_TRANSPOSED_RUN_ELEMENTS if transposed else _RUN_ELEMENTS) // math.prod(tensor.shape[1:]))


def _read_run(tensor: StoredWeight, start: int, columns: list[slice], out: np.ndarray | Matrix) -> int:
    if isinstance(out, Matrix):
        assert isinstance(tensor, PackedMatrix)
        return stacks.read_into(out, tensor, start)
    stop = start + len(out)
    if isinstance(tensor, StoredTensor) and tensor.dtype == out.dtype and tensor.shape[1:] == out.shape[1:]:
        return tensor.read_rows(start, stop, out).nbytes
    rows = tensor.read_rows(start, stop)
    if rows.ndim == 3:  # A convolution's weights have an axis for their one input channel.
        rows = rows[:, 0]
    cast_into(out, rows[:, *columns], str(tensor))
    return out.nbytes


def _tensors_by_name(files: list[Path], is_wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for tensor in (tensor for file in files for tensor in list_tensors(file)):
        if not is_wanted(tensor.name):
            continue
        for part in _by_expert(tensor):
            if (name := names.plain_name(part.name)) in tensors:
                raise Qwen3Error(f"{part} is also in {tensors[name].file.name}. Move the file that is out of date away")
            tensors[name] = part
    return tensors


def _by_expert(tensor: StoredTensor) -> list[StoredTensor]:
    """Some checkpoints stack a layer's experts. The parts of such a tensor are those that others store one by one."""
    mlp, _, rest = tensor.name.partition(".mlp.")
    kind, _, leaf = rest.partition(".")
    if kind == "experts" and leaf in _STACKED_EXPERTS:
        parts = [f"{part}.weight" for part in _STACKED_EXPERTS[leaf]]
    else:
        parts = [leaf] if kind == "switch_mlp" else []  # MLX's.
    if not parts or len(tensor.shape) != 3:
        return [tensor]
    experts, rows, columns = tensor.shape
    if not 0 < experts <= MAX_EXPERTS or rows % len(parts):
        return [tensor]
    shape = (rows // len(parts), columns)
    size = math.prod(shape) * tensor.dtype.itemsize
    return [
        dataclasses.replace(
            tensor, name=f"{mlp}.mlp.experts.{expert}.{part}", shape=shape, offset=tensor.offset + i * size
        )
        for i, (expert, part) in enumerate(itertools.product(range(experts), parts))
    ]


def _same_values(first: StoredWeight, second: StoredWeight) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    step = max(1, _RUN_ELEMENTS // max(1, first.shape[1]))

    def same_run(start: int) -> bool:
        left, right = (tensor.read_rows(start, min(start + step, first.shape[0])) for tensor in (first, second))
        if left.dtype != right.dtype:
            left, right = left.astype(np.float32), right.astype(np.float32)
        return np.array_equal(left.view(np.uint8), right.view(np.uint8))

    with ThreadPoolExecutor(THREADS) as threads:
        return all(threads.map(same_run, range(0, first.shape[0], step)))
