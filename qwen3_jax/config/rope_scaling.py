"""RoPE scaling, and its spelling as a dict, which both `config.json` and `rope_scaling=` use."""

import dataclasses
import math
from typing import Literal, get_args

import pydantic

from qwen3_jax.config.validation import NonNegative, Positive, Share, Size, check_positive
from qwen3_jax.errors import Qwen3Error

_RopeKind = Literal["yarn", "llama3", "linear"]
_ROPE_KINDS = get_args(_RopeKind)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """How RoPE's frequencies are stretched to reach past the context that the model was trained on."""

    kind: _RopeKind
    factor: float
    original_context: int
    beta_fast: float = 32.0
    """YaRN: pairs that turn more often than this over the original context are left as they are."""
    beta_slow: float = 1.0
    """YaRN: pairs that turn less often than this are slowed by the whole factor."""
    truncate: bool = True
    """YaRN: whether the ramp between those two starts and ends at a whole pair."""
    attention_factor: float | None = None
    """YaRN: overrides the usual `magnitude`."""
    low_freq_factor: float = 1.0
    """Llama 3's `beta_slow`."""
    high_freq_factor: float = 4.0
    """Llama 3's `beta_fast`."""

    def __post_init__(self) -> None:
        if self.kind not in _ROPE_KINDS:
            raise Qwen3Error(f"the RoPE scaling's kind must be one of {', '.join(_ROPE_KINDS)}, got {self.kind!r}")
        check_positive(self, "factor", "original_context", "beta_fast", "beta_slow")
        if self.factor < 1:
            raise Qwen3Error(f"the RoPE scaling's factor must be a number from 1 up, got {self.factor}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise Qwen3Error(
                f"high_freq_factor ({self.high_freq_factor}) must be above low_freq_factor ({self.low_freq_factor})"
            )

    @property
    def magnitude(self) -> float:
        """What the cosines and sines are multiplied by."""
        if self.kind != "yarn":
            return 1.0
        return _yarn_magnitude(self.factor) if self.attention_factor is None else self.attention_factor


def _yarn_magnitude(factor: float, slope: float = 1.0) -> float:
    return 0.1 * slope * math.log(factor) + 1.0


class RopeKeys(pydantic.BaseModel, extra="forbid"):
    """`rope_scaling` or `rope_parameters`. Any key in there changes the maths, so an unknown one is refused."""

    rope_type: Literal["default", _RopeKind] | None = None
    type: Literal["default", _RopeKind] | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: Share | None = None
    # These share the channels out among an image's axes. In text, every axis has the same position.
    mrope_section: list[int] | None = None
    mrope_interleaved: bool | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    attn_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    finetuned: bool | None = None
    """In the first YaRN checkpoints. Only the dynamic kind looked at it."""
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

    def check_unchanged(self, rotated_dim: int, head_dim: int) -> None:
        if self.partial_rotary_factor and int(head_dim * self.partial_rotary_factor) != rotated_dim:
            raise Qwen3Error(
                f"rope_scaling.partial_rotary_factor is {self.partial_rotary_factor}, "
                f"but this model's is {rotated_dim / head_dim:g}; leave it out"
            )

    def scaling(self, default_context: int) -> RopeScaling | None:
        kind = self.rope_type or self.type
        if kind is None and self.factor is not None:
            raise Qwen3Error(f"the RoPE scaling has a factor but no rope_type; give one of {', '.join(_ROPE_KINDS)}")
        if kind is None or kind == "default":
            return None
        if self.factor is None:
            raise Qwen3Error(f"the RoPE scaling has rope_type {kind!r} but no factor")
        options = {"beta_fast", "beta_slow", "truncate", "low_freq_factor", "high_freq_factor"}
        return RopeScaling(
            kind=kind,
            factor=self.factor,
            original_context=self.original_max_position_embeddings or default_context,
            attention_factor=self._magnitude(self.factor) if kind == "yarn" else None,
            **self.model_dump(include=options, exclude_none=True),
        )

    def _magnitude(self, factor: float) -> float | None:
        """What any of the three spellings makes of YaRN's magnitude; None for the usual one."""
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return _yarn_magnitude(factor, self.mscale) / _yarn_magnitude(factor, self.mscale_all_dim)
        # vLLM's key, read as vLLM does. DeepSeek chose its value to cancel the usual magnitude; transformers skips it.
        return self.attn_factor and self.attn_factor * _yarn_magnitude(factor)
