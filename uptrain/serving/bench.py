"""`uptrain bench`: measured speed and cache memory, beside what the hardware allows."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from pydantic import BaseModel
from transformers import PreTrainedModel

from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.sizing import Size
from uptrain.checkpoint.writer import require_finite
from uptrain.errors import UserError
from uptrain.runtime.hardware import (
    best_device,
    device_name,
    fastest_float32,
    free_memory,
    peak_bandwidth,
    peak_flops,
    scoring_dtype,
)
from uptrain.runtime.progress import log, progress_bar
from uptrain.runtime.tables import text_table
from uptrain.serving.decoding import Decoder
from uptrain.serving.server_bench import ServerBench, bench_servers
from uptrain.settings import BenchSettings
from uptrain.settings.gpus import roofline_seconds
from uptrain.settings.numbers import bytes_in_words

_ROUNDS = {"cpu": 3, "cuda": 10}
# A CPU takes minutes over a long prompt, at nearly the same rate as over a short one.
_LONGEST_PROMPT_ON_CPU = 512
_SHARE_OF_FREE_MEMORY = 0.8


class Prefill(BaseModel):
    model: str
    tokens: int
    tokens_per_second: float
    roofline_tokens_per_second: float


class Decode(BaseModel):
    model: str
    batch: int
    context: int
    cache_bytes: int
    tokens_per_second: float
    roofline_tokens_per_second: float


class Bench(BaseModel):
    format_version: int = 1
    hardware: str
    prefill: list[Prefill]
    decode: list[Decode]
    skipped: list[tuple[int, int]]
    """The batches and contexts whose caches did not fit."""

    def __str__(self) -> str:
        prefill = [
            [row.model, f"{row.tokens:,}", f"{row.tokens_per_second:,.1f}", f"{row.roofline_tokens_per_second:,.1f}"]
            for row in self.prefill
        ]
        firsts = {(row.batch, row.context): row for row in reversed(self.decode)}
        decode = [
            [
                *(row.model, f"{row.batch:,}", f"{row.context:,}", bytes_in_words(row.cache_bytes)),
                *(f"{row.tokens_per_second:,.1f}", f"{row.roofline_tokens_per_second:,.1f}"),
                f"{row.tokens_per_second / first.tokens_per_second:.2f}x",
                f"{row.roofline_tokens_per_second / first.roofline_tokens_per_second:.2f}x",
            ]
            for row in self.decode
            for first in [firsts[row.batch, row.context]]
        ]
        header = ["Model", "Batch", "Context", "KV cache", "Decode tokens/s", "Roofline", "Speed-up", "Roofline"]
        notes = [f"On {self.hardware}.", "A smaller cache is faster only where the cache outweighs the weights."]
        notes += [f"Batch {batch:,} at context {context:,} does not fit in memory." for batch, context in self.skipped]
        tables = [text_table(["Model", "Prompt", "Prefill tokens/s", "Roofline"], prefill), text_table(header, decode)]
        return "\n\n".join([*tables, "\n".join(notes)])


def bench(settings: BenchSettings) -> Bench | ServerBench:
    return bench_servers(settings) if settings.servers else _bench_checkpoints(settings)


@fastest_float32()
def _bench_checkpoints(settings: BenchSettings) -> Bench:
    device = best_device()
    checkpoints = [open_checkpoint(locate(name)) for name in settings.models]
    sizes = [Size.of(checkpoint.raw_config) for checkpoint in checkpoints]
    contexts = settings.contexts_within([size.context for size in sizes])
    if contexts[-1] > (longest := min(size.context or contexts[-1] for size in sizes)):
        raise UserError(f"--contexts {contexts[-1]} is more than the models' context of {longest} tokens.")
    dtype = scoring_dtype(checkpoints[0].dtype, device)
    if dtype.itemsize * sum(checkpoint.parameters for checkpoint in checkpoints) > free_memory(device):
        raise UserError("The models take turns, so they must fit in memory together. Give fewer at a time.")
    flops, bandwidth = peak_flops(device, dtype), peak_bandwidth(device)
    models = [load_model(checkpoint, dtype, device) for checkpoint in checkpoints]
    for name, model in zip(settings.models, models, strict=True):
        for part, weight in model.named_parameters():
            require_finite(f"{part} in {name}", weight.detach())
        if model.config.is_encoder_decoder or not model.is_backend_compatible():
            raise UserError(f"{name} has its own attention code in transformers, which bench can't time fairly.")

    def bound(model: PreTrainedModel, tokens: int, outputs: int, cache_bytes: int = 0, attention: int = 0) -> float:
        """Tokens a second. The input embeddings are only looked up, and the head runs only for the outputs."""
        head = model.get_output_embeddings().weight.numel()
        blocks = model.base_model.num_parameters(exclude_embeddings=True)
        work = 2 * (blocks * tokens + head * outputs) + attention
        return tokens / roofline_seconds(dtype.itemsize * (blocks + head) + cache_bytes, work, bandwidth, flops)

    hardware = f"{device_name(device)} in {str(dtype).removeprefix('torch.')}"
    hardware += f", at {bandwidth / 1e9:,.0f} GB/s and {flops / 1e12:,.2f} TFLOP/s"
    result = Bench(hardware=hardware, prefill=[], decode=[], skipped=[])
    rounds, on_cpu = _ROUNDS[device.type], device.type == "cpu"
    log.info("Timing prefill.")
    for tokens in sorted({min(context, _LONGEST_PROMPT_ON_CPU) if on_cpu else context for context in contexts}):
        calls = [partial(_prefill, model, tokens) for model in models]
        warm_ups = [partial(_prefill, model, 8) for model in models] if on_cpu else calls
        for name, model, seconds in zip(
            settings.models, models, _in_turns(warm_ups, calls, 1 if on_cpu else rounds), strict=True
        ):
            speeds = {"tokens_per_second": tokens / seconds, "roofline_tokens_per_second": bound(model, tokens, 1)}
            result.prefill.append(Prefill(model=name, tokens=tokens, **speeds))

    grid = [(batch, context) for batch in sorted(set(settings.batches)) for context in contexts]
    with progress_bar("Timing decoding", len(grid), "cases") as bar:
        for batch, context in grid:
            needed = dtype.itemsize * batch * sum(size.cached_values(context) for size in sizes)
            if needed > _SHARE_OF_FREE_MEMORY * free_memory(device):
                result.skipped.append((batch, context))
            else:
                timed = _decoding(models, batch, context, rounds)
                for name, model, size, (seconds, cache_bytes) in zip(
                    settings.models, models, sizes, timed, strict=True
                ):
                    roofline = bound(model, batch, batch, cache_bytes, batch * size.attention_flops(context))
                    speeds = {"tokens_per_second": batch / seconds, "roofline_tokens_per_second": roofline}
                    result.decode.append(
                        Decode(model=name, batch=batch, context=context, cache_bytes=cache_bytes, **speeds)
                    )
            bar.update()
    return result


@torch.no_grad()
def _prefill(model: PreTrainedModel, tokens: int) -> None:
    model(torch.arange(tokens, device=model.device)[None] % model.config.vocab_size, use_cache=True, logits_to_keep=1)


def _decoding(models: list[PreTrainedModel], batch: int, context: int, rounds: int) -> list[tuple[float, int]]:
    """Each model's seconds for a step, and the bytes in its cache."""
    ids = torch.zeros(batch, 1, dtype=torch.long, device=models[0].device)
    decoders = [Decoder(model, ids, context, steps=rounds + 1) for model in models]
    steps = [partial(decoder.step, ids) for decoder in decoders]
    return list(zip(_in_turns(steps, steps, rounds), (decoder.cache_bytes for decoder in decoders), strict=True))


def _in_turns(
    warm_ups: Sequence[Callable[[], object]], calls: Sequence[Callable[[], object]], rounds: int
) -> list[float]:
    """Each call's median seconds. They take turns, so that a change in the machine's load affects all alike."""

    def seconds(call: Callable[[], object]) -> float:
        began = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - began

    for warm_up in warm_ups:
        seconds(warm_up)
    return [
        statistics.median(times)
        for times in zip(*([seconds(call) for call in calls] for _ in range(rounds)), strict=True)
    ]
