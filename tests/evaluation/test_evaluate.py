import json

import pytest
import torch

from tests import tiny
from uptrain.cli import main
from uptrain.errors import UserError
from uptrain.evaluation import evaluate, job
from uptrain.report.results import Results
from uptrain.settings import EvalSettings, TrainSettings
from uptrain.training import train


def perplexities(*models, out="eval", **options):
    results = evaluate(EvalSettings(models=models, out=out, tasks="perplexity", windows=3, **options))
    return [model.scores["perplexity"].value for model in results.models]


@tiny.needs_sandbox
def test_every_task_runs_and_reaches_the_table_the_files_and_wandb(source, converted, data_dir, tmp_path, capsys):
    assert (
        main(["eval", str(source), str(converted), "--data-dir", str(data_dir), "--limit", "2", "--out", "eval"]) == 0
    )
    results = Results.read(tmp_path / "eval")
    assert [model.kv_bytes_per_token for model in results.models] == [512, 256]
    for model in results.models:
        assert [model.scores[task].count for task in ("mmlu", "gsm8k", "humaneval")] == [2, 2, 2]
    for view in (capsys.readouterr().out, (tmp_path / "eval/report.html").read_text()):
        assert str(results.models[1].scores["perplexity"]) in view and "a sample of 2 of 8 questions" in view
    (file,) = tmp_path.glob("eval/wandb/offline-run-*/files/media/table/comparison*")
    table = json.loads(file.read_text())
    assert table["columns"] == ["model", "kv_bytes_per_token", "perplexity", "mmlu", "gsm8k", "humaneval"]
    assert table["data"][1][:3] == [str(converted), 256, results.models[1].scores["perplexity"].value]


def test_perplexity_equals_the_plain_computation(source, data_dir):
    ids = tiny.tokenizer()((data_dir / "wikitext2/wiki.test.raw").read_text()).input_ids
    rows = torch.tensor(ids[: 3 * 64]).view(3, 64)
    expected = tiny.load(source)(rows, labels=rows).loss.exp().item()
    assert perplexities(source, data_dir=data_dir) == pytest.approx([expected], rel=1e-4)


def test_text_that_a_model_trained_on_is_scored_on_its_held_out_part(converted, corpus, tmp_path):
    trained = train(TrainSettings(model=converted, data=corpus, tokens=512, out="trained")).out
    perplexities(converted, trained, text=corpus)
    assert Results.read(tmp_path / "eval").perplexity_text.startswith("the held-out part")


def test_finished_scores_survive_an_interruption_but_never_serve_other_weights(source, converted, corpus, monkeypatch):
    real, scored = job.perplexity, []

    def interrupted_once(model, *arguments):
        scored.append(model.config.num_key_value_heads)
        if len(scored) == 3:
            raise KeyboardInterrupt
        return real(model, *arguments)

    other = tiny.save(tiny.model(seed=1, num_key_value_heads=1), source.parent / "other")
    monkeypatch.setattr(job, "perplexity", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        perplexities(source, converted, other, text=corpus)
    tiny.save(tiny.model(seed=2, num_key_value_heads=2), converted)
    perplexities(source, converted, other, text=corpus)
    assert scored == [4, 2, 1, 2, 1]


def test_model_names_stay_text(corpus, tmp_path, capsys):
    name = "<img src=x> [bold]"
    tiny.save(tiny.model(), tmp_path / name)
    assert main(["eval", name, "--tasks", "perplexity", "--text", str(corpus), "--out", "eval"]) == 0
    assert name in capsys.readouterr().out
    page = (tmp_path / "eval/report.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img" not in page


def test_a_project_without_a_login_fails_at_once(source, corpus):
    with pytest.raises(UserError, match="wandb login"):
        perplexities(source, text=corpus, wandb_project="mine")


def test_a_missing_set_fails_before_any_scoring(source, data_dir, tmp_path):
    (data_dir / "gsm8k/train.jsonl").unlink()
    with pytest.raises(UserError, match=r"lacks .*train\.jsonl"):
        evaluate(EvalSettings(models=[source], out="eval", data_dir=data_dir))
    assert not list(tmp_path.glob("eval*"))
