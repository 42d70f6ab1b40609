"""The losses, a few tokens at a time, so that a whole batch's logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from uptrain.data.store import NO_LABEL, Packed
from uptrain.training.attention import document_lengths

_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}


@dataclass(frozen=True)
class Predictions:
    """A model's last hidden states for one batch, from which logits are made on demand."""

    hidden: Tensor
    head: nn.Linear
    logit_scale: float

    @classmethod
    def of(cls, model: PreTrainedModel, batch: Packed) -> "Predictions":
        output = model.base_model(
            batch.token_ids[None],
            position_ids=batch.positions[None],
            use_cache=False,
            document_lengths=document_lengths(batch.positions),
        )
        scale = getattr(model.config, "logit_scale", None) or 1.0
        return cls(output.last_hidden_state[0], model.get_output_embeddings(), scale)

    def chunks(self) -> Iterator[slice]:
        size = max(1, _LOGITS_PER_CHUNK[self.hidden.device.type] // self.head.out_features)
        return (slice(start, start + size) for start in range(0, len(self.hidden), size))

    def log_probabilities(self, rows: slice) -> Tensor:
        logits = self.head(self.hidden[rows])
        return (logits if self.logit_scale == 1 else logits * self.logit_scale).log_softmax(-1, dtype=torch.float32)


def cross_entropy(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    return functional.nll_loss(log_probabilities, labels, ignore_index=NO_LABEL, reduction="sum")


def divergence(log_probabilities: Tensor, teacher_log_probabilities: Tensor) -> Tensor:
    """KL(teacher || student), summed over tokens."""
    return (teacher_log_probabilities.exp() * (teacher_log_probabilities - log_probabilities)).sum()


class SummedLoss(nn.Module):
    """The student and its loss as one module, which is what data parallelism wraps."""

    def __init__(self, student: PreTrainedModel) -> None:
        super().__init__()
        self.student = student

    def forward(self, batch: Packed, teacher: Predictions | None) -> Tensor:
        """KL from the teacher if there is one, else cross-entropy."""
        student = Predictions.of(self.student, batch)
        return _ChunkedLoss.apply(
            student.hidden, student.head.weight, student.head.bias, student, teacher, batch.labels
        )


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        student: Predictions,
        teacher: Predictions | None,
        labels: Tensor,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if weight.requires_grad else None
        bias_gradient = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        for rows in student.chunks():
            predicted = student.log_probabilities(rows)
            # For both losses, the logits' gradient is the predicted distribution minus the wanted one.
            if teacher:
                wanted = teacher.log_probabilities(rows)
                log_ratio = wanted - predicted
                total += log_ratio.mul_(wanted.exp_()).sum()
                gradient = predicted.exp_().sub_(wanted)
            else:
                total += cross_entropy(predicted, labels[rows])
                gradient = predicted.exp_()
                gradient[torch.arange(len(gradient)), labels[rows].clamp(min=0)] -= 1
                gradient *= labels[rows, None] != NO_LABEL
            hidden_gradient[rows] = gradient @ weight
            if weight_gradient is not None:
                weight_gradient += gradient.T @ hidden[rows]
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
        ctx.gradients, ctx.scale = (hidden_gradient, weight_gradient, bias_gradient), student.logit_scale
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(g if g is None else g.mul_(upstream[0] * ctx.scale) for g in gradients), None, None, None
