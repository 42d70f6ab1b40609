import json

import pytest
import torch
from transformers import AutoModelForCausalLM, GraniteSWAConfig

from tests import tiny
from tests.conversions import grouped
from uptrain.checkpoint.attention import PADDED_ATTENTION
from uptrain.cli import main
from uptrain.serving.bench import bench
from uptrain.serving.decoding import Decoder
from uptrain.settings import BenchSettings

WINDOW = 6
BYTES_IN_A_LAYER = 2 * 2 * tiny.HEAD_DIM * 4


def windowed(window=WINDOW):
    """Two KV heads, with a window in the first layer and a different sink for each head."""
    llama = tiny.model(num_key_value_heads=2)
    shape = {key: value for key, value in llama.config.to_dict().items() if key != "model_type"}
    windows = {"sliding_window": window, "layer_types": ["sliding_attention", "full_attention"]}
    model = AutoModelForCausalLM.from_config(GraniteSWAConfig(**shape, **windows, attention_multiplier=0.3))
    sinks = {f"model.layers.{n}.self_attn.sinks": torch.tensor([3.0, -1e4, 0.5, -1]).roll(n) for n in range(2)}
    model.load_state_dict(llama.state_dict() | sinks)
    return model.eval()


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "nemotron", "gpt2", "bloom"])
def test_the_timed_decoding_gives_the_models_own_logits(family, tmp_path):
    source = tiny.save(tiny.model(family), tmp_path / "source")
    model = tiny.load(grouped(source, 2, out="converted"))
    ids = torch.randint(tiny.VOCABULARY, (3, 28), generator=torch.Generator().manual_seed(0))
    decoder = Decoder(model, ids[:, :20], context=28, steps=8)
    decoded = torch.stack([decoder.step(column) for column in ids[:, 20:].split(1, dim=1)], dim=1)
    torch.testing.assert_close(decoded, model(ids).logits[:, 20:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("prompt", [1, WINDOW - 1, WINDOW, 20])
def test_windows_and_sinks_decode_as_eager_attention_does_and_hold_only_the_window(prompt):
    model, ids = windowed(), torch.randint(tiny.VOCABULARY, (3, 28), generator=torch.Generator().manual_seed(0))
    wanted = model(ids).logits[:, prompt:]
    model.config._attn_implementation = PADDED_ATTENTION
    decoder = Decoder(model, ids[:, :prompt], context=28, steps=28 - prompt)
    allocated = [layer.keys.data_ptr() for layer in decoder.cache.layers]
    decoded = torch.stack([decoder.step(column) for column in ids[:, prompt:].split(1, dim=1)], dim=1)
    torch.testing.assert_close(decoded, wanted, atol=1e-4, rtol=0)
    assert [layer.keys.data_ptr() for layer in decoder.cache.layers] == allocated
    assert decoder.cache_bytes == 3 * (WINDOW + 28) * BYTES_IN_A_LAYER


def test_windows_count_in_the_cache_and_the_roofline(tmp_path):
    models = [tiny.save(windowed(window), tmp_path / str(window)) for window in (64, WINDOW)]
    whole, short = bench(BenchSettings(models=models, batches=64, contexts=64)).decode
    assert [row.cache_bytes // 64 // BYTES_IN_A_LAYER for row in (whole, short)] == [64 + 64, WINDOW + 64]
    assert short.roofline_tokens_per_second > 1.1 * whole.roofline_tokens_per_second


def test_cudnn_is_off_in_a_step_since_it_would_plan_for_each_new_length():
    model, ids, enabled = tiny.model(), torch.zeros(1, 1, dtype=torch.long), []
    decoder = Decoder(model, ids, context=16, steps=1)
    model.model.layers[0].register_forward_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    decoder.step(ids)
    model(ids)
    assert enabled == [False, True]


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
