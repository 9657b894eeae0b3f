"""One of transformers' tensors, in whatever file and format it lies."""

from typing import NamedTuple, Protocol

import numpy as np

from pallas_kernels.common.matrix import Matrix


class Levels(NamedTuple):
    """The types and groups of a `Matrix` that holds a quantized tensor exactly."""

    levels: str
    """As `levels_name` gives them."""
    group_size: int
    scales: np.dtype
    offsets: np.dtype | None = None
    two_level: bool = False
    """Whether the file has each scale as two factors. A 16-bit model rounds their product to float16."""


class StoredWeight(Protocol):
    @property
    def name(self) -> str:
        """As the file has it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        """A type that holds the weights."""

    @property
    def storage(self) -> Levels | str | None:
        """None for plain numbers, and for levels that no `Matrix` can hold, the reason."""

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """The weights of some rows."""


class QuantizedWeight(StoredWeight, Protocol):
    def read_matrix(self, start: int, stop: int) -> Matrix:
        """Some rows in the levels and groups of its `storage`, in NumPy. Scales and offsets are float32."""
