import pytest
import torch

from tests import tiny
from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import hosted, open_checkpoint


@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.VARIANTS)
def test_a_16_bit_model_too_large_to_hold_gives_the_same_logits(family, tmp_path, monkeypatch):
    folder = tiny.save(tiny.model(family).half(), tmp_path / "source")
    model = BlockwiseModel(hosted(open_checkpoint(locate(str(folder)))), torch.device("cpu"))
    with model.whole() as held:
        wanted = tiny.logits(held)
    monkeypatch.setattr("uptrain.checkpoint.blockwise._RESIDENT_BYTES_ON_CPU", 0)
    monkeypatch.setattr("uptrain.checkpoint.blockwise._WEIGHTS_WIDENED_AT_ONCE", 250)
    with model.whole() as streamed:
        torch.testing.assert_close(tiny.logits(streamed), wanted, atol=1e-4, rtol=1e-4)
