"""The shape of a model. `config.json` is understood in this package and nowhere else."""

from qwen3_jax.config.keys import MAX_EXPERTS
from qwen3_jax.config.model_config import Activation, DeltaNetConfig, ExpertsConfig, ModelConfig, NormKind
from qwen3_jax.config.named import config_names, named_config
from qwen3_jax.config.quantization import Packing, read_packings
from qwen3_jax.config.reader import parse_config, read_config
from qwen3_jax.config.rope_scaling import RopeScaling
from qwen3_jax.config.writer import config_fields, quantization_fields

__all__ = [
    "MAX_EXPERTS",
    "Activation",
    "DeltaNetConfig",
    "ExpertsConfig",
    "ModelConfig",
    "NormKind",
    "Packing",
    "RopeScaling",
    "config_fields",
    "config_names",
    "named_config",
    "parse_config",
    "quantization_fields",
    "read_config",
    "read_packings",
]
