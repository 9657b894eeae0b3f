"""What `adapter_config.json` says. A key that changes the result is applied, or refused by name."""

import re
from pathlib import Path
from typing import Literal

import pydantic

from qwen3_jax.config.validation import Size, validate
from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.files import read_json_object
from qwen3_jax.model.parameters.lora import LoraModule
from qwen3_jax.weights.adapt import ALL_LINEAR, ends_with, matches

PREFIX = "base_model.model."
"""Of every tensor's name."""
UNFINISHED = "unfinished"
"""The only key of the file while `save_lora` replaces the weights with some of other settings."""
EMBEDDING_MODULE = "embed_tokens"
"""PEFT stores its two factors transposed, and so each under the other's letter."""

# What these do either ends with training, or shows in the tensors or in another key.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}


class AdapterSettings(pydantic.BaseModel, extra="allow"):
    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Size = 8
    lora_alpha: pydantic.FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: Literal[True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"] = True
    """The others, such as "pissa", also change the base's weights."""

    def adapts(self, module: str) -> bool:
        """Whether PEFT would, for a linear module with this full name."""
        targets = ["q_proj", "v_proj"] if self.target_modules is None else self.target_modules
        if _is_named(module, self.exclude_modules, "exclude_modules") or self.saves(module):
            return False
        if isinstance(targets, str):
            return targets.lower() == ALL_LINEAR or _is_named(module, targets, "target_modules")
        chosen = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        layer = re.search(r"layers\.(\d+)\.", module)
        in_chosen_layer = not chosen or (layer is not None and int(layer[1]) in chosen)
        return module in targets or (in_chosen_layer and _is_named(module, targets, "target_modules"))

    def saves(self, name: str) -> bool:
        """Whether a module or tensor is in one of `modules_to_save`."""
        return any(f".{saved}." in f".{name}." for saved in self.modules_to_save or ())

    def rank_and_alpha(self, module: str) -> tuple[int, float]:
        ranks = (rank for key, rank in (self.rank_pattern or {}).items() if ends_with(key, module, "rank_pattern"))
        alphas = (each for key, each in (self.alpha_pattern or {}).items() if ends_with(key, module, "alpha_pattern"))
        return next(ranks, self.r), next(alphas, self.lora_alpha)


def factor_names(module: LoraModule) -> tuple[str, str]:
    """Of `a` and of `b`."""
    if module.name == EMBEDDING_MODULE:
        return f"{module}.lora_embedding_B", f"{module}.lora_embedding_A"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def read_settings(path: Path) -> AdapterSettings:
    fields = read_json_object(path)
    if UNFINISHED in fields:
        raise Qwen3Error(f"{path} is being replaced, or that was cut short. Wait, or save the adapter again")
    with prefixed(path):
        settings = validate(AdapterSettings, fields, "")
    for key, value in (settings.model_extra or {}).items():
        if value and key not in _WITHOUT_EFFECT:
            raise Qwen3Error(
                f"{path}: {key} is {value!r:.80}, and this variant of LoRA is not implemented. "
                "Merge the adapter with PEFT's merge_and_unload(), and load the result"
            )
    return settings


def _is_named(module: str, names: str | list[str] | None, key: str) -> bool:
    """A string is a regular expression for the whole name, and a list has ends of names."""
    if isinstance(names, str):
        return matches(names, module, key)
    return any(f".{module}".endswith(f".{name}") for name in names or ())
