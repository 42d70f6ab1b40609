"""Look at the start of each source, to settle how a run reads it."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from uptrain.data.chats import ChatForm
from uptrain.data.mixture import Mixture
from uptrain.data.reading import Reading
from uptrain.data.records import Chat
from uptrain.data.sources import documents, pinned
from uptrain.data.tokens import tokenised
from uptrain.errors import UserError
from uptrain.settings import SELF

_DOCUMENTS_SURVEYED, _SHARE_OF_CHATS_THAT_FIT = 64, 0.9
# Room for a request and a whole answer of a few paragraphs.
_WRITTEN_CHAT_TOKENS = 512

Survey = list[dict[str, Any]] | None
"""A `Reading` for each source, as a run's record holds them. A run of release 0.1.0 has none."""


def surveyed(mixture: Mixture, tokenizer: PreTrainedTokenizerBase) -> Survey:
    return [asdict(_reading_of(data, tokenizer)) for data in mixture.sources]


def readings_in(survey: Survey, mixture: Mixture) -> list[Reading]:
    return [Reading(**each) for each in survey] if survey else [Reading(in_file_order=True)] * len(mixture.sources)


def _reading_of(data: str, tokenizer: PreTrainedTokenizerBase) -> Reading:
    if data == SELF:
        return Reading(chat_tokens=_WRITTEN_CHAT_TOKENS if ChatForm.of(tokenizer) else 0)
    reading = Reading(pinned(data))
    if not tokenizer.chat_template:
        return reading
    first = islice(documents(data, _pass_over, reading), _DOCUMENTS_SURVEYED)
    lengths = list(map(len, tokenised((each for each in first if isinstance(each, Chat)), tokenizer, _pass_over)))
    return replace(reading, chat_tokens=int(np.quantile(lengths or [0], _SHARE_OF_CHATS_THAT_FIT, method="higher")))


def _pass_over(fault: UserError, lost: str) -> None:
    """It is met again, and named, when the source is tokenised."""
