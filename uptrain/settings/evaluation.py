"""The settings of `eval`."""

import re
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from uptrain.settings.fields import (
    Count,
    Folder,
    Items,
    Length,
    Lengths,
    Name,
    Seed,
    SequenceTokens,
    Share,
    Tracked,
    as_list,
)
from uptrain.settings.numbers import parse_length
from uptrain.settings.rounding import Roundings
from uptrain.settings.yaml_files import find_yaml, read_yaml, shipped, without_blanks

LONG_PERPLEXITY, CHAT = "long_perplexity", "chat"
DEFAULT_TASKS = ("perplexity", "kl", LONG_PERPLEXITY, "recall", CHAT, "mmlu", "gsm8k", "humaneval")
SOLUTIONS, SOLUTION_TASKS = "solutions", ("gsm8k_loss", "humaneval_loss")
OWN_TASKS = (*DEFAULT_TASKS, SOLUTIONS, *SOLUTION_TASKS)
SUITE_KEYS = (
    *("tasks", "limit", "answer_tokens", "text", "windows", "context", "recall_lengths"),
    *("prompts", "chat_template", "round_first", "round_others", "min_retention"),
)
_NOT_FOR_VLLM = {
    "trust_remote_code": "uptrain never runs a checkpoint's own code",
    "tensor_parallel_size": "give --gpus-per-model",
    "kv_cache_dtype": "give --round-first or --round-others",
    "max_length": "its name there is max_model_len",
    **dict.fromkeys(("model", "pretrained", "tokenizer", "hf_token"), "vLLM is given each model's local folder"),
    "data_parallel_size": "eval runs one engine",
}


def _as_vllm_arguments(value: object) -> dict[str, Any]:
    """From a mapping, or from `name=value,name=value` as lm-eval takes them."""
    try:
        given = yaml.safe_load("{" + re.sub(r"(?<=\w)=", ": ", value) + "}") if isinstance(value, str) else value
    except yaml.YAMLError:
        given = None
    if not isinstance(given, dict) or None in given.values():
        raise ValueError("expected name=value, with commas between them")
    arguments = {str(name).replace("-", "_"): each for name, each in given.items()}
    if refused := sorted(arguments.keys() & _NOT_FOR_VLLM):
        raise ValueError(f"leave out {refused[0]}: {_NOT_FOR_VLLM[refused[0]]}")
    if "max_model_len" in arguments:
        context = arguments["max_model_len"] = parse_length(arguments["max_model_len"])
        if not isinstance(context, int) or context < 16:
            raise ValueError("max_model_len must be a number of tokens, at least 16")
    return arguments


class EvalSettings(Tracked):
    models: Annotated[list[Name], Field(min_length=1)]
    """Hub names or folders. Each is compared with the first."""
    out: Folder
    """Folder for results.json and report.html."""
    suite: Name | None = None
    """Start from a named set of these options: quick, release, commonsense, or a YAML file."""
    tasks: Annotated[list[Name], BeforeValidator(as_list), Field(min_length=1)] = list(DEFAULT_TASKS)
    """With commas: perplexity, kl, long_perplexity, recall, chat, mmlu, gsm8k, humaneval (these by default),
    solutions or any lm-eval task."""
    data_dir: Folder | None = None
    """Read the sets from this folder, in their original formats, instead of the hub."""
    limit: Count | None = None
    """Score a seeded sample of this many questions from each benchmark (default: all, but 64 in solutions)."""
    answer_tokens: SequenceTokens | None = None
    """Cut written answers off here, since a damaged model rambles (default: the task's own; 512 in chat)."""
    text: Name | None = None
    """Text for the perplexities and kl: local files, a hub dataset, or self (default: the WikiText-2 test set)."""
    windows: Items = 40
    """How many windows of 512 tokens perplexity and kl are measured on. long_perplexity reads as many tokens."""
    context: Length | None = None
    """The length to judge at, such as 32k (default: what the conversion was made for, as far as time allows)."""
    recall_lengths: Lengths = [256, 1024, 4096]
    """The prompts' lengths in tokens, each cut to the models' context (default: 256,1k,4k and so on, to --context)."""
    prompts: Folder | None = None
    """Your own prompts for chat, which this adds to the tasks: a .txt file with one on each line, or a .jsonl file."""
    chat_template: bool = False
    """Put the benchmarks' questions through each model's chat template, except in humaneval and solutions."""
    round_first: Roundings = []
    """Also score the first model with its cache rounded as servers do it: fp8, q8_0 or q4_0, with commas."""
    round_others: Roundings = []
    """The same for each other model, which shows how a smaller cache stacks with a rounded one."""
    backend: Literal["transformers", "vllm"] = "transformers"
    """What answers the questions. The perplexities, kl and solutions always use transformers."""
    vllm_args: Annotated[dict[str, Any], BeforeValidator(_as_vllm_arguments)] = {}
    """Arguments for vLLM's engine, such as max_model_len=16k,gpu_memory_utilization=0.7,enforce_eager=true."""
    gpus_per_model: Items | None = None
    """How many GPUs share each model, in either back end (default: the fewest that hold it)."""
    batch_size: Items | None = None
    """Questions per batch (default: by their length, so that a batch has up to 16k tokens)."""
    min_retention: Share | None = None
    """Exit with status 3 unless each model keeps this share of each of the first one's scores, such as 0.98."""
    cache_dir: Folder | None = None
    """Where answers are kept between runs (default: uptrain/ in $XDG_CACHE_HOME or ~/.cache)."""
    unsafe_no_sandbox: bool = False
    """Run generated code with no sandbox. It can then read and change your files."""
    seed: Seed = 0
    """Seed for everything random."""

    def recall_lengths_up_to(self, longest: int) -> list[int]:
        """Lengths that the user named stand, even beyond it."""
        if "recall_lengths" in self.model_fields_set:
            return self.recall_lengths
        lengths = [*self.recall_lengths]
        while lengths[-1] < longest:
            lengths.append(4 * lengths[-1])
        return [*(length for length in lengths if length < longest), longest]

    @model_validator(mode="before")
    @classmethod
    def _start_from_the_suite(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not values.get("suite"):
            return values
        suite = read_yaml(find_yaml(str(values["suite"]), "suite", shipped("eval/suites")))
        if not isinstance(suite, dict) or suite.keys() - SUITE_KEYS:
            raise ValueError(f"a suite has lines of `key: value`, with keys from {', '.join(SUITE_KEYS)}")
        return without_blanks(suite) | values

    @field_validator("tasks")
    @classmethod
    def _solutions_is_two_tasks(cls, names: list[str]) -> list[str]:
        return [task for name in names for task in (SOLUTION_TASKS if name == SOLUTIONS else [name])]

    @model_validator(mode="after")
    def _has_models_to_compare(self) -> Self:
        if self.min_retention and len(self.models) < 2:
            raise ValueError("--min-retention needs at least two models")
        if self.round_others and len(self.models) < 2:
            raise ValueError("--round-others needs at least two models. For one, give --round-first")
        return self

    @model_validator(mode="after")
    def _suits_the_backend(self) -> Self:
        if self.vllm_args and self.backend != "vllm":
            raise ValueError("--vllm-args needs --backend vllm")
        if self.backend == "vllm" and {*self.round_first, *self.round_others} - {"fp8"}:
            raise ValueError("vLLM rounds a cache only to fp8, so leave out llama.cpp's kinds or --backend vllm")
        return self
