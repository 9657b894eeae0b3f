"""The file that marks an Orbax folder as ours: its format version, and the files that must be there."""

import os
from pathlib import Path

import pydantic

from pallas_kernels.common.matrix import Matrix
from pallas_kernels.common.mixed import Mixed, Pattern
from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.tensors.lazy_params import LazyParams
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object
from qwen3_jax.quantization.scheme import commonest_levels

FORMAT_VERSION = 3
"""The newest. A model gets the first version that can hold it, so that earlier releases open all that they can run."""


class Forms(pydantic.BaseModel):
    """What the arrays of quantized weights do not tell."""

    patterns: dict[str, tuple[Pattern, ...]] = {}
    """Of each `Mixed` stack, by its path. Its parts are stored below that, by their numbers."""
    fp4: list[str] = []
    """The paths of the matrices, or parts, whose 4-bit levels are floats."""
    two_level: list[str] = []
    """Those whose float32 scales a 16-bit model rounds."""

    @staticmethod
    def of(weights: LazyParams) -> "Forms":
        return Forms(
            patterns={path: param.patterns for path, param in weights.params.items() if isinstance(param, Mixed)},
            fp4=[path for path, stack in weights.stacks.items() if isinstance(stack, Matrix) and stack.fp4],
            two_level=sorted(weights.two_level),
        )


class Manifest(pydantic.BaseModel):
    format_version: pydantic.PositiveInt
    repeats_tied_head: bool = False
    quantized: str | None = None
    """The levels that most weights have, by which a model is sized before it is downloaded."""
    headless: bool | None = None
    """True for a model that was saved without its output head."""
    forms: dict[str, Forms] = {}
    """By the name of the weights' folder, where they have any."""
    weight_files: dict[str, int]
    """The size of each file below the weights' folders, by its path from the checkpoint's folder."""

    @property
    def has_mtp_head(self) -> bool:
        return any(name.startswith(f"{layout.ORBAX_MTP}/") for name in self.weight_files)


def write_manifest(folder: Path, weights: LazyParams) -> None:
    files = sorted(path for name in layout.ORBAX_FOLDERS for path in (folder / name).rglob("*") if path.is_file())
    # Some ways to copy a folder drop empty files, and reading needs none of those.
    sizes = {path.relative_to(folder).as_posix(): size for path in files if (size := path.stat().st_size)}
    forms = dict(zip(layout.ORBAX_FOLDERS, map(Forms.of, weights.parts), strict=False))
    quantized = commonest_levels(weights.params)
    manifest = Manifest(
        format_version=3 if any(each.patterns or each.fp4 for each in forms.values()) else 2 if quantized else 1,
        repeats_tied_head=weights.repeats_tied_head,
        quantized=quantized,
        headless=None if weights.config.has_head else True,
        forms={name: each for name, each in forms.items() if each != Forms()},
        weight_files=sizes,
    )
    text = manifest.model_dump_json(indent=2, exclude_none=True, exclude=None if manifest.forms else {"forms"})
    (folder / layout.MANIFEST).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest | None:
    """None for a folder that is not in the Orbax format."""
    path = folder / layout.MANIFEST
    if not os.path.lexists(path):
        if (folder / layout.ORBAX_WEIGHTS / "_CHECKPOINT_METADATA").exists():
            raise Qwen3Error(f"{folder} is an incomplete Orbax checkpoint: it lacks {path.name}. Copy it again")
        return None
    fields = read_json_object(path)
    if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
        raise Qwen3Error(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade qwen3-jax"
        )
    try:
        return Manifest.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise Qwen3Error(f"{path} is damaged ({fault['loc'][0]}: {fault['msg']}). Copy or convert it again") from None
