"""Greedy answers to prompts given as tokens. Prompts with one long start have it read only once."""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from uptrain.evaluation.batching import by_batch_size


class Prompt(NamedTuple):
    start: tuple[int, ...]
    """What it may share with others."""
    ending: tuple[int, ...]
    answer_tokens: int

    @property
    def ids(self) -> list[int]:
        return [*self.start, *self.ending]


class Written(NamedTuple):
    ids: list[int]
    stopped: bool
    """By itself, and not at the limit."""


class Writer:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model = model
        own = model.generation_config.eos_token_id
        self._stops = sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None})

    def answers(self, prompts: list[Prompt], batch_size: int | None) -> Iterator[tuple[int, Written]]:
        """Each with its prompt's number."""
        by_start: dict[tuple[int, ...], list[int]] = {}
        for number, prompt in enumerate(prompts):
            by_start.setdefault(prompt.start, []).append(number)
        alone = []
        for start, numbers in by_start.items():
            shares = start and len(numbers) > 1 and all(prompts[number].ending for number in numbers)
            if shares and not self._model.config.is_encoder_decoder:
                yield from zip(numbers, self._after(start, [prompts[number] for number in numbers]), strict=True)
            else:
                alone += numbers
        lengths = [len(prompts[number].ids) + prompts[number].answer_tokens for number in alone]
        for size, places in by_batch_size(lengths, True, self._model.device, batch_size).items():
            for first in range(0, len(places), size):
                numbers = [alone[place] for place in places[first : first + size]]
                yield from zip(numbers, self._written([prompts[number] for number in numbers]), strict=True)

    @torch.no_grad()
    def _after(self, start: tuple[int, ...], prompts: list[Prompt]) -> Iterator[Written]:
        """Each prompt continues a copy of the cache, so none sees another's question or answer."""
        model = self._model
        cache = DynamicCache(config=model.config)
        model(torch.tensor([start], device=model.device), cache=cache, use_cache=True, logits_to_keep=1)
        for prompt in prompts:
            yield from self._written([prompt], cache=deepcopy(cache))

    def _written(self, prompts: list[Prompt], cache: DynamicCache | None = None) -> list[Written]:
        model, longest = self._model, max(len(prompt.ids) for prompt in prompts)
        rows = torch.tensor([[-1] * (longest - len(each.ids)) + each.ids for each in prompts], device=model.device)
        output = model.generate(
            rows.clamp(min=0),
            attention_mask=(rows >= 0).long(),
            max_new_tokens=max(prompt.answer_tokens for prompt in prompts),
            eos_token_id=self._stops or None,
            pad_token_id=0,
            use_cache=True,
            cache_implementation=None,
            # A checkpoint's own settings could hide that it loops, and vLLM ignores them here.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            cache=cache,
        )
        answers = output[:, 1 if model.config.is_encoder_decoder else longest :].tolist()
        return [self._until_a_stop(ids[: each.answer_tokens]) for ids, each in zip(answers, prompts, strict=True)]

    def _until_a_stop(self, ids: list[int]) -> Written:
        end = next((place for place, token in enumerate(ids) if token in self._stops), len(ids))
        return Written(ids[:end], stopped=end < len(ids))
