"""`uptrain train --dry-run`: the engine's own loading, sharding and step, from configs alone and on no GPU."""

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from uptrain.checkpoint.config import parse_config
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_manifest
from uptrain.checkpoint.origin import find_source
from uptrain.checkpoint.reader import hosted_config, read_config
from uptrain.checkpoint.sizing import Size, training_flops
from uptrain.data.packed import Packed
from uptrain.engine.attention import PACKAGE_2, PACKAGE_3, VARLEN_ATTENTION, kernel_name
from uptrain.engine.losses import TOKENS_PER_CHUNK
from uptrain.engine.schedule import Schedule
from uptrain.engine.trainer import Trainer
from uptrain.errors import UserError
from uptrain.families import BLOCKS, blocks_of
from uptrain.families.host import RawConfig
from uptrain.runtime.launch import Launch, launched_shards, mesh_of, reshards_after_forward
from uptrain.runtime.tables import text_table
from uptrain.settings import TrainSettings
from uptrain.settings.gpus import CARDS, TRAINING_MFU, USABLE_MEMORY
from uptrain.settings.numbers import bytes_in_words
from uptrain.settings.training import STEPS_PER_LONG_STEP, Cluster
from uptrain.training.drilling import reach_of_drills, schedule_for, with_long_steps
from uptrain.training.meta_tensors import MetaTensors, fake_processes, local_bytes
from uptrain.training.setup import method_of

# Then one more. Fewer would not show FSDP holding one block while it gathers the next.
_BLOCKS_RUN = 2
# Both models' log-probabilities and their difference, in float32.
_BYTES_PER_LOGIT = 12


@dataclass(frozen=True)
class Rehearsal:
    schedule: Schedule
    gpu: str
    precision: str
    kernel: str
    launch: str
    recomputes: bool
    state_bytes: int
    """On each GPU: the weights, gradients and moments."""
    step_bytes: int
    """Beside those, at the peak of a step."""
    gpu_hours: float
    hours: float

    @property
    def shortfalls(self) -> list[str]:
        if self.state_bytes + self.step_bytes <= CARDS[self.gpu].usable_bytes:
            return []
        cures = "Use more --gpus and --shards, a lower --micro-batch-tokens, or --weights attention, lora or adapters."
        return [f"This run would not fit in memory. {cures}"]

    def __str__(self) -> str:
        schedule, sizes = self.schedule, (self.state_bytes + self.step_bytes, CARDS[self.gpu].usable_bytes)
        needed, usable, state = map(bytes_in_words, (*sizes, self.state_bytes))
        rows = [
            ["Steps", f"{schedule.steps:,} of {schedule.batch_tokens:,} tokens, in sequences of {schedule.seq_len:,}"],
            ["Precision", self.precision],
            ["Attention", self.kernel],
            ["Sharding", self.launch],
            ["Activations", "recomputed" if self.recomputes else "kept"],
            ["Memory", f"{needed} of the {usable} usable on each {self.gpu}; weights and optimiser take {state}"],
            ["Time", f"{self.hours:,.1f} hours, or {self.gpu_hours:,.1f} GPU-hours"],
        ]
        note = (
            f"Nothing was trained or written. {USABLE_MEMORY:.0%} of a card counts as usable, "
            f"and the time assumes {TRAINING_MFU:.0%} MFU."
        )
        return "\n".join([text_table(["Dry run", ""], rows, left=2), "", note, *self.shortfalls])


def configs_of(settings: TrainSettings) -> tuple[RawConfig, RawConfig | None]:
    """Of a converted checkpoint, and of any teacher that it needs."""
    location = locate(settings.model)
    student, manifest = read_config(location), read_manifest(location.folder)
    if settings.loss != "distill":
        return student, None
    if settings.teacher:
        return student, read_config(locate(settings.teacher))
    if not manifest:
        raise UserError(f"{settings.model} has no uptrain.json to name its source. Give --teacher.")
    source = manifest.source
    if source.revision:
        return student, read_config(locate(source.model, source.revision))
    return student, find_source(source, location.folder).raw_config


def rehearse(settings: TrainSettings, cluster: Cluster, student: RawConfig, source: RawConfig | None) -> Rehearsal:
    config, card = parse_config(student), CARDS[cluster.gpu]
    if config.is_encoder_decoder:
        raise UserError("--dry-run is for decoders. An encoder-decoder's shapes depend on its text.")
    if hosted_config(student)[0] is not student:
        raise UserError(f"{settings.model} is of a family without grouped heads. Run `uptrain convert` on it first.")
    teacher = hosted_config(source)[0] if source and settings.loss == "distill" else None
    schedule, (gpus, shards) = schedule_for(settings, config), _layout(cluster)
    reach_of_drills(settings, config)
    schedule = with_long_steps(schedule, settings, config, None)
    dtype = torch.float32 if settings.precision == "float32" else torch.bfloat16
    sizes = Size.of(student), Size.of(teacher) if teacher else None
    if sizes[0].expert_parameters and dtype == torch.float32:
        raise UserError("PyTorch can't run experts in float32 on the meta device. Leave out --precision for --dry-run.")
    with fake_processes(gpus):
        mesh = mesh_of(torch.device("cpu"), gpus, shards) if shards > 1 else None
        launch = _Rehearsed(torch.device("cpu"), 0, gpus, mesh, reshards_after_forward(), room=card.usable_bytes)
        trainer, kernel, state_bytes, step_bytes = _first_step(settings, schedule, student, teacher, dtype, launch)

    def busiest_flops(joined: int) -> float:
        """A step takes as long as its busiest process does."""
        length = joined * schedule.seq_len
        tokens = math.ceil(schedule.sequences_per_step / joined / gpus) * length
        return tokens * training_flops(*sizes, length, trainer.recomputes)

    flops = statistics.mean(busiest_flops(n) for n in [schedule.joined or 1] + [1] * (STEPS_PER_LONG_STEP - 1))
    hours = card.training_hours(flops * schedule.steps) * dtype.itemsize / 2  # TF32 has half the speed of bfloat16.
    precision = "bfloat16, if the source passes its check at the start" if settings.precision == "auto" else None
    return Rehearsal(
        *(schedule, cluster.gpu, precision or settings.precision, kernel, str(launch), trainer.recomputes),
        *(state_bytes, step_bytes, hours * gpus, hours),
    )


