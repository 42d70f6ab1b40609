import json
import re

import pytest
from lm_eval.api.model import LM
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests import tiny
from uptrain.errors import UserError
from uptrain.evaluation import sets
from uptrain.evaluation.backends import Harness
from uptrain.evaluation.benchmarks import Benchmark
from uptrain.evaluation.recall import DEPTHS, Recall
from uptrain.evaluation.writing import Written
from uptrain.settings import EvalSettings


class Scripted(LM):
    """Answers by rule, so that the right score is known."""

    max_length = 2048

    def __init__(self, answer):
        super().__init__()
        self.answer, self.prompts, self.tokenizer = answer, [], tiny.tokenizer()

    def generate_until(self, requests):
        self.prompts += [request.args[0] for request in requests]
        return [self.answer(request.args[0]) for request in requests]

    def loglikelihood(self, requests):
        choices = [request.args[1].strip() for request in requests]
        return [(-float(a != b), False) for a, b in zip(self.generate_until(requests), choices, strict=True)]

    def written(self, prompts):
        return [Written(self.tokenizer.encode(self.answer(self.tokenizer.decode(each.ids))), True) for each in prompts]

    loglikelihood_rolling = None


def benchmark(name, data_dir, **options):
    built = Benchmark(name, EvalSettings(models=["m"], out="o", data_dir=data_dir, **options))
    built.limit_answers(Scripted.max_length // 2)
    return built


def last_number(pattern, prompt):
    return int(re.findall(pattern, prompt)[-1])


RIGHT_ANSWERS = {
    "mmlu": lambda prompt: "ABCD"[last_number(r"of (\d)", prompt)],
    "gsm8k": lambda prompt: f" So:\n#### {last_number('([0-9]) [+]', prompt) + 999:,}",
    "humaneval": lambda prompt: f"    return x + {last_number('add([0-9])', prompt)}\n",
}


@pytest.mark.parametrize(("name", "count", "shots"), [("mmlu", 8, 5), ("gsm8k", 3, 5), ("humaneval", 3, 0)])
@tiny.needs_sandbox
def test_right_answers_score_full_marks(name, count, shots, data_dir):
    model = Scripted(RIGHT_ANSWERS[name])
    score = benchmark(name, data_dir).score(model)
    assert (score.value, score.count, score.total) == (1, count, count)
    assert {prompt.count("Answer: ") for prompt in model.prompts} == {shots}


@pytest.mark.parametrize(
    ("name", "answer", "value"),
    [("mmlu", "A", 1 / 4), ("gsm8k", "#### 1000", 1 / 3), ("humaneval", "    return x", 1 / 3)],
)
@tiny.needs_sandbox
def test_one_fixed_answer_scores_its_share(name, answer, value, data_dir):
    assert benchmark(name, data_dir).score(Scripted(lambda _: answer)).value == pytest.approx(value)


@tiny.needs_sandbox
def test_humaneval_leaves_the_line_break_before_the_body_to_the_model(data_dir):
    def like_smollm(prompt):
        return "" if prompt.endswith("\n") else "\n" + RIGHT_ANSWERS["humaneval"](prompt)

    assert benchmark("humaneval", data_dir).score(Scripted(like_smollm)).value == 1


@tiny.needs_sandbox
def test_humaneval_needs_no_reference_solutions(data_dir):
    problem = {"prompt": "def add1(x):\n", "entry_point": "add1", "test": "def check(f):\n    assert f(1) == 2"}
    tiny.write_jsonl(data_dir / "humaneval/HumanEval.jsonl", [problem])
    assert benchmark("humaneval", data_dir).score(Scripted(RIGHT_ANSWERS["humaneval"])).value == 1


def test_a_limit_scores_the_sampled_questions(data_dir):
    sampled = benchmark("mmlu", data_dir, limit=5)
    score = sampled.score(Scripted(lambda _: "C"))
    assert (score.count, score.total) == (5, 8)
    asked = {(answer.task, answer.question): answer.correct for answer in score.answers}
    assert asked == {(part, n): n == 2 for part, numbers in sampled.sample.items() for n in numbers}


def test_a_malformed_set_is_refused_with_its_line(data_dir):
    (data_dir / "mmlu/test/anatomy_test.csv").write_text("q,w,x,y,z,A\nq,w,x,B\n")
    with pytest.raises(UserError, match=r"anatomy_test\.csv, line 2"):
        benchmark("mmlu", data_dir)


def test_decoding_keeps_the_indent_that_sentencepiece_drops():
    backend = SentencePieceBPETokenizer()
    backend.train_from_iterator(["a   return x"], special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="</s>", unk_token="<unk>")
    ids = tokenizer.encode("a    return x")[len(tokenizer.encode("a")) :]
    assert tokenizer.decode(ids) == "   return x"
    assert Harness(pretrained=tiny.model(), tokenizer=tokenizer).tok_decode(ids) == "    return x"


def test_answers_record_the_question_and_any_truncation(data_dir):
    model = Scripted(lambda _: "B")
    roomy = benchmark("mmlu", data_dir).score(model)
    first = roomy.answers[0]
    assert (first.response, first.expected, roomy.chance) == ("B", "A", 0.25) and "Which, of 0?" in first.asked
    assert roomy.prompts["mmlu_anatomy"] == model.prompts[0]
    model.max_length = 64
    cramped = benchmark("mmlu", data_dir).score(model)
    assert [{answer.truncated for answer in score.answers} for score in (roomy, cramped)] == [{False}, {True}]


def own_task(tmp_path, **config):
    data = tiny.write_jsonl(tmp_path / "own.jsonl", [{"q": f"Is {n} odd?", "odd": n % 2} for n in range(6)])
    config = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "datasets")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": ["no", "yes"],
        "doc_to_target": "odd",
        "metric_list": [{"metric": "acc"}],
    } | config
    (tmp_path / "own.yaml").write_text(json.dumps(config))
    return benchmark("own.yaml", None)


