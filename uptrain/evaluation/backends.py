"""lm-eval's back ends, set up to run no code from a checkpoint."""

import logging
from importlib.util import find_spec

import torch
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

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


def require_vllm(processes: int) -> None:
    if not find_spec("vllm"):
        raise UserError("--backend vllm needs vLLM: `pip install 'lm-eval[vllm]'`.")
    if processes > 1:
        raise UserError("vLLM starts its own processes. With --backend vllm, use plain `uptrain eval`.")


def vllm_backend(checkpoint: Checkpoint, dtype: torch.dtype, context: int) -> LM:
    from lm_eval.models.vllm_causallms import VLLM

    name = str(dtype).removeprefix("torch.")
    return VLLM(str(checkpoint.location.folder), dtype=name, max_model_len=context, trust_remote_code=False)
