"""Worked arithmetic, code and other languages that a model writes itself, from openings of ours.

None comes from a benchmark.
"""

from functools import partial
from pathlib import Path
from random import Random

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from uptrain.data.generated import continued, tokens_that_fit
from uptrain.data.tokens import Tokens, opening_ids
from uptrain.runtime.hardware import mapped_zeros
from uptrain.runtime.progress import progress_bar

# A step takes about as long for many texts as for one, so many short ones are far quicker than a few long ones.
_EXERCISE_TOKENS = 128
_ROWS_AT_ONCE = 96
_TEMPERATURE = 0.8

_PEOPLE = ("Ana", "Tom", "Priya", "Mr. Okafor", "Lena", "A farmer", "A shop", "The school", "Carlos", "Mei", "A baker")
_THINGS = ("apples", "stamps", "books", "tickets", "eggs", "marbles", "chairs", "bottles", "coins", "plants", "cakes")
_PROBLEMS = (
    "{who} has {a} {things} and buys {b} boxes with {c} more in each. How many {things} are there now?",
    "{who} sells {b} {things} a day at ${c} each, and pays ${a} a week in rent. What is left after a week?",
    "{who} shares {product} {things} equally among {b} friends, who then each lose {small}. How many does each have?",
    "{who} had ${product}, spent half of it on {things} and then earned ${a}. How much money is there now?",
    "{who} walks {b} miles an hour for {small} hours, then drives {c} times as far. How long is the whole trip?",
    "{who} needs {hundreds} {things}. {percent}% arrive on Monday and {a} on Tuesday. How many are still missing?",
    "{who} is {b} years older than Sam, who is {small} times as old as Jo. Jo is {c}. What do their ages add up to?",
    "It takes {c} minutes to pack {small} {things}. {who} packs for {b} hours. How many {things} get packed?",
    "{who} has {small} times as many {things} as Kim. Kim has {b} fewer than Lee, who has {a}. How many in all?",
)
_WORKINGS = (
    "Problem: {problem}\nSolution: First,",
    "Q: {problem}\nA: Let's work it out step by step.\n",
    "{problem}\nWorking:\n1.",
    "Exercise. {problem}\nAnswer: We calculate",
)
_VERBS = ("count", "find", "merge", "remove", "sort", "sum", "split", "check", "reverse", "group", "longest", "parse")
_NOUNS = ("words", "digits", "primes", "pairs", "intervals", "vowels", "duplicates", "rows", "prefix", "scores", "path")
_PROGRAMS = (
    'def {verb}_{noun}(items: list[int]) -> int:\n    """',
    'def {verb}_{noun}(text: str) -> str:\n    """',
    "def {verb}_{noun}(values, n):\n    result =",
    "# Python program to {verb} {noun}\ndef",
    'def {verb}_{noun}(numbers):\n    """Return',
    "import re\n\n\ndef {verb}_{noun}(s):\n    for",
    "class {Noun}:\n    def __init__(self,",
    "function {verb}{Noun}(input) {{\n  let",
)
_LANGUAGES = (
    *("La ciudad fue fundada", "Il y a plusieurs raisons", "Die Geschichte des", "Uma das principais"),
    *("Secondo gli studi", "Het is belangrijk om", "Jednym z najważniejszych", "Bu konuda en önemli"),
    *("Salah satu cara untuk", "Một trong những", "Одной из главных", "这个问题的", "日本の歴史は", "한국의 문화는"),
    *("تعتبر اللغة", "भारत में"),
)


def write_exercises(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    kinds: list[str],
    window: int,
    seed: int,
    scratch: Path,
) -> Tokens:
    """[windows, tokens]: one for each of the kinds, which are keys of `OPENINGS`."""
    # On a CPU the cache is kept out of memory, in a file under `scratch`.
    allocate = partial(mapped_zeros, scratch) if model.device.type == "cpu" else None
    chooser = Random(seed)
    per_window, start = -(-window // _EXERCISE_TOKENS), opening_ids(tokenizer)
    length = len(start) + -(-window // per_window)
    texts = [OPENINGS[kind](chooser) for kind in kinds for _ in range(per_window)]
    openings = [start + tokenizer(text, add_special_tokens=False).input_ids for text in texts]
    random, rows = np.random.default_rng([seed, *b"exercises"]), [np.zeros((0, length), dtype=np.int32)]
    at_once = _ROWS_AT_ONCE if allocate else max(1, tokens_that_fit(model) // length)
    with progress_bar("Writing exercises", len(texts) * (length - 1), "tokens") as bar:
        for done in range(0, len(texts), at_once):
            batch = openings[done : done + at_once]
            rows.append(continued(model, len(tokenizer), batch, length, random, bar.update, _TEMPERATURE, allocate))
    # A window is one document, so it has no BOS between its texts.
    return np.concatenate(rows)[:, len(start) :].reshape(-1, per_window * (length - len(start)))[:, :window].copy()


def _arithmetic_opening(random: Random) -> str:
    b, c = random.randint(3, 12), random.randint(4, 25)
    problem = random.choice(_PROBLEMS).format(
        who=random.choice(_PEOPLE),
        things=random.choice(_THINGS),
        a=random.randint(15, 95),
        b=b,
        c=c,
        small=random.randint(2, 4),
        product=2 * b * c,
        hundreds=100 * random.randint(3, 20),
        percent=random.choice([10, 20, 25, 40, 60]),
    )
    return random.choice(_WORKINGS).format(problem=problem)


def _code_opening(random: Random) -> str:
    noun = random.choice(_NOUNS)
    return random.choice(_PROGRAMS).format(verb=random.choice(_VERBS), noun=noun, Noun=noun.title())


def _foreign_opening(random: Random) -> str:
    return random.choice(_LANGUAGES)


OPENINGS = {"arithmetic": _arithmetic_opening, "code": _code_opening, "languages": _foreign_opening}
