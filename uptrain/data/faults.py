"""What happens at a record or a file that can't be read."""

from collections.abc import Callable
from typing import NoReturn

from uptrain.errors import UserError
from uptrain.runtime.progress import log

OnFault = Callable[[UserError, str], None]
"""Is given the fault, and in words what is lost by reading on. If it returns, reading goes on."""

_FAULTS_NAMED = 100


def refuse(fault: UserError, lost: str) -> NoReturn:
    raise fault from None


class Skipped:
    """Reads on. Once a run is under way a refusal would cost all of it, because mended data is other data."""

    def __init__(self, data: str) -> None:
        self._data, self._first = data, ""
        self._seen: set[int] = set()  # A source that repeats meets each fault again.

    def __call__(self, fault: UserError, lost: str) -> None:
        if (key := hash(str(fault))) in self._seen:
            return
        self._seen.add(key)
        self._first = self._first or str(fault)
        count = len(self._seen)
        if count <= _FAULTS_NAMED or count.bit_count() == 1:
            log.warning("Skipped %s, which is fault %d in %s: %s", lost, count, self._data, fault)

    def sum_up(self) -> None:
        if self._seen:
            log.warning("%d fault(s) in %s were skipped. The first: %s", len(self._seen), self._data, self._first)
