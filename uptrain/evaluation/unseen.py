"""Keep what the models were fitted or trained on out of what they are scored on."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from uptrain.data.identity import data_identity, with_present_identities
from uptrain.data.reading import Reading
from uptrain.data.seen import STRETCH_CHARACTERS, Hasher, Hashes, Seen
from uptrain.data.tokens import Tokens
from uptrain.errors import UserError
from uptrain.evaluation.subject import Subject

# Only some stretches have marks, so the text this many spacings around a known one goes too.
_REACH = 16
# What recurs this much more than the rest of a text is its template, such as a system prompt, and not a copy.
_TEMPLATE_RECURRENCE = 3
# Any large web corpus quotes a few questions, as the source's own did. More than this is the set itself.
_MOST_OF_A_SET, _FEWEST_MARKS_OF_A_SET = 0.1, 3


def was_learned_from(data: str, subjects: list[Subject]) -> bool:
    """Whether it is the very data that a stage was given, so that its held-out part is known."""
    manifests = filter(None, (subject.manifest for subject in subjects))
    used = "\n".join(stage.data or "" for manifest in manifests for stage in manifest.stages)
    return bool(used) and data_identity(data) in with_present_identities(used, [data]).splitlines()


def reading_of(subjects: list[Subject]) -> Reading:
    """A model of release 0.1.0 has no marks of its text, so only its own order gives rows that it surely held out."""
    converted = (subject.checkpoint.location.folder for subject in subjects if subject.conversion)
    return Reading(in_file_order=not all(map(Seen.by, converted)))


class Unseen:
    def __init__(self, subjects: list[Subject]) -> None:
        distinct = (subject for subject in subjects if not subject.rounding)
        self._models = [_Learned(each, seen) for each in distinct if (seen := Seen.by(each.checkpoint.location.folder))]

    def part_of(self, text: str, name: str) -> tuple[str, str]:
        """The text without what any model learned from, and a description of that."""
        left = text
        for model in self._models:
            left = model.without_known(left)
            if not left.strip():
                raise UserError(
                    f"{model.name} was fitted or trained on {name}, so a score there would mislead. Give another "
                    "--text, or the data just as it was trained on, of which the held-out part is scored."
                )
        if left == text:
            return text, name
        return left, f"{name}, without the passages that a model was fitted or trained on"

    def require_new(self, task: str, questions: Iterable[str]) -> None:
        text = "\n".join(questions) if self._models else ""
        for model in self._models:
            _, known = model.marks_in(model.tokens_of(text))
            if known.sum() >= _FEWEST_MARKS_OF_A_SET and known.mean() > _MOST_OF_A_SET:
                raise UserError(
                    f"{model.name} was fitted or trained on {known.mean():.0%} of the text of {task}, "
                    "so its score would mislead. Leave that out of --tasks."
                )


class _Learned:
    def __init__(self, subject: Subject, seen: Seen) -> None:
        self.name, self._tokenizer, self._seen = subject.checkpoint.location.name, subject.tokenizer, seen

    @cached_property
    def _hasher(self) -> Hasher:
        return Hasher(self._tokenizer)

    def tokens_of(self, text: str) -> Tokens:
        return np.array(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids, dtype=np.int32)

    def marks_in(self, ids: Tokens) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Where each is, and whether the model knows it."""
        hashes = self._hasher.hashes(ids)
        places = np.flatnonzero(self._seen.are_marks(hashes) & ~_touches_a_template(hashes))
        return places, self._seen.has(hashes[places])

    def without_known(self, text: str) -> str:
        ids = self.tokens_of(text)
        places, known = self.marks_in(ids)
        if not known.any():
            return text
        ends, reach = np.cumsum(self._hasher.lengths[ids]), _REACH * self._seen.spacing
        is_far = ~_any_within(places[known], ends, reach)
        cuts = np.flatnonzero(np.diff(is_far)) + 1
        return "\n\n".join(self._tokenizer.decode(run) for run in np.split(ids, cuts)[0 if is_far[0] else 1 :: 2])


def _touches_a_template(hashes: Hashes) -> NDArray[np.bool_]:
    _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    recurring = np.flatnonzero(counts[which] >= _TEMPLATE_RECURRENCE * (np.median(counts) if len(counts) else 1))
    return _any_within(recurring, np.arange(len(hashes)), STRETCH_CHARACTERS)


def _any_within(points: NDArray[np.intp], places: NDArray[np.intp], distance: int) -> NDArray[np.bool_]:
    """For each place, whether one of the sorted points is that near."""
    return np.searchsorted(points, places - distance) < np.searchsorted(points, places + distance)
