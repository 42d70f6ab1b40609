"""Windows that need the skills which ordinary text seldom does, made from the user's own text.

A fit keeps only what its text exercises. On web text alone it drops lookups by key, choices by letter and distant
tokens, while perplexity looks fine. No drill takes its content or its wording from a benchmark.
"""

import re
import string
from random import Random

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from uptrain.data.chats import ChatForm
from uptrain.data.packed import Packed
from uptrain.data.tokens import Tokens

# Each has a way to state a value, and a way to ask for it again.
_LOOKUP_FORMATS = (
    ("{key}: {value}\n", "\n{key}:"),
    ("{key} = {value}; ", " So {key} ="),
    ('"{key}": {value},\n', '\n"{key}":'),
    ("The number of {key} is {value}. ", "\nRemember that the number of {key} is"),
    ("{key} was given ticket {value}. ", "\nWhich ticket was {key} given? Ticket"),
    ("| {key} | {value} |\n", "\n| {key} |"),
    ("We filed {key} under {value}. ", " Earlier we filed {key} under"),
)
_OPTION_FORMATS = ("{label}. {text}\n", "{label}) {text}\n", "({label}) {text}\n", "{label}: {text}\n")
_ANSWER_CUES = ("Answer:", "The correct option is", "Correct choice:", "The answer is")
_LABELS = ("ABCD", "ABCD", "ABCDE", "abcd", "ABC", "1234")
_REMEMBER = "\n\nRemember this."
_TOKENS_PER_ENTRY = 28, 56
# Past that, a long text is mostly prose between the table and the questions.
_MOST_KEYS = 80
_TOKENS_PER_QUESTION = 32
_TOKENS_PER_COPIED_TOKEN = 12

Pieces = list[tuple[str, str]]
"""Text, each part with the answer that follows it."""


