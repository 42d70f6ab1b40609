"""The losses, a few tokens at a time, so that a whole batch's logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from uptrain.data.packed import NO_LABEL
from uptrain.data.spans import Batch, Corrupted
from uptrain.engine.attention import boundary_arguments

# Fewer would leave the matrix products waiting on memory.
TOKENS_PER_CHUNK = {"cpu": 256, "cuda": 1024}
# Answers are few among a drill's tokens. This weight has not been tuned.
ANSWER_WEIGHT = 6


@dataclass(frozen=True)
class Predictions:
    """A model's last hidden states for one batch, from which logits are made on demand."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, model: PreTrainedModel, batch: Batch, dtype: torch.dtype = torch.float32) -> Predictions:
        hidden = last_hidden_states(model, batch, dtype)
        head = model.get_output_embeddings()
        scale = (getattr(model.config, "logit_scale", None) or 1.0) / getattr(model.config, "logits_scaling", 1.0)
        bias = None if head.bias is None else (head.bias * scale).to(dtype)
        return cls((hidden * scale).to(dtype), head.weight.to(dtype), bias)

    def chunks(self) -> Iterator[slice]:
        size = TOKENS_PER_CHUNK[self.hidden.device.type]
        return (slice(start, start + size) for start in range(0, len(self.hidden), size))

    def log_probabilities(self, rows: slice) -> Tensor:
        return functional.linear(self.hidden[rows], self.weight, self.bias).log_softmax(-1, dtype=torch.float32)


def last_hidden_states(model: PreTrainedModel, batch: Batch, dtype: torch.dtype) -> Tensor:
    # Autocast's cache would hold a second copy of every weight, even of blocks that are to be recomputed.
    with torch.autocast(batch.labels.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        return _run(model, batch)


def _run(model: PreTrainedModel, batch: Batch) -> Tensor:
    if isinstance(batch, Corrupted):
        ids, mask, decoder_ids = batch.inputs.values()
        encoded = {"encoder_hidden_states": model.encoder(ids, mask).last_hidden_state, "encoder_attention_mask": mask}
        hidden = model.decoder(decoder_ids, **encoded, use_cache=False).last_hidden_state[batch.labelled]
        return hidden * model.config.d_model**-0.5 if model.config.scale_decoder_outputs else hidden
    boundaries = boundary_arguments(batch.positions, model.config._attn_implementation)
    output = model.base_model(batch.token_ids[None], position_ids=batch.positions[None], use_cache=False, **boundaries)
    return output.last_hidden_state[0]


def cross_entropy(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    return functional.nll_loss(log_probabilities, labels, ignore_index=NO_LABEL, reduction="sum")


def divergence(log_probabilities: Tensor, teacher_log_probabilities: Tensor) -> Tensor:
    """KL(teacher || student), summed over tokens."""
    return functional.kl_div(log_probabilities, teacher_log_probabilities, reduction="sum", log_target=True)


def token_weights(batch: Batch) -> Tensor:
    if isinstance(batch, Corrupted):
        return torch.ones_like(batch.labels, dtype=torch.float32)
    return torch.where(batch.answers, float(ANSWER_WEIGHT), 1.0).masked_fill(batch.ignored, 0)


def summed_loss(student: Predictions, teacher: Predictions | None, labels: Tensor, weights: Tensor) -> Tensor:
    """KL from the teacher if there is one, with each token's weight. Else plain cross-entropy."""
    return _ChunkedLoss.apply(student.hidden, student.weight, student.bias, teacher, labels, weights)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher: Predictions | None,
        labels: Tensor,
        weights: Tensor,
    ) -> Tensor:
        student, total = Predictions(hidden, weight, bias), hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient, bias_gradient = (
            torch.zeros_like(tensor) if tensor is not None and tensor.requires_grad else None
            for tensor in (weight, bias)
        )
        for rows in student.chunks():
            loss, gradient = _chunk(student, teacher, labels, weights, rows)
            total += loss
            torch.mm(gradient, weight, out=hidden_gradient[rows])
            if weight_gradient is not None:
                weight_gradient.addmm_(gradient.T, hidden[rows])
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
            del gradient
        ctx.gradients = hidden_gradient, weight_gradient, bias_gradient
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(g if g is None else g.mul_(upstream[0]) for g in gradients), None, None, None


def _chunk(
    student: Predictions, teacher: Predictions | None, labels: Tensor, weights: Tensor, rows: slice
) -> tuple[Tensor, Tensor]:
    """The loss and the logits' gradient, which for both losses is the predicted distribution less the wanted one."""
    predicted = student.log_probabilities(rows)
    if teacher:
        wanted = teacher.log_probabilities(rows)
        loss = (wanted - predicted).mul_(wanted.exp_()).sum(1) @ weights[rows]
        return loss, predicted.exp_().sub_(wanted).mul_(weights[rows, None]).to(student.hidden.dtype)
    loss, labelled = cross_entropy(predicted, labels[rows]), (labels[rows, None] != NO_LABEL).float()
    gradient = predicted.exp_().mul_(labelled).scatter_add_(1, labels[rows, None].clamp(min=0), -labelled)
    return loss, gradient.to(student.hidden.dtype)
