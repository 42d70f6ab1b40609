"""Know a file by its content, and notice when that changes."""

import hashlib
import time
from pathlib import Path

from uptrain.errors import UserError

Stamp = tuple[int, ...]

# A file system's clock ticks coarsely, so a file this fresh could change again and keep its stamp.
_FRESH_NANOSECONDS = 50_000_000
_digests: dict[Stamp, bytes] = {}


def file_digest(file: Path) -> bytes:
    """SHA-256. Weights take minutes to read, so a process reads each version of a file once."""
    stamp, now = _stamp_of(file), time.time_ns()
    if (digest := _digests.get(stamp)) is None:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()
        if abs(now - stamp[-1]) > _FRESH_NANOSECONDS:
            _digests[stamp] = digest
    return digest


class WatchedFile:
    """A file that is read many times, over hours, and has to be the same one each time."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, _stamp_of(path)
        self._digest: bytes | None = None

    def digest(self) -> bytes:
        if self._digest is None:
            digest = file_digest(self.path)
            self.require_unchanged()
            self._digest = digest
        return self._digest

    def require_unchanged(self) -> None:
        stamp = _stamp_of(self.path) if self.path.exists() else ()
        if stamp != self._stamp and not (stamp and self._digest and file_digest(self.path) == self._digest):
            raise UserError(
                f"{self.path} was changed or removed while its model was in use. "
                "Put it back, and the same command continues from what was saved."
            )
        self._stamp = stamp


def _stamp_of(file: Path) -> Stamp:
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
