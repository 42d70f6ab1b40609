"""Put turns through a model's chat template."""

from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from uptrain.data.records import Record
from uptrain.errors import UserError, one_line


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
