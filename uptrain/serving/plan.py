"""`uptrain plan`: what each shape of cache saves and costs, from the config alone."""

from dataclasses import replace

from pydantic import BaseModel

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.roofline import Serving
from uptrain.checkpoint.servers import WINDOWED_TYPE
from uptrain.checkpoint.sizing import Size, training_flops
from uptrain.runtime.folders import read_json_object
from uptrain.runtime.tables import text_table
from uptrain.settings import PlanSettings
from uptrain.settings.gpus import CARDS, TRAINING_MFU, USABLE_MEMORY, tensor_parallel_sizes
from uptrain.settings.numbers import bytes_in_words, count_in_words
from uptrain.settings.training import LONGEST_DEFAULT_SEQUENCE, STEPS_PER_LONG_STEP
from uptrain.targets import TARGETS

_USUAL_CONTEXT = 8192
_PAPERS_SHARE = 0.05
_USUAL_PRETRAINING = 2 * 10**12


class Cache(BaseModel):
    bytes_per_token: int
    bytes: int
    """For the whole batch at the whole context."""
    requests: int
    """How many of that context fit beside the weights."""
    decode_tokens_per_second: float
    """The roofline bound for the batch, whether or not it fits."""


class Budget(BaseModel):
    tokens: int
    gpu_hours: float


class Option(BaseModel):
    options: str = ""
    """What to give `convert`. Empty for the source."""
    groups: int
    """KV heads. Under a latent, every head has keys and values of its own."""
    parameters: int
    bits16: Cache
    fp8: Cache
    tensor_parallel_sizes: list[int]
    training_bytes: int
    budgets: list[Budget]
    """5% of pre-training, then --tokens if it was given. None for the source, which needs no training."""


class Plan(BaseModel):
    format_version: int = 1
    model: str
    kv_bytes_per_token: int
    """The source's, at 16 bits, while every layer's window still has room."""
    context: int
    batch: int
    gpu: str
    gpus: int
    notes: list[str]
    options: list[Option]
    """The source, then its grouped shapes."""
    latents: list[Option] = []
    windows: list[Option] = []

    def __str__(self) -> str:
        source, *converted = everything = [*self.options, *self.latents, *self.windows]
        serving = [
            [
                option.options or "now",
                f"{option.bits16.bytes_per_token:,}",
                " / ".join(bytes_in_words(cache.bytes) for cache in (option.bits16, option.fp8)),
                " / ".join(f"{cache.requests:,}" for cache in (option.bits16, option.fp8)),
                " / ".join(f"{cache.decode_tokens_per_second:,.0f}" for cache in (option.bits16, option.fp8)),
                ", ".join(map(str, option.tensor_parallel_sizes)),
            ]
            for option in everything
        ]
        header = ["Shape", "KV bytes/token", "KV cache", "Requests that fit", "Most tokens/s", "Tensor parallel"]
        sections = [
            f"{self.model}: about {count_in_words(source.parameters)} parameters.\n"
            f"Serving {self.batch:,} requests of {self.context:,} tokens on {self.gpus} x {self.gpu}. "
            "Pairs are a 16-bit / an FP8 cache.",
            text_table(header, serving),
        ]
        if converted:
            budgets = [f"GPU-hours for {count_in_words(budget.tokens)} tokens" for budget in converted[0].budgets]
            training = [
                [each.options, bytes_in_words(each.training_bytes), *(f"{b.gpu_hours:,.1f}" for b in each.budgets)]
                for each in converted
            ]
            sections.append(text_table(["Shape", "Training memory", *budgets], training))
        return "\n\n".join([*sections, "\n".join(self.notes)])


