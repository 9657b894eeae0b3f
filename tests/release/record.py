"""Records this checkout as a release that later ones must keep: `python -m tests.release.record NAME`."""

import argparse
import json
import re
from pathlib import Path

from tests.release import interface

ROOT = Path(__file__).parents[2]
RECORDS = Path(__file__).parent / "records"


def python_blocks(page: Path) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def recorded_examples() -> list[Path]:
    return sorted(RECORDS.glob("*/*.md"))


def _mentioned(pages: list[Path], notebooks: list[Path]) -> set[str]:
    """The words that stand after a dot, or at the start of a piece of code in the prose."""
    texts = [page.read_text(encoding="utf-8") for page in pages]
    for notebook in notebooks:
        texts += ["".join(cell["source"]) for cell in json.loads(notebook.read_bytes())["cells"]]
    return {word for text in texts for word in re.findall(r"[.`](\w+)\b(?![\w/]*\.py)", text)}


def record(name: str) -> None:
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    mentioned = {
        "qwen3_jax": _mentioned(pages, sorted(ROOT.glob("notebooks/*.ipynb"))),
        "pallas_kernels": _mentioned([ROOT / "docs/kernels.md"], []),
    }
    lines = interface.describe(lambda owner, member: member in mentioned[owner.partition(".")[0]])
    known = [python_blocks(page) for page in recorded_examples()]

    (folder := RECORDS / name).mkdir(parents=True)
    (folder / "interface.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    for page in pages:
        if (blocks := python_blocks(page)) and blocks not in known:
            (folder / page.name).write_text("\n".join(f"```python\n{each}```\n" for each in blocks), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's version or commit")
    name = parser.parse_args().name
    if (RECORDS / name).exists():
        parser.error(f"{name} is recorded already, and a record never changes")
    record(name)
