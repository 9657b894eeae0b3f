"""Checking the keywords that say how whole sequences are padded and packed."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32

from qwen3_jax import inputs
from qwen3_jax.config import ModelConfig
from qwen3_jax.errors import Qwen3Error


class Sequences(NamedTuple):
    positions: Int32[Array, "batch time"]
    real: Bool[Array, "batch time"]
    segment_ids: Int32[Array, "batch time"] | None

    @property
    def predicted(self) -> Bool[Array, "batch time-1"]:
        """For each token after the first, whether it is real, and follows one of its own segment."""
        ids = self.segment_ids
        return self.real[:, 1:] if ids is None else self.real[:, 1:] & (ids[:, 1:] == ids[:, :-1])


def checked_sequences(
    x: Array, config: ModelConfig, lengths: ArrayLike | None, positions: ArrayLike | None, segment_ids: ArrayLike | None
) -> Sequences:
    """Those of a residual stream, from a user's arguments."""
    if x.ndim != 3 or x.shape[-1] != config.hidden_size or not x.size:
        raise Qwen3Error(f"x must be [batch, time, {config.hidden_size}], as embed gives it, got shape {x.shape}")
    batch, time, _ = x.shape
    lengths = inputs.row_lengths(lengths, batch, time)
    tokens = np.broadcast_to(np.arange(time, dtype=np.int32), (batch, time))
    segments = inputs.per_token("segment_ids", tokens * 0 if segment_ids is None else segment_ids, batch, time)
    if inputs.known(segments):  # Numbered afresh, since an id such as a document's hash may not fit in 32 bits.
        segments = np.unique(segments, return_inverse=True)[1].reshape(batch, time)
    if positions is None:
        xp = inputs.namespace(segments)
        opens = segments != xp.roll(segments, 1, axis=1)
        positions = tokens - xp.maximum.accumulate(xp.where(opens, tokens, 0), axis=1)
    positions, real = inputs.per_token("positions", positions, batch, time), tokens < lengths[:, None]
    if inputs.known(positions, real) and (needed := int(positions[real].max()) + 1) > config.max_context:
        raise Qwen3Error(f"the input spans {needed} positions, but the model's context is {config.max_context}")
    if config.delta_net and inputs.known(segments, real):
        _check_unbroken(segments, real)
    return Sequences(positions.astype(np.int32), real, None if segment_ids is None else segments.astype(np.int32))


def _check_unbroken(segments: np.ndarray, real: np.ndarray) -> None:
    for row, (ids, kept) in enumerate(zip(segments, real, strict=True)):
        if np.count_nonzero(np.diff(ids[kept])) >= len(np.unique(ids[kept])):
            raise Qwen3Error(
                f"row {row} of segment_ids comes back to an earlier id, but this model's linear layers start afresh "
                "at each change of id. Keep each segment's tokens together"
            )
