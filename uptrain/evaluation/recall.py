"""Retrieval from the context: a number is stated once, among others, and asked for at the end."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from lm_eval.api.instance import Instance
from transformers import PreTrainedTokenizerBase

from uptrain.evaluation import sets
from uptrain.evaluation.subject import Subject
from uptrain.report.results import Answer, Score
from uptrain.settings import EvalSettings

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_QUESTIONS_PER_CELL = 4
_ANSWER_TOKENS = 8
_DECOYS = 3
# fmt: off
_KEYS = (
    "anchor", "barrel", "candle", "falcon", "garden", "hammer", "island", "jacket", "kettle", "lantern", "marble",
    "orchard", "pencil", "quarry", "ribbon", "saddle", "tunnel", "violin", "window", "zebra",
)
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


class Recall:
    name = "recall"

    def __init__(self, settings: EvalSettings, tokenizer: PreTrainedTokenizerBase, context: int) -> None:
        lengths = sorted({min(length, context) for length in settings.recall_lengths})
        cells = [(length, depth, n) for length in lengths for depth in DEPTHS for n in range(_QUESTIONS_PER_CELL)]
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
                correct=response.strip().startswith(question.code),
                response=response,
                asked=question.prompt.rpartition("\n")[2],
                expected=question.code,
                truncated=size + _ANSWER_TOKENS > subject.max_length,
                length=question.length,
                depth=question.depth,
            )
            for (number, question), response, size in zip(self.questions.items(), responses, sizes, strict=True)
        ]
        return Score.of(answers, metric="exact_match", total=self.total, shots=0, prompts={self.name: prompts[0]})


def _question(length: int, depth: float, tokenizer: PreTrainedTokenizerBase, chooser: random.Random) -> Question:
    keys, codes = chooser.sample(_KEYS, 1 + _DECOYS), chooser.sample(range(10_000, 100_000), 1 + _DECOYS)
    fact, *decoys = (f"The code for {key} is {code}." for key, code in zip(keys, codes, strict=True))
    ending = f"\nAs stated, the code for {keys[0]} is"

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
    others.insert(round(depth * len(others)), fact)
    return Question(length, depth, " ".join(others) + ending, str(codes[0]))
