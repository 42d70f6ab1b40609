"""Answer questions through vLLM, by way of lm-eval's back end for it."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from lm_eval.api.instance import Instance

from uptrain.errors import UserError, one_line
from uptrain.evaluation.backends import Arguments
from uptrain.evaluation.writing import Prompt, Written
from uptrain.settings import EvalSettings

# vLLM's own share leaves too little for the logits of whole prompts, which it doesn't plan for, and for this process.
_MEMORY_SHARE = 0.8
# vLLM batches by tokens itself, and returns only when all is done. This many is what an interruption can lose.
_QUESTIONS_AT_ONCE = 2048


def require_vllm(processes: int) -> None:
    if not find_spec("vllm"):
        raise UserError("--backend vllm needs vLLM, which needs Python 3.14: `pip install 'lm-eval[vllm]'`.")
    if processes > 1:
        raise UserError("vLLM starts its own processes. With --backend vllm, use plain `uptrain eval`.")


def engine_arguments(
    settings: EvalSettings, dtype: torch.dtype, context: int, gpus: int, fp8: bool = False
) -> dict[str, Any]:
    usual: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "gpu_memory_utilization": _MEMORY_SHARE,
        "max_num_seqs": settings.batch_size,
        "seed": settings.seed,
    }
    if not torch.cuda.is_available():  # Its CPU kernel for RoPE misreads a latent's queries, without a word.
        usual["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    fixed = {"max_model_len": context, "tensor_parallel_size": gpus, "trust_remote_code": False}
    return usual | settings.vllm_args | fixed | {"kv_cache_dtype": "fp8_e4m3" if fp8 else "auto"}


class VllmEngine:
    def __init__(self, folder: str, arguments: dict[str, Any]) -> None:
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout holds results alone.
        from lm_eval.models.vllm_causallms import VLLM

        try:
            self._harness = VLLM(folder, **arguments)
        except Exception as error:  # It has no class of its own for a refused argument, or for too little memory.
            raise UserError(
                f"vLLM could not start: {one_line(error)} Its log has the cause. If that is memory, raise "
                "--gpus-per-model, or set max_model_len or gpu_memory_utilization in --vllm-args."
            ) from None

    def answers(self, kind: str, questions: list[Arguments]) -> Iterator[tuple[int, Any]]:
        """Each with its question's number."""
        for start in range(0, len(questions), _QUESTIONS_AT_ONCE):
            part = questions[start : start + _QUESTIONS_AT_ONCE]
            if kind == "write":
                yield from enumerate(self._written([Prompt(*each) for each in part]), start)
            else:
                yield from enumerate(getattr(self._harness, kind)([Instance(kind, {}, q, 0) for q in part]), start)

    def _written(self, prompts: list[Prompt]) -> list[Written]:
        """vLLM finds the starts that prompts share by itself."""
        from vllm import SamplingParams, TokensPrompt  # type: ignore[import-not-found, unused-ignore]

        requests = self._harness.model.generate(
            [TokensPrompt(prompt_token_ids=prompt.ids) for prompt in prompts],
            [SamplingParams(temperature=0, max_tokens=prompt.answer_tokens, detokenize=False) for prompt in prompts],
        )
        answers = [(list(each.outputs[0].token_ids), each.outputs[0].finish_reason == "stop") for each in requests]
        return [Written(ids[:-1] if stopped else ids, stopped) for ids, stopped in answers]

    def close(self) -> None:
        """Its processes hold the GPUs' memory, which the next model needs."""
        self._harness.model.llm_engine.engine_core.shutdown()
