"""Stream a hub dataset from one commit, a shard at a time, and wait out trouble with the network."""

import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import cache
from gzip import BadGzipFile
from http import HTTPStatus
from threading import Event
from typing import Any

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HfHubHTTPError

from uptrain.data.faults import OnFault, refuse
from uptrain.data.records import Document, Record, document_in, judged
from uptrain.data.shards import Place
from uptrain.errors import UserError, one_line
from uptrain.runtime.progress import log

HUB_DATASET = re.compile(
    r"(?P<path>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?(:(?P<name>[^:]*))?(:(?P<split>[^:]+))?"
)
# Seconds between attempts. Someone is likely to be watching when a dataset is opened, and little is lost by then.
_PAUSES_IN_OPENING = (2, 10)
_PAUSES_IN_READING = (2, 10, 30, 60, 120, 180, 200)


def commit_of(data: str) -> str | None:
    """The commit that the name stands for now. Offline, `datasets` reads its own cache, whatever that holds."""
    if constants.HF_HUB_OFFLINE:
        return None
    parts = _parts_of(data)
    return _opening(data, lambda: HfApi().dataset_info(parts["path"], revision=parts["revision"], timeout=60).sha)


class HubDataset:
    """`datasets` can't go on past a damaged file, and its shuffle loses rows at a resume. So each shard is a stream."""

    def __init__(self, data: str, commit: str | None, field: str | None, on_fault: OnFault, cancelled: Event) -> None:
        self._data, self._field, self._on_fault, self._cancelled = data, field, on_fault, cancelled
        commit = commit or commit_of(data)
        self._dataset = _opening(data, lambda: _streamed(data, commit))
        self.shards: int = self._dataset.num_shards

    def read(self, number: int, place: Place) -> Iterator[tuple[Document, Place]]:
        rows = self._rows(number, place or {"rows": 0, "state": None})
        # The choice of a field is questioned only while a refusal costs nothing.
        for where, record, after in judged(rows, self._field) if self._on_fault is refuse else rows:
            for document in document_in(record, self._field, where, self._on_fault):
                yield document, after

    def _rows(self, number: int, place: Place) -> Iterator[tuple[str, Record, Place]]:
        where, pauses = f"{self._data}, shard {number + 1}", iter(_PAUSES_IN_READING)
        while True:
            shard = self._dataset.shard(self.shards, number)
            if place["state"]:
                shard.load_state_dict(place["state"])
            try:
                for record in shard:
                    place, pauses = {"rows": place["rows"] + 1, "state": shard.state_dict()}, iter(_PAUSES_IN_READING)
                    yield f"{where}, row {place['rows']}", record, place
                return
            except Exception as error:  # The clients' errors share no base class.
                if _is_damage(error):
                    self._on_fault(UserError(f"{where} can't be read: {one_line(error)}"), "the rest of a shard")
                    return
                if not _paused(pauses, where, error, self._cancelled):
                    raise UserError(f"The hub has stopped supplying {where}: {one_line(error)}.") from None


def _parts_of(data: str) -> re.Match[str]:
    parts = HUB_DATASET.fullmatch(data)
    assert parts
    return parts


@cache
def _streamed(data: str, commit: str | None) -> Any:
    """Kept, since listing a large dataset takes many requests and a commit never changes."""
    import datasets

    # Its own retry repeats a read that failed halfway, which in a compressed file drops the first half.
    datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
    parts = _parts_of(data)
    name, split = parts["name"] or None, parts["split"] or "train"
    return datasets.load_dataset(parts["path"], name, split=split, revision=commit, streaming=True)


def _opening[T](data: str, ask: Callable[[], T]) -> T:
    pauses = iter(_PAUSES_IN_OPENING)
    while True:
        try:
            return ask()
        except Exception as error:
            if _is_final(error) or not _paused(pauses, data, error, Event()):
                raise UserError(
                    f"{data} is not a local path, and can't be streamed as a hub dataset "
                    f"(owner/name[@revision][:config[:split]]): {one_line(error)}"
                ) from None


def _paused(pauses: Iterator[int], what: str, error: Exception, cancelled: Event) -> bool:
    """False once the pauses are used up."""
    if (seconds := next(pauses, None)) is None:
        return False
    log.warning("The hub did not supply %s, and is asked again in %d s: %s", what, seconds, one_line(error))
    if cancelled.wait(seconds):
        raise CancelledError
    return True


def _is_final(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS
    return constants.HF_HUB_OFFLINE or isinstance(error, ValueError | FileNotFoundError | RuntimeError)


def _is_damage(error: Exception) -> bool:
    """In the file itself, so that asking again won't help. Anything else must not cost a shard."""
    return isinstance(error, ValueError | EOFError | BadGzipFile | zlib.error) and not isinstance(error, HfHubHTTPError)