def plan(settings: PlanSettings) -> Plan:
    raw = read_json_object(locate(settings.model).folder / "config.json")
    size = Size.of(raw)
    stated = {"memory_gb": settings.gpu_memory, "gb_per_second": settings.gpu_bandwidth}
    card = replace(CARDS[settings.gpu], **{key: value for key, value in stated.items() if value})  # type: ignore[arg-type]
    card_name = "GPU" if any(stated.values()) else settings.gpu
    context = settings.context or min(size.context or _USUAL_CONTEXT, _USUAL_CONTEXT)
    serving = Serving.of(size, card, context, settings.gpus)
    pretraining = settings.pretrain_tokens or _USUAL_PRETRAINING
    budgets = [round(_PAPERS_SHARE * pretraining), *filter(None, [settings.tokens])]
    is_convertible = size.windows and not size.latent and raw.get("model_type") != WINDOWED_TYPE
    targets = [target for kind in TARGETS for target in kind.usual(raw, context)] if is_convertible else []
    shapes = {"": size} | {str(target): target.resized(size) for target in targets}
    options = {
        name: Option(
            options=name,
            groups=shape.kv_heads,
            parameters=shape.parameters,
            bits16=_cache(shape, 2, settings.batch, serving),
            fp8=_cache(shape, 1, settings.batch, serving),
            tensor_parallel_sizes=tensor_parallel_sizes(shape.heads, shape.kv_heads),
            training_bytes=_training_bytes(size, shape),
            budgets=[
                Budget(tokens=tokens, gpu_hours=card.training_hours(tokens * _training_flops(size, shape, settings)))
                for tokens in budgets
                if name
            ],
        )
        for name, shape in shapes.items()
    }
    latents = [options.pop(name) for name, shape in shapes.items() if name and shape.latent]
    windows = [
        options.pop(name) for name, shape in shapes.items() if not shape.latent and shape.windows != size.windows
    ]
    notes = [f"Weights are 16-bit, and {USABLE_MEMORY:.0%} of the memory is used. Tokens/s is a roofline bound."]
    if targets:
        notes.append(
            f"Training is distillation at {TRAINING_MFU:.0%} MFU. Its memory is over all GPUs, before activations. "
            f"The first budget is 5% of {count_in_words(pretraining)} pre-training tokens"
            f"{'' if settings.pretrain_tokens else ', an assumption that --pretrain-tokens replaces'}."
        )
    if latents:
        notes.append(
            "A latent loses far less than grouped heads of its size, but is copied to each GPU that serves it."
        )
    if windows:
        notes.append("A window saves the more, the longer the text. KV bytes/token is for a text within the window.")
    if size.latent:
        notes.append("This model caches one latent for all its heads (MLA), so it has no heads to merge.")
    if windowed := [window for window in size.windows if window and window < context]:
        notes.append(f"{len(windowed)} of {len(size.windows)} attention layers keep only {max(windowed):,} tokens.")
    if size.context and context > size.context:
        notes.append(f"The model's own context is only {size.context:,} tokens.")
    return Plan(
        model=settings.model,
        kv_bytes_per_token=options[""].bits16.bytes_per_token,
        context=context,
        batch=settings.batch,
        gpu=f"{card_name} ({card.memory_gb:g} GB, {card.gb_per_second:,g} GB/s)",
        gpus=serving.gpus,
        notes=notes,
        options=list(options.values()),
        latents=latents,
        windows=windows,
    )


def _cache(size: Size, width: int, batch: int, serving: Serving) -> Cache:
    return Cache(
        bytes_per_token=width * size.cached_values(1),
        bytes=batch * width * size.cached_values(serving.context),
        requests=serving.requests(size, 8 * width),
        decode_tokens_per_second=serving.tokens_per_second(size, batch, 8 * width),
    )


def _training_bytes(size: Size, converted: Size) -> int:
    """The blocks' weights, gradients and moments in float32; the teacher's in 16 bits; the embeddings, shared."""
    embeddings = size.embedding_parameters
    return 16 * (converted.parameters - embeddings) + 2 * (size.parameters - embeddings) + 4 * embeddings


def _training_flops(size: Size, converted: Size, settings: PlanSettings) -> float:
    """For each token. `train --context` makes a few steps that long."""
    usual = settings.seq_len or min(LONGEST_DEFAULT_SEQUENCE, size.context or LONGEST_DEFAULT_SEQUENCE)
    short, long = (training_flops(converted, size, length) for length in (usual, max(usual, settings.context or 0)))
    return short + (long - short) / STEPS_PER_LONG_STEP
