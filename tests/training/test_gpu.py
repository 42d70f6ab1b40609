"""The paths that differ on a GPU. Without one, the same code runs on the CPU's flash kernel."""

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests import launches, tiny
from tests.conversions import grouped
from tests.training.runs import column, interrupt, run
from uptrain.data.store import TokenStore, write_store
from uptrain.engine.attention import best_attention
from uptrain.engine.losses import Predictions
from uptrain.runtime.hardware import best_device

DEVICE = best_device()


@pytest.mark.parametrize("family", ["llama", "mistral", "phi"])
def test_packed_documents_stay_apart_in_bfloat16(family, tmp_path):
    documents = [np.random.default_rng(length).integers(tiny.VOCABULARY, size=length) for length in (5, 40, 15)]
    write_store(tmp_path, documents)
    model = tiny.model(family, num_key_value_heads=2).to(DEVICE)
    apart = torch.cat([model(torch.from_numpy(ids)[None].to(DEVICE)).logits[0] for ids in documents]).log_softmax(-1)
    together = model(torch.from_numpy(np.concatenate(documents))[None].to(DEVICE)).logits[0].log_softmax(-1)
    model.config._attn_implementation = best_attention(DEVICE, torch.bfloat16, model.config)
    batch = TokenStore(tmp_path).packed([0], 60).to(DEVICE)
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        packed = Predictions.of(model, batch, torch.bfloat16).log_probabilities(slice(None))
    assert any("flash" in event.name.lower() for event in profiled.events())
    assert (packed - apart).abs().mean() < 0.1 * (together - apart).abs().mean()


def test_a_fit_and_an_interrupted_run_in_bfloat16_each_lower_the_divergence(corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("uptrain.engine.precision.has_fast_bfloat16", lambda device: True)
    source = tiny.save(tiny.model().bfloat16(), tmp_path / "source")
    pooled = grouped(source, 2, out="pooled")
    fitted = grouped(source, 2, calibration=corpus, effort="quick", out="fitted")
    options = {"save_every": 3, "activation_checkpointing": "always"}
    interrupt(monkeypatch, 7, pooled, corpus, **options)
    before, after = column(run(pooled, corpus, **options), "held_out_kl")
    assert f"on 1 {DEVICE.type} process, in bfloat16" in caplog.text
    assert after < 0.9 * before
    assert column(run(fitted, corpus, "from-fit", tokens=128), "held_out_kl")[0] < before


@pytest.mark.skipif(DEVICE.type != "cuda", reason="test_launch.py covers FSDP on CPUs")
def test_fsdp_over_every_gpu_takes_the_course_of_a_plain_run(corpus, tmp_path):
    source = tiny.save(tiny.model(tie_word_embeddings=True).bfloat16(), tmp_path / "source")
    pooled = grouped(source, 2, out="pooled")
    options = f"--model {pooled} --data {corpus} --tokens 1280 --seq-len 32 --batch-tokens 128 --learning-rate 3e-3"
    launcher = launches.with_config("fsdp", torch.cuda.device_count())
    process = launches.launch(launcher, *options.split(), "--save-every", 5, "--out", "sharded", environment={})
    assert f"with FSDP2 in {torch.cuda.device_count()} shards, in bfloat16" in launches.finish(process)
    assert column(tmp_path / "sharded", "loss") == pytest.approx(column(run(pooled, corpus), "loss"), rel=2e-2)
    assert (tiny.logits(tmp_path / "sharded") - tiny.logits(tmp_path / "out")).abs().mean() < 0.05
