"""A job's output, which is also its only state.

Each line's `id` has the fingerprint of the model and the digest of the input's line. From those, a later run knows what
is missing, and whether the file is its own.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock
import numpy as np

from qwen3_jax.batch.input import InputFile, Line
from qwen3_jax.checkpoint.commit.atomic import locked, replaced_file
from qwen3_jax.errors import Qwen3Error
from qwen3_jax.serve.errors import as_api_error
from qwen3_jax.serve.openai.envelopes import error_body
from qwen3_jax.serve.service.time_slices import Json, json_pieces

_ID = re.compile(r"batch_req_([0-9a-f]{16})_([0-9a-f]{16})")
_OPENING = b'{"id": "batch_req_'


class OutputLine(NamedTuple):
    number: int
    """Of the input's line."""
    text: str
    error: str
    """Its message, if it has no answer."""

    @classmethod
    def of(cls, line: Line, custom_id: object, fingerprint: str, outcome: Json | Qwen3Error) -> "OutputLine":
        id = f"batch_req_{fingerprint}_{line.digest:016x}"
        fields = {"id": id, "custom_id": custom_id, "line": line.number, "response": None, "error": None}
        message = ""
        if isinstance(outcome, Qwen3Error):
            error = as_api_error(outcome)
            message = f"Line {line.number}: {error}"
            fields["error"] = error_body(error)["error"] | {"message": message}
        else:
            fields["response"] = {"status_code": 200, "request_id": id, "body": outcome}
        return cls(line.number, "".join(json_pieces(fields)), message)


class OutputFile:
    def __init__(self, path: Path, requests: InputFile, cleanup: contextlib.ExitStack):
        self._path, self._requests, self._cleanup = path, requests, cleanup
        self._file: BinaryIO
        self.answered = np.zeros(len(requests.digests), bool)
        """By the number of the input's line."""
        self._fingerprints: set[str] = set()
        self._dropped: set[int] = set()
        """Its own lines that hold no answer."""
        self._is_tidy = True
        for number, data in self._read():
            if not self._note_answer(number, data):
                self._dropped.add(number)
            self._is_tidy = not self._dropped and data.endswith(b"\n")

    def resume(self, fingerprint: str) -> None:
        """Changes nothing unless the answers are this model's. Then errors go, as their lines get another try."""
        if self._fingerprints - {fingerprint}:
            raise Qwen3Error(
                f"{self._path} has the answers of another model, or of this one with other flags or in another type. "
                "Run the command as it was, with the --dtype that it had, or name another output."
            )
        with _writing(self._path):
            if not self._is_tidy:
                with replaced_file(self._path) as new, new.open("wb") as file:
                    file.writelines(data.rstrip() + b"\n" for at, data in self._read() if at not in self._dropped)
            self._file = self._path.open("ab")
        self._cleanup.callback(self._close)

    def append(self, line: OutputLine) -> None:
        with _writing(self._path):
            self._file.write(f"{line.text}\n".encode())
            self._file.flush()

    def _close(self) -> None:
        with _writing(self._path), self._file:
            os.fsync(self._file.fileno())

    def _read(self) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            yield from enumerate(file, 1)

    def _note_answer(self, number: int, data: bytes) -> bool:
        """False for an error, and for what a write that was cut short has left. A power cut leaves zeros."""
        try:
            fields = json.loads(data)
            fingerprint, digest = _ID.fullmatch(fields["id"]).groups()  # type: ignore[union-attr]
            line, is_error = fields["line"], fields["response"] is None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as fault:
            if isinstance(fault, ValueError) and _OPENING.startswith(data.rstrip(b"\0\r\n")[: len(_OPENING)]):
                return False
            raise Qwen3Error(
                f"{self._path} exists, and its line {number} was not written by this command. Name another output."
            ) from None
        if is_error:
            return False
        digests = self._requests.digests
        if not (isinstance(line, int) and 0 < line < len(digests) and digests[line] == int(digest, 16)):
            raise Qwen3Error(
                f"{self._path} belongs to another input: its line {number} answers another line {line!r:.20} than "
                f"{self._requests.path} has. Name another output, or remove that answer to have it made again."
            )
        self.answered[line] = True
        self._fingerprints.add(fingerprint)
        return True


@contextlib.contextmanager
def opened_output(path: Path, requests: InputFile) -> Iterator[OutputFile]:
    """Read and checked, and kept from other jobs. Nothing is written to it before `resume`."""
    if path.exists() and not path.is_file():
        raise Qwen3Error(f"{path} is no plain file, so a later run could not go on with it. Name a JSONL file.")
    target = Path(os.path.realpath(path))
    with contextlib.ExitStack() as cleanup:
        with _writing(path):
            try:
                cleanup.enter_context(locked(target.with_name(f".{target.name}.lock"), wait=False))
            except filelock.Timeout:
                raise Qwen3Error(f"Another job is writing {path}. Wait for it, or name another output.") from None
            output = OutputFile(path, requests, cleanup)
        yield output


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Qwen3Error(f"Cannot write {path}: {error.strerror}. Mend that, and run the command again.") from None
