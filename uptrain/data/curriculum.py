"""Which sequences are prose and which are drills. Calibration, a fit's steps and uptraining all follow it."""

from dataclasses import dataclass
from random import Random

import torch
from transformers import PreTrainedTokenizerBase

from uptrain.data.drills import Drills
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
        rounds, rest = divmod(self._drills_before(sequences), len(_DRILLS))
        if most is not None and rounds >= (allowed := max(1, most // len(_EXERCISES))):
            return _EXERCISES * allowed
        return _EXERCISES * rounds + [kind for kind in _DRILLS[:rest] if kind in OPENINGS]

    def sequence(self, number: int, prose: Packed, exercises: Tokens) -> Packed:
        """As long as `prose`, which a drill is made from. `exercises` is [kinds, tokens], as they were asked for."""
        kind, random = self.kind(number), Random(f"{self.seed} {number}")
        sequence = prose
        if kind in OPENINGS:
            rounds, rest = divmod(self._drills_before(number), len(_DRILLS))
            place = rounds * len(_EXERCISES) + sum(each in OPENINGS for each in _DRILLS[:rest])
            sequence = self._exercise(kind, exercises[place % len(exercises)])
        elif kind != PROSE:
            drills = Drills(prose.token_ids.numpy(), self.tokenizer, random)
            sequence = {"lookups": drills.lookups, "choices": drills.choices, "copying": drills.copying}[kind]()
        jumps = random.random() < _CHANCE_OF_A_JUMP.get(kind, 0)
        return sequence.with_jump(self.context, random) if jumps else sequence

    def _exercise(self, kind: str, ids: Tokens) -> Packed:
        texts = self.tokenizer.batch_decode(ids[:, None].tolist())
        digits = torch.tensor([text.strip().isdigit() for text in texts])
        return Packed.document(torch.tensor(ids), digits if kind == "arithmetic" else None)

    def _drills_before(self, number: int) -> int:
        return int(number * self.share)
