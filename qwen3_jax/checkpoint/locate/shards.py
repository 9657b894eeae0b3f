"""Which of a folder's safetensors files hold the model."""

import re
from collections.abc import Iterable
from pathlib import Path

from qwen3_jax.checkpoint import layout
from qwen3_jax.checkpoint.locate import unsupported_formats
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.files import read_json_object
from qwen3_jax.model.parameters.names import MTP

_NUMBERED = re.compile(r"(.+-)(\d{1,6})(-of-(\d{1,5})\.safetensors)")


class MissingWeights(Qwen3Error):
    """Files are absent, which for a hub snapshot only means that they are still to be downloaded."""


def choose_shards(folder: Path, file_names: Iterable[str]) -> list[str]:
    """The index only picks among files: it is often stale or absent, so the files' own headers say what they hold."""
    file_names = list(file_names)
    present = {name for name in file_names if may_hold_the_model(name)}
    index = read_index(folder)
    if layout.SINGLE_FILE in present:  # Some quantizers put the MTP head in a file of its own beside it.
        of_the_model = {name for tensor, name in index.items() if not tensor.startswith(MTP)}
        return [layout.SINGLE_FILE, *sorted(present.intersection(index.values()) - of_the_model - {layout.SINGLE_FILE})]
    indexed = set(index.values())
    series = {_whole_series(name) for name in present if _NUMBERED.fullmatch(name)}
    complete = [names for names in series if names <= present]
    if indexed and indexed <= present:
        return sorted(indexed.union(*(names for names in complete if names & indexed)))
    if len(complete) > 1:
        raise Qwen3Error(
            f"{folder} has several sets of shards ({', '.join(sorted(map(min, complete)))}), and no index that "
            "tells which is the model. Move the others away"
        )
    if complete:
        return sorted(complete[0])
    if present and not series and not indexed & present:
        return sorted(present)
    if present:
        missing = min((indexed if indexed & present else min(series, key=min)) - present)
        held = [tensor for tensor, name in index.items() if name == missing]
        holding = f", which holds {held[0]}," if held else ""
        raise MissingWeights(f"the shard {folder / missing}{holding} is missing. Download or copy it again")
    unsupported_formats.refuse(str(folder), file_names)
    expected = min(indexed, default=layout.SINGLE_FILE)
    raise MissingWeights(f"{folder} has no weights: {expected} is missing. Download or copy it again")


def may_hold_the_model(name: str) -> bool:
    # "._" files are macOS's metadata; "consolidated" ones repeat the model under other tensor names.
    return name.endswith(".safetensors") and "/" not in name and not name.startswith((".", "adapter", "consolidated"))


def _whole_series(name: str) -> frozenset[str]:
    start, number, end, count = _NUMBERED.fullmatch(name).groups()  # type: ignore[union-attr]
    return frozenset(f"{start}{shard:0{len(number)}}{end}" for shard in range(1, int(count) + 1)) | {name}


def read_index(folder: Path) -> dict[str, str]:
    try:
        index = read_json_object(folder / layout.SHARD_INDEX).get("weight_map")
    except Qwen3Error:
        return {}
    return {tensor: str(name) for tensor, name in index.items()} if isinstance(index, dict) else {}
