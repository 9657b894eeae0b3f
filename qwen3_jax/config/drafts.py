"""Which drafts suit a target, and the `config.json` of DFlash: a few Qwen3 layers, and how they are joined to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pydantic

from qwen3_jax.config.model_config import ModelConfig
from qwen3_jax.config.quantization import read_packings
from qwen3_jax.config.reader import parse_config
from qwen3_jax.config.validation import Count, NonNegative, Positive, validate
from qwen3_jax.errors import Qwen3Error

_CLASS = "DFlashDraftModel"
_MOST_PADDING = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    layers: ModelConfig
    """The embedding and the head that this speaks of are the target's."""
    target_depth: int
    target_layers: tuple[int, ...]
    """Those after which it reads the target's residual stream."""
    mask_token: int
    block_size: int = 16
    """The newest token, and masks for those that it proposes."""
    causal_layers: tuple[int, ...] = ()
    """In the others, a block's tokens all see each other."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        if not self.target_layers or not set(self.target_layers) <= set(range(self.target_depth)):
            raise Qwen3Error(f"target_layer_ids must be some of 0..{self.target_depth - 1}, got {self.target_layers}")
        if not 0 <= self.mask_token < self.layers.vocab_size:
            raise Qwen3Error(f"mask_token_id is {self.mask_token}, but vocab_size is {self.layers.vocab_size}")

    def check_target(self, target: ModelConfig) -> None:
        wanted = self.target_depth, self.layers.hidden_size, self.layers.vocab_size
        if (found := (target.num_layers, target.hidden_size, target.vocab_size)) != wanted:
            raise Qwen3Error(
                f"the draft was made for another target: one whose layers, hidden size and vocabulary are {wanted}, "
                f"not {found}. Use the DFlash checkpoint that is named after this model"
            )


def check_vocabulary(target_size: int, draft_size: int) -> None:
    """Without the tokenizers, all that can be told is whether the embeddings differ by more than padding."""
    if abs(target_size - draft_size) > min(_MOST_PADDING, max(target_size, draft_size) // 4):
        raise Qwen3Error(
            f"the draft has another vocabulary: {draft_size:,} ids, where the model has {target_size:,}. "
            "Use a smaller model of the same family"
        )


class _DFlashKeys(pydantic.BaseModel):
    """Each may be at the top of the file, or in `dflash_config`."""

    num_target_layers: Count
    target_layer_ids: list[int] | None = None
    mask_token_id: int
    block_size: int = pydantic.Field(16, ge=2, le=64)
    is_causal: bool | None = None
    input_embedding_scale: Positive = 1.0
    output_multiplier: Positive = 1.0
    final_logit_softcapping: NonNegative | None = None


def is_dflash(fields: Mapping[str, Any]) -> bool:
    return "dflash_config" in fields or "DFlash" in str(fields.get("architectures"))


def parse_dflash_config(fields: Mapping[str, Any]) -> DFlashConfig:
    if (classes := fields.get("architectures") or [_CLASS]) != [_CLASS]:
        raise Qwen3Error(f"architectures is {classes}, which is not implemented. Use a {_CLASS} checkpoint")
    if not isinstance(own := fields.get("dflash_config", {}), Mapping):
        raise Qwen3Error(f"dflash_config must be a dict, got {own!r:.80}")
    if read_packings(fields):
        raise Qwen3Error("it describes quantized weights, which are not implemented for DFlash. Use the plain draft")
    keys = validate(_DFlashKeys, {**fields, **own}, "")
    layers = parse_config({**fields, "model_type": "qwen3", "architectures": None, "is_causal": None})
    causal = layers.sliding_layers if keys.is_causal is None else range(layers.num_layers * keys.is_causal)
    return DFlashConfig(
        layers=layers,
        target_depth=keys.num_target_layers,
        target_layers=tuple(keys.target_layer_ids or _spread(layers.num_layers, keys.num_target_layers)),
        mask_token=keys.mask_token_id,
        block_size=keys.block_size,
        causal_layers=tuple(causal),
        embedding_scale=keys.input_embedding_scale,
        logit_scale=keys.output_multiplier,
        logit_cap=keys.final_logit_softcapping or 0.0,
    )


def _spread(count: int, depth: int) -> list[int]:
    """What a file means that names no layers: evenly from the second to the third last, or the middle one."""
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
