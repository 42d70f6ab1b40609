"""A real checkpoint from the hub."""

import pytest
import torch
from transformers import AutoTokenizer

from tests import tiny
from uptrain.checkpoint.location import locate
from uptrain.convert import convert
from uptrain.errors import UserError
from uptrain.settings import ConvertSettings

PYTHIA = "EleutherAI/pythia-70m"


@torch.no_grad()
def test_pythia_keeps_its_loss_as_phi_in_float16():
    try:
        locate(PYTHIA)
    except UserError as error:
        pytest.skip(str(error))
    result = convert(ConvertSettings(model=PYTHIA, groups=8))
    assert result.kv_bytes_per_token == (12_288, 12_288)
    text = (tiny.ROOT / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(result.out)(" ".join(text.split()[:250]), return_tensors="pt").input_ids
    before, after = (tiny.load(model)(ids, labels=ids).loss.item() for model in (PYTHIA, result.out))
    assert after == pytest.approx(before, abs=0.02)


def test_a_hub_name_can_carry_a_revision():
    try:
        latest = locate(PYTHIA)
    except UserError as error:
        pytest.skip(str(error))
    assert locate(f"{PYTHIA}@{latest.revision}") == locate(f"{PYTHIA}@main") == latest
    with pytest.raises(UserError, match=PYTHIA):
        locate(f"{PYTHIA}@no-such-branch")
