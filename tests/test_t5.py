"""T5's own conformance: it has an encoder, two attentions in each block, and another task."""

import pytest
import torch

from tests import launches, tiny
from tests.conversions import divergence, fit_briefly, grouped
from tests.training.runs import column, run
from uptrain.convert import convert
from uptrain.convert.fit.effort import Plan
from uptrain.data.spans import SpanCorruption
from uptrain.engine.losses import Predictions
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.settings import ConvertSettings, EvalSettings

IDS = torch.randint(1, 200, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["tied", "untied"])
def source(request, tmp_path, monkeypatch):
    fit_briefly(monkeypatch, Plan(48, 2, 6, 8))
    return tiny.save(tiny.t5(untied=request.param == "untied"), tmp_path / "source")


def corruption(model):
    return SpanCorruption(tiny.tokenizer(), model.config)


def loss_on_new_text(folder, source):
    batch = corruption(tiny.load(source))([tiny.tokenizer()(" ".join(tiny.sentences(9, seed=9))).input_ids])
    return divergence(folder, source, **batch.inputs)


def test_as_many_groups_as_heads_changes_no_logit(source, corpus):
    for out in (grouped(source, 4, "pooled"), grouped(source, 4, "fitted", calibration=corpus)):
        torch.testing.assert_close(tiny.logits(out), tiny.logits(source), atol=2e-3, rtol=0)


def test_the_parameter_counts_are_those_of_the_loaded_models(source):
    conversion = convert(ConvertSettings(model=source, groups=2, out="pooled"))
    assert conversion.parameters == tuple(tiny.load(each).num_parameters() for each in (source, conversion.out))


def test_both_caches_halve_the_encoder_stays_and_generation_is_right(source, corpus):
    pooled, fitted = grouped(source, 2, "pooled"), grouped(source, 2, "fitted", calibration=corpus)
    assert loss_on_new_text(fitted, source) < loss_on_new_text(pooled, source)
    before, after = tiny.weights(source), tiny.weights(fitted)
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items() if "decoder.block" not in name)

    model, mask = tiny.load(fitted), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    padded = model.generate(IDS * mask, attention_mask=mask, return_dict_in_generate=True, **options)
    for cache in (padded.past_key_values.self_attention_cache, padded.past_key_values.cross_attention_cache):
        assert {(layer.keys.shape[1], layer.values.shape[1]) for layer in cache.layers[:2]} == {(2, 2)}
    eager = tiny.load(fitted, attn_implementation="eager")
    for row, start in enumerate((0, 4)):
        assert torch.equal(padded.sequences[row], eager.generate(IDS[None, row, start:], use_cache=False, **options)[0])


@pytest.mark.parametrize("options", [{}, {"weights": "lora"}, {"loss": "ce"}])
def test_training_lowers_the_loss(source, corpus, options):
    pooled = grouped(source, 2, "pooled")
    trained = run(pooled, corpus, **options)
    before, after = column(trained, "held_out_loss" if "loss" in options else "held_out_kl")
    assert after < before and (
        "loss" in options or loss_on_new_text(trained, source) < loss_on_new_text(pooled, source)
    )
    assert tiny.weights(trained).keys() == tiny.weights(pooled).keys()


@pytest.mark.parametrize("source", ["tied"], indirect=True)
def test_two_sharded_processes_agree_with_one(source, corpus):
    pooled = grouped(source, 2, "pooled")
    options = "--tokens 512 --seq-len 32 --batch-tokens 128 --learning-rate 3e-3 --out sharded"
    launches.finish(launches.launch(launches.two("fsdp"), "--model", pooled, "--data", corpus, *options.split()))
    alone = run(pooled, corpus, tokens=512)
    assert column(alone.with_name("sharded"), "loss") == pytest.approx(column(alone, "loss"), rel=2e-2)


def test_a_padded_batch_gives_the_logits_of_separate_documents(source):
    model, documents = tiny.load(source), [list(range(1, length)) for length in (60, 2, 25)]
    alone = [model(**corruption(model)([ids]).inputs).logits[0] for ids in documents]
    together = Predictions.of(model, corruption(model)(documents)).log_probabilities(slice(None))
    torch.testing.assert_close(together, torch.cat(alone).log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [1, 2, 7, 100, 4000])
def test_putting_the_spans_back_restores_the_text(length):
    ids = [1 + number % 200 for number in range(length)]
    batch = corruption(tiny.t5())([ids])
    targets = batch.labels[:-1]
    pieces = targets.tensor_split((targets > 200).nonzero()[1:, 0])
    spans = {piece[0].item(): piece[1:].tolist() for piece in pieces}
    assert [each for token in batch.token_ids[0, :-1].tolist() for each in spans.get(token, [token])] == ids
    assert sum(map(len, spans.values())) == max(1, round(0.15 * length))


def test_eval_scores_span_corruption_and_lm_evals_tasks(source, data_dir):
    models, tasks = [source, grouped(source, 2, "pooled")], "perplexity,kl,mmlu,gsm8k"
    results = evaluate(EvalSettings(models=models, tasks=tasks, windows=1, limit=1, data_dir=data_dir, out="eval"))
    text = (data_dir / "wikitext2/wiki.test.raw").read_text()
    batch = corruption(tiny.load(source))([tiny.tokenizer()(text).input_ids[:64]])
    for folder, model in zip(models, results.models, strict=True):
        expected = tiny.load(folder)(batch.token_ids, labels=batch.targets).loss.exp().item()
        assert model.scores["perplexity"].value == pytest.approx(expected, rel=1e-4)
    assert [model.kv_bytes_per_token for model in results.models] == [512, 256]
    assert results.models[1].scores["kl"].value > 0


def test_what_t5_cannot_do_is_refused_with_the_reason(source, corpus):
    with pytest.raises(UserError, match="rules out wider heads"):
        grouped(source, 2, "wide", calibration=corpus, widen=2)
    with pytest.raises(UserError, match="writes no free text"):
        grouped(source, 2, "fitted", method="fit")
    with pytest.raises(UserError, match="writes no free text"):
        run(grouped(source, 2, "pooled"), "self")
