"""Each stage's settings: one schema for flags, recipes and the Python API."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from uptrain.settings.gpus import CARDS
from uptrain.settings.numbers import LARGEST_COUNT, parse_count, parse_length, parse_share
from uptrain.settings.yaml_files import find_yaml, read_yaml, shipped, without_blanks

SELF = "self"
DEFAULT_TASKS = ("perplexity", "kl", "recall", "mmlu", "gsm8k", "humaneval")
SOLUTIONS, SOLUTION_TASKS = "solutions", ("gsm8k_loss", "humaneval_loss")
OWN_TASKS = (*DEFAULT_TASKS, SOLUTIONS, *SOLUTION_TASKS)
SHAPE_OPTIONS = ("cache", "latent", "groups")
SUITE_KEYS = ("tasks", "limit", "answer_tokens", "text", "windows", "recall_lengths", "chat_template", "min_retention")


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _as_mixture(value: object) -> object:
    return ",".join(f"{data}={weight}" for data, weight in value.items()) if isinstance(value, dict) else value


def _as_list(value: object) -> object:
    return [part.strip() for part in str(value).split(",") if part.strip()] if isinstance(value, str | int) else value


def _known_card(name: str) -> str:
    if name.lower() not in CARDS:
        raise ValueError(f"choose from {', '.join(CARDS)}, or give --gpu-memory and --gpu-bandwidth")
    return name.lower()


# The upper limits are far above real use. They turn a slip into a refusal, where it would fill the memory or never end.
Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=LARGEST_COUNT)]
Items = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=10**6)]
Width = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=2**16)]
BatchTokens = Annotated[int, BeforeValidator(parse_length), Field(gt=0, le=2**28)]
SequenceTokens = Annotated[int, BeforeValidator(parse_length), Field(gt=0, le=2**24)]
Share = Annotated[float, BeforeValidator(parse_share), Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Name = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
Effort = Literal["quick", "default", "thorough"]
Server = Literal["transformers", "vllm", "sglang", "llama.cpp"]
SERVERS: tuple[Server, ...] = get_args(Server)
Weights = Literal["all", "blocks", "attention", "lora"]
Length = Annotated[SequenceTokens, Field(ge=16)]
Lengths = Annotated[list[Length], BeforeValidator(_as_list), Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class Tracked(Settings):
    wandb_project: Name | None = None
    """Log to this W&B project, online. Without it the W&B run stays offline, in the output folder."""


class ConvertSettings(Tracked):
    model: Name
    """Hub name or folder of the source checkpoint."""
    cache: Share | None = None
    """Keep this share of the KV cache, such as 25%, in the best shape that fits and loads on --server."""
    server: Server = "transformers"
    """Refuse any shape that this server can't run."""
    groups: Width | None = None
    """Keep this many KV heads' worth of cache. 1 is multi-query attention."""
    latent: Width | None = None
    """Cache one latent of this rank for all heads, as a stock DeepseekV3."""
    rope_dim: Width | None = None
    """With --latent, how many rotating numbers are cached beside it (default: about an eighth of the rank)."""
    out: Folder | None = None
    """New folder for the result (default: NAME-gqaGROUPS or NAME-latentRANK in the current folder)."""
    method: Literal["mean", "first", "random", "fit"] = "mean"
    """How heads are merged. --cache, --latent and --calibration imply fit, which keeps far more quality."""
    calibration: Name | None = None
    """Text for fit: local files, a hub dataset, or self (the default) for text that the model writes."""
    widen: Width = 1
    """With fit, store GROUPS/WIDEN heads that are WIDEN times as wide: the same cache, a better fit."""
    context: Length | None = None
    """With fit, the longest distance that the result must handle, such as 32k (default: the model's context)."""
    effort: Effort = "default"
    """How many tokens and steps fit uses."""
    seed: Seed = 0
    """Seed for everything random."""

    @model_validator(mode="before")
    @classmethod
    def _calibration_and_fit_imply_each_other(cls, values: dict[str, Any]) -> dict[str, Any]:
        if any(values.get(option) is not None for option in ("calibration", "cache", "latent")):
            values = {"method": "fit", **values}
        return (
            values | {"calibration": SELF}
            if values.get("method") == "fit" and values.get("calibration") is None
            else values
        )

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        given = [f"--{option}" for option in SHAPE_OPTIONS if getattr(self, option)]
        if not given:
            raise ValueError("one of --cache, --latent and --groups is required")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the cache's shape, so give only one")
        if self.widen > 1 and not self.groups:
            raise ValueError("--widen needs --groups")
        if self.rope_dim and (self.rope_dim % 2 or not self.latent):
            raise ValueError("--rope-dim needs --latent, and must be even")
        return self

    @model_validator(mode="after")
    def _fit_options_need_fit(self) -> Self:
        used = {option: getattr(self, option) for option in ("calibration", "cache", "latent", "context")}
        for option, given in (used | {"widen": self.widen > 1, "effort": self.effort != "default"}).items():
            if given and self.method != "fit":
                raise ValueError(f"--{option} needs --method fit, not {self.method}")
        if self.groups and self.groups % self.widen:
            raise ValueError(f"--widen {self.widen} must divide --groups {self.groups}")
        return self


