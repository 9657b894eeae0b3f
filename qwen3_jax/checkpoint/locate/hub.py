"""Downloads from the Hugging Face hub, with errors that say which thing went wrong."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from tqdm import tqdm

from qwen3_jax.checkpoint import layout
from qwen3_jax.errors import Qwen3Error

_CHUNK_BYTES = 1 << 20


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def download_small_files(hub_id: str, revision: str | None) -> tuple[Path, list[str]]:
    """The snapshot's folder, whose name is the commit, and the files that could not be fetched into it.

    With no connection, a cached snapshot will do if it has the config.
    """
    essential = [layout.CONFIG, layout.MANIFEST, layout.ADAPTER_CONFIG]
    snapshot = functools.partial(huggingface_hub.snapshot_download, hub_id, revision=revision, tqdm_class=_NoBar)
    with _explained(hub_id, revision):
        try:
            return Path(snapshot(allow_patterns=[*essential, *layout.ABOUT_WEIGHTS, *layout.COMPANIONS])), []
        except errors.LocalEntryNotFoundError:
            with contextlib.suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
                folder = Path(snapshot(allow_patterns=essential, local_files_only=True))
                listed = huggingface_hub.get_cached_repo_tree(hub_id, revision=folder.name)
                return folder, [file.path for file in listed if not (folder / file.path).exists()]
            raise  # The first error is the one that says why the hub gave no answer.


def snapshot_folder(hub_id: str, revision: str | None) -> Path:
    """Its name is the commit. Nothing is downloaded into it, which the library would warn of."""
    logging.getLogger(huggingface_hub.snapshot_download.__module__).addFilter(_is_not_about_an_empty_download)
    with _explained(hub_id, revision):
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=[], tqdm_class=_NoBar))


def _is_not_about_an_empty_download(record: logging.LogRecord) -> bool:
    return "allow_patterns=[]" not in record.getMessage()


@contextlib.contextmanager
def streamed(hub_id: str, commit: str, name: str, start: int) -> Iterator[tuple[Callable[[int], bytes], int]]:
    """What reads a file on from that byte without keeping it, and the file's size."""
    url = huggingface_hub.hf_hub_url(hub_id, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with _explained(hub_id, commit), get_session().stream("GET", url, headers=headers, **options) as response:
        hf_raise_for_status(response)
        chunks, pending = response.iter_bytes(), bytearray()

        def read(size: int) -> bytes:
            while len(pending) < size and (chunk := next(chunks, None)) is not None:
                pending.extend(chunk)
            data, pending[:size] = bytes(pending[:size]), b""
            return data

        skipped = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for first in range(skipped, start, _CHUNK_BYTES):  # A mirror may send the whole file.
            read(min(_CHUNK_BYTES, start - first))
        yield read, skipped + int(response.headers.get("Content-Length", sys.maxsize))


def download_files(hub_id: str, commit: str, names: list[str], progress: bool) -> None:
    with _explained(hub_id, commit):
        huggingface_hub.snapshot_download(
            hub_id, revision=commit, allow_patterns=names, tqdm_class=None if progress else _NoBar
        )


def file_names(hub_id: str, commit: str) -> list[str]:
    """A commit never changes, so the list that a download has cached will do."""
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(hub_id, revision=commit)]
    with _explained(hub_id, commit):
        return huggingface_hub.HfApi().list_repo_files(hub_id, revision=commit)


@contextlib.contextmanager
def _explained(hub_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Qwen3Error:
        raise
    except errors.GatedRepoError as error:
        raise Qwen3Error(
            f"{hub_id} is gated. Accept its terms on its page on the hub, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise Qwen3Error(
            f"the hub knows no model {hub_id}, and there is no such folder. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Qwen3Error(f"{hub_id} has no revision {revision!r}. Name one of its branches, tags or commits") from error
    except errors.HFValidationError as error:
        raise Qwen3Error(f"{hub_id} is neither a folder nor a valid hub id: {error}") from error
    except Exception as error:
        # The library reports a cache miss, with the reason for it as the cause.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        if (explanation := _failed_download(hub_id, cause)) is None:
            raise
        raise Qwen3Error(explanation) from error


def _failed_download(hub_id: str, cause: BaseException) -> str | None:
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{hub_id} is not in the cache, or not all of it, and HF_HUB_OFFLINE is set. Unset it, or name a folder"
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403):
            return f"the hub refused access to {hub_id} (HTTP {status}). Check your token (HF_TOKEN) and any proxy"
        return f"the hub answered HTTP {status} for {hub_id}, which is not in the cache. Try again later"
    # The errors of the library's HTTP client, whose package differs between its versions, share this base.
    if isinstance(cause, (errors.HTTPError, ConnectionError, TimeoutError)):  # type: ignore[attr-defined]
        return (
            f"the hub cannot be reached ({type(cause).__name__}: {cause}), and {hub_id} is not in the cache. "
            "Check the connection, or name a local folder"
        )
    return f"downloading {hub_id} failed: {cause}" if isinstance(cause, OSError) else None
