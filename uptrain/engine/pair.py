"""The student and its teacher as one module, which is what data parallelism wraps."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from uptrain.data.packed import NO_LABEL
from uptrain.data.spans import Batch
from uptrain.engine.losses import Predictions, cross_entropy, divergence, summed_loss


class Pair(nn.Module):
    """Both models stay in evaluation mode: dropout would only add noise to so short a run."""

    def __init__(self, student: PreTrainedModel, teacher: PreTrainedModel | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.student, self.teacher, self.dtype = student, teacher, dtype

    def forward(self, batch: Batch, validating: bool = False) -> Tensor:
        """The summed loss. When validating: the summed cross-entropy, the number of labels and the summed KL.

        Sharded output heads are whole only during this call, so everything that needs logits happens inside it.
        """
        with torch.no_grad():
            teacher = self.teacher and Predictions.of(self.teacher, batch, self.dtype)
        student = Predictions.of(self.student, batch, self.dtype)
        if not validating:
            return summed_loss(student, teacher, batch.labels)
        totals = torch.zeros(3, dtype=torch.float64, device=batch.labels.device)
        for rows in student.chunks():
            predicted = student.log_probabilities(rows)
            totals[0] += cross_entropy(predicted, batch.labels[rows])
            totals[1] += (batch.labels[rows] != NO_LABEL).sum()
            totals[2] += divergence(predicted, teacher.log_probabilities(rows)) if teacher else 0
        return totals
