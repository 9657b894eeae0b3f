"""The activations of texts, read in rows of a few widths."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qwen3_jax.errors import Qwen3Error
from qwen3_jax.inputs import integers
from qwen3_jax.model.hooks import checked_sites
from qwen3_jax.text.request import Prompt, RequestParser, as_batch
from qwen3_jax.text.runtime import Runtime
from qwen3_jax.text.scoring.likelihood import check_readable
from qwen3_jax.text.scoring.packing import row_width


def text_activations(
    runtime: Runtime,
    parser: RequestParser,
    texts: Prompt | Sequence[Prompt],
    names: str | Iterable[str],
    layers: int | Sequence[int] | None,
) -> Any:
    """A text has a row to itself: all layers' activations of a full row would take gigabytes."""
    prompts, is_batch = as_batch(texts)
    rows, sites = parser.encode_prompts(prompts, "texts"), checked_sites(names)
    for index, tokens in enumerate(rows):
        check_readable(runtime, tokens, f"texts[{index}]")

    def read(tokens: list[int]) -> Any:
        row = np.pad(tokens, (0, min(row_width(len(tokens)), runtime.model.config.max_context) - len(tokens)))
        found = runtime.model.activations(row[None], sites, lengths=np.array([len(tokens)]))
        own = {name: _own_part(name, np.asarray(stack), len(tokens), layers) for name, stack in found.items()}
        return own[names] if isinstance(names, str) else own

    return list(map(read, rows)) if is_batch else read(rows[0])


def _own_part(name: str, stack: np.ndarray, length: int, layers: int | Sequence[int] | None) -> np.ndarray:
    """A copy, which keeps neither the padding nor the other layers alive."""
    chosen = np.arange(len(stack)) if layers is None else integers("layers", layers)
    if not np.size(chosen) or not np.all((-len(stack) <= chosen) & (chosen < len(stack))):
        raise Qwen3Error(f"layers is {layers!r:.80}, but {len(stack)} layers have {name}.")
    own = stack[:, 0, :, :length, :length] if name == "attention_weights" else stack[:, 0, :length]
    return np.take(own, chosen, axis=0)
