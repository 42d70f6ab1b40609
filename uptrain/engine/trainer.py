"""One step of training, and one validation."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from uptrain.checkpoint.reader import Checkpoint
from uptrain.data.packed import NO_LABEL, Packed
from uptrain.data.spans import Batch
from uptrain.engine.attention import kernel_name
from uptrain.engine.first_tokens import FirstTokens
from uptrain.engine.loading import load_pair
from uptrain.engine.losses import token_weights
from uptrain.engine.method import Method
from uptrain.engine.optimizer import Optimizer, adapter_speeds, usual_learning_rate
from uptrain.engine.speed import Flops, activations_fit, compile_blocks, recompute_blocks
from uptrain.engine.streaming import reading_again
from uptrain.engine.text import Text
from uptrain.report.metrics import Metrics
from uptrain.runtime.hardware import tf32_products
from uptrain.runtime.launch import Launch

# Few and gentle, since all are on one batch. They have not been tuned.
_MOST_MENDING_STEPS, _MENDING_SHARE_OF_PEAK = 12, 0.1


class Trainer:
    def __init__(
        self,
        student: Checkpoint,
        teacher: Checkpoint | None,
        corpus: Text,
        method: Method,
        dtype: torch.dtype,
        launch: Launch,
    ) -> None:
        self.pair = pair = load_pair(student, teacher, method, dtype, launch)
        self.corpus, self.schedule, self.method, self.launch = corpus, corpus.schedule, method, launch
        peak_rate = method.learning_rate or usual_learning_rate(pair.student, self.schedule.batch_tokens)
        speeds = adapter_speeds(pair.student, student) if method.weights == "adapters" else None
        self.optimizer = Optimizer(pair.student, peak_rate, method, speeds)
        self._root_of_kl = torch.ones((), dtype=torch.float64)
        self.flops = Flops(pair, launch.device)
        self.first_tokens = None
        if method.guards_first_tokens and isinstance(sample := corpus.held_out[0], Packed):
            guard = FirstTokens(pair, sample, student.config.vocab_size, self.schedule.steps, launch)
            self.first_tokens = guard if guard.depth else None
        if method.compile:
            compile_blocks(pair)
        self.recomputes = method.activation_checkpointing == "always"
        if method.activation_checkpointing == "auto":
            tokens = self.schedule.most_sequences(launch.processes, method.micro_batch_tokens) * self.schedule.seq_len
            self.recomputes = not activations_fit(pair, tokens, launch.free_memory(self.held()), launch, method.streams)
        if self.recomputes:
            recompute_blocks(pair.student)
        self._parallel = launch.replicated(pair)

    def __str__(self) -> str:
        trained, dtype = sum(weight.numel() for weight in self.optimizer.weights.values()), self.pair.dtype
        return (
            f"Training {trained:,} weights for {self.schedule.steps:,} steps of {self.schedule.batch_tokens:,} tokens, "
            f"on {self.launch}, in {str(dtype).removeprefix('torch.')}"
            f"{', with activation checkpointing' * self.recomputes}. "
            f"Attention runs on {kernel_name(self.pair.student.config)}."
        )

    def held(self) -> list[Tensor]:
        """What stays in memory between steps: both models' weights, and the optimiser's moments."""
        frozen = (weight for weight in self.pair.parameters() if not weight.requires_grad)
        return [*frozen, *self.optimizer.state().values()]

    def state(self, step: int) -> dict[str, Tensor]:
        """What a save of this step holds: the live tensors. Nothing follows the last step, so it needs no moments."""
        tensors = self.optimizer.state(with_moments=step < self.schedule.steps)
        tensors |= {"root_of_kl": self._root_of_kl} if self.method.follows_loss else {}
        return tensors | (self.first_tokens.state() if self.first_tokens else {})

    def step(self, step: int, share_of_peak: float | None = None) -> Metrics:
        """A step whose loss or gradient is not finite changes nothing, and has no loss in its metrics."""
        began, launch, schedule = time.perf_counter(), self.launch, self.schedule
        self.corpus.prepare(step)
        self.pair.layer_weight = self.method.layer_weight * self._root_of_kl.item()
        shares = self._shares(step)
        # A process with nothing to do still has to join in each exchange, so it runs a sequence that counts for 0.
        batches = [(self.corpus.batch(share or schedule.sequences(step)[:1]), bool(share)) for share in shares]
        predicted, labelled, flops = launch.summed(
            sum(token_weights(batch).sum() for batch, counts in batches if counts),
            sum((batch.labels != NO_LABEL).sum() for batch, counts in batches if counts),
            sum(self.flops.of(batch) for batch, counts in batches if counts),
        )
        tokens = max(1.0, predicted if self.pair.teacher else labelled)
        self._guard_first_tokens(step)
        (loss,) = launch.summed(self._accumulate([(batch, counts / tokens) for batch, counts in batches]))
        norm = self.optimizer.clip()
        metrics: Metrics = {"skipped": 1}
        if math.isfinite(loss + norm):
            share = share_of_peak or schedule.share_of_peak(step)
            learning_rate = self.optimizer.step(share * self._root_of_kl.item())
            metrics = {"loss": loss, "learning_rate": learning_rate, "gradient_norm": norm}
        self.optimizer.clear_gradients()
        launch.wait_for_all()  # And for the GPU, so that the time is the whole step's.
        seconds = time.perf_counter() - began
        return metrics | {
            "tokens_per_second": schedule.batch_tokens / seconds,
            "mfu": flops / (seconds * self.flops.peak * launch.processes),
        }

    def validate(self, step: int) -> Metrics:
        """Every process runs all of it: there is little, and sharded weights need them all anyway."""
        pair, held_out = self.pair, self.corpus.held_out
        totals = torch.stack([pair.measured(batch.to(self.launch.device), pair.totals) for batch in held_out])
        # Summed, so that all processes act on the same figures, down to the last bit.
        tokens, labelled, *losses, kl = self.launch.summed(
            sum(len(each.labels) for each in held_out), *totals.sum(0)[:4]
        )
        loss, source_loss = (torch.tensor(each, dtype=torch.float64) / max(1.0, labelled) for each in losses)
        metrics = {"held_out_loss": loss.item(), "held_out_perplexity": loss.exp().item()}
        if pair.teacher:
            metrics |= {"held_out_kl": kl / tokens, "source_perplexity": source_loss.exp().item()}
        errors = totals.sum(0)[4:] * self.launch.processes / tokens
        metrics |= {f"layer_{layer}_error": error for layer, error in enumerate(errors.tolist())}
        if self.first_tokens:
            metrics["lost_first_tokens"] = self.first_tokens.lost()
        if step == 0 and self.method.follows_loss:
            # Rounded, so that every machine and number of processes finds the same.
            self._root_of_kl.fill_(float(f"{min(1.0, abs(metrics['held_out_kl'])) ** 0.5:.1e}"))
        return metrics

    def mend_first_tokens(self) -> None:
        """The schedule ends at too low a rate for those that failed late, so its last step is taken again."""
        for _ in range(_MOST_MENDING_STEPS):
            self.step(self.schedule.steps - 1, _MENDING_SHARE_OF_PEAK)
            if not (self.first_tokens and self.first_tokens.lost()):
                return

    def _guard_first_tokens(self, step: int) -> None:
        """Before the step's batches. Under DDP, their exchange carries this gradient too.

        FSDP can put off an exchange only if the next covers the same weights, and this stops short of the head.
        """
        if self.first_tokens:
            with self._collecting(exchanges=bool(self.launch.mesh)), torch.compiler.set_stance("force_eager"):
                if (loss := self.first_tokens.loss(step, self._parallel)) is not None:
                    loss.backward()

    @contextmanager
    def _collecting(self, exchanges: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(tf32_products(self.launch.device))
            # Only between copies. Between shards, putting it off would need room for whole gradients.
            if isinstance(self._parallel, FSDPModule):
                self._parallel.set_requires_all_reduce(exchanges)
            if isinstance(self._parallel, DistributedDataParallel) and not exchanges:
                stack.enter_context(self._parallel.no_sync())
            if self.method.streams:
                stack.enter_context(reading_again())
            yield

    def _shares(self, step: int) -> list[range]:
        launch = self.launch
        return self.schedule.micro_batches(step, launch.rank, launch.processes, self.method.micro_batch_tokens)

    def _accumulate(self, batches: list[tuple[Batch, float]]) -> torch.Tensor:
        """Collect the gradient of the batches' weighted losses, and return their sum."""
        model, total = self._parallel, torch.zeros((), device=self.launch.device)
        for number, (batch, weight) in enumerate(batches, start=1):
            with self._collecting(exchanges=number == len(batches)):
                loss = model(batch.to(self.launch.device)) * weight
                (loss * self.launch.processes).backward()  # Gradients are averaged over the processes.
            total += loss.detach()
        return total
