"""Tensors under transformers' names, checked against the config and read as our stacked parameters."""

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from pallas_kernels.common.matrix import Matrix
from qwen3_jax.checkpoint.tensors import stacks
from qwen3_jax.checkpoint.tensors.reader import MISMATCH_ADVICE, THREADS, Read, Region, cast_into
from qwen3_jax.checkpoint.tensors.stored_weight import QuantizedWeight, StoredWeight
from qwen3_jax.checkpoint.tensors.tensor_file import FLOAT_CODES, FP8, StoredTensor
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.model.parameters import names
from qwen3_jax.model.parameters.paths import Abstract, shapes_by_path, tree_bytes

# Small enough that a type conversion finds its rows still in the processor's cache.
_RUN_ELEMENTS = 1 << 20
# Each run of a transposed tensor is a pass over all of it, so these are longer.
_TRANSPOSED_RUN_ELEMENTS = 1 << 23

Pieces = dict[str, list[names.Piece]]


class NamedTensors(NamedTuple):
    place: object
    """The file or the folder."""
    tensors: dict[str, StoredWeight]
    described_by: str = "config.json"
    named_as: str | None = None
    """The architecture whose names they have, if not their own."""


class NamedReader:
    """Making one reads any zero points and orders of columns, and refuses every fault that those and the shapes show.

    Quantized matrices keep their levels. Each tensor must have a place among the `pieces`.
    """

    repeats_tied_head = False

    def __init__(
        self, found: NamedTensors, config: ModelConfig, pieces: Pieces, shapes: dict[str, tuple[int, ...]]
    ) -> None:
        self.config, self._pieces = config, pieces
        self._place, self._tensors, self._described_by, _ = found
        self._check_tensors()
        made = stacks.Stacks(self._tensors, pieces, shapes)
        self._params, self._pieces, self.two_level = made.params, made.pieces, made.two_level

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

    def _check_tensors(self) -> None:
        shapes = {piece.tensor: piece.tensor_shape for pieces in self._pieces.values() for piece in pieces}
        for name, shape in shapes.items():
            self._check(name, shape)
        self._refuse_unused([name for name in self._tensors if name not in shapes])

    def _refuse_unused(self, unused: list[str]) -> None:
        if unused:
            raise Qwen3Error(
                f"{self._tensors[unused[0]]} has no place in the model that {self._described_by} describes. "
                f"{MISMATCH_ADVICE}"
            )

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._tensors:
            advice = self._why_lacking()
            raise Qwen3Error(f"{self._place} lacks the tensor {name}, which {self._described_by} calls for. {advice}")
        tensor = self._tensors[name]
        if isinstance(tensor, StoredTensor) and tensor.dtype_code not in FLOAT_CODES:
            found = "is FP8" if tensor.dtype == FP8 else f"has the type {tensor.dtype_code}"
            raise Qwen3Error(f"{tensor} {found}, but config.json has no quantization_config that covers it")
        if tensor.shape != shape:
            raise Qwen3Error(
                f"{tensor} has the shape {list(tensor.shape)}, but {self._described_by} calls for {list(shape)}. "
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


def lacks_head(config: ModelConfig, tensors: Iterable[str]) -> bool:
    return not (config.tied_head or config.head_bias or any("lm_head." in name for name in tensors))


class ModelReader(NamedReader):
    """Of a whole model, whose head may be stored twice, or not at all."""

    def __init__(self, found: NamedTensors, config: ModelConfig) -> None:
        self._tensors = found.tensors
        self.repeats_tied_head = config.tied_head and names.HEAD in self._tensors
        if self.repeats_tied_head:
            config = self._settle_head(config)
        elif lacks_head(config, self._tensors):
            config = dataclasses.replace(config, has_head=False)
        named = dataclasses.replace(config, architecture=found.named_as or config.architecture)
        super().__init__(found, config, names.pieces_by_path(named), shapes_by_path(config))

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

    def _refuse_unused(self, unused: list[str]) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        unused = [name for name in unused if not name.endswith("rotary_emb.inv_freq")]
        own = ("model.layers.", "model.norm.", "model.embed_tokens.", "lm_head.")
        super()._refuse_unused([name for name in unused if name.startswith(own)])
        if unused:
            warnings.warn(f"{self._tensors[unused[0]]} and {len(unused) - 1} more are not used", stacklevel=2)


def _run_rows(tensor: StoredWeight) -> int:
    transposed = getattr(tensor, "transposed", False)
    return max(1, (_TRANSPOSED_RUN_ELEMENTS if transposed else _RUN_ELEMENTS) // math.prod(tensor.shape[1:]))


def _read_run(tensor: StoredWeight, start: int, columns: list[slice], out: np.ndarray | Matrix) -> int:
    stop = start + out.shape[0]
    if isinstance(out, Matrix):
        stacks.fill(out, cast(QuantizedWeight, tensor).read_matrix(start, stop), str(tensor))
        return tree_bytes(out)
    if isinstance(tensor, StoredTensor) and tensor.dtype == out.dtype and tensor.shape[1:] == out.shape[1:]:
        return tensor.read_rows(start, stop, out).nbytes
    rows = tensor.read_rows(start, stop)
    if rows.ndim > out.ndim:  # A convolution's weights have an axis for their one input channel.
        rows = rows[:, 0]
    cast_into(out, rows[:, *columns], str(tensor))
    return out.nbytes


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
