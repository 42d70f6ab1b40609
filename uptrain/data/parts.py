"""One source's training tokens. A source too large for one store streams through a few of them at a time."""

import json
import shutil
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from uptrain.data.faults import OnFault, Skipped, refuse
from uptrain.data.packed import Packed
from uptrain.data.records import Document
from uptrain.data.sources import documents
from uptrain.data.store import TokenStore, write_store
from uptrain.data.tokens import Tokens, take, tokenised, without
from uptrain.runtime.folders import staged
from uptrain.runtime.progress import log

PART_TOKENS = 2**28


class Cursor:
    """A source's documents, with a position that can be returned to without tokenising anything."""

    def __init__(self, data: str, on_fault: OnFault = refuse) -> None:
        self.data, self.position, self._on_fault = data, 0, on_fault
        self.cancelled = False

    def to_the_end(self) -> Iterator[Document]:
        for number, document in enumerate(documents(self.data, self._on_fault), start=1):
            if self.cancelled:
                raise CancelledError
            if number > self.position:
                self.position = number
                yield document

    def endlessly(self) -> Iterator[Document]:
        while True:
            yield from self.to_the_end()
            log.warning("%s has run out, so the budget repeats it.", self.data)
            self.position = 0


def write_part(folder: Path, number: int, tokens: Iterable[Tokens], cursor: Cursor | None) -> None:
    """`cursor` is what the tokens are read through. Without one, no part can follow."""
    with staged(folder / f"part-{number}", folder) as staging:
        write_store(staging, tokens)
        (staging / "position.json").write_text(json.dumps(cursor and cursor.position))


class Parts:
    def __init__(self, folder: Path, sequences: int, length: int, seed: int) -> None:
        """`sequences` is how many the run will ask for."""
        self.folder, self.length, self.seed = folder, length, seed
        self.first = TokenStore(folder / "part-0")
        self.streams = sequences * length > len(self.first) >= PART_TOKENS
        self._per_part = PART_TOKENS // length if self.streams else max(1, sequences)
        self._last = (sequences - 1) // self._per_part
        self._open = {0: self.first}
        self._writer: _Writer | None = None

    def sequence(self, number: int) -> Packed:
        part, place = divmod(number, self._per_part)
        return self._open[part].shuffled(place, self.length, self.seed + part)

    def prepare(self, sequences: range) -> None:
        """Wait until these can be read, and have the part after them written meanwhile."""
        if not (self.streams and sequences):
            return
        needed = range(sequences[0] // self._per_part, sequences[-1] // self._per_part + 1)
        if self._writer:
            for part in range(needed[0], min(needed[-1] + 1, self._last) + 1):
                self._writer.request(part)
            self._writer.request(needed[-1]).result()
        while not (self.folder / f"part-{needed[-1]}").exists():
            time.sleep(0.1)
        self._open = {part: self._open.get(part) or TokenStore(self.folder / f"part-{part}") for part in needed}

    def discard_before(self, sequence: int) -> None:
        """The part last read from stays, because it says where the next one starts."""
        for part in range(1, (sequence - 1) // self._per_part):
            shutil.rmtree(self.folder / f"part-{part}", ignore_errors=True)

    @contextmanager
    def writing(self, data: str, tokenizer: PreTrainedTokenizerBase, barred: set[bytes]) -> Iterator[None]:
        """Make this the process that writes the later parts."""
        self._writer = _Writer(self.folder, data, tokenizer, barred)
        try:
            yield
        finally:
            self._writer.stop()


class _Writer:
    def __init__(self, folder: Path, data: str, tokenizer: PreTrainedTokenizerBase, barred: set[bytes]) -> None:
        self._folder, self._tokenizer, self._barred = folder, tokenizer, barred
        self._skipped = Skipped(data)
        self._cursor = Cursor(data, self._skipped)
        self._documents: Iterator[Document] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._requests: dict[int, Future[None]] = {}

    def request(self, part: int) -> "Future[None]":
        if part not in self._requests:
            self._requests[part] = self._thread.submit(self._write, part)
        return self._requests[part]

    def stop(self) -> None:
        self._cursor.cancelled = True
        self._thread.shutdown(cancel_futures=True)
        self._skipped.sum_up()

    def _write(self, part: int) -> None:
        if part - 1 in self._requests:
            self._requests[part - 1].result()  # Its failure is the one to report.
        if (self._folder / f"part-{part}").exists():
            return
        if self._documents is None:
            self._cursor.position = json.loads((self._folder / f"part-{part - 1}/position.json").read_text())
            self._documents = self._cursor.endlessly()
        # Tokenising starts afresh, so that a part depends only on its position, however often the run restarts.
        tokens = without(self._barred, tokenised(self._documents, self._tokenizer, self._skipped))
        write_part(self._folder, part, take(tokens, PART_TOKENS), self._cursor)
