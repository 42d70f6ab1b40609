"""Which tokens the guard tries, and when. tests/test_quality.py has a real sink."""

from types import SimpleNamespace

import pytest
import torch

from uptrain.data.packed import Packed
from uptrain.engine.first_tokens import FirstTokens
from uptrain.runtime.launch import Launch

VOCABULARY, STEPS = 8000, 10


class Scripted(FirstTokens):
    def __init__(self):
        self.truth, self.tried = torch.full([VOCABULARY], -0.01), 0
        pair = SimpleNamespace(measured=lambda batch, measure: measure(batch))
        super().__init__(pair, Packed.document(torch.zeros(4)), VOCABULARY, STEPS, Launch(torch.device("cpu")))

    def step(self, number):
        return self.loss(number, self._pair.measured)

    def _sink(self, batch):
        return torch.ones(2)

    def _measure(self, batch):
        self.tried += len(batch.token_ids)
        return self.truth[batch.token_ids]


def test_a_special_token_that_was_sound_at_the_start_is_tried_again():
    guard = Scripted()
    assert guard.lost() == 0
    guard.truth[1] = 0.9
    assert guard.lost() == 1


@pytest.mark.parametrize("failing_from", [0, 7])
def test_a_shaky_token_has_the_vocabulary_searched_once_even_late_or_across_a_resume(failing_from):
    guard, tried = Scripted(), 0
    for step in range(STEPS):
        guard, before = Scripted(), guard
        for name, tensor in guard.state().items():
            tensor.copy_(before.state()[name])
        if step >= failing_from:
            guard.truth[[1024 + 128 * failing_from, VOCABULARY - 1]] = torch.tensor([0.3, 0.9])
        assert (guard.step(step) is not None) == (step >= failing_from)
        tried += guard.tried
    assert guard.lost() == 1 and VOCABULARY < tried < 2 * VOCABULARY


def test_a_sound_model_is_spared_the_search():
    guard = Scripted()
    assert all(guard.step(step) is None for step in range(STEPS)) and guard.tried < VOCABULARY / 4


def test_the_search_waits_until_most_tokens_are_sinks_again():
    guard = Scripted()
    guard.truth[:] = 0.9
    assert all(guard.step(step) is not None for step in range(STEPS - 1)) and guard.are_mostly_lost
    assert guard.tried < VOCABULARY / 2
    guard.truth[:-1] = 0
    guard.step(STEPS - 1)
    assert not guard.are_mostly_lost and guard.lost() == 1
