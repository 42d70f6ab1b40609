"""Run converted models in vLLM and in transformers, into vllm.json. Fails if they disagree.

It needs vLLM beside uptrain and pytest, and runs from the repository's root with that on PYTHONPATH.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from measuring import record
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.conversions import shaped
from uptrain.checkpoint.servers import refusal
from uptrain.convert.fit.effort import PLANS, Plan
from uptrain.errors import one_line

DTYPES = ("float32", "bfloat16", "float16")
# The prompts cross blocks of the cache, and the shortest outgrows the window while it decodes.
CONTEXT, WINDOW, PROMPT_LENGTHS, NEW_TOKENS = 256, 16, (5, 40, 150), 24
LIKELIEST = 20  # The most log-probabilities that vLLM gives by default.
LARGEST_GAP_IN_FLOAT32 = 1e-3
# In 16 bits the limit is this many times transformers' own gap in that type.
ROUNDING_ALLOWANCE = 3


@dataclass(frozen=True)
class Case:
    family: str
    """Of tests/tiny.py."""
    convert: dict[str, Any]
    source: dict[str, Any] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ("float32",)
    refused: str = ""
    """It is made for transformers alone. uptrain must say so, and vLLM must fail to load it with these words."""


POOLED, FITTED, WIDENED = {"groups": 2}, {"groups": 2, "method": "fit"}, {"groups": 2, "widen": 2, "method": "fit"}
LATENT = {"latent": 512, "rope_dim": 64, "method": "fit"}
WINDOWED = {"window": WINDOW, "method": "fit"}
FOR_A_LATENT = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
LLAMA3 = {"rope_parameters": tiny.SCALED_ROPE["llama3"] | {"rope_theta": 1e4}}
YARN = {"rope_parameters": tiny.SCALED_ROPE["yarn"] | {"rope_theta": 1e4, "factor": CONTEXT / 32}}
CASES = {
    "llama-pooled": Case("llama", POOLED),
    "llama-fitted": Case("llama", FITTED, dtypes=DTYPES),
    "llama-widened": Case("llama", WIDENED, dtypes=DTYPES),
    "llama-llama3-rope-widened": Case("llama", WIDENED, LLAMA3),
    "llama-latent": Case("llama", LATENT, FOR_A_LATENT | {"tie_word_embeddings": True}, DTYPES),
    "llama-llama3-rope-latent": Case("llama", LATENT, FOR_A_LATENT | LLAMA3),
    "latent-with-scaled-rope": Case("llama", LATENT, FOR_A_LATENT | LLAMA3, refused="NoneType"),
    "qwen2-latent": Case("qwen2", LATENT, FOR_A_LATENT),
    "llama-windowed": Case("llama", WINDOWED, {"tie_word_embeddings": True}),
    "llama-windowed-widened": Case("llama", WINDOWED | WIDENED, dtypes=DTYPES),
    "llama-llama3-rope-windowed": Case("llama", WINDOWED, LLAMA3),
    "qwen2-yarn-windowed-widened": Case("qwen2", WINDOWED | WIDENED, YARN),
    "granite-windowed-fitted": Case("granite", WINDOWED | FITTED),
    "mistral-widened": Case("mistral", WIDENED),
    "qwen2-widened": Case("qwen2", WIDENED),
    "granite-widened": Case("granite", WIDENED),
    "gpt_neox-as-phi-widened": Case("gpt_neox", WIDENED),
    "gpt_neox-as-nemotron-widened": Case("gpt_neox-sequential", WIDENED),
    "gptj-as-phi-fitted": Case("gptj", FITTED),
    "gemma-widened": Case("gemma", WIDENED, {"head_dim": 32}),
    "olmo-widened": Case("olmo", WIDENED),
    "qwen2_moe-widened": Case("qwen2_moe", WIDENED, {"moe_intermediate_size": 32}),
    "phi3-fitted": Case("phi3", FITTED, {"original_max_position_embeddings": CONTEXT}),
    "stablelm-fitted": Case("stablelm", FITTED),
    "cohere-fitted": Case("cohere", FITTED, {"attention_bias": False}),
    "cohere-widened": Case("cohere", WIDENED, {"attention_bias": False}, refused="neox"),
    "olmo2-fitted": Case("olmo2", FITTED),
    "qwen3-fitted": Case("qwen3", FITTED, {"head_dim": 32}),
}
SHAPE = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": CONTEXT}


def made(case: Case, folder: Path) -> Path:
    model = tiny.model(case.family, **SHAPE | case.source)
    for weight in model.parameters():
        if weight.dim() > 1:  # At these widths, each query would otherwise attend to one token.
            weight.data *= (tiny.HEADS * tiny.HEAD_DIM / model.config.hidden_size) ** 0.5
    source = tiny.save(model.bfloat16(), folder / "source")
    text = tiny.write_jsonl(folder / "text.jsonl", [{"text": text} for text in tiny.sentences(600)])
    options = case.convert | ({"calibration": text} if case.convert.get("method") == "fit" else {})
    converted = shaped(source, folder / "converted", server="transformers" if case.refused else "vllm", **options)
    assert bool(refusal("vllm", tiny.config_of(converted))) == bool(case.refused)
    return converted


def in_vllm(model: str, dtype: str, prompts: list[list[int]]) -> list[list[dict[int, float]]]:
    """For each prompt and greedy step, the log-probabilities of the likeliest tokens, the chosen one's first."""
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": CONTEXT, "max_num_seqs": len(prompts), "max_num_batched_tokens": CONTEXT}
    memory = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.1}
    # Its CPU kernel for RoPE misreads a latent's queries. It is off by default, but enforce_eager switches it on.
    has_latent = hasattr(AutoConfig.from_pretrained(model), "kv_lora_rank")
    kernels = {"custom_ops": ["all", "-rotary_embedding"]} if has_latent else {}
    engine = LLM(model, dtype=dtype, enforce_eager=True, compilation_config=kernels, **sizes, **memory)
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=LIKELIEST, detokenize=False)
    answers = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return [
        [
            {chosen: step[chosen].logprob} | {token: each.logprob for token, each in step.items()}
            for chosen, step in zip(answer.outputs[0].token_ids, answer.outputs[0].logprobs, strict=True)
        ]
        for answer in answers
    ]


