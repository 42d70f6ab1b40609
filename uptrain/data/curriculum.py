"""Which sequences are prose and which are drills. Calibration, a fit's steps and uptraining all follow it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from random import Random

import torch
from transformers import PreTrainedTokenizerBase

from uptrain.data.chats import ChatForm
from uptrain.data.drills import ChatDrills, Drills
from uptrain.data.exercises import OPENINGS
from uptrain.data.packed import Packed
from uptrain.data.tokens import Tokens

PROSE = "prose"
# They repeat, so that even a short run gets some of each.
_DRILLS = (
    *("lookups", "arithmetic", "choices", "copying", "code"),
    *("lookups", "arithmetic", "choices", "code", "languages"),
)
_EXERCISES = [kind for kind in _DRILLS if kind in OPENINGS]
# For a chat model. Copying has no words to put in a turn, and benchmarks and raw completions need the rest plain.
_PLACES_OF_CHATS = (_DRILLS.index("lookups"), _DRILLS.index("choices"))
_CHANCE_OF_A_JUMP = {PROSE: 0.5, "lookups": 1.0, "copying": 1.0}


@dataclass(frozen=True)
class Curriculum:
    """A sequence depends only on its number, its prose and the seed."""

    tokenizer: PreTrainedTokenizerBase
    share: float
    """Of the sequences, how many are drills."""
    context: int
    seed: int

    def kind(self, number: int) -> str:
        drills = self._drills_before(number)
        return PROSE if self._drills_before(number + 1) == drills else _DRILLS[drills % len(_DRILLS)]

    def exercises(self, sequences: int, most: int | None = None) -> list[str]:
        """The kinds that the source model has to write for so many sequences. Past `most`, they are used again."""
        count = self._exercises_before(sequences)
        if most is not None:
            count = min(count, max(1, most // len(_EXERCISES)) * len(_EXERCISES))
        return list(islice(cycle(_EXERCISES), count))

    def sequence(self, number: int, prose: Packed, exercises: Tokens) -> Packed:
        """As long as `prose`, which a drill is made from. `exercises` is [kinds, tokens], as they were asked for."""
        kind, random = self.kind(number), Random(f"{self.seed} {number}")
        sequence = prose
        if kind in OPENINGS:
            sequence = self._exercise(kind, exercises[self._exercises_before(number) % len(exercises)])
        elif kind != PROSE:
            drills = self._drills(number, prose.token_ids.numpy(), random)
            sequence = {"lookups": drills.lookups, "choices": drills.choices, "copying": drills.copying}[kind]()
        jumps = random.random() < _CHANCE_OF_A_JUMP.get(kind, 0)
        return sequence.with_jump(self.context, random) if jumps else sequence

    def long_sequence(self, number: int, prose: Packed) -> Packed:
        """One document with no jumps. Half are lookups, since joined prose seldom needs its own beginning."""
        random = Random(f"{self.seed} long {number}")
        if random.random() < 0.5:
            return Drills(prose.token_ids.numpy(), self.tokenizer, random).lookups()
        return replace(prose, positions=torch.arange(len(prose.positions)))

    @cached_property
    def _chat_form(self) -> ChatForm | None:
        return ChatForm.of(self.tokenizer)

    def _drills(self, number: int, text: Tokens, random: Random) -> Drills:
        form = self._chat_form
        if form and self._drills_before(number) % len(_DRILLS) in _PLACES_OF_CHATS and form.fits(len(text)):
            return ChatDrills(text, form, random)
        return Drills(text, self.tokenizer, random)

    def _exercise(self, kind: str, ids: Tokens) -> Packed:
        texts = self.tokenizer.batch_decode(ids[:, None].tolist())
        digits = torch.tensor([text.strip().isdigit() for text in texts])
        return Packed.document(torch.tensor(ids), digits if kind == "arithmetic" else None)

    def _exercises_before(self, number: int) -> int:
        rounds, rest = divmod(self._drills_before(number), len(_DRILLS))
        return rounds * len(_EXERCISES) + sum(kind in OPENINGS for kind in _DRILLS[:rest])

    def _drills_before(self, number: int) -> int:
        return int(number * self.share)
