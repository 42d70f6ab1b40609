import json

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from tests import tiny
from uptrain.cli import main
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.evaluation.solutions import Solutions
from uptrain.report.results import Results
from uptrain.settings import EvalSettings


def scores_of(model, data_dir, tasks="solutions", out="eval", **options):
    return evaluate(EvalSettings(models=[model], tasks=tasks, data_dir=data_dir, out=out, **options)).models[0].scores


@torch.no_grad()
def plain_loss(folder, prompt, solution):
    labels = [-100] * len(prompt) + solution
    return tiny.load(folder)(torch.tensor([prompt + solution]), labels=torch.tensor([labels])).loss.item()


def write_humaneval(data_dir, prompt, solution):
    tiny.write_jsonl(data_dir / "humaneval/HumanEval.jsonl", [{"prompt": prompt, "canonical_solution": solution}])


@pytest.mark.parametrize("bos", [False, True])
def test_the_loss_is_the_mean_over_the_solutions_tokens(bos, data_dir, tmp_path):
    model, tokenizer = tiny.save(tiny.model(), tmp_path / "model", bos=bos), tiny.tokenizer(bos)
    (data_dir / "gsm8k/train.jsonl").unlink()
    nats = tokens = 0
    for n in range(3):
        solution = tokenizer.encode(f" Add.\n#### {n + 999:,}", add_special_tokens=False)
        nats += len(solution) * plain_loss(model, tokenizer.encode(f"Question: {n} + 999?\nAnswer:"), solution)
        tokens += len(solution)
    scores = scores_of(model, data_dir, "gsm8k_loss")
    assert {task: score.value for task, score in scores.items()} == {"gsm8k_loss": pytest.approx(nats / tokens)}


@pytest.mark.parametrize(
    ("merge", "prompt", "solution"),
    [(("\n", " "), ["f", ":"], ["\n ", "x"]), ((":", "\n"), ["f", ":\n"], [" ", "x"])],
    ids=["to the indent", "to the line before"],
)
def test_the_line_break_goes_where_the_tokenizer_joins_it(merge, prompt, solution, source, data_dir):
    vocabulary = {token: n for n, token in enumerate(["</s>", *"f:\n x", "".join(merge)])}
    backend = Tokenizer(models.BPE(vocabulary, [merge]))
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(source)
    write_humaneval(data_dir, "f:\n", " x")
    expected = plain_loss(source, *([vocabulary[token] for token in part] for part in (prompt, solution)))
    assert scores_of(source, data_dir, "humaneval_loss")["humaneval_loss"].value == pytest.approx(expected)


def test_an_encoder_decoder_reads_the_prompt_and_predicts_the_solution(data_dir, tmp_path):
    model = tiny.save(tiny.t5(), tmp_path / "t5")
    write_humaneval(data_dir, "the cat", " sees a dog")
    prompt, solution = (tiny.tokenizer()(text, return_tensors="pt").input_ids for text in ("the cat", " sees a dog"))
    expected = tiny.load(model)(prompt, labels=solution).loss.item()
    assert scores_of(model, data_dir)["humaneval_loss"].value == pytest.approx(expected)


def test_long_problems_are_cut_alike_to_the_shortest_context_and_counted(source, data_dir, tmp_path):
    roomy = tiny.save(tiny.model(max_position_embeddings=512), tmp_path / "roomy")
    prompt, solution = "the old cat" * 20, " sees a dog" * 20
    write_humaneval(data_dir, prompt, solution)
    results = evaluate(EvalSettings(models=[roomy, source], tasks="humaneval_loss", data_dir=data_dir, out="eval"))
    expected = plain_loss(source, tiny.tokenizer().encode(prompt)[-32:], tiny.tokenizer().encode(solution)[:32])
    assert [model.scores["humaneval_loss"].value for model in results.models] == pytest.approx([expected] * 2)
    assert "1 of the problems were cut short" in str(results)


def test_the_change_reaches_the_table_the_page_and_wandb(source, converted, data_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("uptrain.evaluation.tasks.Sandbox", None)
    options = ["--tasks", "solutions", "--data-dir", str(data_dir), "--limit", "2", "--out", "eval"]
    assert main(["eval", str(source), str(converted), *options]) == 0
    before, after = (model.scores for model in Results.read(tmp_path / "eval").models)
    (file,) = tmp_path.glob("eval/wandb/offline-run-*/files/media/table/changes_*")
    terminal, page = capsys.readouterr().out, (tmp_path / "eval/report.html").read_text()
    assert list(after) == ["gsm8k_loss", "humaneval_loss"]
    for task, row in zip(after, json.loads(file.read_text())["data"], strict=True):
        change = f"{after[task].value / before[task].value - 1:+.1%}"
        assert change == row[3] and change in terminal and f">{change}</td>" in page
    assert "a sample of 2 of 3" in terminal


def test_a_seeded_sample_of_64_is_scored_unless_a_limit_is_given(data_dir):
    tiny.write_jsonl(data_dir / "gsm8k/test.jsonl", [{"question": f"{n}?", "answer": "1"} for n in range(100)])

    def problems(**options):
        return Solutions("gsm8k_loss", EvalSettings(models=["m"], out="o", data_dir=data_dir, **options)).problems

    assert [len(set(problems(limit=limit))) for limit in (None, 5, 1000)] == [64, 5, 100]
    assert problems() == problems() != problems(seed=1)


def test_a_second_run_loads_no_model(source, data_dir, monkeypatch):
    first = scores_of(source, data_dir)
    monkeypatch.setattr("uptrain.evaluation.subject.load_model", None)
    assert scores_of(source, data_dir, out="again") == first


def test_a_non_finite_loss_is_an_error(data_dir, tmp_path):
    damaged = tiny.model()
    damaged.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="non-finite"):
        scores_of(tiny.save(damaged, tmp_path / "damaged"), data_dir)


def test_models_with_different_tokenizers_are_not_compared(source, converted, data_dir):
    other = PreTrainedTokenizerFast.from_pretrained(converted)
    other.add_tokens("Question")
    other.save_pretrained(converted)
    with pytest.raises(UserError, match="different tokenizers"):
        evaluate(EvalSettings(models=[source, converted], tasks="solutions", data_dir=data_dir, out="eval"))


@pytest.mark.parametrize(("solution", "message"), [(None, "canonical_solution"), ("", "empty prompt or solution")])
def test_a_problem_without_a_solution_is_refused(solution, message, source, data_dir):
    write_humaneval(data_dir, "def f():\n", solution)
    with pytest.raises(UserError, match=message):
        scores_of(source, data_dir)