def test_any_lm_eval_task_works(tmp_path):
    score = own_task(tmp_path).score(Scripted(lambda prompt: "yes" if "1" in prompt else "no"))
    assert (score.value, score.chance, score.count) == (4 / 6, 0.5, 6)


def test_a_metric_that_is_no_mean_is_aggregated_as_its_task_says(tmp_path):
    score = own_task(tmp_path, metric_list=[{"metric": "f1"}]).score(Scripted(lambda _: "yes"))
    assert (score.value, score.answers) == (pytest.approx(2 / 3), [])


def test_a_task_that_runs_code_outside_the_sandbox_is_refused(tmp_path):
    with pytest.raises(UserError, match="--unsafe-no-sandbox"):
        own_task(tmp_path, unsafe_code=True)


def read_the_code(prompt):
    key = re.search(r"(\w+) is$", prompt)[1]
    found = re.search(rf"Code {key} is (\d+)", prompt)
    return f" {found[1]}." if found else " none"


def test_recall_fills_each_length_and_puts_the_fact_at_each_depth():
    recall = Recall(EvalSettings(models=["m"], out="o"), tiny.tokenizer(), [600, 4096], context=1000)
    assert recall.score(Scripted(read_the_code)).value == 1
    assert {question.length for question in recall.questions.values()} == {600, 1000}
    for question in recall.questions.values():
        assert 0.85 * question.length < len(tiny.tokenizer()(question.prompt).input_ids) <= question.length - 8
        assert question.prompt.index(question.code) / len(question.prompt) == pytest.approx(question.depth, abs=0.14)
    short_sighted = recall.score(Scripted(lambda prompt: read_the_code(prompt[len(prompt) * 5 // 8 :])))
    assert {answer.depth for answer in short_sighted.answers if answer.correct} == set(DEPTHS[-2:])


@pytest.mark.parametrize("place", [0, 1, 7, -1])
def test_copying_a_code_from_a_fixed_place_scores_only_chance(place):
    recall = Recall(EvalSettings(models=["m"], out="o"), tiny.tokenizer(), [1024, 2048], context=4096)
    score = recall.score(Scripted(lambda prompt: re.findall(r"\d+", prompt)[place]))
    stated = [len(set(re.findall(r"\d+", question.prompt))) for question in recall.questions.values()]
    assert score.chance == pytest.approx(sum(1 / count for count in stated) / 80) and score.chance < 0.02
    assert score.value < 0.1


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace('",', '";').replace(",x,y,z,", ";x;y;z;"),
        lambda text: text.replace('",', '", ').replace(",x,y,z,", ", x, y, z, "),
        lambda text: "Anatomy\n\nquestion,A,B,C,D,answer,\n" + text.replace("\n", ",\n"),
    ],
    ids=["semicolons", "spaces", "title, header and empty column"],
)
def test_mmlu_as_spreadsheets_save_it(resave, data_dir):
    clean, file = sets.mmlu(data_dir), data_dir / "mmlu/test/anatomy_test.csv"
    file.write_text(resave(file.read_text()))
    assert sets.mmlu(data_dir) == clean
