"""`self`: text that the source model writes, for owners who lack its pre-training data."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from uptrain.checkpoint.config import Geometry
from uptrain.checkpoint.loading import cache_argument
from uptrain.checkpoint.sizing import Size
from uptrain.data.tokens import Tokens
from uptrain.errors import UserError
from uptrain.runtime.hardware import best_device
from uptrain.runtime.progress import progress_bar
from uptrain.settings.numbers import count_in_words

# Each purpose has its own random stream, so that text written for scoring is never trained on.
Purpose = Literal["calibration", "training", "held out", "evaluation"]

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
"""Supplies zeros of a shape."""

_CACHE_BYTES_ON_CPU = 2**30
_MAX_ROWS = 256
_CALIBRATION_ROWS = 24
# Tokens times parameters that take a day at best: a CPU manages about 100 GFLOP/s, and a GPU that writes a few
# hundred texts at a time about 25 TFLOP/s. Below a certain size, Python's overhead sets the pace instead.
_A_DAYS_WRITING = {"cpu": 5 * 10**15, "cuda": 10**18}
_MOST_TOKENS = 10**9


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
) -> Iterator[Tokens]:
    """Sample at least `tokens` tokens from the model's own distribution, in texts of `length`."""
    require_writer(model.config, tokens)
    start = next((i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None), None)
    if start is None:
        raise UserError("`self` needs a tokenizer with a BOS or EOS token to start from. Give real text instead.")
    room = tokens_that_fit(model)
    if purpose == "calibration":
        # A step costs about the same for one row as for many, and a fit joins short texts into its windows.
        length = max(2, min(length, min(tokens, room) // _CALIBRATION_ROWS))
    rows = min(_MAX_ROWS, max(1, min(tokens, room) // length))
    random = np.random.default_rng([seed, *purpose.encode()])
    with progress_bar(f"Writing {purpose} text", tokens, "tokens") as bar:
        for done in range(0, tokens, rows * length):
            openings = [[start]] * min(rows, -(-(tokens - done) // length))
            yield from continued(
                model, len(tokenizer), openings, length, random, lambda n: bar.update(min(n, tokens - bar.n))
            )
        bar.update(tokens - bar.n)


def tokens_that_fit(model: PreTrainedModel) -> int:
    """In a cache that leaves most of the memory free."""
    room = _CACHE_BYTES_ON_CPU if model.device.type == "cpu" else torch.cuda.mem_get_info()[0] // 4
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
) -> Tokens:
    """[openings, length]. All rows go a token at a time, so openings of any lengths need no padding."""
    ids = torch.tensor([(opening + [-1] * length)[:length] for opening in openings], device=model.device)
    allocate = allocate or (lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=model.device))
    cache = Cache(layers=[_Preallocated(length, allocate) for _ in range(model.config.num_hidden_layers)])
    cache_name = cache_argument(model)
    # Row by row, so that a text is the same however many are written at once.
    uniform = torch.from_numpy(random.random((len(openings), length)))
    for place in range(1, length):
        logits = model(ids[:, place - 1, None], **{cache_name: cache}, use_cache=True).logits[:, -1, :vocabulary]
        drawn = sample(logits / temperature, uniform[:, place])
        ids[:, place] = drawn.where(ids[:, place] < 0, ids[:, place])
        note_tokens(len(ids))
    return ids.to("cpu", torch.int32).numpy()


class _Preallocated(DynamicLayer):
    """transformers' growing cache is copied at every step, and its static one is attended to in full."""

    def __init__(self, length: int, allocate: Allocate) -> None:
        super().__init__()
        self._length, self._allocate = length, allocate

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used = self.get_seq_length()
        if not used:
            self.lazy_initialization(keys, values)
            # Rotated keys are float32 even in mixed precision.
            shapes = ((*each.shape[:2], self._length, each.shape[3]) for each in (keys, values))
            self._room = [self._allocate(shape, values.dtype) for shape in shapes]
        self.keys, self.values = (room[:, :, : used + keys.shape[2]] for room in self._room)
        self.keys[:, :, used:], self.values[:, :, used:] = keys, values
        return self.keys, self.values


def sample(logits: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-transform sampling: one random number per row, where torch.multinomial draws one per entry."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    draws = uniform[:, None].to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)[:, 0].clamp(max=logits.shape[-1] - 1)