@torch.no_grad()
def in_transformers(model: str, dtype: str, texts: list[list[int]]) -> torch.Tensor:
    """The log-probabilities at each of the new tokens, with no cache."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")
    logits = [loaded(torch.tensor([text[:-1]]), use_cache=False).logits[0, -NEW_TOKENS:] for text in texts]
    return torch.cat(logits).float().log_softmax(-1)


def compared(model: str, dtype: str) -> dict[str, Any]:
    """transformers in float32 reads what vLLM wrote. A gap is the RMS difference in log-probability, in nats."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [tokenizer(" ".join(tiny.sentences(30, seed=n))).input_ids[:n] for n in PROMPT_LENGTHS]
    # vLLM keeps global state, so each engine has a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        answers = process.submit(in_vllm, model, dtype, prompts).result()
    texts = [prompt + [next(iter(step)) for step in answer] for prompt, answer in zip(prompts, answers, strict=True)]
    steps = [step for answer in answers for step in answer]
    tokens = torch.tensor([list(step)[:LIKELIEST] for step in steps])
    wanted = in_transformers(model, "float32", texts)

    def gap(found: torch.Tensor) -> float:
        return float(f"{(found - wanted.gather(1, tokens)).square().mean().sqrt():.2g}")

    same = (wanted.argmax(-1) == tokens[:, 0]).sum().item()
    figures = {"tokens": len(steps), "same_greedy_tokens": same}
    figures["gap"] = gap(torch.tensor([list(step.values())[:LIKELIEST] for step in steps]))
    if dtype == "float32":
        return figures | {"agrees": same == len(steps) and figures["gap"] < LARGEST_GAP_IN_FLOAT32}
    own = gap(in_transformers(model, dtype, texts).gather(1, tokens))
    return figures | {"transformers_own_gap": own, "agrees": figures["gap"] < ROUNDING_ALLOWANCE * own}


def outcome(model: str, dtype: str, refused: str = "") -> dict[str, Any]:
    try:
        figures = compared(model, dtype)
    except Exception as error:
        return {
            "error": f"{type(error).__name__}: {one_line(error)}",
            "agrees": bool(refused) and refused in str(error),
        }
    return figures | {"agrees": figures["agrees"] and not refused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE|LABEL=MODEL", help=f"By default, all of {', '.join(CASES)}.")
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", WANDB_MODE="disabled")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker"])
    PLANS["default"] = Plan(window=64, held_out=1, calibration=24, steps=2)
    failed = []
    for name in parser.parse_args().names or CASES:
        label, _, model = name.partition("=")
        with tempfile.TemporaryDirectory() as folder:
            if model:
                outcomes = {dtype: outcome(model, dtype) for dtype in DTYPES}
            else:
                case = CASES[name]
                model = str(made(case, Path(folder)))
                outcomes = {dtype: outcome(model, dtype, case.refused) for dtype in case.dtypes}
        record("vllm", label, outcomes | {"vllm": version("vllm")})
        failed += [f"{label} in {dtype}" for dtype, figures in outcomes.items() if not figures["agrees"]]
    sys.exit(f"vLLM disagrees on {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
