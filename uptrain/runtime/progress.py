"""Progress and logs. Both go to stderr, so that stdout holds results alone."""

import logging
import sys
from functools import cache
from typing import Any

from tqdm import tqdm

log = logging.getLogger("uptrain")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def show_logs() -> None:
    log.handlers = [_AboveProgressBars()]
    log.setLevel(logging.INFO)
    log.propagate = False


@cache
def warn_once(message: str) -> None:
    """For what is found each time that an input is opened."""
    log.warning("%s", message)


def progress_bar(description: str, total: int, unit: str, done: int = 0) -> tqdm[Any]:
    """A bar with the rate and the time left. It redraws rarely when stderr is a log file."""
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=total >= 1000,
        mininterval=0.5 if sys.stderr.isatty() else 30,
        maxinterval=60,
        disable=not log.isEnabledFor(logging.INFO),
    )
