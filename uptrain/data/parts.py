"""One source's training tokens. A source too large for one store streams through a few of them at a time."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from uptrain.data.faults import OnFault, Skipped, refuse
from uptrain.data.packed import Packed
from uptrain.data.reading import Reading
from uptrain.data.records import Document
from uptrain.data.shards import Place
from uptrain.data.sources import not_empty, stream_of
from uptrain.data.store import TokenStore, write_store
from uptrain.data.tokens import Tokens, take
from uptrain.errors import TextUnavailable, UserError, one_line
from uptrain.runtime.folders import staged
from uptrain.runtime.progress import log

PART_TOKENS = 2**28
_SECONDS_A_WAIT = 1

Tokenise = Callable[[Iterator[Document], OnFault], Iterator[Tokens]]


class Cursor:
    """A source's documents, with a place that can be returned to without reading the files before it."""

    def __init__(self, data: str, reading: Reading, on_fault: OnFault = refuse) -> None:
        self.data, self._reading, self._on_fault = data, reading, on_fault
        self.cancelled = Event()

    @property
    def place(self) -> Place:
        return self._stream.place

    def to_the_end(self, place: Place = None) -> Iterator[Document]:
        """A place that release 0.1.0 stored is a count of documents."""
        skipped, place = (place, None) if isinstance(place, int) else (0, place)
        self._stream = stream_of(self.data, self._on_fault, self._reading, place, self.cancelled)
        for number, document in enumerate(self._stream if place else not_empty(self._stream, self.data)):
            if self.cancelled.is_set():
                raise CancelledError
            if number >= skipped:
                yield document

    def endlessly(self, place: Place) -> Iterator[Document]:
        while True:
            yield from self.to_the_end(place)
            log.warning("%s has run out, so the budget repeats it.", self.data)
            place = None


def write_part(folder: Path, number: int, tokens: Iterable[Tokens], cursor: Cursor | None) -> None:
    """`cursor` is what the tokens are read through. Without one, no part can follow."""
    with staged(folder / f"part-{number}", folder) as staging:
        write_store(staging, tokens)
        (staging / "position.json").write_text(json.dumps(cursor and cursor.place))


def number_of(part: Path) -> int:
    return int(part.name.removeprefix("part-"))


class Parts:
    def __init__(
        self, folder: Path, sequences: int, length: int, seed: int, has_chats: bool, opening: Sequence[int]
    ) -> None:
        """`sequences` is how many the run will ask for."""
        self.folder, self.length, self.seed = folder, length, seed
        self._has_chats, self._opening = has_chats, opening
        self._open = {0: self._opened(0)}
        self.first, _ = self._open[0]
        self.streams = sequences * length > len(self.first) >= PART_TOKENS
        self._per_part = PART_TOKENS // length if self.streams else max(1, sequences)
        self._last = (sequences - 1) // self._per_part
        self._writer: _Writer | None = None

    def sequence(self, number: int) -> Packed:
        part, place = divmod(number, self._per_part)
        store, starts = self._open[part]
        return store.shuffled(place, self.length, self.seed + part, starts)

    def awaited(self, sequences: range) -> Path | None:
        """The last part that these need, unless it is open already."""
        needed = self._needed(sequences)
        return self.folder / f"part-{needed[-1]}" if needed and needed[-1] not in self._open else None

    def is_written(self, part: Path) -> bool:
        """For the process that writes. It waits a moment at most, and may raise `TextUnavailable`."""
        assert self._writer
        return self._writer.has_written(number_of(part))

    def open(self, sequences: range) -> None:
        """Once they are written. The part after them is written meanwhile."""
        if needed := self._needed(sequences):
            self._open = {part: self._open.get(part) or self._opened(part) for part in needed}
            if self._writer and needed[-1] < self._last:
                self._writer.write_ahead(needed[-1] + 1)

    def discard_before(self, sequence: int) -> None:
        """The part last read from stays, because it says where the next one starts."""
        for part in range(1, (sequence - 1) // self._per_part):
            shutil.rmtree(self.folder / f"part-{part}", ignore_errors=True)

    @contextmanager
    def writing(self, data: str, reading: Reading, tokenise: Tokenise) -> Iterator[None]:
        """Make this the process that writes the later parts."""
        self._writer = _Writer(self.folder, data, reading, tokenise)
        try:
            yield
        finally:
            self._writer.stop()

    def _needed(self, sequences: range) -> range:
        if not (self.streams and sequences):
            return range(0)
        return range(sequences[0] // self._per_part, sequences[-1] // self._per_part + 1)

    def _opened(self, part: int) -> tuple[TokenStore, list[int] | None]:
        store = TokenStore(self.folder / f"part-{part}")
        return store, store.starts_for_whole_documents(self.length, self._opening) if self._has_chats else None


class _Writer:
    def __init__(self, folder: Path, data: str, reading: Reading, tokenise: Tokenise) -> None:
        self._folder, self._tokenise = folder, tokenise
        self._skipped = Skipped(data)
        self._cursor = Cursor(data, reading, self._skipped)
        self._documents: Iterator[Document] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._ahead = 0
        self._awaited: dict[int, Future[None]] = {}

    def write_ahead(self, part: int) -> None:
        """A failure here stops nothing, since the trouble may be over by the time that the part is needed."""
        if part > self._ahead:
            self._ahead = part
            self._thread.submit(self._write_up_to, part)

    def has_written(self, part: int) -> bool:
        if part not in self._awaited:
            self._awaited[part] = self._thread.submit(self._write_up_to, part)
        if not wait([self._awaited[part]], _SECONDS_A_WAIT).done:
            return False
        if isinstance(error := self._awaited[part].exception(), UserError):
            raise TextUnavailable(str(error))
        if error:
            raise TextUnavailable(f"More of {self._cursor.data} could not be tokenised: {one_line(error)}.") from error
        return True

    def stop(self) -> None:
        self._cursor.cancelled.set()
        self._thread.shutdown(cancel_futures=True)
        self._skipped.sum_up()

    def _write_up_to(self, last: int) -> None:
        for part in range(max(map(number_of, self._folder.glob("part-*"))) + 1, last + 1):
            # After a failure, the stream is opened again at the place where the last whole part ended.
            documents, self._documents = self._documents, None
            if documents is None:
                place = json.loads((self._folder / f"part-{part - 1}/position.json").read_text())
                documents = self._cursor.endlessly(place)
            # Tokenising starts afresh, so that a part depends only on its place, however often the run restarts.
            write_part(self._folder, part, take(self._tokenise(documents, self._skipped), PART_TOKENS), self._cursor)
            self._documents = documents
