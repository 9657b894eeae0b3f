"""A Hugging Face folder's tensors, checked against the config and read as our stacked parameters."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from qwen3_jax.checkpoint import foreign, names, shards
from qwen3_jax.checkpoint.reader import MISMATCH_ADVICE, THREADS, Read, Region, cast_into
from qwen3_jax.checkpoint.tensor_file import FP8, StoredTensor, list_tensors
from qwen3_jax.config import MAX_EXPERTS, ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.params import Abstract, shapes_by_path

# Small enough that a type conversion finds its rows still in the processor's cache.
_RUN_ELEMENTS = 1 << 20
# The vision tower, and the layer that drafts further tokens.
_NOT_TEXT = ("model.visual.", "visual.", "mtp.")
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class SafetensorsReader:
    """Making one reads the headers and refuses every fault that they show."""

    def __init__(self, folder: Path, config: ModelConfig, fp8_block: tuple[int, int] | None) -> None:
        # A snapshot's link whose target is gone counts as a missing file.
        files = shards.choose_shards(folder, (path.name for path in folder.iterdir() if path.exists()))
        self._place = folder / files[0] if len(files) == 1 else folder
        self._fp8_block = fp8_block
        self._tensors = _tensors_by_name([folder / name for name in files])
        foreign.refuse_mlx(self._tensors.values())
        self.repeats_tied_head = config.tied_head and names.HEAD in self._tensors
        self.config = self._settle_head(config) if self.repeats_tied_head else config
        self._pieces = names.pieces_by_path(self.config)
        self._check_tensors()

    def stored_params(self) -> dict[str, Abstract]:
        """For each parameter, a type that holds it; FP8 was made from bfloat16, and goes back to that."""
        dtypes = {}
        for path, pieces in self._pieces.items():
            found = {self._tensors[piece.tensor].dtype for piece in pieces}
            found = {np.dtype(jnp.bfloat16) if dtype == FP8 else dtype for dtype in found}
            dtypes[path] = found.pop() if len(found) == 1 and np.dtype(np.float64) not in found else np.dtype("float32")
        return {path: jax.ShapeDtypeStruct(shape, dtypes[path]) for path, shape in shapes_by_path(self.config).items()}

    def reads(self, path: str, region: Region, out: np.ndarray) -> Iterator[Read]:
        for piece in self._pieces[path]:
            leading = [index for index in (piece.layer, piece.expert) if index is not None]
            if not all(part.start <= index < part.stop for index, part in zip(leading, region, strict=False)):
                continue
            rows, *columns = region[len(leading) :]
            target = out[tuple(index - part.start for index, part in zip(leading, region, strict=False))]
            last = min(rows.stop, piece.param_start + piece.rows)
            step = max(1, _RUN_ELEMENTS // math.prod(piece.tensor_shape[1:]))
            for start in range(max(rows.start, piece.param_start), last, step):
                run = target[start - rows.start : min(start + step, last) - rows.start]
                tensor_row = start - piece.param_start + piece.tensor_start
                yield functools.partial(self._read_run, self._tensors[piece.tensor], tensor_row, columns, run)

    def _read_run(self, tensor: StoredTensor, start: int, columns: list[slice], out: np.ndarray) -> int:
        stop = start + len(out)
        if tensor.dtype == out.dtype and tensor.shape[1:] == out.shape[1:]:
            return tensor.read_rows(start, stop, out).nbytes
        rows = tensor.read_rows(start, stop)
        if tensor.dtype == FP8:
            rows = self._dequantize(tensor, start, rows)
        if rows.ndim == 3:  # A convolution's weights have an axis for their one input channel.
            rows = rows[:, 0]
        cast_into(out, rows[:, *columns], str(tensor))
        return out.nbytes

    def _dequantize(self, tensor: StoredTensor, start: int, rows: np.ndarray) -> np.ndarray:
        assert self._fp8_block is not None
        height, width = self._fp8_block
        stored = self._tensors[_scale_name(tensor.name)]
        scales = stored.read_rows(0, stored.shape[0]).astype(np.float32)
        row_scales = scales[np.arange(start, start + len(rows)) // height]
        return rows.astype(np.float32) * row_scales[:, np.arange(rows.shape[1]) // width]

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
        for name, shape in list(shapes.items()):
            if (tensor := self._checked(name, shape)).dtype != FP8:
                continue
            if self._fp8_block is None or len(shape) != 2:
                raise Qwen3Error(f"{tensor} is FP8, but config.json has no quantization_config that covers it")
            blocks = tuple(-(-size // block) for size, block in zip(shape, self._fp8_block, strict=True))
            shapes[_scale_name(name)] = self._checked(_scale_name(name), blocks).shape

        # Old checkpoints store RoPE's frequencies, which follow from the config.
        unused = [name for name in self._tensors if name not in shapes and not name.endswith("rotary_emb.inv_freq")]
        for name in unused:
            if name.startswith(("model.layers.", "model.norm.", "model.embed_tokens.", "lm_head.")):
                raise Qwen3Error(
                    f"{self._tensors[name]} has no place in the model that config.json describes. {MISMATCH_ADVICE}"
                )
        if unused:
            warnings.warn(f"{self._tensors[unused[0]]} and {len(unused) - 1} more are not used", stacklevel=2)

    def _checked(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._tensors:
            advice = self._why_lacking()
            raise Qwen3Error(f"{self._place} lacks the tensor {name}, which config.json calls for. {advice}")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise Qwen3Error(
                f"{tensor} has the shape {list(tensor.shape)}, but config.json calls for {list(shape)}. "
                f"{MISMATCH_ADVICE}"
            )
        return tensor

    def _why_lacking(self) -> str:
        lacking = {piece.tensor for pieces in self._pieces.values() for piece in pieces} - self._tensors.keys()
        embeddings = [name for name in self._tensors if name.endswith(".embed_tokens.weight")]
        if names.EMBEDDING in lacking and embeddings:
            return f"It has {embeddings[0]}, so the model was saved inside a wrapper. Unwrap it, and save it again"
        if lacking == {names.HEAD}:
            return (
                "It is a model without its output head, as embedding and reward models are, and cannot predict tokens. "
                "If its head is its embedding, set tie_word_embeddings to true in config.json"
            )
        return f"{MISMATCH_ADVICE}, and that no shard is missing"


def _tensors_by_name(files: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for tensor in (tensor for file in files for tensor in list_tensors(file)):
        if tensor.name.startswith(_NOT_TEXT):
            continue
        for part in _by_expert(tensor):
            if (name := names.plain_name(part.name)) in tensors:
                raise Qwen3Error(f"{part} is also in {tensors[name].file.name}. Move the file that is out of date away")
            tensors[name] = part
    return tensors


def _by_expert(tensor: StoredTensor) -> list[StoredTensor]:
    """Some checkpoints keep a layer's experts in two tensors. Their parts are those that others store one by one."""
    module, _, leaf = tensor.name.rpartition(".")
    if not module.endswith("mlp.experts") or leaf not in _STACKED_EXPERTS or len(tensor.shape) != 3:
        return [tensor]
    (experts, rows, columns), parts = tensor.shape, _STACKED_EXPERTS[leaf]
    if not 0 < experts <= MAX_EXPERTS or rows % len(parts):
        return [tensor]
    shape = (rows // len(parts), columns)
    size = math.prod(shape) * tensor.dtype.itemsize
    return [
        dataclasses.replace(
            tensor, name=f"{module}.{expert}.{part}.weight", shape=shape, offset=tensor.offset + i * size
        )
        for i, (expert, part) in enumerate(itertools.product(range(experts), parts))
    ]


def _scale_name(name: str) -> str:
    return f"{names.plain_name(name)}_scale_inv"


def _same_values(first: StoredTensor, second: StoredTensor) -> bool:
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
