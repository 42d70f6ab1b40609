"""A short run after a fit goes on as the fit's own steps did."""

from pathlib import Path

import pytest
import torch
from pydantic import ValidationError

from tests import tiny
from tests.conversions import fit_briefly, grouped
from tests.training.runs import column, interrupt, run
from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert.fit.effort import Plan
from uptrain.pipeline import dry_run
from uptrain.recipe import Recipe
from uptrain.settings import TrainSettings


@pytest.fixture
def fitted(source, corpus, monkeypatch):
    fit_briefly(monkeypatch, Plan(32, 1, 4, 1))
    return grouped(source, 1, out="fitted", calibration=corpus)


def weights_of(out):
    return read_manifest(out).stages[-1].settings["weights"]


def test_they_are_the_default_change_only_the_attention_and_resume_exactly(fitted, corpus, monkeypatch):
    out = run(fitted, corpus, "straight", learning_rate=None)
    before, after = tiny.weights(fitted), tiny.weights(out)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert weights_of(out) == "adapters" and changed == {
        name for name in before if name.endswith("proj.weight") and "attn" in name
    }
    first, last = column(out, "held_out_kl")
    assert last < first and column(out, "layer_1_error")
    interrupt(monkeypatch, 6, fitted, corpus, learning_rate=None, save_every=4)
    tiny.assert_same_weights(run(fitted, corpus, learning_rate=None), out)


def test_pooling_a_given_rate_or_a_large_budget_trains_whole_blocks(fitted, converted, corpus):
    assert weights_of(run(converted, corpus, "pooled", learning_rate=None, tokens=128)) == "blocks"
    assert weights_of(run(fitted, corpus, learning_rate=1e-3, tokens=128)) == "blocks"
    assert TrainSettings(model="m", out="o", tokens="1B").after_a_fit().trained_weights == "blocks"
    with pytest.raises(ValidationError, match="needs --loss distill"):
        run(fitted, corpus, weights="adapters", loss="ce")


def test_a_run_that_began_on_whole_blocks_goes_on_with_them(fitted, corpus, monkeypatch, caplog):
    interrupt(monkeypatch, 6, fitted, corpus, learning_rate=None, weights="blocks", save_every=4)
    assert weights_of(run(fitted, corpus, learning_rate=None)) == "blocks" and "Resuming from step 4" in caplog.text


def test_another_teachers_hidden_states_are_not_imposed(fitted, corpus):
    other = tiny.save(tiny.model(seed=1, hidden_size=64), Path("other"))
    out = run(fitted, corpus, learning_rate=None, teacher=other, tokens=256)
    assert weights_of(out) == "adapters" and not column(out, "layer_1_error")
    assert not column(run(out, corpus, "again", learning_rate=None, tokens=128), "layer_1_error")


def test_a_dry_run_counts_only_the_adapters(fitted):
    small, large = (dry_run(Recipe(), "train", model=str(fitted), tokens=tokens) for tokens in ("1M", "1B"))
    named = dry_run(Recipe(), "train", model=str(fitted), tokens="1M", weights="adapters")
    assert small.state_bytes == named.state_bytes != large.state_bytes
