"""The shapes in `configs/`."""

from pathlib import Path

from qwen3_jax.config.model_config import ModelConfig
from qwen3_jax.config.reader import read_config
from qwen3_jax.errors import Qwen3Error


def named_config(name: str) -> ModelConfig:
    """The shape of a published model, such as "qwen3-0.6b" or "qwen3.5-35b-a3b"."""
    if not isinstance(name, str) or name.lower() not in config_names():
        raise Qwen3Error(f"there is no config named {name!r}; the names are {', '.join(config_names())}")
    return read_config(_configs_folder() / f"{name.lower()}.json")


def config_names() -> list[str]:
    """The names that `named_config` takes, from the smallest model up."""
    names = [path.stem for path in _configs_folder().glob("*.json")]
    return sorted(names, key=lambda name: float(name.split("-")[1].removesuffix("b")))


def _configs_folder() -> Path:
    package = Path(__file__).parents[1]
    # A wheel has the folder inside the package; a checkout has it beside it.
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
