"""Wait for processes that may have hours of work left, but not for one that has died.

A collective can't tell the two apart: NCCL waits for both until one time limit. So each process counts its heartbeats
and its arrivals in the store through which the processes first met.
"""

import atexit
import threading
import time
from contextlib import suppress

from torch.distributed import DistError, Store

from uptrain.errors import UserError

_SECONDS_BETWEEN_BEATS, _SECONDS_BETWEEN_LOOKS = 5.0, 0.2
# Five minutes' worth. Counted in looks, so that a job that was suspended as a whole can go on.
_MOST_SILENT_LOOKS = 1500


class RollCall:
    def __init__(self, store: Store, rank: int, processes: int) -> None:
        """Every process must have made its own before any waits."""
        self._store = store
        self._beats, self._arrivals = ([f"{kind}/{n}" for n in range(processes)] for kind in ("beats", "arrivals"))
        self._my_beats, self._my_arrivals = self._beats[rank], self._arrivals[rank]
        for key in (self._my_beats, self._my_arrivals):
            store.add(key, 0)
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        atexit.register(self.leave)

    def arrive(self) -> int:
        """Returns how often this process has."""
        return self._store.add(self._my_arrivals, 1)

    def meet(self) -> None:
        """Arrive, and wait until all have done so as often."""
        try:
            meeting, heard = self.arrive(), self._counts(self._beats)
            silences = [0] * len(heard)
            while min(self._counts(self._arrivals)) < meeting:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                before, heard = heard, self._counts(self._beats)
                silences = [(looks + 1) * (a == b) for looks, a, b in zip(silences, before, heard, strict=True)]
                if max(silences) > _MOST_SILENT_LOOKS:
                    raise _lost(silences.index(max(silences)))
        except DistError:  # The store is on the first machine.
            raise _lost(0) from None

    def leave(self) -> None:
        self._leaving.set()
        self._heart.join()

    def _counts(self, keys: list[str]) -> list[int]:
        return [int(count) for count in self._store.multi_get(keys)]

    def _beat(self) -> None:
        with suppress(DistError):
            while not self._leaving.wait(_SECONDS_BETWEEN_BEATS):
                self._store.add(self._my_beats, 1)


def _lost(rank: int) -> UserError:
    return UserError(
        f"Process {rank} has stopped answering; see its log. The same command resumes from what was saved."
    )
