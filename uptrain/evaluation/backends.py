"""What answers a question through transformers: lm-eval's back end, or one forward pass."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from torch.nn import functional
from transformers import PreTrainedModel

from uptrain.evaluation.batching import by_batch_size

Arguments = tuple[Any, ...]

# Advice on lm-eval's own command line, which users of ours can't act on, and truncations, which the results count.
_IRRELEVANT = ("`pretrained` model kwarg", "already-initialized model", "Custom kwargs can be passed", "runcat")
for _name in ("lm_eval.api.task", "lm_eval.models.huggingface"):
    logging.getLogger(_name).addFilter(lambda record: not any(text in record.getMessage() for text in _IRRELEVANT))


class Harness(HFLM):
    def answers(self, kind: str, questions: list[Arguments], batch_size: int | None) -> Iterator[tuple[int, Any]]:
        """Each with its question's number. lm-eval takes one batch size a call, whatever the lengths."""
        writes = kind == "generate_until"
        for size, numbers in by_batch_size(self._lengths(questions), writes, self.device, batch_size).items():
            self.batch_size_per_gpu = size
            answers = getattr(self, kind)([Instance(kind, {}, questions[number], 0) for number in numbers])
            yield from zip(numbers, answers, strict=True)

    def _lengths(self, questions: list[Arguments]) -> list[int]:
        """A question's choices share one forward pass, so all count as the longest of them."""
        after: dict[str, int] = {}
        for prompt, *rest in questions:
            after[prompt] = max([after.get(prompt, 0), *map(self._tokens_of, rest)])
        lengths = {prompt: min(self.max_length, self._tokens_of(prompt) + more) for prompt, more in after.items()}
        return [lengths[prompt] for prompt, *_ in questions]

    def _tokens_of(self, part: str | dict[str, Any]) -> int:
        return len(self.tok_encode(part)) if isinstance(part, str) else part.get("max_gen_toks") or self.max_gen_toks

    def tok_decode(self, tokens: int | list[int], skip_special_tokens: bool = True) -> str:
        """Decode as a continuation. SentencePiece drops a text's leading space, which breaks Python's indents."""
        if isinstance(tokens, int):
            return super().tok_decode(tokens, skip_special_tokens)
        anchor = self.tokenizer.encode("a", add_special_tokens=False)
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return self.tokenizer.decode(anchor + tokens, **options).removeprefix(self.tokenizer.decode(anchor, **options))


class Continuation(NamedTuple):
    """The tokens that a model is given, and those that it should predict."""

    prompt: tuple[int, ...]
    text: tuple[int, ...]


@torch.no_grad()
def loss_of(model: PreTrainedModel, continuation: Continuation) -> float:
    """In nats a token. lm-eval's log-likelihood splits the text its own way, and on a GPU sums in 16 bits."""
    prompt, text = (torch.tensor([ids], device=model.device) for ids in continuation)
    if model.config.is_encoder_decoder:
        logits = model(input_ids=prompt, labels=text, use_cache=False).logits[0]
    else:
        logits = model(input_ids=torch.cat([prompt, text[:, :-1]], 1), use_cache=False).logits[0, -text.shape[1] :]
    return functional.cross_entropy(logits.float(), text[0]).item()
