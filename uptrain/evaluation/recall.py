"""Retrieval from the context: many keys each get a code, and one key's is asked for at the end."""

import random
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from lm_eval.api.instance import Instance
from transformers import PreTrainedTokenizerBase

from uptrain.evaluation import sets
from uptrain.evaluation.subject import Subject
from uptrain.report.results import Answer, Score
from uptrain.settings import EvalSettings

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""The middle of each fifth. The fact is anywhere in its fifth, so that copying from a fixed place gains nothing."""
_QUESTIONS_PER_CELL = 4
_ANSWER_TOKENS = 8
_CODES = range(1000, 10_000)
_KEYS = """
    acorn anchor apple arrow badge balloon bamboo banana barrel basket beacon bell bicycle blanket bottle bridge
    bucket button cabin camera candle canyon carpet castle cherry circus clock cloud coffee compass copper coral
    cotton crystal desert diamond dolphin dragon drum eagle engine feather forest fountain garden ginger glacier
    guitar hammer harbor helmet honey island jacket jungle kettle ladder lantern lemon lion magnet maple marble
    meadow mirror monkey needle ocean olive orange palace pearl pencil pepper piano pillow planet pumpkin puzzle
    rabbit ribbon rocket saddle salmon shadow silver spider temple thunder tiger tomato tower tunnel turtle
    valley violin wallet whale window wolf
""".split()  # noqa: SIM905
# fmt: off
_FILLER = (
    ("The farmer", "A neighbour", "Our teacher", "The old sailor", "Her brother", "A visitor", "The baker"),
    ("walked past", "looked at", "talked about", "waited near", "wrote about", "cleaned", "came back to"),
    ("the river", "the market", "a small house", "the station", "the long road", "a quiet field", "the school"),
    ("in the morning", "after lunch", "last week", "before the rain", "at dusk", "on the way home", "once more"),
)
# fmt: on


@dataclass(frozen=True)
class Question:
    length: int
    depth: float
    prompt: str
    code: str
    codes: int
    """How many the prompt states."""


class Recall:
    name = "recall"

    def __init__(self, settings: EvalSettings, tokenizer: PreTrainedTokenizerBase, context: int) -> None:
        self.lengths = sorted({min(length, context) for length in settings.recall_lengths})
        self._cut_length = context if max(settings.recall_lengths) > context else None
        cells = [(length, depth, n) for length in self.lengths for depth in DEPTHS for n in range(_QUESTIONS_PER_CELL)]
        self.total = len(cells)
        self.questions = {
            number: _question(*cells[number][:2], tokenizer, random.Random(f"{settings.seed} {cells[number]}"))
            for number in sets.sample(self.total, settings.limit, settings.seed)
        }

    def score(self, subject: Subject) -> Score:
        options = {"until": ["\n"], "max_gen_toks": _ANSWER_TOKENS, "do_sample": False}
        prompts = [question.prompt for question in self.questions.values()]
        responses = subject.generate_until([Instance("generate_until", {}, (p, options), 0) for p in prompts])
        sizes = map(len, subject.tokenizer(prompts, verbose=False).input_ids)
        answers = [
            Answer(
                task=self.name,
                question=number,
                correct=bool(re.match(rf"\s*{question.code}(?!\d)", response)),
                response=response,
                asked=question.prompt.rpartition(". ")[2],
                expected=question.code,
                truncated=size + _ANSWER_TOKENS > subject.max_length,
                length=question.length,
                depth=question.depth,
            )
            for (number, question), response, size in zip(self.questions.items(), responses, sizes, strict=True)
        ]
        return Score.of(
            answers,
            metric="exact_match",
            total=self.total,
            shots=0,
            chance=statistics.mean(1 / question.codes for question in self.questions.values()),
            shortened=sum(answer.length == self._cut_length for answer in answers),
            prompts={self.name: prompts[0]},
        )


def _question(length: int, depth: float, tokenizer: PreTrainedTokenizerBase, chooser: random.Random) -> Question:
    """As many facts as fit, and filler only once every key is used."""
    keys, codes = chooser.sample(_KEYS, len(_KEYS)), chooser.sample(_CODES, len(_KEYS))
    fact, *decoys = (f"Code {key} is {code}." for key, code in zip(keys, codes, strict=True))
    # Wording matters to small models: among 75 codes SmolLM2-135M got 12 of 12 with this, and 2 with a bare repeat.
    ending = f" Again, code {keys[0]} is"

    def sentences() -> Iterator[str]:
        yield from decoys
        while True:
            yield " ".join(map(chooser.choice, _FILLER)) + "."

    room, others = length - _ANSWER_TOKENS - len(tokenizer(f" {fact}{ending}").input_ids) - 2, []
    for sentence in sentences():
        room -= len(tokenizer(f" {sentence}", add_special_tokens=False).input_ids)
        if room < 0:
            break
        others.append(sentence)
    chooser.shuffle(others)
    place = depth + (chooser.random() - 0.5) / len(DEPTHS)
    others.insert(int(place * (len(others) + 1)), fact)
    return Question(length, depth, " ".join(others) + ending, str(codes[0]), min(len(others), len(_KEYS)))