def _layout(cluster: Cluster) -> tuple[int, int]:
    """How many GPUs there are, and over how many each weight is sharded."""
    launched = None if cluster.gpus else int(os.environ.get("WORLD_SIZE", "0"))
    gpus = cluster.gpus or launched or 1
    shards = cluster.shards or ((launched_shards(gpus) or 1) if launched else gpus)
    if gpus % shards:
        raise UserError(f"--shards {shards} must divide --gpus {gpus}.")
    return gpus, shards


@dataclass(frozen=True)
class _Rehearsed(Launch):
    """The first of many processes on GPUs, all of which find the same."""

    room: int = 0

    @property
    def hardware(self) -> torch.device:
        return torch.device("cuda")

    def free_memory(self, held: Iterable[Tensor]) -> int:
        return self.room - local_bytes(held)

    def replicated(self, module: nn.Module) -> nn.Module:
        return module  # DDP's buckets are the gradients themselves, so it adds no memory.

    def anywhere(self, condition: bool) -> bool:
        return condition


@dataclass(frozen=True)
class _LongDocuments:
    """Each fills a sequence, which gives the attention most to do."""

    schedule: Schedule
    held_out: Sequence[Packed] = ()

    def prepare(self, step: int) -> None:
        pass

    def batch(self, sequences: Iterable[int]) -> Packed:
        lengths = [self.schedule.seq_len for _ in sequences]
        return Packed.joined(
            [Packed.document(torch.zeros(n)) for n in ([sum(lengths)] if self.schedule.joined else lengths)]
        )

    def discard_before(self, step: int) -> None:
        pass


def _first_step(
    settings: TrainSettings,
    schedule: Schedule,
    student: RawConfig,
    teacher: RawConfig | None,
    dtype: torch.dtype,
    launch: Launch,
) -> tuple[Trainer, str, int, int]:
    """With the kernel's name, and the bytes of the state and of the step."""
    meta, text = MetaTensors(), _LongDocuments(schedule)
    source = meta.checkpoint(teacher) if teacher else None
    converted = meta.checkpoint(student, source)
    method = method_of(settings, converted.config, has_drills=False, has_own_source=True)
    method = replace(method, compile=False, streams=False)
    batch = text.batch(range(schedule.most_sequences(launch.processes, method.micro_batch_tokens)))
    with meta.active():
        trainer = Trainer(converted, source, text, method, dtype, launch)
        kernel, trained = kernel_name(trainer.pair.student.config), trainer.optimizer.weights.values()
        for weight in trained:  # As it is from a step's second micro-batch on.
            weight.grad = torch.zeros_like(weight)
        state_bytes = local_bytes(trainer.held()) + local_bytes(trained)
        step_bytes = _step_bytes(trainer, batch, meta)
    more_logits = min(len(batch.labels), TOKENS_PER_CHUNK["cuda"]) - min(len(batch.labels), TOKENS_PER_CHUNK["cpu"])
    return trainer, kernel, state_bytes, step_bytes + _BYTES_PER_LOGIT * more_logits * converted.config.vocab_size


def _step_bytes(trainer: Trainer, batch: Packed, meta: MetaTensors) -> int:
    """A few blocks run. Each of the others would keep as much for the backward pass as the last of those."""
    pair = trainer.pair
    models = {model: blocks_of(model) for model in (pair.student, pair.teacher) if model}
    for model in models:
        if model.config._attn_implementation in (PACKAGE_2, PACKAGE_3):  # They need a GPU, and keep the same tensors.
            model.config._attn_implementation = VARLEN_ATTENTION
    pair.measured(batch, lambda _: torch.zeros(()))  # FSDP finds its units in the first call, so that has them all.
    depths, kept = (_BLOCKS_RUN, _BLOCKS_RUN + 1), []
    for depth in depths:
        for model, blocks in models.items():
            model.set_submodule(BLOCKS, blocks[:depth])
        meta.watch()
        loss = pair(batch)
        kept.append(meta.held())
        loss.backward()
    assert meta.peak
    return meta.peak + max(0, len(models[pair.student]) - depths[1]) * (kept[1] - kept[0])
