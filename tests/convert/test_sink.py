import pytest
import torch

from tests import tiny
from tests.conversions import fit_briefly, grouped, shaped
from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert.fit.effort import Plan


@pytest.mark.parametrize(("has_a_sink", "tolerance"), [(True, 100), (True, 0), (False, 100)])
def test_first_tokens_that_a_fit_loses_are_restored_unless_that_costs_too_much(
    has_a_sink, tolerance, source, corpus, monkeypatch
):
    """No random model has a sink, so this one is said to have one, and a few tokens count as lost."""
    fit_briefly(monkeypatch, Plan(48, 1, 3, 0, 1, 0, 0, first_tokens=6))
    monkeypatch.setattr("uptrain.convert.fit.sink._LOST_ERROR", 0.1)
    monkeypatch.setattr("uptrain.convert.fit.sink._SHAKY_ERROR", 0.05)
    monkeypatch.setattr("uptrain.convert.fit.job._MOST_KL_AFTER_SINK_REPAIR", tolerance)
    if has_a_sink:
        monkeypatch.setattr("uptrain.convert.fit.sink._sink_depth", lambda *_: 1)
    out = grouped(source, 2, calibration=corpus)
    lost = read_manifest(out).stages[0].results["lost_first_tokens"]

    tokens = torch.arange(tiny.VOCABULARY)[:, None]
    wanted, found = (tiny.load(each)(tokens, output_hidden_states=True).hidden_states[1] for each in (source, out))
    nearly_exact = ((found - wanted).norm(dim=-1) < 0.03 * wanted.norm(dim=-1)).sum()
    if has_a_sink and tolerance:
        assert lost["before"] > 2 and lost["after"] == 0 and nearly_exact >= lost["before"]
    else:
        assert lost["before"] == lost["after"] and bool(lost["after"]) == has_a_sink and nearly_exact == 0


def test_a_latent_that_folds_granites_multiplier_into_its_weights_is_restored_too(corpus, tmp_path, monkeypatch):
    fit_briefly(monkeypatch, Plan(48, 1, 3, 0, 0, 0, 0, first_tokens=6))
    monkeypatch.setattr("uptrain.convert.fit.sink._LOST_ERROR", 0.05)
    monkeypatch.setattr("uptrain.convert.fit.sink._SHAKY_ERROR", 0.02)
    monkeypatch.setattr("uptrain.convert.fit.job._MOST_KL_AFTER_SINK_REPAIR", 100)
    monkeypatch.setattr("uptrain.convert.fit.sink._sink_depth", lambda *_: 1)
    out = shaped(tiny.save(tiny.model("granite"), tmp_path / "source"), "out", latent=12, calibration=corpus)
    lost = read_manifest(out).stages[0].results["lost_first_tokens"]
    assert lost["before"] > 2 and lost["after"] == 0
