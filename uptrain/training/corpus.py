"""The tokens that a run trains on, and those it holds out."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.reader import Checkpoint, hosted
from uptrain.data import parts
from uptrain.data.curriculum import Curriculum
from uptrain.data.exercises import write_exercises
from uptrain.data.faults import OnFault
from uptrain.data.generated import generate_documents, require_writer
from uptrain.data.mixture import Mixture
from uptrain.data.packed import Packed
from uptrain.data.parts import Cursor, Parts, write_part
from uptrain.data.reading import Reading
from uptrain.data.records import Document
from uptrain.data.sources import documents, is_local
from uptrain.data.spans import Batch, SpanCorruption
from uptrain.data.store import TokenStore, write_store
from uptrain.data.tokens import HELD_OUT_TOKENS, Split, Tokens, hold_out, take, tokenised, without
from uptrain.engine.schedule import Schedule
from uptrain.errors import UserError
from uptrain.runtime.folders import is_occupied, staged, work_folder_of
from uptrain.runtime.hardware import best_device, inference_dtype
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log, progress_bar
from uptrain.settings import SELF
from uptrain.training.together import by_main

# The first, the one that the oldest save needs, the one in use and the one being written.
_PARTS_ON_DISK = 4
EXERCISES = "exercises"
# Writing is several times slower than training, so a long run goes through these again.
_MOST_EXERCISE_TOKENS = 2**17
# Added to the seed, or the exercises would open just as those did that the model was fitted on.
_UNLIKE_A_FITS = 2**32


class Corpus:
    """Every batch is a pure function of the seed and the step."""

    def __init__(
        self,
        folder: Path,
        mixture: Mixture,
        schedule: Schedule,
        seed: int,
        corruption: SpanCorruption | None = None,
        opening: Sequence[int] = (),
        curriculum: Curriculum | None = None,
        readings: Sequence[Reading] = (),
        launch: Launch | None = None,
        before_discarding: Callable[[], None] = lambda: None,
    ) -> None:
        """`opening` is the BOS token, if the model expects one."""
        self._opening, self._readings = list(opening), _for_each_source(readings, mixture)
        self._launch, self._before_discarding = launch or Launch(torch.device("cpu")), before_discarding
        self._curriculum = curriculum
        self._exercises = np.zeros((0, schedule.seq_len), np.int32)
        if (folder / EXERCISES).exists():
            self._exercises = TokenStore(folder / EXERCISES).ids.reshape(-1, schedule.seq_len)
        self.mixture, self.schedule, self._corruption = mixture, schedule, corruption
        counts = mixture.counts(schedule.steps * schedule.sequences_per_step)
        self._sources = [
            Parts(folder / f"source-{number}", count, schedule.seq_len, seed, bool(reading.chat_tokens), opening)
            for number, (count, reading) in enumerate(zip(counts, self._readings, strict=True))
        ]
        self.held_out = [
            self._as_task([sequence])
            for source, tokens in zip(self._sources, mixture.counts(HELD_OUT_TOKENS), strict=True)
            for sequence in _sequences_of(TokenStore(source.folder / "held-out"), tokens, schedule.seq_len)
        ]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(source.first.fingerprint for source in self._sources).encode()).hexdigest()

    def is_ready(self, step: int) -> bool:
        """Whether a step's text has come, after a moment's wait. All processes ask, and get one answer or error."""
        for source, start, stop in zip(self._sources, self._counts(step), self._counts(step + 1), strict=True):
            if part := source.awaited(range(start, stop)):
                if not by_main(self._launch, partial(source.is_written, part)):
                    return False
                self._launch.wait_for(part)
            source.open(range(start, stop))
        return True

    def prepare(self, step: int) -> None:
        while not self.is_ready(step):
            pass

    def batch(self, sequences: Iterable[int]) -> Batch:
        numbers = list(sequences)
        if self._curriculum and self.schedule.is_long(numbers[0] // self.schedule.sequences_per_step):
            prose = [self._sources[source].sequence(place) for source, place in map(self.mixture.place, numbers)]
            return self._as_task([self._curriculum.long_sequence(numbers[0], Packed.joined(prose))])
        return self._as_task([self._sequence(number) for number in numbers])

    def discard_before(self, step: int) -> None:
        self._before_discarding()
        for source, count in zip(self._sources, self._counts(step), strict=True):
            source.discard_before(count)

    @contextmanager
    def streaming(self, tokenizer: PreTrainedTokenizerBase, assistant_only: bool = False) -> Iterator[None]:
        """Tokenise the sources that are too large to store in this process, as training goes."""
        streams = any(source.streams for source in self._sources)
        barred = _barred(_splits(self.mixture, self._readings, tokenizer, assistant_only)) if streams else set()

        def tokenise(own: PreTrainedTokenizerBase, stream: Iterator[Document], on_fault: OnFault) -> Iterator[Tokens]:
            return without(barred, tokenised(stream, own, on_fault, assistant_only))

        with ExitStack() as stack:
            for data, reading, source in zip(self.mixture.sources, self._readings, self._sources, strict=True):
                if source.streams:
                    log.info("%s is too large to store, so it is tokenised as training goes.", data)
                    stack.enter_context(source.writing(data, reading, partial(tokenise, deepcopy(tokenizer))))
            yield

    def _as_task(self, sequences: list[Packed]) -> Batch:
        batch = Packed.joined([sequence.opened_by(self._opening) for sequence in sequences])
        return self._corruption.of_packed(batch) if self._corruption else batch

    def _sequence(self, number: int) -> Packed:
        source, place = self.mixture.place(number)
        prose = self._sources[source].sequence(place)
        if not self._curriculum:
            return prose
        # Counted within each source. By the run's own count, every sequence of one source could be a drill.
        before = sum(self._counts(self.schedule.steps)[:source])
        return self._curriculum.sequence(before + place, prose, self._exercises)

    def _counts(self, step: int) -> list[int]:
        return self.mixture.counts(step * self.schedule.sequences_per_step)


def require_readable(mixture: Mixture, schedule: Schedule, config: PreTrainedConfig, out: Path) -> None:
    """Fail now for a source that is missing, or that would take days to write."""
    is_written = is_occupied(out) or (work_folder_of(out) / "corpus").exists()
    for data, tokens in zip(mixture.sources, mixture.counts(schedule.tokens), strict=True):
        if data == SELF:
            require_writer(config, 0 if is_written else tokens)
        elif is_local(data) or not is_written:  # Tokens that are stored need no hub.
            documents(data)


def corpus_bytes(mixture: Mixture, schedule: Schedule) -> int:
    """The most disk that the tokens can take."""
    return sum(4 * min(tokens, _PARTS_ON_DISK * parts.PART_TOKENS) for tokens in mixture.counts(schedule.tokens))


def write_corpus(
    folder: Path,
    mixture: Mixture,
    schedule: Schedule,
    seed: int,
    tokenizer: PreTrainedTokenizerBase,
    source: Checkpoint | None,
    curriculum: Curriculum | None = None,
    readings: Sequence[Reading] = (),
    assistant_only: bool = False,
) -> None:
    """Read no further into the data than the budget reaches."""
    readings = _for_each_source(readings, mixture)
    splits = _splits(mixture, readings, tokenizer, assistant_only)
    counts = mixture.counts(schedule.steps * schedule.sequences_per_step)
    with staged(folder, folder.parent) as staging:
        for number, (data, count) in enumerate(zip(mixture.sources, counts, strict=True)):
            own, needed = staging / f"source-{number}", max(1, count) * schedule.seq_len
            own.mkdir()
            if data == SELF:
                assert source
                _write_generated(own, source, tokenizer, needed, schedule.seq_len, seed, assistant_only)
                continue
            cursor, split = splits[data]
            wanted = min(needed, parts.PART_TOKENS)
            write_store(own / "held-out", split.held_out)
            write_part(own, 0, _with_progress(without(_barred(splits), split.rest), wanted), cursor)
            if not (own / "part-0/tokens.bin").stat().st_size:
                raise UserError(f"All of {data} is in what another source holds out. Leave it out of the mixture.")
            store = TokenStore(own / "part-0")
            if readings[number].chat_tokens:
                _warn_of_cut_chats(data, store, schedule.seq_len)
            if assistant_only and not store.ignores_some:
                log.warning("%s has no chats, so all of its tokens are trained on, despite --assistant-only.", data)
            if (available := len(store)) < wanted:
                log.warning(
                    "%s has %s tokens to train on, so the budget repeats them %.1f times.",
                    *(data, f"{available:,}", needed / available),
                )
        most = _MOST_EXERCISE_TOKENS // schedule.seq_len
        if source and curriculum and (kinds := curriculum.exercises(sum(counts), most)):
            with BlockwiseModel(hosted(source), best_device()).whole() as writer:
                written = write_exercises(writer, tokenizer, kinds, schedule.seq_len, seed + _UNLIKE_A_FITS, staging)
                write_store(staging / EXERCISES, written)


def _for_each_source(readings: Sequence[Reading], mixture: Mixture) -> Sequence[Reading]:
    return readings or [Reading()] * len(mixture.sources)


def _warn_of_cut_chats(data: str, store: TokenStore, length: int) -> None:
    lengths = np.diff(store.document_starts, append=len(store))
    if cut := int((lengths > length).sum()):
        log.warning(
            "%s of the %s chats read from %s are longer than a sequence of %s tokens, so their ends are trained on "
            "without their beginnings. The longest has %s. A larger --seq-len keeps more of them whole.",
            *(f"{cut:,}", f"{len(lengths):,}", data, f"{length:,}", f"{lengths.max():,}"),
        )


def _splits(
    mixture: Mixture, readings: Sequence[Reading], tokenizer: PreTrainedTokenizerBase, assistant_only: bool
) -> dict[str, tuple[Cursor, Split]]:
    cursors = [Cursor(data, reading) for data, reading in zip(mixture.sources, readings, strict=True) if data != SELF]
    return {
        each.data: (each, hold_out(tokenised(each.to_the_end(), tokenizer, assistant_only=assistant_only), each.data))
        for each in cursors
    }


def _barred(splits: dict[str, tuple[Cursor, Split]]) -> set[bytes]:
    """Sources can overlap, so what one holds out is barred from all."""
    return {document for _, split in splits.values() for document in split.barred}


def _write_generated(
    folder: Path,
    source: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    tokens: int,
    length: int,
    seed: int,
    assistant_only: bool,
) -> None:
    device = best_device()
    writer = load_model(source, inference_dtype(source.dtype, device), device)
    written = partial(generate_documents, writer, tokenizer, length=length, seed=seed, assistant_only=assistant_only)
    write_store(folder / "held-out", written(min(HELD_OUT_TOKENS, tokens // 16 + length), purpose="held out"))
    write_part(folder, 0, written(tokens, purpose="training"), None)


def _sequences_of(store: TokenStore, tokens: int, length: int) -> list[Packed]:
    tokens = min(max(2, tokens), len(store))
    length = min(length, tokens)
    return [store.packed([start], length) for start in range(0, tokens - length + 1, length)]


def _with_progress(stream: Iterator[Tokens], tokens: int) -> Iterator[Tokens]:
    with progress_bar("Tokenising", tokens, "tokens") as bar:
        for document in take(stream, tokens):
            bar.update(min(len(document), tokens - bar.n))
            yield document
