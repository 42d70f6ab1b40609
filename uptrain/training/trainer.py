"""The training loop."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from uptrain.data.store import NO_LABEL, Packed
from uptrain.data.tokens import HELD_OUT_TOKENS
from uptrain.errors import UserError
from uptrain.progress import log, progress_bar
from uptrain.settings import TrainSettings
from uptrain.training.corpus import Corpus
from uptrain.training.losses import Predictions, SummedLoss, cross_entropy, divergence
from uptrain.training.metrics import Metrics, rewind_metrics
from uptrain.training.precision import mixed_precision, tolerates_bfloat16
from uptrain.training.schedule import Schedule, usual_learning_rate
from uptrain.training.state import SavedState

_MAX_GRADIENT_NORM = 1.0
_TOKENS_TRAINED_PER_TOKEN_VALIDATED = 4
_MOST_VALIDATIONS = 50


class Trainer:
    def __init__(
        self,
        student: PreTrainedModel,
        teacher: PreTrainedModel | None,
        corpus: Corpus,
        schedule: Schedule,
        settings: TrainSettings,
        accelerator: Accelerator,
    ) -> None:
        self.student, self.teacher, self.corpus = student, teacher, corpus
        self.schedule, self.settings, self.accelerator = schedule, settings, accelerator
        length = min(schedule.seq_len, len(corpus.held_out))
        starts = range(0, max(1, min(HELD_OUT_TOKENS, len(corpus.held_out)) - length + 1), length)
        self.held_out = [corpus.held_out.packed([start], length).to(accelerator.device) for start in starts]
        tolerated = all(tolerates_bfloat16(model, self.held_out[0]) for model in (student, teacher) if model)
        self.bfloat16 = self._summed(torch.tensor(float(tolerated))) == accelerator.num_processes
        if self.bfloat16 and teacher:
            for linear in teacher.modules():
                if isinstance(linear, torch.nn.Linear) and linear is not teacher.get_output_embeddings():
                    linear.bfloat16()
        # Before any saved state is restored, so that a resumed run finds the same rate.
        self.start = self.validate(0)
        self.peak_learning_rate = settings.learning_rate or usual_learning_rate(
            student, schedule.batch_tokens, self.start.get("held_out_kl", math.inf)
        )
        self.weights = [weight for weight in student.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        self.loss = accelerator.prepare_model(SummedLoss(student))

    def run(self, work: Path, report: Callable[[Metrics], None]) -> None:
        schedule = self.schedule
        state = SavedState(work, self.student, self.optimizer, self.accelerator)
        done = state.restore()
        if self.accelerator.is_main_process:
            rewind_metrics(work, done)
        if done == 0:
            report({"step": 0, "tokens": 0} | self.start)
        validate_every = max(
            math.ceil(_TOKENS_TRAINED_PER_TOKEN_VALIDATED * HELD_OUT_TOKENS / schedule.batch_tokens),
            schedule.steps // _MOST_VALIDATIONS,
        )
        with progress_bar("Training", schedule.tokens, "tokens", done * schedule.batch_tokens) as bar:
            for step in range(done + 1, schedule.steps + 1):
                metrics = {"step": step, "tokens": step * schedule.batch_tokens} | self.step(step - 1)
                bar.set_postfix(loss=metrics["loss"], refresh=False)
                bar.update(schedule.batch_tokens)
                if step % validate_every == 0 or step == schedule.steps:
                    metrics |= self.validate(step)
                report(metrics)
                if step % self.settings.save_every == 0:
                    state.save(step)

    def step(self, step: int) -> Metrics:
        began = time.perf_counter()
        accelerator, schedule = self.accelerator, self.schedule
        sequences = schedule.sequences(step)
        mine = sequences[accelerator.process_index :: accelerator.num_processes]
        size = max(1, self.settings.micro_batch_tokens // schedule.seq_len)
        # With fewer sequences than processes, the idle ones still have to join in the exchange of gradients.
        parts = [mine[start : start + size] for start in range(0, len(mine), size)] or [sequences[:1]]
        batches = [self.corpus.training.shuffled(part, schedule.seq_len, self.settings.seed) for part in parts]
        labelled = sum((batch.labels != NO_LABEL).sum() for batch in batches) * bool(mine)
        count = schedule.batch_tokens if self.teacher else max(1.0, self._summed(torch.as_tensor(labelled)))

        total = torch.zeros((), device=accelerator.device)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(self.loss):
                loss = self._summed_loss(batch.to(accelerator.device)) * (bool(mine) / count)
                (loss * accelerator.num_processes).backward()  # Gradients are averaged over the processes.
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.weights, _MAX_GRADIENT_NORM).item()
        mean_loss = self._summed(total)
        if not math.isfinite(norm + mean_loss):
            raise UserError(
                f"The loss or its gradient is not finite at step {step + 1}, so that step was not applied. "
                "Start again with a lower --learning-rate."
            )
        learning_rate = self.peak_learning_rate * schedule.share_of_peak(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {
            "loss": mean_loss,
            "learning_rate": learning_rate,
            "gradient_norm": norm,
            "tokens_per_second": schedule.batch_tokens / (time.perf_counter() - began),
        }

    @torch.no_grad()
    def validate(self, step: int) -> Metrics:
        loss = kl = labelled = tokens = 0.0
        with mixed_precision(self.accelerator.device, self.bfloat16):
            for batch in self.held_out:
                student = Predictions.of(self.student, batch)
                teacher = self.teacher and Predictions.of(self.teacher, batch)
                for rows in student.chunks():
                    predicted = student.log_probabilities(rows)
                    loss += cross_entropy(predicted, batch.labels[rows]).item()
                    kl += divergence(predicted, teacher.log_probabilities(rows)).item() if teacher else 0.0
                labelled += (batch.labels != NO_LABEL).sum().item()
                tokens += len(batch.labels)
        loss /= max(1.0, labelled)
        perplexity = torch.tensor(loss, dtype=torch.float64).exp().item()
        summary = f"Step {step}: held-out loss {loss:.3f}, perplexity {perplexity:,.1f}"
        log.info("%s%s", summary, f", KL from the source {kl / tokens:.3f}" if self.teacher else "")
        metrics = {"held_out_loss": loss, "held_out_perplexity": perplexity}
        return metrics | ({"held_out_kl": kl / tokens} if self.teacher else {})

    def _summed_loss(self, batch: Packed) -> torch.Tensor:
        with mixed_precision(self.accelerator.device, self.bfloat16):
            with torch.no_grad():
                teacher = self.teacher and Predictions.of(self.teacher, batch)
            return self.loss(batch, teacher)

    def _summed(self, value: torch.Tensor) -> float:
        """Over all processes."""
        return self.accelerator.reduce(value.to(self.accelerator.device), "sum").item()
