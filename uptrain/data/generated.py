"""`self`: text that the source model writes, for owners who lack its pre-training data."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from random import Random
from typing import Any, Literal

import numpy as np
import psutil
import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from uptrain.checkpoint.config import Geometry
from uptrain.checkpoint.sizing import Size
from uptrain.data.chats import ChatForm
from uptrain.data.conversations import Conversation
from uptrain.data.tokens import Tokens, ignoring
from uptrain.errors import UserError
from uptrain.runtime.hardware import best_device, free_memory
from uptrain.runtime.progress import progress_bar
from uptrain.settings.numbers import count_in_words

# Each purpose has its own random stream, so that text written for scoring is never trained on.
Purpose = Literal["calibration", "training", "held out", "evaluation"]

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
"""Supplies zeros of a shape."""

_MOST_CACHE_BYTES_ON_CPU = 2**32
_MAX_ROWS = 256
_CALIBRATION_ROWS = 24
# In tokens. In fewer, a chat would seldom reach the end of an answer.
_SHORTEST_CHAT = 256
# Tokens times parameters that take a day at best: a CPU manages about 100 GFLOP/s, and a GPU that writes a few
# hundred texts at a time about 25 TFLOP/s. Below a certain size, Python's overhead sets the pace instead.
_A_DAYS_WRITING = {"cpu": 5 * 10**15, "cuda": 10**18}
_MOST_TOKENS = 10**9
# A chat model finishes each of these itself. Some ask for little, so that even a short text sees a turn end.
_REQUESTS = (
    *(
        "What is the",
        "How do I",
        "Why do",
        "Can you explain",
        "Write a",
        "Give me",
        "I need help with",
        "Tell me about",
    ),
    *("What are some", "Describe", "Compare", "My", "Suggest a", "Is it true that", "Translate into", "Please", "When"),
    *("In one sentence, what", "Briefly, why", "In a few words, how", "Name one", "Answer yes or no: is", "Who was"),
)
# From BOS or EOS alone, many chat models would only begin another chat.
_FIRST_WORDS = (
    *("The history of", "In recent years,", "A new study", "When I was", "This article describes", "It is often"),
    *("We report the", "There are several", "After the war,", "For most people,", "One of the", "Chapter 1\n\n"),
)


def require_writer(config: PreTrainedConfig, tokens: int = 0) -> None:
    if config.is_encoder_decoder:
        raise UserError("An encoder-decoder writes no free text, so `self` can't be its data. Give it real text.")
    if tokens:
        device = best_device().type
        most = min(_MOST_TOKENS, _A_DAYS_WRITING[device] // Size.of(config.to_dict()).parameters)
        if tokens > most:
            raise UserError(
                f"`self` would take over a day to write {count_in_words(tokens)} tokens. For this model on a "
                f"{'CPU' if device == 'cpu' else 'GPU'} the limit is {most:,}. Ask for fewer, or give real text."
            )


def generate_documents(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tokens: int,
    length: int,
    purpose: Purpose,
    seed: int = 0,
    assistant_only: bool = False,
) -> Iterator[Tokens]:
    """Sample at least `tokens` tokens from the model's own distribution, in texts of `length`.

    Every other text of a chat model is a chat. With `assistant_only`, all else in those is marked as IGNORED.
    """
    require_writer(model.config, tokens)
    start = next((i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None), None)
    if start is None:
        raise UserError("`self` needs a tokenizer with a BOS or EOS token to start from. Give real text instead.")
    form, chooser = ChatForm.of(tokenizer), Random(f"{seed} {purpose}")
    room = min(tokens, tokens_that_fit(model))
    if purpose == "calibration":
        # A step costs about the same for one row as for many, and a fit joins short texts into its windows.
        length = min(length, max(_SHORTEST_CHAT if form else 2, room // _CALIBRATION_ROWS))
    rows = min(_MAX_ROWS, max(1, room // length))
    random = np.random.default_rng([seed, *purpose.encode()])
    with progress_bar(f"Writing {purpose} text", tokens, "tokens") as bar:

        def note(count: int) -> None:
            bar.update(min(count, tokens - bar.n))

        for done in range(0, tokens, rows * length):
            openings, chats = [[start]] * min(rows, -(-(tokens - done) // length)), {}
            for row in range(len(openings)):
                if form and form.fits(length) and (done // length + row) % 2 == 0:
                    requests = partial(Random(chooser.random()).choice, _REQUESTS)
                    chats[row] = Conversation(form, requests, model_finishes_requests=True)
                    openings[row] = chats[row].opening
                elif form:
                    openings[row] = form.opened(form.ids(chooser.choice(_FIRST_WORDS)))
            for row, ids in enumerate(continued(model, len(tokenizer), openings, length, random, note, chats=chats)):
                is_marked = assistant_only and row in chats
                yield ignoring(ids, ~np.array(chats[row].is_assistants[:length])) if is_marked else ids
        bar.update(tokens - bar.n)


def tokens_that_fit(model: PreTrainedModel) -> int:
    """In a cache that leaves most of the memory free."""
    # The batch size can change a sample, so on a CPU it doesn't follow what happens to be free.
    on_cpu = min(_MOST_CACHE_BYTES_ON_CPU, psutil.virtual_memory().total // 8)
    room = on_cpu if model.device.type == "cpu" else free_memory(model.device) // 4
    return room // (4 * Geometry.of(model.config).kv_values_per_token)


@torch.no_grad()
def continued(
    model: PreTrainedModel,
    vocabulary: int,
    openings: list[list[int]],
    length: int,
    random: np.random.Generator,
    note_tokens: Callable[[int], object],
    temperature: float = 1.0,
    allocate: Allocate | None = None,
    chats: Mapping[int, Conversation] | None = None,
) -> Tokens:
    """[openings, length]. All rows go a token at a time, so openings of any lengths need no padding.

    `chats` leads the rows that are conversations.
    """
    ids = torch.tensor([(opening + [-1] * length)[:length] for opening in openings], device=model.device)
    cache = Cache(layers=[_Preallocated(length, allocate) for _ in range(model.config.num_hidden_layers)])
    # Row by row, so that a text is the same however many are written at once.
    uniform = torch.from_numpy(random.random((len(openings), length)))
    for place in range(1, length):
        logits = model(ids[:, place - 1, None], cache=cache, use_cache=True).logits[:, -1, :vocabulary]
        drawn = sample(logits / temperature, uniform[:, place])
        is_free = ids[:, place] < 0
        ids[:, place] = drawn.where(is_free, ids[:, place])
        if chats:
            _lead(chats, ids[:, place:], is_free.tolist())
        note_tokens(len(ids))
    return ids.to("cpu", torch.int32).numpy()


def _lead(chats: Mapping[int, Conversation], ids: Tensor, was_drawn: list[bool]) -> None:
    """Where a row's first token ends a turn, the template's tokens and the next request are written in from there."""
    tokens = ids[:, 0].tolist()
    for row, chat in chats.items():
        if was_drawn[row] and (following := chat.following(tokens[row])[: ids.shape[1]]) != [tokens[row]]:
            ids[row, : len(following)] = ids.new_tensor(following)


class _Preallocated(DynamicLayer):
    """transformers' growing cache is copied at every step, and its static one is attended to in full."""

    def __init__(self, length: int, allocate: Allocate | None) -> None:
        super().__init__()
        self._length, self._allocate = length, allocate

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used = self.get_seq_length()
        if not used:
            self.lazy_initialization(keys, values)
            # Rotated keys are float32 even in mixed precision.
            shapes = ((*each.shape[:2], self._length, each.shape[3]) for each in (keys, values))
            self._room = [
                self._allocate(shape, values.dtype) if self._allocate else values.new_zeros(shape) for shape in shapes
            ]
        self.keys, self.values = (room[:, :, : used + keys.shape[2]] for room in self._room)
        self.keys[:, :, used:], self.values[:, :, used:] = keys, values
        return self.keys, self.values


def sample(logits: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-transform sampling: one random number per row, where torch.multinomial draws one per entry."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    draws = uniform[:, None].to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)[:, 0].clamp(max=logits.shape[-1] - 1)
