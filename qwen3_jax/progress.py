"""Progress bars that suit a terminal and a notebook, and stay out of logs."""

import importlib.util
import sys
from typing import Any

import tqdm


def progress_bar(description: str, total: int, *, unit: str = "B", enabled: bool = True, **style: Any) -> tqdm.tqdm:
    """Use it as a context manager, and call `update(n)`. It goes to stderr, and clears itself at the end."""
    in_notebook = "ipykernel" in sys.modules
    bar: type[tqdm.tqdm] = tqdm.tqdm
    if in_notebook and importlib.util.find_spec("ipywidgets"):
        from tqdm import auto

        bar = auto.tqdm
    shown = enabled and (in_notebook or sys.stderr.isatty())
    return bar(desc=description, total=total, unit=unit, unit_scale=True, leave=False, disable=not shown, **style)
