"""Sliding windows and their sinks. What all targets share is in test_every_target.py."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from tests import tiny
from tests.conversions import fit_briefly, shaped
from tests.training.runs import run
from uptrain.checkpoint.attention import causal_attention
from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.config import longest_context_of
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_manifest
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.servers import layers_added_by_vllm
from uptrain.cli import main
from uptrain.convert.fit import statistics, trials
from uptrain.convert.fit.effort import Plan
from uptrain.convert.fit.job import METHOD
from uptrain.convert.fit.statistics import StatisticsSum
from uptrain.data.packed import Packed
from uptrain.engine.pair import Pair
from uptrain.errors import UserError
from uptrain.settings import TrainSettings
from uptrain.targets.solving.attention import FIRST_TOKEN_WEIGHT, Projections, Statistics
from uptrain.targets.solving.rotation import Rows
from uptrain.targets.solving.sinks import NO_SINK, with_sinks
from uptrain.training.drilling import schedule_for


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    fit_briefly(monkeypatch, Plan(window=48, held_out=1, calibration=4, steps=1))


def plain_attention(query, key, value, window=None, sinks=None):
    """[heads, tokens, width], with scores at a scale of 1."""
    key, value = (each.repeat_interleave(len(query) // len(each), dim=0) for each in (key, value))
    distances = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
    scores = (query @ key.mT).masked_fill((distances < 0) | (distances >= (window or 10**9)), -torch.inf)
    kept = 1 if sinks is None else (scores.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
    return scores.softmax(-1) @ value * kept


@pytest.mark.parametrize("window", [None, 3, 7, 40])
def test_attention_in_pieces_has_the_plain_outputs_and_gradients(window, monkeypatch):
    monkeypatch.setattr("uptrain.checkpoint.attention._QUERIES_AT_ONCE", 5)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(4, 18, 8), (2, 18, 8), (2, 18, 8), (4,)]]
    query, key, value, sinks = inputs
    found = causal_attention(2 * query[None], key[None], value[None], 0.5, window, sinks)[0]
    wanted = plain_attention(query, key, value, window, sinks)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, wanted)))


def test_after_a_jump_a_window_sees_only_the_last_few_tokens_before_it(monkeypatch):
    monkeypatch.setattr("uptrain.checkpoint.attention._SEEN_ACROSS_A_JUMP", 3)
    positions, nothing = torch.tensor([[0, 1, 2, 3, 100, 101, 102, 103]]), torch.zeros(1, 1, 8, 8)
    shares = causal_attention(nothing, nothing, torch.eye(8)[None, None], 1.0, 16, torch.zeros(1), positions)[0, 0]
    assert (shares > 0).int().argmax(1).tolist() == [0, 0, 0, 0, 2, 3, 4, 4]


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_logit_stands_for_a_sink_whose_score_follows_the_query(seed):
    torch.manual_seed(seed)
    inputs, rows = torch.randn(4000, 13), Rows.of(torch.zeros(0, dtype=torch.long), 4)
    inputs[:, 0], inputs[:, -1], inputs[0] = 0, 1, torch.eye(13)[[0, -1]].sum(0)
    query, key, value, output = (torch.randn(shape) / 4 for shape in [(16, 13), (8, 13), (8, 13), (12, 17)])
    query[:, -1], key[:, 0] = 1, 2  # The first token draws most of the attention, by how much depending on the query.
    moment = (inputs[1:].T @ inputs[1:] / 3999 + FIRST_TOKEN_WEIGHT * inputs[0].outer(inputs[0])) / 1.1
    known = Statistics(moment, moment, None, None, None, inputs[0], sink_shares=torch.ones(4))

    def outputs(matrices, text, **options):
        heads = ((text @ each.T).unflatten(1, (-1, 4)).transpose(0, 1) for each in matrices[:3])
        mixed = plain_attention(*heads, **options).transpose(0, 1).flatten(1)
        return mixed @ matrices[3][:, :-1].T + matrices[3][:, -1]

    source = Projections(query, key, value, output)
    shifted, sinks = with_sinks(source, rows, torch.zeros(0), known, 16, 1.0)
    # Far into a text, the window and the logit give what the source gives for the first token and that window.
    wanted = outputs(source, inputs[[0, *range(24, 40)]])[-1]
    torch.testing.assert_close(outputs(shifted, inputs[:40], window=16, sinks=sinks)[-1], wanted, atol=0.02, rtol=0)
    assert (outputs(source, inputs[:40], window=16)[-1] - wanted).abs().max() > 0.2
    early = outputs(shifted, inputs[:16], window=16, sinks=sinks) - outputs(source, inputs[:16])
    assert early[8:].abs().mean() < 0.02
    same, none = with_sinks(source, rows, torch.zeros(0), known._replace(sink_shares=torch.zeros(4)), 16, 1.0)
    assert same is source and (none == NO_SINK).all()


@pytest.mark.parametrize("family", ["llama", "granite", "phi3"])
def test_a_trial_of_the_last_layer_has_the_kl_of_the_checkpoint_that_is_written(family, corpus, tmp_path, monkeypatch):
    """No later layer reads what that one changes earlier in the text."""
    monkeypatch.setattr("uptrain.targets.solving.sinks._LEAST_SHARE_OF_A_SINK", 0)
    monkeypatch.setattr("uptrain.convert.fit.job.METHOD", replace(METHOD, target_kl=1e9, guards_first_tokens=False))
    text = Packed.document(torch.randint(tiny.VOCABULARY, (40,), generator=torch.Generator().manual_seed(0)))
    tried, real_read, real_losses = [], trials._read, trials._losses
    monkeypatch.setattr(trials, "_BEFORE", 12)
    monkeypatch.setattr(trials, "_read", lambda model, texts, scratch: real_read(model, [text], scratch))
    monkeypatch.setattr(trials, "_losses", lambda *given: (tried.append(real_losses(*given)), torch.tensor([1, 0]))[1])
    model = tiny.model(family, **tiny.VARIANTS.get(family, {}) | {"partial_rotary_factor": 1.0})
    out = shaped(tiny.save(model, tmp_path / "source"), "out", window=16, calibration=corpus)
    wanted, found = (each(text.token_ids[None]).logits[0, -12:].log_softmax(-1) for each in (model, tiny.load(out)))
    assert tried[0][1].item() == pytest.approx((wanted.exp() * (wanted - found)).sum(-1).mean().item(), rel=1e-2)


def test_of_two_layers_that_stand_in_for_each_other_one_keeps_its_sight(tmp_path, monkeypatch):
    def losses(model, texts, left, sight):
        """Layers 0 and 1 each cost nothing alone, and much together."""
        return torch.tensor([9.0 * (len({0, 1} & {*left} - {layer}) == 0) + (layer > 1) * layer for layer in left])

    monkeypatch.setattr(trials, "_losses", losses)
    model = BlockwiseModel(
        open_checkpoint(locate(str(tiny.save(tiny.model(num_hidden_layers=4), tmp_path / "deep")))), torch.device("cpu")
    )
    assert trials.cheapest_layers(model, [], tmp_path, 2, None) == [0, 2]


@pytest.mark.parametrize("idle", [0, 1])
def test_the_layer_that_needs_distance_least_gets_the_window(idle, corpus, tmp_path):
    model = tiny.model()
    model.model.layers[idle].self_attn.o_proj.weight.data *= 0.01
    out = shaped(tiny.save(model, tmp_path / "source"), "out", window=16, calibration=corpus)
    assert tiny.config_of(out)["layer_types"].index("sliding_attention") == idle
    card = (out / "README.md").read_text()
    assert "a window of 16 tokens in 1 layers" in card and "KV heads merged" not in card
    assert "llama-server --model" in card and "vLLM can't run this model: its kernels need a head width" in card
    assert "fp8" not in card and "q8_0" not in card  # No server that runs it can round heads this narrow.
    with pytest.raises(UserError, match="has windows and sinks already"):
        shaped(out, "again", groups=1)


@pytest.mark.parametrize(
    ("family", "options"),
    [("granite", tiny.VARIANTS["granite"]), ("mistral", {}), ("qwen2", {}), ("phi3", {"partial_rotary_factor": 1.0})],
)
def test_each_source_is_exact_within_a_window_as_long_as_its_context(family, options, corpus, tmp_path):
    model, window = tiny.model(family, **options), 24 if family == "mistral" else 64
    out = shaped(tiny.save(model, tmp_path / "source"), "out", window=window, calibration=corpus)
    torch.testing.assert_close(tiny.logits(out, 24), tiny.logits(model, 24), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("rope", "options", "note"),
    [
        ({}, {"window": 32, "context": 32}, "the window covers the context, so the output takes only 32 tokens"),
        (tiny.SCALED_ROPE["linear"], {"window": 32}, "the fit allows for 128 tokens"),
        (tiny.SCALED_ROPE["linear"], {"window": 64, "context": 64}, "so the output takes only 64 tokens"),
    ],
)
def test_a_context_other_than_the_sources_is_explained(rope, options, note, corpus, tmp_path, caplog):
    source = tiny.save(tiny.model(rope_parameters={"rope_theta": 100.0} | rope), tmp_path / "source")
    config = AutoConfig.from_pretrained(shaped(source, "out", calibration=corpus, **options))
    assert note in caplog.text and "own sliding window" not in caplog.text
    assert f" {longest_context_of(config)} tokens" in note


def test_after_training_the_suggested_check_reaches_beyond_the_window(source, corpus, capsys):
    fitted = shaped(source, "fitted", window=24, calibration=corpus)
    options = ["--model", fitted, "--data", corpus, "--tokens", 128, "--batch-tokens", 64, "--out", "trained"]
    assert main(["train", *map(str, options)]) == 0
    assert "perplexity,kl,long_perplexity,recall" in capsys.readouterr().out


def test_head_norms_are_replaced_and_their_cost_is_reported(corpus, tmp_path):
    source = tiny.save(tiny.model("qwen3", **tiny.VARIANTS["qwen3"]), tmp_path / "source")
    out = shaped(source, "out", window=16, groups=2, calibration=corpus)
    assert read_manifest(out).stages[-1].results["held_out_kl_of_linear_source"] > 0


def test_a_context_adds_a_long_text_of_which_only_some_queries_are_scored(source, corpus, monkeypatch):
    fit_briefly(monkeypatch, Plan(window=16, held_out=1, calibration=4, steps=1))
    monkeypatch.setattr(statistics, "_MOST_TOKENS_IN_FULL", 32)
    monkeypatch.setattr(statistics, "_SAMPLED_QUERIES", 16)
    seen, real = [], StatisticsSum.add
    monkeypatch.setattr(StatisticsSum, "add", lambda self, batch: (seen.append(batch), real(self, batch)))
    shaped(source, "out", window=16, context=60, calibration=corpus)
    assert seen[-1].positions.tolist() == list(range(60)) and len(statistics._queries(seen[-1].answers)) <= 16


@pytest.mark.parametrize(("windowed", "full", "added"), [(14, 10, 4), (12, 12, 0), (18, 6, 0), (15, 9, 0), (5, 19, 1)])
def test_vllms_padding(windowed, full, added):
    assert layers_added_by_vllm(windowed, full) == added


def test_training_measures_its_loss_beyond_the_window(source, corpus, monkeypatch):
    fitted, seen, real = shaped(source, "fitted", window=24, calibration=corpus), [], Pair.totals
    monkeypatch.setattr(Pair, "totals", lambda self, batch: (seen.append(batch), real(self, batch))[1])
    run(fitted, corpus, tokens=128, seq_len=16)
    assert max(batch.positions.diff().max() for batch in seen) > 24


@pytest.mark.parametrize(("tokens", "length"), [("32k", 1024), ("4k", 512)])
def test_sequences_outgrow_the_window_unless_that_leaves_too_few_steps(tokens, length):
    settings = TrainSettings(model="any", out="out", tokens=tokens, weights="adapters")
    config = AutoConfig.for_model("granite_swa", sliding_window=512, max_position_embeddings=8192)
    assert schedule_for(settings, config).seq_len == length
