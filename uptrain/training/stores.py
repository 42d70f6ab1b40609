"""Look after a run's token stores: mend those that were damaged, and note what text each held."""

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from uptrain.data.mixture import Mixture
from uptrain.data.parts import number_of
from uptrain.data.seen import Hasher, Seen
from uptrain.data.store import TokenStore, is_intact
from uptrain.errors import UserError
from uptrain.runtime.progress import log
from uptrain.settings import SELF
from uptrain.training.corpus import EXERCISES


class Stores:
    """For the first process alone."""

    def __init__(self, work: Path, mixture: Mixture, tokenizer: PreTrainedTokenizerBase) -> None:
        self.folder, self._aside, self._notes = work / "corpus", work / "corpus-damaged", work / "seen"
        self._mixture, self._tokenizer = mixture, tokenizer

    @cached_property
    def _hasher(self) -> Hasher:
        return Hasher(self._tokenizer)

    def set_aside_if_damaged(self) -> None:
        """Before the other processes look at the corpus, so that they wait for `write` as in a new run."""
        for source in self.folder.glob("source-*"):
            later = _later_parts(source)
            if damaged := next((part for part in later if not is_intact(part)), None):
                if damaged == later[0] and number_of(damaged) > 1:
                    raise UserError(
                        f"The tokens in {damaged} are damaged, and the place in the data where they began is no "
                        f"longer known. Restore them, or remove {self.folder.parent} to start again."
                    )
                log.warning("The tokens in %s are damaged, so they are written again.", damaged)
                for part in reversed(later[later.index(damaged) :]):
                    shutil.rmtree(part)
        first = [source / name for source in self.folder.glob("source-*") for name in ("held-out", "part-0")]
        first += self.folder.glob(EXERCISES)
        if damaged := next((store for store in first if not is_intact(store)), None):
            log.warning("The tokens in %s are damaged, so they are written again.", damaged)
            shutil.rmtree(self._aside, ignore_errors=True)
            self.folder.rename(self._aside)

    def write(self, write_corpus: Callable[[Path], None]) -> None:
        """A stream's later parts are carried over from a damaged corpus, since they say how far it has come."""
        fresh = self.folder.with_name("corpus-new")
        if not fresh.exists():
            write_corpus(fresh)
        for source in self._aside.glob("source-*"):
            for part in _later_parts(source):
                part.rename(fresh / source.name / part.name)
        fresh.rename(self.folder)
        shutil.rmtree(self._aside, ignore_errors=True)

    def note_text(self) -> None:
        """Before a stream's parts are discarded."""
        self._notes.mkdir(exist_ok=True)
        for number, data in enumerate(self._mixture.sources):
            for part in self.folder.glob(f"source-{number}/part-*") if data != SELF else []:
                store = TokenStore(part)
                if not (note := self._notes / f"{store.fingerprint}.npz").exists():
                    Seen.in_tokens(store.marked, self._hasher).write(note)

    def seen(self) -> Seen:
        self.note_text()
        return Seen.in_any(map(Seen.read, self._notes.glob("*.npz")))


def _later_parts(source: Path) -> list[Path]:
    return sorted(filter(number_of, source.glob("part-*")), key=number_of)
