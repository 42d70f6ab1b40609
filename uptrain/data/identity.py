"""Know data by its content, wherever it lies and whatever its files are called."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from uptrain.checkpoint.reader import Checkpoint
from uptrain.data.files import format_of
from uptrain.data.sources import local_files, with_field
from uptrain.runtime.digests import file_digest
from uptrain.settings import SELF

SHORT_FINGERPRINT = 16
# A corpus can be terabytes, which would take longer to read than many runs take. Past this it is sampled.
_BYTES_READ = 2**32
_SAMPLE_BYTES = 2**20
_FORMER_BYTES_READ = 2**30


def data_identity(data: str) -> str:
    """A hub dataset and `self` are known by their names."""
    files, field = _files_and_field(data)
    digest, total = hashlib.sha256(field.encode()), sum(file.stat().st_size for file in files)
    for file in files:
        digest.update(str(format_of(file)).encode())
        digest.update(file_digest(file) if total <= _BYTES_READ else _sampled_digest(file, _BYTES_READ / total))
    return f"{len(files)} file(s) with content {digest.hexdigest()[:16]}" if files else data


def with_present_identities(record: str, sources: Iterable[str], models: Iterable[Checkpoint] = ()) -> str:
    """Upgrade what a record of version 1 calls these inputs. Any other input keeps its old name, and so differs."""
    if " file(s) with digest " in record:
        for data in sources:
            record = record.replace(_former_identity(data), data_identity(data))
    for model in models:
        for length in (None, SHORT_FINGERPRINT):
            record = record.replace(model.former_fingerprint[:length], model.fingerprint[:length])
    return record


def _files_and_field(data: str) -> tuple[list[Path], str]:
    place, field = with_field(data)
    return [] if data == SELF else local_files(place), field or ""


def _sampled_digest(file: Path, share: float) -> bytes:
    """Its size, and pieces from its start to its end."""
    size = file.stat().st_size
    gaps = max(1, int(share * size) // _SAMPLE_BYTES)
    length = min(_SAMPLE_BYTES, int(share * size) + 1, size)
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for number in range(gaps + 1):
            stream.seek((size - length) * number // gaps)
            digest.update(stream.read(length))
    return digest.digest()


def _former_identity(data: str) -> str:
    """Version 1 also counted the files' names, and the dates of large ones."""
    files, field = _files_and_field(data)
    digest = hashlib.sha256(field.encode())
    for file in files:
        size = file.stat().st_size
        digest.update(f"{file.name} {size}".encode())
        with file.open("rb") as stream:
            digest.update(stream.read(_FORMER_BYTES_READ // len(files)))
        if size > _FORMER_BYTES_READ // len(files):
            digest.update(str(file.stat().st_mtime_ns).encode())
    return f"{len(files)} file(s) with digest {digest.hexdigest()[:16]}" if files else data
