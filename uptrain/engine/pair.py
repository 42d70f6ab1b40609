"""The student and its teacher as one module, which is what data parallelism wraps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from uptrain.data.packed import NO_LABEL
from uptrain.data.spans import Batch, Corrupted
from uptrain.engine.losses import Predictions, cross_entropy, divergence, summed_loss, token_weights
from uptrain.engine.states import block_states, relative_errors


class Pair(nn.Module):
    """Both models stay in evaluation mode: dropout would only add noise to so short a run."""

    def __init__(
        self, student: PreTrainedModel, teacher: PreTrainedModel | None, dtype: torch.dtype, layer_weight: float = 0.0
    ) -> None:
        super().__init__()
        self.student, self.teacher, self.dtype, self.layer_weight = student, teacher, dtype, layer_weight

    def forward(self, batch: Batch, measure: Callable[[Batch], Tensor] | None = None) -> Tensor:
        """The summed loss, or another measure. Sharded weights are whole only during this call."""
        return (measure or self._loss)(batch)

    @torch.no_grad()
    def measured(self, batch: Batch, measure: Callable[[Batch], Tensor]) -> Tensor:
        """With no backward pass to follow, which is what would shard the weights again."""
        with torch.compiler.set_stance("force_eager"):  # Its shapes are not worth compiling for.
            result = self(batch, measure)
        if isinstance(self, FSDPModule):
            self.reshard()
        return result

    def totals(self, batch: Batch) -> Tensor:
        """The labels' count, both models' cross-entropy, the KL and any layers' errors, each summed over tokens."""
        student, teacher, errors = self._predictions(batch)
        totals = torch.zeros(4, dtype=torch.float64, device=batch.labels.device)
        for rows in student.chunks():
            predicted, labels = student.log_probabilities(rows), batch.labels[rows]
            totals[0] += (labels != NO_LABEL).sum()
            totals[1] += cross_entropy(predicted, labels)
            if teacher:
                wanted = teacher.log_probabilities(rows)
                totals[2] += cross_entropy(wanted, labels)
                totals[3] += divergence(predicted, wanted)
        return totals if errors is None else torch.cat([totals, errors])

    def _loss(self, batch: Batch) -> Tensor:
        student, teacher, errors = self._predictions(batch)
        loss = summed_loss(student, teacher, batch.labels, token_weights(batch))
        return loss if errors is None else loss + self.layer_weight * errors.mean()

    def _predictions(self, batch: Batch) -> tuple[Predictions, Predictions | None, Tensor | None]:
        watching: Callable[..., AbstractContextManager[list[Tensor]]]
        watching = block_states if self.layer_weight else lambda _: nullcontext([])
        with torch.no_grad(), watching(self.teacher) as wanted:
            teacher = self.teacher and Predictions.of(self.teacher, batch, self.dtype)
        with watching(self.student) as found:
            student = Predictions.of(self.student, batch, self.dtype)
        if not self.layer_weight:
            return student, teacher, None
        errors = relative_errors(found, wanted)
        counted = batch.labelled if isinstance(batch, Corrupted) else ~batch.ignored
        return student, teacher, (errors * counted).sum((1, 2))
