import json
import sys

import pytest
import torch

from tests import launches, tiny
from uptrain.cli import main
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.evaluation.writing import Writer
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
    (file,) = tmp_path.glob("eval/wandb/offline-run-*/files/media/table/comparison_*")
    table = json.loads(file.read_text())
    assert table["columns"] == [
        "model",
        "kv_bytes_per_token",
        "perplexity",
        "kl",
        "long_perplexity",
        "recall",
        "mmlu",
        "gsm8k",
        "humaneval",
    ]
    assert table["data"][1][:3] == [str(converted), 256, results.models[1].scores["perplexity"].value]


def test_answer_tokens_cuts_written_answers_short_and_says_so(source, data_dir):
    whole, cut = (
        evaluate(EvalSettings(models=[source], tasks="gsm8k", data_dir=data_dir, out=str(most), answer_tokens=most))
        for most in (None, 2)
    )
    long, short = (sum(len(each.response) for each in r.models[0].scores["gsm8k"].answers) for r in (whole, cut))
    assert 0 < short < long / 4
    assert "cut off at 2 tokens" in str(cut) and "cut off" not in str(whole)


def test_perplexity_equals_the_plain_computation(source, data_dir):
    ids = tiny.tokenizer()((data_dir / "wikitext2/wiki.test.raw").read_text()).input_ids
    rows = torch.tensor(ids[: 3 * 64]).view(3, 64)
    expected = tiny.load(source)(rows, labels=rows).loss.exp().item()
    assert perplexities(source, data_dir=data_dir) == pytest.approx([expected], rel=1e-4)


def test_text_that_a_model_trained_on_is_scored_on_its_held_out_part(converted, corpus, tmp_path):
    trained = train(TrainSettings(model=converted, data=corpus, tokens=512, out="trained")).out
    perplexities(converted, trained, text=corpus)
    assert Results.read(tmp_path / "eval").perplexity_text.startswith("the held-out part")


def scores_of(*models, out="eval", **options):
    return [model.scores for model in evaluate(EvalSettings(models=models, out=out, **options)).models]


@pytest.mark.parametrize("family", ["qwen2", "cohere", "gpt_neox"])
def test_kl_equals_the_plain_computation_even_after_a_run_without_it(family, data_dir, tmp_path):
    first, second = (tiny.save(tiny.model(family, seed), tmp_path / f"model{seed}") for seed in (0, 1))
    rows = torch.tensor(tiny.tokenizer()((data_dir / "wikitext2/wiki.test.raw").read_text()).input_ids[:192]).view(
        3, 64
    )
    wanted, predicted = (tiny.load(model)(rows).logits[:, :-1].log_softmax(-1) for model in (first, second))
    expected = (wanted.exp() * (wanted - predicted)).sum(-1).mean().item()
    perplexities(first, out="before", data_dir=data_dir)
    scores = scores_of(first, second, first, tasks="kl", windows=3, data_dir=data_dir)
    assert [each["kl"].value for each in scores] == pytest.approx([0, expected, 0], rel=1e-4, abs=1e-7)


def test_answers_survive_an_interruption_and_a_new_run_but_never_serve_other_weights(source, converted, monkeypatch):
    real, asked = Writer._written, []

    def interrupted_once(self, *arguments, **options):
        asked.append(self._model.config.num_key_value_heads)
        if len(asked) == 5:
            raise KeyboardInterrupt
        return real(self, *arguments, **options)

    monkeypatch.setattr(Writer, "_written", interrupted_once)
    options = {"tasks": "recall", "limit": 3, "batch_size": 1}
    with pytest.raises(KeyboardInterrupt):
        scores_of(source, converted, **options)
    before = scores_of(source, converted, **options)
    assert asked == [4, 4, 4, 2, 2, 2, 2]
    tiny.save(tiny.model(seed=2, num_key_value_heads=2), converted)
    after = scores_of(source, converted, out="again", **options)
    assert asked[7:] == [2, 2, 2] and after[0] == before[0] and after[1] != before[1]


