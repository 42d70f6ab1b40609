"""Whether a model still talks: its answers to everyday prompts, and how many loop or never stop."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from uptrain.data.files import format_of, read_records
from uptrain.data.lines import read_lines
from uptrain.data.records import CHATS, Chat, Record, documents_of
from uptrain.data.tokens import rendered
from uptrain.errors import UserError
from uptrain.evaluation import sets
from uptrain.evaluation.subject import Subject
from uptrain.evaluation.writing import Prompt, Written
from uptrain.report.results import Answer, Fault, Score
from uptrain.settings import EvalSettings
from uptrain.settings.evaluation import CHAT

# Each calls for a short answer, so that one which reaches the limit has gone wrong.
_PROMPTS = (
    "Hello! In a sentence or two, what can you help me with?",
    "What is the capital of Australia?",
    "Explain in two sentences why the sky is blue.",
    "Write a four-line poem about a lighthouse.",
    "Write a Python function that tells whether a string is a palindrome. Give only the code.",
    "A pen costs 3 dollars. I buy 7 and pay with a 50-dollar note. How much change do I get?",
    "Translate into French: The train leaves at nine, so please don't be late.",
    "Rewrite this politely: Send me the report now, it's late again.",
    "Name five fruits, as a numbered list.",
    'Reply with JSON that has the keys "name" and "city": Amara Okafor moved to Lisbon in May.',
    "Is this review positive or negative? Answer in one word. The soup was cold and the waiter ignored us.",
    "Write a short email that moves Tuesday's meeting to Thursday at 3 pm.",
    "My order number is 48213 and my name is Priya. The parcel came without its charger. What is my order number?",
    "Summarise in one sentence: The council voted on Monday to close Mill Bridge for repairs from June to September. "
    "Buses will use the ring road, and a free ferry will carry people on foot.",
    "Which is heavier, a litre of water or a litre of olive oil? Say why, briefly.",
    "Thanks, that is all for today. Goodbye!",
)
_ANSWER_TOKENS = 512
# Sound text, such as code or a table, repeats itself too, but not most of its phrases for a third time.
_PHRASE_TOKENS, _PHRASES_JUDGED = 6, 64


class Talk:
    """The same prompts for all the models: all of the user's own first, and then ours."""

    name = CHAT

    def __init__(self, settings: EvalSettings, subjects: list[Subject], has_template: bool, context: int) -> None:
        self._has_template = has_template
        self._answer_tokens = min(context // 2, settings.answer_tokens or _ANSWER_TOKENS)
        users = read_prompts(settings.prompts) if settings.prompts else []
        ours = [*map(_asked, _PROMPTS)] * has_template
        self.total = len(users) + len(ours)
        self.chats = users + [ours[n] for n in sets.sample(len(ours), settings.limit, settings.seed)]
        if not has_template and any(len(chat.turns) > 1 for chat in self.chats):
            raise UserError(f"{settings.prompts} holds chats of several turns, but a model has no chat template.")
        for subject in subjects:  # So that a chat which a template refuses is named before any scoring.
            self._texts(subject)

    def score(self, subject: Subject) -> Score:
        tokenizer, templated, texts = subject.tokenizer, self._has_template, self._texts(subject)
        rows = tokenizer(texts, add_special_tokens=not templated, verbose=False).input_ids  # A template has its own.
        written = subject.written([Prompt(tuple(ids), (), self._answer_tokens) for ids in rows])
        answers = [
            Answer(
                task=self.name,
                question=number,
                correct=not (fault := fault_of(answer, response, must_stop=templated)),
                fault=fault,
                response=response,
                asked=rendered(_in_words(chat), tokenizer),
                truncated=len(ids) + self._answer_tokens > subject.max_length,
            )
            for number, (chat, ids, answer) in enumerate(zip(self.chats, rows, written, strict=True))
            for response in [str(tokenizer.decode(answer.ids, skip_special_tokens=True))]
        ]
        method = {"total": self.total, "shots": 0, "answer_tokens": self._answer_tokens}
        return Score.of(answers, metric="ends_cleanly", prompts={self.name: texts[0]}, **method)

    def _texts(self, subject: Subject) -> list[str]:
        prompts = self.chats if self._has_template else map(_in_words, self.chats)
        return [rendered(prompt, subject.tokenizer, add_generation_prompt=True) for prompt in prompts]


def fault_of(answer: Written, text: str, must_stop: bool) -> Fault | None:
    """A base model continues a text, and has no reason to stop."""
    seen: Counter[tuple[int, ...]] = Counter()
    is_worn = []
    for start in range(len(answer.ids) - _PHRASE_TOKENS + 1):
        phrase = tuple(answer.ids[start : start + _PHRASE_TOKENS])
        is_worn.append(seen[phrase] >= 2)
        seen[phrase] += 1
    if sum(is_worn[-_PHRASES_JUDGED:]) > _PHRASES_JUDGED // 2:
        return "loops"
    if must_stop and not answer.stopped:
        return "never stops"
    return "is empty" if must_stop and not text.strip() else None


def read_prompts(file: Path) -> list[Chat]:
    if not file.is_file() or format_of(file) not in ("plain", "json lines"):
        raise UserError(f"--prompts is {file}. Give a .txt file with one on each line, or a .jsonl file.")
    if format_of(file) == "plain":
        chats = [_asked(line.strip(), str(file)) for line in read_lines(file) if line.strip()]
    else:
        chats = [_recorded_prompt(where, record) for where, record in read_records(file)]
    if not chats:
        raise UserError(f"{file} is empty: it holds no prompts.")
    return chats


def _recorded_prompt(where: str, record: Record) -> Chat:
    """Any reference answer is left out, so that logged conversations and training sets serve as they are."""
    field = next((name for name in ("prompt", *CHATS) if record.get(name)), None)
    if not field:
        record = {"instruction": record.get("instruction"), "input": record.get("input"), "output": None}
    (document,) = documents_of([(where, record)], field)
    chat = document if isinstance(document, Chat) else _asked(document if isinstance(document, str) else "", where)
    asked = [place for place, turn in enumerate(chat.turns) if turn["role"] == "user" and str(turn["content"]).strip()]
    if not asked:
        raise UserError(f'{where}: expected a "prompt", an "instruction", or "messages" with a turn by the user.')
    return replace(chat, turns=chat.turns[: asked[-1] + 1])


def _asked(text: str, where: str = "a prompt") -> Chat:
    return Chat([{"role": "user", "content": text}], where=where)


def _in_words(chat: Chat) -> str:
    turns = chat.turns
    return turns[0]["content"] if len(turns) == 1 else "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