class Drills:
    """Each is as long as the text."""

    def __init__(self, text: Tokens, tokenizer: PreTrainedTokenizerBase, random: Random) -> None:
        self.text, self.tokenizer, self.length, self.random = text, tokenizer, len(text), random
        self._room, self._closing = self.length, "\n"
        sample = str(tokenizer.decode(text, skip_special_tokens=True))
        # Text with few spaces or words still needs distinct keys and options.
        self.words = sorted(
            {*re.findall(r"\b[^\W\d_]{4,10}\b", sample), *(f"item {n}" for n in string.ascii_uppercase)}
        )

    def copying(self) -> Packed:
        """One unpredictable span in both halves. Only the heads that copy from the context can predict the second."""
        ids, answers, random = self.text.copy(), torch.zeros(self.length, dtype=torch.bool), self.random
        half, size = self.length // 2, self.length // _TOKENS_PER_COPIED_TOKEN
        span = [random.choice([random.choice(self.text), random.randrange(len(self.tokenizer))]) for _ in range(size)]
        for offset in (0, half):
            start = offset + random.randint(0, half - size)
            ids[start : start + size] = span
        answers[start + 1 : start + size] = True
        return Packed.document(torch.from_numpy(ids), answers)

    def lookups(self, most_keys: int = _MOST_KEYS) -> Packed:
        """Values are stated by key, among prose, and asked for in another order."""
        random = self.random
        statement, question = random.choice(_LOOKUP_FORMATS)
        room = random.randint(*_TOKENS_PER_ENTRY)
        keys = random.sample(self.words, min(len(self.words), most_keys, max(2, self.length // room)))
        digits, kind = random.randint(3, 6), random.random()
        values = {
            key: random.choice(self.words) if kind < 0.2 else str(random.randrange(10 ** (digits - 1), 10**digits))
            for key in keys
        }
        gap = random.choice([0, room // 6])
        stated = {
            key: self._prose(gap) + " " * bool(gap) + statement.format(key=key, value=values[key]) for key in keys
        }
        random.shuffle(keys)
        asked = [
            (self._turn("", question.format(key=key), f"What goes with {key}?"), f" {values[key]}") for key in keys
        ]
        # A tokenizer that needs many tokens for these words leaves room for fewer keys.
        while (used := len(self._ids("".join([*stated.values(), *map("".join, asked)])))) > self._room and asked[1:]:
            del stated[keys.pop()], asked[-1]
        table = self._prose(8) + "\n" + "".join(stated.values())
        shown = self._turn(table + self._prose(self._room - used - 12), "", _REMEMBER)
        return self._window([(shown, ""), *asked, (self._closing, "")])

    def choices(self) -> Packed:
        """Questions with labelled options, each followed by the right label."""
        random = self.random
        option, cue, labels = map(random.choice, (_OPTION_FORMATS, _ANSWER_CUES, _LABELS))
        pieces: Pieces = []
        for _ in range(1 + self.length // _TOKENS_PER_QUESTION):
            question, options = random.choice([self._missing_word, self._word_seen, self._sum])(len(labels))
            order = random.sample(range(len(labels)), len(labels))
            listed = "".join(
                option.format(label=label, text=options[n]) for label, n in zip(labels, order, strict=True)
            )
            shown = "\n\n" * bool(pieces) + f"{question}\n{listed}"
            pieces.append((self._turn(shown, cue), f" {labels[order.index(0)]}"))
        return self._window(pieces)

    def _missing_word(self, count: int) -> tuple[str, list[str]]:
        """Like the other questions, with the right option first."""
        *before, last = self._prose(20).split()[:-1] or ["the"]
        return f"Which word comes next? {' '.join(before)} ...", [last, *self.random.sample(self.words, count - 1)]

    def _word_seen(self, count: int) -> tuple[str, list[str]]:
        words = self.random.sample(self.words, count + 2)
        listed = ", ".join(self.random.sample([words[0], *words[count:]], 3))
        return f"Which of these is in the list [{listed}]?", words[:count]

    def _sum(self, count: int) -> tuple[str, list[str]]:
        a, b = self.random.randint(2, 12), self.random.randint(2, 9)
        sign, right = self.random.choice([("+", a + b), ("times", a * b)])
        wrong = self.random.sample([n for n in range(4, 100) if n != right], count - 1)
        return f"What is {a} {sign} {b}?", [str(number) for number in (right, *wrong)]

    def _turn(self, shown: str, cue: str, request: str = "") -> str:
        """What comes before an answer. Only a chat needs the request put into words."""
        return shown + cue

    def _prose(self, tokens: int) -> str:
        start = self.random.randrange(len(self.text))
        ids = self.text.take(range(start, start + max(0, tokens)), mode="wrap")
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=True))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _window(self, pieces: Pieces) -> Packed:
        """Each answer is tokenised with its question, as a prompt would be. Prose fills any room that is left."""
        ids: list[int] = []
        answers = torch.zeros(self.length, dtype=torch.bool)
        for before, answer in pieces:
            start = len(ids) + len(self._ids(before))
            ids += self._ids(before + answer)
            answers[start : len(ids)] = True
        return Packed.document(torch.from_numpy(np.concatenate([ids, self.text])[: self.length]), answers)


class ChatDrills(Drills):
    """The user shows the text and asks, and the assistant answers and ends its turn."""

    def __init__(self, text: Tokens, form: ChatForm, random: Random) -> None:
        super().__init__(text, form.tokenizer, random)
        self._form, self._closing = form, form.to_user
        self._room -= len(form.opened(self._ids(form.opening + self._turn("", "", _REMEMBER))))

    def _turn(self, shown: str, cue: str, request: str = "") -> str:
        return self._form.to_user + (shown + request).strip() + self._form.to_assistant + (cue.strip() or "I will.")

    def _window(self, pieces: Pieces) -> Packed:
        (first, answer), *later = pieces
        opening = self._form.opening
        # BOS is written out here, so that the places of the answers count it.
        if self._form.opened(ids := self._ids(opening)) != ids:
            opening = str(self.tokenizer.bos_token) + opening
        return super()._window([(opening + first.removeprefix(self._form.to_user), answer), *later])
