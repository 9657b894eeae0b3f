"""Answers the lines that the output still lacks."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Protocol

from qwen3_jax.batch.input import InputFile, Line
from qwen3_jax.batch.output import OutputLine, opened_output
from qwen3_jax.progress import progress_bar


class Answers(Protocol):
    """A model in this process, or on a cluster."""

    @property
    def fingerprint(self) -> str: ...

    def answer(self, lines: Iterator[Line], count: int) -> Generator[OutputLine, None, None]:
        """One for each, in any order."""


@dataclasses.dataclass
class Tally:
    earlier: int
    """Lines that had their answers before this run."""
    answered: int = 0
    failed: int = 0
    first_error: OutputLine | None = None

    def count(self, written: OutputLine) -> None:
        self.answered += not written.error
        self.failed += bool(written.error)
        if written.error:
            self.first_error = min(written, self.first_error or written)


def run_job(input_path: Path, output_path: Path, start: Callable[[], Answers], *, progress: bool) -> Tally:
    """`start` loads the model, once the files have passed all checks that need none."""
    requests = InputFile(input_path)
    with opened_output(output_path, requests) as output:
        model = start()
        output.resume(model.fingerprint)
        tally = Tally(earlier=int(output.answered.sum()))
        missing = requests.lines(skipping=output.answered)
        with (
            progress_bar("Answering", requests.count, unit="line", enabled=progress, initial=tally.earlier) as bar,
            contextlib.closing(model.answer(missing, requests.count - tally.earlier)) as answers,
        ):
            for answer in answers:
                output.append(answer)
                tally.count(answer)
                bar.update()
    return tally
