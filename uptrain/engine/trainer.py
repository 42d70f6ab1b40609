"""One step of training, and one validation."""

import math
import time
from contextlib import nullcontext

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from uptrain.data.packed import NO_LABEL
from uptrain.data.spans import Batch
from uptrain.engine.optimizer import Optimizer, usual_learning_rate
from uptrain.engine.pair import Pair
from uptrain.engine.speed import Flops, activations_fit, compile_blocks, recompute_blocks
from uptrain.engine.text import Text
from uptrain.report.metrics import Metrics
from uptrain.runtime.launch import Launch
from uptrain.settings import TrainSettings


class Trainer:
    def __init__(self, pair: Pair, corpus: Text, settings: TrainSettings, launch: Launch) -> None:
        self.pair, self.corpus, self.schedule = pair, corpus, corpus.schedule
        self.settings, self.launch = settings, launch
        peak_rate = settings.learning_rate or usual_learning_rate(pair.student, self.schedule.batch_tokens)
        self.optimizer = Optimizer(pair.student, peak_rate)
        self.flops = Flops(pair, launch.device)
        if settings.compile:
            compile_blocks(pair)
        self.recomputes = settings.activation_checkpointing == "always"
        if settings.activation_checkpointing == "auto":
            self.recomputes = not activations_fit(pair, len(self._shares(0)[0]) * self.schedule.seq_len, launch)
        if self.recomputes:
            recompute_blocks(pair.student)
        self._parallel: nn.Module = pair
        if launch.processes > 1 and launch.mesh is None:
            # Every process has read the same weights, so there is nothing to broadcast.
            self._parallel = DistributedDataParallel(pair, init_sync=False, gradient_as_bucket_view=True)

    def step(self, step: int) -> Metrics:
        """A step whose loss or gradient is not finite changes nothing, and has no loss in its metrics."""
        began, launch, schedule = time.perf_counter(), self.launch, self.schedule
        self.corpus.prepare(step)
        shares = self._shares(step)
        # A process with nothing to do still has to join in each exchange, so it runs a sequence that counts for 0.
        batches = [(self.corpus.batch(share or schedule.sequences(step)[:1]), bool(share)) for share in shares]
        predicted, labelled, flops = launch.summed(
            sum(len(batch.labels) for batch, counts in batches if counts),
            sum((batch.labels != NO_LABEL).sum() for batch, counts in batches if counts),
            sum(self.flops.of(batch) for batch, counts in batches if counts),
        )
        tokens = predicted if self.pair.teacher else max(1.0, labelled)
        (loss,) = launch.summed(self._accumulate([(batch, counts / tokens) for batch, counts in batches]))
        norm = self.optimizer.clip()
        metrics: Metrics = {"skipped": 1}
        if math.isfinite(loss + norm):
            learning_rate = self.optimizer.step(schedule.share_of_peak(step))
            metrics = {"loss": loss, "learning_rate": learning_rate, "gradient_norm": norm}
        self.optimizer.clear_gradients()
        launch.wait_for_all()  # And for the GPU, so that the time is the whole step's.
        seconds = time.perf_counter() - began
        return metrics | {
            "tokens_per_second": schedule.batch_tokens / seconds,
            "mfu": flops / (seconds * self.flops.peak * launch.processes),
        }

    @torch.no_grad()
    def validate(self) -> Metrics:
        """Every process runs all of it: there is little, and sharded weights need them all anyway."""
        held_out = self.corpus.held_out
        with torch.compiler.set_stance("force_eager"):  # Its shapes are not worth compiling for.
            totals = torch.stack([self.pair(batch.to(self.launch.device), validating=True) for batch in held_out])
        if isinstance(self.pair, FSDPModule):
            self.pair.reshard()
        # Summed, so that all processes act on the same figures, down to the last bit.
        loss, labelled, kl, tokens = self.launch.summed(*totals.sum(0), sum(len(batch.labels) for batch in held_out))
        loss /= max(1.0, labelled)
        metrics = {"held_out_loss": loss, "held_out_perplexity": torch.tensor(loss, dtype=torch.float64).exp().item()}
        return metrics | ({"held_out_kl": kl / tokens} if self.pair.teacher else {})

    def _shares(self, step: int) -> list[range]:
        launch = self.launch
        return self.schedule.micro_batches(step, launch.rank, launch.processes, self.settings.micro_batch_tokens)

    def _accumulate(self, batches: list[tuple[Batch, float]]) -> torch.Tensor:
        """Collect the gradient of the batches' weighted losses, and return their sum."""
        model, total = self._parallel, torch.zeros((), device=self.launch.device)
        for number, (batch, weight) in enumerate(batches, start=1):
            # FSDP exchanges after every batch, since putting it off would need room for whole gradients.
            with (
                model.no_sync()
                if isinstance(model, DistributedDataParallel) and number < len(batches)
                else nullcontext()
            ):
                loss = model(batch.to(self.launch.device)) * weight
                (loss * self.launch.processes).backward()  # Gradients are averaged over the processes.
            total += loss.detach()
        return total
