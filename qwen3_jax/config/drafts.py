"""Which drafts suit a target, and the `config.json` of DFlash and its kin: a few Qwen3 layers, and how they join it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from qwen3_jax.config.model_config import ModelConfig
from qwen3_jax.config.quantization import read_packings
from qwen3_jax.config.reader import parse_config
from qwen3_jax.config.validation import Count, NonNegative, Positive, Size, validate
from qwen3_jax.errors import Qwen3Error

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
        check_made_for(self.target_depth, self.layers, target)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    markov_rank: int
    """0 if it has no Markov head."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    conv_width: int
    conv_group_size: int
    """So many channels share the part of a tap that depends on the token."""
    selector_rank: int
    candidates: int
    """How many of each place's likeliest tokens the selector chooses among."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers.hidden_size % self.conv_group_size:
            raise Qwen3Error(f"conv_group_size is {self.conv_group_size}, which does not divide hidden_size")
        if self.candidates > self.layers.vocab_size:
            raise Qwen3Error(f"selector_top_k is {self.candidates}, but vocab_size is {self.layers.vocab_size}")


def check_made_for(depth: int, layers: ModelConfig, target: ModelConfig) -> None:
    """For a draft with these `layers` of its own, which reads a target of that `depth`."""
    wanted = depth, layers.hidden_size, layers.vocab_size
    if (found := (target.num_layers, target.hidden_size, target.vocab_size)) != wanted:
        raise Qwen3Error(
            f"the draft was made for another target: one whose layers, hidden size and vocabulary are {wanted}, "
            f"not {found}. Use the draft that is named after this model"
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


class _DSparkKeys(pydantic.BaseModel):
    markov_rank: pydantic.NonNegativeInt = 0

    # Only this value is implemented.
    markov_head_type: Literal["vanilla"] = pydantic.Field("vanilla", exclude=True)


class _DFlash2Keys(pydantic.BaseModel):
    conv_width: Count = pydantic.Field(alias="conv_kernel_size")
    conv_group_size: Size
    selector_rank: Size
    candidates: Size = pydantic.Field(alias="selector_top_k")


_CLASSES: dict[str, tuple[type[DFlashConfig], type[pydantic.BaseModel] | None]] = {
    "DFlashDraftModel": (DFlashConfig, None),
    "DFlash2DraftModel": (DFlash2Config, _DFlash2Keys),
    "Qwen3DSparkModel": (DSparkConfig, _DSparkKeys),  # DeepSeek's.
    "DSparkDraftModel": (DSparkConfig, _DSparkKeys),  # SpecForge's.
}


def is_dflash(fields: Mapping[str, Any]) -> bool:
    """Or one of its kin."""
    return "dflash_config" in fields or any(name in str(fields.get("architectures")) for name in ("DFlash", "DSpark"))


def parse_dflash_config(fields: Mapping[str, Any]) -> DFlashConfig:
    classes = fields.get("architectures") or ["DFlashDraftModel"]
    if classes not in ([name] for name in _CLASSES):
        raise Qwen3Error(f"architectures is {classes}, which is not implemented. Use one of {', '.join(_CLASSES)}")
    if not isinstance(own := fields.get("dflash_config", {}), Mapping):
        raise Qwen3Error(f"dflash_config must be a dict, got {own!r:.80}")
    if read_packings(fields):
        raise Qwen3Error("it describes quantized weights, which are not implemented for DFlash. Use the plain draft")
    keys = validate(_DFlashKeys, {**fields, **own}, "")
    layers = parse_config({**fields, "model_type": "qwen3", "architectures": None, "is_causal": None})
    causal = layers.sliding_layers if keys.is_causal is None else range(layers.num_layers * keys.is_causal)
    kind, further_keys = _CLASSES[classes[0]]
    return kind(
        layers=layers,
        target_depth=keys.num_target_layers,
        target_layers=tuple(keys.target_layer_ids or _spread(layers.num_layers, keys.num_target_layers)),
        mask_token=keys.mask_token_id,
        block_size=keys.block_size,
        causal_layers=tuple(causal),
        embedding_scale=keys.input_embedding_scale,
        logit_scale=keys.output_multiplier,
        logit_cap=keys.final_logit_softcapping or 0.0,
        **(validate(further_keys, {**fields, **own}, "").model_dump() if further_keys else {}),
    )


def _spread(count: int, depth: int) -> list[int]:
    """What a file means that names no layers: evenly from the second to the third last, or the middle one."""
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
