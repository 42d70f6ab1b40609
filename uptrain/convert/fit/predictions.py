"""From the last block's output to predictions, and back."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.convert.fit.blocks import Block
from uptrain.convert.fit.calibration import Batches
from uptrain.data.generated import sample

# Logits are the largest tensors here by far.
_TOKENS_AT_ONCE = 144
# An answer that the model is sure of has no gradient, so wrong ones are drawn more often.
_ANSWER_TEMPERATURE = 2.0


def fisher_gradients(
    model: BlockwiseModel,
    block_of: Callable[[int], Block],
    hidden: Tensor,
    batches: Batches,
    generator: torch.Generator,
) -> Tensor:
    """Run every block, and return random gradients at the last one's output whose covariance is the Fisher matrix.

    `hidden` is [layers + 1, batches, tokens, hidden]. It starts with the embeddings, and receives each block's output.
    """
    for layer in range(len(hidden) - 1):
        hidden[layer + 1] = hidden[layer]
        block_of(layer).advance(hidden[layer + 1], batches.positions)
    gradients = hidden[-1].clone()
    temperatures = torch.where(batches.answers, _ANSWER_TEMPERATURE, 1.0).flatten().to(model.device)
    for rows, temperature in zip(
        *(each.split(_TOKENS_AT_ONCE) for each in (gradients.flatten(0, 1), temperatures)), strict=True
    ):
        outputs = rows.detach().requires_grad_()
        with model.fast_products():
            logits = model.logits(outputs)
            labels = sample(logits.detach() / temperature[:, None], torch.rand(len(logits), generator=generator))
            rows.copy_(torch.autograd.grad(functional.cross_entropy(logits, labels, reduction="sum"), outputs)[0])
    return gradients


def divergence_gradient(model: BlockwiseModel, converted: Tensor, original: Tensor) -> Tensor:
    """The gradient of KL(original || converted) at the converted model's last hidden states, [tokens, hidden]."""
    gradients = []
    for rows, wanted in zip(converted.split(_TOKENS_AT_ONCE), original.split(_TOKENS_AT_ONCE), strict=True):
        outputs = rows.detach().requires_grad_()
        logits = model.logits(outputs)
        gradients += torch.autograd.grad(
            logits, outputs, logits.detach().softmax(-1).sub_(model.logits(wanted).softmax(-1))
        )
    return torch.cat(gradients)


def mean_divergence(model: BlockwiseModel, converted: Tensor, original: Tensor) -> float:
    """KL(original || converted) per token, from batches of each one's last hidden states."""
    total = 0.0
    for pair in zip(*(hidden.flatten(0, 1).split(_TOKENS_AT_ONCE) for hidden in (converted, original)), strict=True):
        predicted, wanted = (model.logits(rows).log_softmax(-1) for rows in pair)
        total += functional.kl_div(predicted, wanted, reduction="sum", log_target=True).item()
    return total / converted.shape[:2].numel()


def perplexity(model: BlockwiseModel, hidden: Tensor, token_ids: Tensor) -> float:
    """`hidden` is [windows, tokens, hidden]."""
    losses = [
        functional.cross_entropy(model.logits(window[:-1]), ids[1:].to(model.device))
        for window, ids in zip(hidden, token_ids, strict=True)
    ]
    return torch.stack(losses).mean().double().exp().item()
