import re

import pytest
from lm_eval.api.model import LM
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests import tiny
from uptrain.errors import UserError
from uptrain.evaluation.benchmarks import Benchmark, Harness
from uptrain.settings import EvalSettings


class Scripted(LM):
    """Answers by rule, so that the right score is known."""

    max_length = 2048

    def __init__(self, answer):
        super().__init__()
        self.answer, self.prompts = answer, []

    def generate_until(self, requests):
        self.prompts += [request.args[0] for request in requests]
        return [self.answer(request.args[0]) for request in requests]

    def loglikelihood(self, requests):
        choices = [request.args[1].strip() for request in requests]
        return [(-float(a != b), False) for a, b in zip(self.generate_until(requests), choices, strict=True)]

    loglikelihood_rolling = None


def benchmark(name, data_dir, **options):
    return Benchmark(name, EvalSettings(models=["m"], out="o", data_dir=data_dir, **options))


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


def test_a_limit_scores_the_sampled_questions(data_dir):
    sampled = benchmark("mmlu", data_dir, limit=5)
    score = sampled.score(Scripted(lambda _: "C"))
    assert (score.count, score.total) == (5, 8)
    asked = {(answer.task, answer.question): answer.correct for answer in score.answers}
    assert asked == {(f"mmlu_{part}", n): n == 2 for part, numbers in sampled.sample.items() for n in numbers}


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
