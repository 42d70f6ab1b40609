"""Put turns through a model's chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from uptrain.data.records import Record
from uptrain.errors import UserError, one_line
from uptrain.runtime.progress import warn_once

_PLACEHOLDER = "PLACEHOLDER"
# Llama 3's templates write today's date unless given one, and a run's drills must be the same when it resumes.
_SOME_DAY = "26 Jul 2024"


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token, if this tokenizer starts each text with one."""
    return [tokenizer.bos_token_id] if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] else []


def chat_text(turns: list[Record], tokenizer: PreTrainedTokenizerBase, **options: Any) -> str:
    """Where a template rejects or ignores a system turn, its text opens the user's, as those models' makers advise."""

    def written(turns: list[Record]) -> str:
        try:
            return str(tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The chat template refuses {str(turns)[:100]}: {one_line(error)}") from None

    if [turn["role"] for turn in turns[:2]] != ["system", "user"]:
        return written(turns)
    system, user, *later = turns
    with suppress(UserError):
        text = written(turns)
        if text != written([system | {"content": f"{system['content']}?"}, user, *later]):
            return text
    return written([user | {"content": f"{system['content']}".rstrip() + f"\n\n{user['content']}"}, *later])


@dataclass(frozen=True)
class ChatForm:
    """What a template writes around the turns, so that a chat can be put together or taken apart in pieces."""

    tokenizer: PreTrainedTokenizerBase
    opening: str
    """Up to the user's first words, with any system prompt that the template supplies."""
    to_assistant: str
    to_user: str
    before_an_answer: str
    """As much of `to_assistant` as a finished chat has too. Some templates open a thought only in a prompt."""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> ChatForm | None:
        """None without a template that writes a user's and an assistant's turns."""
        if not tokenizer.chat_template:
            return None

        def around(*roles: str) -> list[str]:
            turns = [{"role": role, "content": _PLACEHOLDER} for role in roles]
            text = chat_text(turns, tokenizer, add_generation_prompt=True, date_string=_SOME_DAY)
            return text.split(_PLACEHOLDER)

        with suppress(UserError, ValueError):
            (opening, to_assistant), (_, in_a_chat, to_user, _) = around("user"), around("user", "assistant", "user")
            if to_user and to_assistant and to_assistant[0] == in_a_chat[:1]:
                shared = takewhile(lambda pair: pair[0] == pair[1], zip(to_assistant, in_a_chat, strict=False))
                return cls(tokenizer, opening, to_assistant, to_user, "".join(each for each, _ in shared))
        warn_once("The chat template does not write a plain exchange, so drills and `self` are plain text.")
        return None

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def opened(self, ids: list[int]) -> list[int]:
        """With BOS in front, once. Otherwise it would take the place of the template's first token."""
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def fits(self, length: int) -> bool:
        """Whether a text of this length has room for more than the template's own words."""
        return 2 * len(self.ids(self.opening + self.to_assistant)) <= length

    @cached_property
    def ends_of_turn(self) -> set[int]:
        return {self.tokenizer.eos_token_id, self.tokenizer.get_added_vocab().get(self._end_of_turn)} - {None}

    @cached_property
    def from_end_of_turn(self) -> str:
        """`to_user`, less any space before the token that ends an answer. A model has written that itself."""
        return self.to_user[self.to_user.index(self._end_of_turn) :]

    def answers_in(self, text: str) -> list[tuple[int, int]]:
        """The characters of each of the assistant's turns, with the token that ends it."""
        before, end = re.escape(self.before_an_answer), re.escape(self._end_of_turn)
        return [found.span(1) for found in re.finditer(rf"{before}(?=(.*?(?:{end}|\Z)))", text, re.DOTALL)]

    @cached_property
    def _bos(self) -> list[int]:
        return opening_ids(self.tokenizer)

    @cached_property
    def _end_of_turn(self) -> str:
        """The special token that follows an answer, or else all that comes before the user's next words."""
        special = [token for token in self.tokenizer.get_added_vocab() if self.to_user.lstrip().startswith(token)]
        return max(special, key=len, default=self.to_user)
