from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests import tiny
from tests.conversions import grouped
from uptrain.data.store import TokenStore, write_store
from uptrain.engine import losses
from uptrain.engine.attention import PACKED_ATTENTION
from uptrain.engine.losses import Predictions
from uptrain.engine.pair import Pair

LENGTHS = 5, 34, 3, 3, 1, 14
DOCUMENTS = [np.random.default_rng(n).integers(tiny.VOCABULARY, size=length) for n, length in enumerate(LENGTHS)]


@pytest.fixture
def batch(tmp_path):
    write_store(tmp_path, DOCUMENTS)
    return TokenStore(tmp_path).packed([0], 60)


def separate_logits(model):
    model.set_attn_implementation("eager")
    logits = torch.cat([model(torch.from_numpy(document)[None]).logits[0] for document in DOCUMENTS])
    model.set_attn_implementation(PACKED_ATTENTION)
    return logits


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.VARIANTS])
def test_packed_documents_give_the_logits_of_separate_ones(family, batch, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source")
    model = tiny.load(grouped(source, 2, out="converted"))
    expected = separate_logits(model).log_softmax(-1)
    torch.testing.assert_close(Predictions.of(model, batch).log_probabilities(slice(None)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("distill", [True, False])
@pytest.mark.parametrize("family", ["llama", "phi", "cohere", "granite"])
def test_chunked_losses_and_gradients_equal_the_plain_ones(family, distill, batch, monkeypatch):
    monkeypatch.setitem(losses.TOKENS_PER_CHUNK, "cpu", 7)
    student, teacher = tiny.model(family), tiny.model(family, seed=1).requires_grad_(False)
    predicted, wanted = separate_logits(student).log_softmax(-1), separate_logits(teacher).softmax(-1)
    batch = replace(batch, answers=torch.arange(60) % 5 == 0)
    if distill:
        plain = functional.kl_div(predicted, wanted, reduction="none").sum(1) @ (1.0 + 5 * batch.answers)
    else:
        plain = functional.nll_loss(predicted, batch.labels, reduction="sum")
    chunked = Pair(student, teacher if distill else None, torch.float32)(batch)
    torch.testing.assert_close(chunked, plain, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(loss / 60, list(student.parameters())) for loss in (chunked, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