class TrainSettings(Tracked):
    model: Name
    """The converted checkpoint."""
    out: Folder
    """New folder for the result. Unfinished work is kept beside it, in OUT.partial."""
    data: Annotated[Name, BeforeValidator(_as_mixture)] = SELF
    """Local files, a hub dataset, self for text that the source model writes, or a mixture: web/=3,code/=1."""
    tokens: Count | None = None
    """The budget, such as 40k (40,000), 500M or 2e9."""
    pretrain_tokens: Count | None = None
    """How many tokens the model was pre-trained on. Without --tokens, the budget is --fraction of it."""
    fraction: Share = 0.05
    """The share of --pretrain-tokens to train on."""
    target_kl: Annotated[float, Field(gt=0)] | None = None
    """Stop early, once the held-out KL divergence from the source is this low, in nats a token."""
    loss: Literal["distill", "ce"] = "distill"
    """distill learns from the source model's logits; ce is the paper's continued pre-training."""
    weights: Weights | None = None
    """What trains: all, blocks (all but the embeddings), attention or lora (default: blocks, or all with ce)."""
    drills: Annotated[float, BeforeValidator(parse_share), Field(ge=0, le=0.9)] | None = None
    """With distill, the share of sequences that are drills for skills (default: half, and less past 4M tokens)."""
    context: Length | None = None
    """The longest distance that drills reach, by jumps in their positions (default: the conversion's context)."""
    lora_rank: Width = 64
    """With --weights lora, the adapters' rank. K and V train in full."""
    teacher: Name | None = None
    """The source model, if it is no longer where uptrain.json says."""
    seq_len: Annotated[SequenceTokens, Field(ge=2)] | None = None
    """Tokens per training sequence (default: from the budget, 256 to 2048)."""
    batch_tokens: BatchTokens | None = None
    """Tokens per optimiser step, over all processes (default: from the budget)."""
    micro_batch_tokens: BatchTokens = 4096
    """The most tokens that one process runs at once, in whole sequences. Lower it to save memory."""
    activation_checkpointing: Literal["auto", "always", "never"] = "auto"
    """Recompute each block in the backward pass to save memory. auto does so only if the activations won't fit."""
    compile: bool = False
    """Compile the blocks with torch.compile. That takes a minute or two, and speeds up long runs on GPUs."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate (default: from the size of the weights and of the batch)."""
    save_every: Count = 200
    """Steps between saves of the training state, from which the same command resumes."""
    seed: Seed = 0
    """Seed for everything random."""

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if self.tokens is None and self.pretrain_tokens is None:
            raise ValueError("set a budget: --tokens, or --pretrain-tokens to train on --fraction of them")
        return self

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.target_kl and self.loss != "distill":
            raise ValueError("--target-kl needs --loss distill, which measures the divergence")
        if self.drills and self.loss != "distill":
            raise ValueError("--drills needs --loss distill, in which the source gives the answers")
        if "lora_rank" in self.model_fields_set and self.weights != "lora":
            raise ValueError("--lora-rank needs --weights lora")
        return self

    @property
    def trained_weights(self) -> Weights:
        return self.weights or ("all" if self.loss == "ce" else "blocks")

    @property
    def budget(self) -> int:
        return self.tokens or max(1, round(self.fraction * (self.pretrain_tokens or 0)))


