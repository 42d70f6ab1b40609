"""Worked arithmetic, code and other languages that a model writes itself, from openings of ours.

None comes from a benchmark.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from random import Random

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from uptrain.data.chats import ChatForm
from uptrain.data.conversations import Conversation
from uptrain.data.generated import continued, tokens_that_fit
from uptrain.data.tokens import Tokens, opening_ids
from uptrain.runtime.hardware import mapped_zeros
from uptrain.runtime.progress import progress_bar

# A step takes about as long for many texts as for one, so many short ones are far quicker than a few long ones.
_EXERCISE_TOKENS = 128
# The template and the request take much of a chat, and its answer should have room to end.
_CHAT_TOKENS = 256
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
_ARITHMETIC_REQUESTS = ("{problem}", "{problem} Show your working.", "Solve this step by step.\n\n{problem}")
_CODE_REQUESTS = (
    "Write a Python function called {verb}_{noun}, with a docstring.",
    "Write a short JavaScript function, {verb}{Noun}. Give only the code.",
    "Complete this code:\n\n```python\ndef {verb}_{noun}(items):\n```",
    "Write a Python class called {Noun}, with a method {verb}, and show how to use it.",
)
_FOREIGN_REQUESTS = (
    *("¿Cómo se prepara un buen café?", "Pourquoi le ciel est-il bleu ?", "Was sollte ich in Wien besichtigen?"),
    *("Como posso dormir melhor?", "Che cos'è un vulcano?", "Hoe werkt een fiets?", "Dlaczego warto czytać książki?"),
    *("Tatilde nereye gitmeliyim?", "Bagaimana cara menanam padi?", "Tại sao trời mưa?", "Как выучить новый язык?"),
    *("请介绍一下长城。", "おすすめの料理を教えてください。", "운동은 왜 중요한가요?", "ما هي فوائد القراءة؟"),
    "योग के क्या लाभ हैं?",
)


def write_exercises(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    kinds: list[str],
    window: int,
    seed: int,
    scratch: Path,
) -> Tokens:
    """[windows, tokens]: one for each of the kinds, which are keys of `OPENINGS`.

    A chat model is asked for every other one of each kind in a chat.
    """
    # On a CPU the cache is kept out of memory, in a file under `scratch`.
    allocate = partial(mapped_zeros, scratch) if model.device.type == "cpu" else None
    chooser, random = Random(seed), np.random.default_rng([seed, *b"exercises"])
    form, start = ChatForm.of(tokenizer), opening_ids(tokenizer)

    def written(kinds: list[str], form: ChatForm | None) -> Tokens:
        per_window = -(-window // (_CHAT_TOKENS if form else _EXERCISE_TOKENS))
        length, kinds = len(start) + -(-window // per_window), [kind for kind in kinds for _ in range(per_window)]
        if form:
            chats = [Conversation(form, partial(_REQUESTS[kind], Random(chooser.random()))) for kind in kinds]
            openings = [chat.opening for chat in chats]
        else:
            texts, chats = [OPENINGS[kind](chooser) for kind in kinds], []
            openings = [start + tokenizer(text, add_special_tokens=False).input_ids for text in texts]
        at_once = _ROWS_AT_ONCE if allocate else max(1, tokens_that_fit(model) // length)
        rows = [np.zeros((0, length), dtype=np.int32)]
        with progress_bar("Writing exercises" + " as chats" * bool(form), len(kinds) * (length - 1), "tokens") as bar:
            for done in range(0, len(kinds), at_once):
                batch, led = openings[done : done + at_once], dict(enumerate(chats[done : done + at_once]))
                rows.append(
                    continued(model, len(tokenizer), batch, length, random, bar.update, _TEMPERATURE, allocate, led)
                )
        # A window is one document, so it has no BOS between its texts. A chat keeps its first, as when it is served.
        windows = np.concatenate(rows)[:, len(start) :].reshape(-1, per_window * (length - len(start)))
        return (np.insert(windows, 0, start[0], axis=1) if form and start else windows)[:, :window].copy()

    if not (form and form.fits(min(window, _CHAT_TOKENS))):
        return written(kinds, None)
    are_chats = np.array([kinds[:number].count(kind) % 2 == 0 for number, kind in enumerate(kinds)], dtype=bool)
    exercises = np.zeros((len(kinds), window), dtype=np.int32)
    for chosen, its_form in ((are_chats, form), (~are_chats, None)):
        exercises[chosen] = written(list(compress(kinds, chosen)), its_form)
    return exercises


def _arithmetic(forms: tuple[str, ...], random: Random) -> str:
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
    return random.choice(forms).format(problem=problem)


def _code(forms: tuple[str, ...], random: Random) -> str:
    noun = random.choice(_NOUNS)
    return random.choice(forms).format(verb=random.choice(_VERBS), noun=noun, Noun=noun.title())


OPENINGS: dict[str, Callable[[Random], str]] = {
    "arithmetic": partial(_arithmetic, _WORKINGS),
    "code": partial(_code, _PROGRAMS),
    "languages": lambda random: random.choice(_LANGUAGES),
}
_REQUESTS: dict[str, Callable[[Random], str]] = {
    "arithmetic": partial(_arithmetic, _ARITHMETIC_REQUESTS),
    "code": partial(_code, _CODE_REQUESTS),
    "languages": lambda random: random.choice(_FOREIGN_REQUESTS),
}
