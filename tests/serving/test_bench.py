import json

import pytest
import torch

from tests import tiny
from tests.conversions import grouped
from uptrain.cli import main
from uptrain.serving.decoding import Decoder


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "nemotron", "gpt2", "bloom"])
def test_the_timed_decoding_gives_the_models_own_logits(family, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source")
    model = tiny.load(grouped(source, 2, out="converted"))
    ids = torch.randint(tiny.VOCABULARY, (3, 28), generator=torch.Generator().manual_seed(0))
    decoder = Decoder(model, ids[:, :20], context=28, steps=8)
    decoded = torch.stack([decoder.step(column) for column in ids[:, 20:].split(1, dim=1)], dim=1)
    torch.testing.assert_close(decoded, model(ids).logits[:, 20:], atol=1e-4, rtol=0)


def test_the_grid_has_real_cache_bytes_and_skips_what_does_not_fit(source, converted, capsys, monkeypatch):
    monkeypatch.setattr("uptrain.serving.bench.free_memory", lambda _: 10**8)
    arguments = ["bench", str(source), str(converted), "--batches", "1,4,60000", "--contexts", "16,64"]
    assert main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["cache_bytes"] // (row["batch"] * row["context"]) for row in result["decode"]] == [512, 256] * 4
    assert result["skipped"] == [[60_000, 16], [60_000, 64]] and len(result["prefill"]) == 4
    *_, whole, half = result["decode"]
    assert half["roofline_tokens_per_second"] > whole["roofline_tokens_per_second"]
    assert main(arguments) == 0
    assert "does not fit" in capsys.readouterr().out


def test_a_context_past_the_models_is_refused(source, capsys):
    assert main(["bench", str(source), "--contexts", "1k"]) == 1
    assert "context of 64" in capsys.readouterr().err


def test_damaged_weights_are_refused(tmp_path, capsys):
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    assert main(["bench", str(tiny.save(model, tmp_path / "source")), "--contexts", "16"]) == 1
    assert "NaN" in capsys.readouterr().err
