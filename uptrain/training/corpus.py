"""The tokens that a run trains on, and those it holds out."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.reader import Checkpoint, hosted
from uptrain.data import parts
from uptrain.data.curriculum import Curriculum
from uptrain.data.exercises import write_exercises
from uptrain.data.generated import generate_documents, require_writer
from uptrain.data.mixture import Mixture
from uptrain.data.packed import Packed
from uptrain.data.parts import Cursor, Parts, write_part
from uptrain.data.sources import documents
from uptrain.data.spans import Batch, SpanCorruption
from uptrain.data.store import TokenStore, write_store
from uptrain.data.tokens import HELD_OUT_TOKENS, Split, Tokens, hold_out, take, tokenised, without
from uptrain.engine.schedule import Schedule
from uptrain.errors import UserError
from uptrain.runtime.folders import is_occupied, staged, work_folder_of
from uptrain.runtime.hardware import best_device, inference_dtype
from uptrain.runtime.progress import log, progress_bar
from uptrain.settings import SELF

# The first, the one that the oldest save needs, the one in use and the one being written.
_PARTS_ON_DISK = 4
EXERCISES = "exercises"
# Writing is several times slower than training, so a long run goes through these again.
_MOST_EXERCISE_TOKENS = 2**17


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
    ) -> None:
        """`opening` is the BOS token, if the model expects one."""
        self._opening = list(opening)
        self._curriculum = curriculum
        self._exercises = np.zeros((0, schedule.seq_len), np.int32)
        if (folder / EXERCISES).exists():
            self._exercises = TokenStore(folder / EXERCISES).ids.reshape(-1, schedule.seq_len)
        self.mixture, self.schedule, self._corruption = mixture, schedule, corruption
        counts = mixture.counts(schedule.steps * schedule.sequences_per_step)
        self._sources = [Parts(folder / f"source-{n}", count, schedule.seq_len, seed) for n, count in enumerate(counts)]
        self.held_out = [
            self._as_task([sequence])
            for source, tokens in zip(self._sources, mixture.counts(HELD_OUT_TOKENS), strict=True)
            for sequence in _sequences_of(TokenStore(source.folder / "held-out"), tokens, schedule.seq_len)
        ]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(source.first.fingerprint for source in self._sources).encode()).hexdigest()

    def prepare(self, step: int) -> None:
        """Every process calls this before reading a step's sequences, so that all wait for streamed data alike."""
        for source, start, stop in zip(self._sources, self._counts(step), self._counts(step + 1), strict=True):
            source.prepare(range(start, stop))

    def batch(self, sequences: Iterable[int]) -> Batch:
        return self._as_task([self._sequence(number) for number in sequences])

    def discard_before(self, step: int) -> None:
        for source, count in zip(self._sources, self._counts(step), strict=True):
            source.discard_before(count)

    @contextmanager
    def streaming(self, tokenizer: PreTrainedTokenizerBase) -> Iterator[None]:
        """Tokenise the sources that are too large to store in this process, as training goes."""
        streamed = {data: each for data, each in zip(self.mixture.sources, self._sources, strict=True) if each.streams}
        barred = _barred(_splits(self.mixture, tokenizer)) if streamed else set()
        with ExitStack() as stack:
            for data, source in streamed.items():
                log.info("%s is too large to store, so it is tokenised as training goes.", data)
                stack.enter_context(source.writing(data, deepcopy(tokenizer), barred))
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
        else:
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
) -> None:
    """Read no further into the data than the budget reaches."""
    splits = _splits(mixture, tokenizer)
    counts = mixture.counts(schedule.steps * schedule.sequences_per_step)
    with staged(folder, folder.parent) as staging:
        for number, (data, count) in enumerate(zip(mixture.sources, counts, strict=True)):
            own, needed = staging / f"source-{number}", max(1, count) * schedule.seq_len
            own.mkdir()
            if data == SELF:
                assert source
                _write_generated(own, source, tokenizer, needed, schedule.seq_len, seed)
                continue
            cursor, split = splits[data]
            wanted = min(needed, parts.PART_TOKENS)
            write_store(own / "held-out", split.held_out)
            write_part(own, 0, _with_progress(without(_barred(splits), split.rest), wanted), cursor)
            if not (own / "part-0/tokens.bin").stat().st_size:
                raise UserError(f"All of {data} is in what another source holds out. Leave it out of the mixture.")
            if (available := len(TokenStore(own / "part-0"))) < wanted:
                log.warning(
                    "%s has %s tokens to train on, so the budget repeats them %.1f times.",
                    *(data, f"{available:,}", needed / available),
                )
        most = _MOST_EXERCISE_TOKENS // schedule.seq_len
        if source and curriculum and (kinds := curriculum.exercises(sum(counts), most)):
            with BlockwiseModel(hosted(source), best_device()).whole() as writer:
                write_store(
                    staging / EXERCISES, write_exercises(writer, tokenizer, kinds, schedule.seq_len, seed, staging)
                )


def _splits(mixture: Mixture, tokenizer: PreTrainedTokenizerBase) -> dict[str, tuple[Cursor, Split]]:
    cursors = [Cursor(data) for data in mixture.sources if data != SELF]
    return {each.data: (each, hold_out(tokenised(each.to_the_end(), tokenizer), each.data)) for each in cursors}


def _barred(splits: dict[str, tuple[Cursor, Split]]) -> set[bytes]:
    """Sources can overlap, so what one holds out is barred from all."""
    return {document for _, split in splits.values() for document in split.barred}


def _write_generated(
    folder: Path, source: Checkpoint, tokenizer: PreTrainedTokenizerBase, tokens: int, length: int, seed: int
) -> None:
    device = best_device()
    writer = load_model(source, inference_dtype(source.dtype, device), device)
    held_out_tokens = min(HELD_OUT_TOKENS, tokens // 16 + length)
    write_store(folder / "held-out", generate_documents(writer, tokenizer, held_out_tokens, length, "held out", seed))
    write_part(folder, 0, generate_documents(writer, tokenizer, tokens, length, "training", seed), None)


def _sequences_of(store: TokenStore, tokens: int, length: int) -> list[Packed]:
    tokens = min(max(2, tokens), len(store))
    length = min(length, tokens)
    return [store.packed([start], length) for start in range(0, tokens - length + 1, length)]


def _with_progress(stream: Iterator[Tokens], tokens: int) -> Iterator[Tokens]:
    with progress_bar("Tokenising", tokens, "tokens") as bar:
        for document in take(stream, tokens):
            bar.update(min(len(document), tokens - bar.n))
            yield document
