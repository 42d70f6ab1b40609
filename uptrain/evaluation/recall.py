"""Retrieval from the context: many keys each get a code, and some are asked for, one at a time, at the end."""

import random
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby, takewhile

from transformers import PreTrainedTokenizerBase

from uptrain.evaluation import sets
from uptrain.evaluation.subject import Subject
from uptrain.evaluation.writing import Prompt
from uptrain.report.results import Answer, Score
from uptrain.settings import EvalSettings

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""The middle of each fifth. The fact is anywhere in its fifth, so that copying from a fixed place gains nothing."""
_TEXTS_PER_LENGTH, _QUESTIONS_PER_FIFTH = 4, 2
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
    text: str
    """Other questions are asked of it too."""
    ending: str
    code: str
    codes: int
    """How many the text states."""

    @property
    def prompt(self) -> str:
        return self.text + self.ending


class Recall:
    name = "recall"

    def __init__(
        self, settings: EvalSettings, tokenizer: PreTrainedTokenizerBase, lengths: list[int], context: int
    ) -> None:
        self._cut_length = context if max(lengths) > context else None
        tokens_in = cache(lambda text: len(tokenizer(text, add_special_tokens=False).input_ids))
        everything = [
            question
            for length in sorted({min(length, context) for length in lengths})
            for number in range(_TEXTS_PER_LENGTH)
            for question in _questions(length, tokens_in, random.Random(f"{settings.seed} {length} {number}"))
        ]
        self.total = len(everything)
        self.questions = {n: everything[n] for n in sets.sample(self.total, settings.limit, settings.seed)}

    def score(self, subject: Subject) -> Score:
        questions = list(self.questions.values())
        prompts = [
            prompt
            for _, together in groupby(questions, lambda question: question.text)
            for prompt in _prompts([question.prompt for question in together], subject)
        ]
        responses = [subject.tokenizer.decode(each.ids, skip_special_tokens=True) for each in subject.written(prompts)]
        answers = [
            Answer(
                task=self.name,
                question=number,
                correct=bool(re.match(rf" *{question.code}(?!\d)", response)),
                response=response.partition("\n")[0],
                asked=question.ending.strip(),
                expected=question.code,
                truncated=len(prompt.ids) + _ANSWER_TOKENS > subject.max_length,
                length=question.length,
                depth=question.depth,
            )
            for (number, question), prompt, response in zip(self.questions.items(), prompts, responses, strict=True)
        ]
        return Score.of(
            answers,
            metric="exact_match",
            total=self.total,
            shots=0,
            chance=statistics.mean(1 / question.codes for question in questions),
            shortened=sum(answer.length == self._cut_length for answer in answers),
            prompts={self.name: questions[0].prompt},
        )


def _prompts(texts: list[str], subject: Subject) -> list[Prompt]:
    """Each is tokenised whole, so that sharing its start changes no token."""
    rows = [tuple(ids) for ids in subject.tokenizer(texts, verbose=False).input_ids]
    columns = zip(*(ids[:-1] for ids in rows), strict=False)
    start = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    return [Prompt(start, ids[len(start) :], _ANSWER_TOKENS) for ids in rows]


def _questions(length: int, tokens_in: Callable[[str], int], chooser: random.Random) -> Iterator[Question]:
    """About one text, which has as many facts as fit, and filler only once every key is used."""
    keys, codes = chooser.sample(_KEYS, len(_KEYS)), chooser.sample(_CODES, len(_KEYS))
    # Wording matters to small models: among 75 codes SmolLM2-135M got 12 of 12 with this, and 2 with a bare repeat.
    facts = {
        f"Code {key} is {code}.": (f" Again, code {key} is", str(code)) for key, code in zip(keys, codes, strict=True)
    }

    def candidates() -> Iterator[str]:
        yield from facts
        while True:
            yield " ".join(map(chooser.choice, _FILLER)) + "."

    spare = 4  # For special tokens, and a first word that is split otherwise without its space.
    room = length - _ANSWER_TOKENS - max(tokens_in(ending) for ending, _ in facts.values()) - spare
    sentences: list[str] = []
    for sentence in candidates():
        room -= tokens_in(f" {sentence}")
        if room < 0 and sentences:
            break
        sentences.append(sentence)
    chooser.shuffle(sentences)
    text, by_fifth = " ".join(sentences), [list[str]() for _ in DEPTHS]
    for sentence, end in zip(sentences, accumulate(len(each) + 1 for each in sentences), strict=True):
        if sentence in facts:
            by_fifth[len(DEPTHS) * (end - len(sentence) // 2) // (len(text) + 1)].append(sentence)
    for depth, stated in zip(DEPTHS, by_fifth, strict=True):
        for fact in chooser.sample(stated, min(len(stated), _QUESTIONS_PER_FIFTH)):
            yield Question(length, depth, text, *facts[fact], codes=min(len(sentences), len(facts)))