class EvalSettings(Tracked):
    models: Annotated[list[Name], Field(min_length=1)]
    """Hub names or folders. Each is compared with the first."""
    out: Folder
    """Folder for results.json and report.html."""
    suite: Name | None = None
    """Start from a named set of these options: quick, release, commonsense, or a YAML file."""
    tasks: Annotated[list[Name], BeforeValidator(_as_list), Field(min_length=1)] = list(DEFAULT_TASKS)
    """perplexity, kl, recall, mmlu, gsm8k, humaneval (these by default), solutions or any lm-eval task, with commas."""
    data_dir: Folder | None = None
    """Read the sets from this folder, in their original formats, instead of the hub."""
    limit: Count | None = None
    """Score a seeded sample of this many questions from each benchmark (default: all, but 64 in solutions)."""
    answer_tokens: SequenceTokens | None = None
    """Cut written answers off here, since a damaged model rambles (default: the task's limit; 1,024 in humaneval)."""
    text: Name | None = None
    """Text for perplexity and kl: local files, a hub dataset, or self (default: the WikiText-2 test set)."""
    windows: Items = 40
    """How many windows of 512 tokens perplexity and kl are measured on."""
    recall_lengths: Lengths = [256, 1024, 4096]
    """The prompts' lengths in tokens, each cut to the models' context (default: 256,1024,4096)."""
    chat_template: bool = False
    """Put questions through each model's chat template, except in recall, humaneval and solutions."""
    backend: Literal["transformers", "vllm"] = "transformers"
    """What answers the questions. perplexity, kl and solutions always use transformers."""
    batch_size: Items | None = None
    """Questions per batch (default: 8, or 1 for multiple choice on a CPU)."""
    min_retention: Share | None = None
    """Exit with status 3 unless each model keeps this share of each of the first one's scores, such as 0.98."""
    cache_dir: Folder | None = None
    """Where answers are kept between runs (default: uptrain/ in $XDG_CACHE_HOME or ~/.cache)."""
    unsafe_no_sandbox: bool = False
    """Run generated code with no sandbox. It can then read and change your files."""
    seed: Seed = 0
    """Seed for everything random."""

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
    def _a_gate_has_something_to_compare(self) -> Self:
        if self.min_retention and len(self.models) < 2:
            raise ValueError("--min-retention needs at least two models")
        return self


class PlanSettings(Settings):
    model: Name
    """Hub name or folder. Only its config.json is read."""
    context: Length | None = None
    """Tokens in each request, such as 32k (default: the model's context, up to 8k)."""
    batch: Items = 32
    """Requests served at once."""
    gpu: Annotated[str, AfterValidator(_known_card)] = "h100"
    """b200, h200, h100, h100-pcie, a100, a100-40, l40s, l4 or rtx4090."""
    gpu_memory: Annotated[float, Field(ge=0.1, le=10**6)] | None = None
    """Each GPU's memory in GB, for another card."""
    gpu_bandwidth: Annotated[float, Field(ge=0.1, le=10**6)] | None = None
    """Each GPU's memory bandwidth in GB/s, for another card."""
    gpus: Items | None = None
    """How many GPUs serve one copy of the model (default: the fewest that hold it)."""
    pretrain_tokens: Count | None = None
    """How many tokens the model was pre-trained on (default: 2T is assumed)."""
    tokens: Count | None = None
    """An uptraining budget to cost as well, such as 500M."""


class ExportSettings(Settings):
    model: Name
    """Hub name or folder of the checkpoint."""
    gguf: Folder
    """The new file."""


class BenchSettings(Settings):
    models: Annotated[list[Name], Field(min_length=1)]
    """Hub names or folders. Each is compared with the first."""
    batches: Annotated[list[Items], BeforeValidator(_as_list), Field(min_length=1)] = [1, 8, 32]
    """Batch sizes to decode at (default: 1,8,32)."""
    contexts: Lengths | None = None
    """Context lengths to decode at (default: 128,2k,8k, each cut to the models' context)."""
