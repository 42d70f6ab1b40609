"""What answers a question: lm-eval's back ends, set up to run no code from a checkpoint, or one forward pass."""

import logging
from importlib.util import find_spec
from typing import NamedTuple

import torch
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from torch.nn import functional
from transformers import PreTrainedModel

from uptrain.checkpoint.reader import Checkpoint
from uptrain.errors import UserError

# Advice on lm-eval's own command line, which users of ours can't act on, and truncations, which the results count.
_IRRELEVANT = ("`pretrained` model kwarg", "already-initialized model", "Custom kwargs can be passed", "runcat")
for _name in ("lm_eval.api.task", "lm_eval.models.huggingface"):
    logging.getLogger(_name).addFilter(lambda record: not any(text in record.getMessage() for text in _IRRELEVANT))


class Harness(HFLM):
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


def require_vllm(processes: int) -> None:
    if not find_spec("vllm"):
        raise UserError("--backend vllm needs vLLM: `pip install 'lm-eval[vllm]'`.")
    if processes > 1:
        raise UserError("vLLM starts its own processes. With --backend vllm, use plain `uptrain eval`.")


def vllm_backend(checkpoint: Checkpoint, dtype: torch.dtype, context: int) -> LM:
    from lm_eval.models.vllm_causallms import VLLM

    name = str(dtype).removeprefix("torch.")
    return VLLM(str(checkpoint.location.folder), dtype=name, max_model_len=context, trust_remote_code=False)
