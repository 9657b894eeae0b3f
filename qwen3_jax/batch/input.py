"""A job's input. It is read twice, so that only a few numbers are held for each line."""

import array
import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from qwen3_jax.errors import Qwen3Error, prefixed
from qwen3_jax.files import decode_text


class Line(NamedTuple):
    number: int
    """From 1, as in an editor."""
    data: bytes
    repeats: int = 0
    """The number of another line that has the same `custom_id`, and the right to it."""

    @property
    def digest(self) -> int:
        return _digest(b"%d %b" % (self.number, self.data))

    def fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(decode_text(self.data, "It"))
        except (ValueError, RecursionError) as error:
            fault = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise Qwen3Error(f"It is not valid JSON ({fault}). Write one whole object on each line.") from None
        if not isinstance(fields, dict):
            raise Qwen3Error(f"It must be one JSON object, got {fields!r:.80}. Write one object on each line.")
        return fields


class InputFile:
    def __init__(self, path: Path):
        self.path = path
        if path.exists() and not path.is_file():
            raise Qwen3Error(f"{path} is no plain file, so a later run could not read it again. Name a JSONL file.")
        numbers, digests, ids = array.array("q"), array.array("Q"), array.array("Q")
        has_an_object = False
        for line in self._read():
            custom_id = None
            with contextlib.suppress(Qwen3Error):
                custom_id, has_an_object = line.fields().get("custom_id"), True
            numbers.append(line.number)
            digests.append(line.digest)
            ids.append(line.digest if custom_id is None else _digest(ascii(custom_id).encode()))
        if not numbers:
            raise Qwen3Error(f"{path} is empty. Write one request on each line.")
        if not has_an_object:
            with prefixed(f"No line of {path} holds a request. Line {numbers[0]}"):
                next(self._read()).fields()

        self.count = len(numbers)
        """Of the lines that are not blank."""
        self.digests = np.zeros(numbers[-1] + 1, np.uint64)
        """By a line's number."""
        self.digests[numbers] = digests
        _, firsts, groups = np.unique(ids, return_index=True, return_inverse=True)
        self._first_with_its_id = np.zeros(len(self.digests), np.int64)
        self._first_with_its_id[numbers] = np.asarray(numbers)[firsts[groups]]

    def lines(self, skipping: Bool[np.ndarray, " numbers"]) -> Iterator[Line]:
        """An id belongs to a line that has been answered, and otherwise to the first that has it."""
        owners, answered = np.arange(len(self.digests)), np.flatnonzero(skipping)
        owners[self._first_with_its_id[answered]] = answered
        # Lines that were added meanwhile are left to the next run.
        for number, line in zip(np.flatnonzero(self.digests), itertools.chain(self._read(), [None]), strict=False):
            if line is None or line.digest != self.digests[number]:
                raise Qwen3Error(f"Line {number} of {self.path} has changed while the job ran. Run it again.")
            if not skipping[number]:
                owner = int(owners[self._first_with_its_id[number]])
                yield line._replace(repeats=0 if owner == number else owner)

    def _read(self) -> Iterator[Line]:
        try:
            # As text, for its line ends. A byte that is not UTF-8 stays, to be the fault of its line alone.
            with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                for number, text in enumerate(file, 1):
                    if text.strip():
                        yield Line(number, text.rstrip().encode(errors="surrogateescape"))
        except OSError as error:
            raise Qwen3Error(f"Cannot read {self.path}: {error.strerror}.") from None


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