def test_answers_are_the_same_at_any_batch_size_and_in_two_processes(data_dir, tmp_path):
    model = tiny.save(tiny.model(max_position_embeddings=512), tmp_path / "model")
    tasks = "mmlu,gsm8k,recall,solutions"
    options = ["eval", str(model), "--tasks", tasks, "--limit", "5", "--data-dir", str(data_dir)]
    two = launches.launch(
        launches.two("ddp"), *options, "--out", "two", "--cache-dir", "shared", program=["-m", "uptrain"]
    )
    for size in "18":
        assert main([*options, "--out", size, "--batch-size", size, "--cache-dir", f"cache{size}"]) == 0
    assert launches.finish(two).count("KV bytes/token") == 1
    assert len(list(tmp_path.glob("shared/*/*.jsonl"))) == 2
    one, eight, together = (Results.read(tmp_path / out).models[0].scores for out in ("1", "8", "two"))
    assert one == eight == together


def test_a_chat_model_is_asked_through_its_template(source, data_dir):
    options = {"tasks": "mmlu", "limit": 1, "data_dir": data_dir, "chat_template": True}
    with pytest.raises(UserError, match="no chat template"):
        scores_of(source, **options)
    (source / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    (prompt,) = scores_of(source, **options)[0]["mmlu"].prompts.values()
    assert (prompt.count("<user>"), prompt.count("<assistant>")) == (6, 5)


def test_min_retention_sets_the_exit_status(converted, corpus, capsys):
    trained = str(
        train(TrainSettings(model=converted, data=corpus, tokens=4096, loss="ce", learning_rate=1e-2, out="t")).out
    )
    options = ["--tasks", "perplexity", "--text", str(corpus), "--min-retention", "0.98", "--out"]
    assert main(["eval", trained, trained, *options, "same"]) == 0
    assert main(["eval", trained, str(converted), trained, *options, "worse"]) == 3
    assert f"FAILED: {converted} keeps" in capsys.readouterr().out


def test_vllm_is_required_before_any_work(source, corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(UserError, match="needs vLLM"):
        perplexities(source, text=corpus, backend="vllm")


def test_model_names_stay_text(corpus, tmp_path, capsys):
    name = r"<img src=x> [bold] $\bad{$"
    tiny.save(tiny.model(), tmp_path / name)
    assert main(["eval", name, "--tasks", "perplexity", "--text", str(corpus), "--out", "eval"]) == 0
    assert name in capsys.readouterr().out
    page = (tmp_path / "eval/report.html").read_text()
    assert "&lt;img src=x&gt;" in page and "<img src=x" not in page


def test_a_project_without_a_login_fails_at_once(source, corpus):
    with pytest.raises(UserError, match="wandb login"):
        perplexities(source, text=corpus, wandb_project="mine")


def test_a_missing_set_fails_before_any_scoring(source, data_dir, tmp_path):
    (data_dir / "gsm8k/train.jsonl").unlink()
    with pytest.raises(UserError, match=r"lacks .*train\.jsonl"):
        evaluate(EvalSettings(models=[source], out="eval", data_dir=data_dir))
    assert not list(tmp_path.glob("eval*"))


def test_each_window_starts_with_bos_if_the_tokenizer_adds_it_and_only_once(tmp_path):
    model, text = tiny.save(tiny.model(), tmp_path / "model", bos=True), " ".join(tiny.sentences(30))
    (tmp_path / "plain.txt").write_text(text)
    (tmp_path / "marked.txt").write_text(f"<|endoftext|>{text}")
    rows = torch.nn.functional.pad(torch.tensor(tiny.tokenizer()(text).input_ids[: 3 * 63]).view(3, 63), (1, 0))
    expected = tiny.load(model)(rows, labels=rows).loss.exp().item()
    for name in ("plain", "marked"):
        assert perplexities(model, out=name, text=f"{name}.txt") == pytest.approx([expected], rel=1e-4)


def test_recall_is_reported_at_the_length_that_was_run_and_with_its_chance(source):
    results = evaluate(EvalSettings(models=[source], out="eval", tasks="recall", recall_lengths="4k", limit=2))
    assert all(words in str(results) for words in ("prompts of 64 tokens", "chance is", "2 of the problems were cut"))
