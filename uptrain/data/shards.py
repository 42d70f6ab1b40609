"""Read many files as one stream, whose place can be stored and returned to."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from uptrain.data.records import Document
from uptrain.errors import UserError

Place = Any
"""How far something has been read, in a form that JSON holds. None is its start."""
ReadShard = Callable[[int, Place], Iterator[tuple[Document, Place]]]
"""Given a shard's number and a place in it, yields the later documents, each with the place after it."""

# Version 1 was a count of documents, which could only be reached by reading them all again.
FORMAT_VERSION = 2


@dataclass
class _OpenShard:
    number: int
    place: Place
    documents: Iterator[tuple[Document, Place]]


class Interleaved(Iterator[Document]):
    """Takes documents from several shards in turn, so that a budget smaller than the corpus samples all of it.

    The order has a fixed seed, because what is held out must depend on the data alone.
    """

    def __init__(self, name: str, shards: int, read: ReadShard, at_once: int, shuffled: bool, place: Place) -> None:
        self._read = read
        self._order = Random(0).sample(range(shards), shards) if shuffled else range(shards)
        self._started, places = min(shards, at_once), [(number, None) for number in self._order[:at_once]]
        if place:
            if place["shards"] != shards:
                raise UserError(f"{name} had {place['shards']} file(s) when the run began, and now has {shards}.")
            self._started, places = place["started"], place["open"]
        self._open = deque(self._opened(*each) for each in places)

    @property
    def place(self) -> Place:
        places = [(shard.number, shard.place) for shard in self._open]
        return {"format_version": FORMAT_VERSION, "shards": len(self._order), "started": self._started, "open": places}

    def __next__(self) -> Document:
        while self._open:
            shard = self._open[0]
            for document, place in shard.documents:
                if not isinstance(document, str) or document.strip():
                    shard.place = place
                    self._open.rotate(-1)
                    return document
            self._open.popleft()
            if self._started < len(self._order):
                self._open.append(self._opened(self._order[self._started], None))
                self._started += 1
        raise StopIteration

    def _opened(self, number: int, place: Place) -> _OpenShard:
        return _OpenShard(number, place, self._read(number, place))
