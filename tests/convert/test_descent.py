import pytest
import torch

from uptrain.convert.fit.curvature import CurvatureSum, weights_for_steps
from uptrain.convert.fit.descent import Descent

SIZE = 0.1


def step_effect(inputs, gradients, unseen, generator):
    """How far one step moves the outputs for `unseen` inputs, as a multiple of the size that was asked for."""
    linear = torch.nn.Linear(inputs.shape[1], gradients.shape[1], bias=False).requires_grad_(False)
    total = CurvatureSum(linear, gradients.shape[1], weights_for_steps)
    total.add(inputs[None], gradients[None])
    descent = Descent(torch.zeros_like(linear.weight), total.result(), generator, torch.clone)
    descent.step(torch.randn(len(unseen), gradients.shape[1], generator=generator).T @ unseen, SIZE)
    return (unseen @ descent.matrix.T).square().sum(-1).mean().sqrt().item() / SIZE


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tokens", [60, 160, 2000])
def test_a_step_is_no_larger_on_new_text_than_asked_for_however_few_tokens_measured_it(tokens, seed):
    generator = torch.Generator().manual_seed(seed)
    spectrum = torch.arange(1, 601) ** -0.6
    inputs, unseen = (torch.randn(count, 600, generator=generator) * spectrum for count in (tokens, 500))
    # Tokens from one window of text are far from independent.
    inputs = inputs[torch.randint(tokens // 2, (tokens,), generator=generator)] + 0.05 * inputs
    assert 0.1 < step_effect(inputs, torch.randn(tokens, 8, generator=generator), unseen, generator) < 1


def test_a_token_that_holds_most_of_the_gradient_keeps_a_large_share():
    weights = weights_for_steps(torch.tensor([1500.0, *[1.0] * 500]))
    assert weights[0] / weights.sum() > 0.4
