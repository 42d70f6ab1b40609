import numpy as np
import pytest
from scipy import stats

from uptrain.report.comparison import (
    compare,
    mean_interval,
    paired_interval,
    relative_interval,
    share_interval,
    shortfalls,
)
from uptrain.report.results import Answer, ModelResult, Reach, Results, Score, Step, Window
from uptrain.report.summary import flips_table


def compared(*marks, chance=0.25):
    """One model for each list of marks."""

    def model(number, correct):
        answers = [Answer(task="t", question=n, correct=mark, response=f"r{mark}") for n, mark in enumerate(correct)]
        score = Score.of(answers[:: -1 if number else 1], metric="acc", chance=chance, total=len(answers), shots=0)
        names = dict.fromkeys(("label", "model", "fingerprint", "stored_dtype", "compute_dtype"), f"m{number}")
        return ModelResult(**names, parameters=1, kv_bytes_per_token=8 >> number, scores={"mmlu": score})

    results = Results(
        settings={}, versions={}, perplexity_text=None, models=[model(*each) for each in enumerate(marks)]
    )
    compare(results)
    return results


@pytest.mark.parametrize(
    ("count", "gained", "lost"), [(20, 0.05, 0.2), (50, 0.0, 0.03), (200, 0.1, 0.1), (1000, 0.02, 0.05)]
)
def test_the_paired_interval_covers_the_true_difference_95_times_in_100(count, gained, lost):
    samples = np.random.default_rng(0).choice([1, -1, 0], (600, count), p=[gained, lost, 1 - gained - lost])
    covered = np.mean([low <= gained - lost <= high for low, high in map(paired_interval, samples.tolist())])
    assert 0.925 <= covered <= (0.975 if count >= 200 else 1)


def test_the_other_intervals_are_wilsons_and_students():
    assert share_interval(7 / 30, 30) == pytest.approx((0.1179, 0.4093), abs=1e-4)
    means = np.random.default_rng(0).normal(size=9)
    expected = tuple(stats.ttest_1samp(means, 0).confidence_interval())
    assert mean_interval([Window(tokens=511, mean=mean) for mean in means]) == pytest.approx(expected)


def test_the_relative_interval_covers_the_true_rise_95_times_in_100():
    generator, covered = np.random.default_rng(0), []
    for _ in range(600):
        tokens, before = generator.integers(20, 200, 64), generator.gamma(4, 1 / 4, 64)
        after = before + generator.normal(0.5, 0.1, 64)
        low, high = relative_interval(
            *([Window(tokens=n, mean=mean) for n, mean in zip(tokens, each, strict=True)] for each in (before, after))
        )
        covered.append(low <= 0.5 <= high)
    assert 0.925 <= np.mean(covered) <= 0.975


def test_results_from_before_the_solutions_task_still_open(tmp_path):
    results = compared([1, 0], [0, 0])
    old = results.model_dump_json(exclude={"models": {"__all__": {"scores": {"mmlu": {"shortened"}}}}})
    (tmp_path / "results.json").write_text(old)
    assert "shortened" not in old and Results.read(tmp_path) == results


def test_pairing_finds_a_loss_that_the_two_separate_intervals_hide():
    results = compared([1] * 120 + [0] * 80, [1] * 110 + [0] * 90)
    first, second = (model.scores["mmlu"] for model in results.models)
    assert second.interval[1] > first.interval[0]
    assert (second.change.verdict, second.change.flipped) == ("worse", 0.05)
    assert str(results).startswith("m1 has a KV cache 2x smaller, and keeps 92% of MMLU.")
    assert [row[1] for row in flips_table(results).rows] == ["lost", "lost"]
    assert not shortfalls(results.models[1:], 0.9) and shortfalls(results.models[1:], 0.98)


def test_an_equal_score_with_many_flips_is_within_noise():
    results = compared([1] * 60 + [0] * 40, [0] * 40 + [1] * 60)
    assert "within noise" in str(results) and results.models[1].scores["mmlu"].change.flipped == 0.8


@pytest.mark.parametrize(("right", "words"), [(19, "95% of MMLU (within noise)"), (5, "25% of MMLU (at chance)")])
def test_the_headline_says_when_a_kept_share_is_noise_or_guessing(right, words):
    assert words in str(compared([1] * 20, [1] * right + [0] * (20 - right))).splitlines()[0]


@pytest.mark.parametrize(("right", "chance", "words"), [(27, 0.25, "both at chance"), (0, 0, "both score zero")])
def test_a_score_at_chance_is_called_so_and_passes_no_gate(right, chance, words):
    marks = [1] * right + [0] * (100 - right)
    results = compared(marks, marks, chance=chance)
    assert words in str(results) and "keeps" not in str(results)
    assert "can't be judged" in shortfalls(results.models[1:], 0.5)[0]


def test_a_large_loss_on_few_questions_is_never_called_noise():
    text = str(compared([1, 1, 0, 0], [0, 0, 0, 0], chance=0))
    assert "keeps 0% of MMLU (too few samples to be sure)" in text and "within noise" not in text


def test_a_perplexitys_interval_never_reaches_below_1():
    results = compared([1])
    windows = [Window(tokens=511, mean=mean) for mean in (1, 5)]
    score = results.models[0].scores["perplexity"] = Score(metric="perplexity", value=20, count=1022, windows=windows)
    compare(results)
    assert score.interval[0] == 1 and "e+12" in score.in_words(score.interval[1])


def test_the_verdict_says_where_testing_stopped_and_what_the_making_took():
    results = compared([1, 1], [1, 0], chance=0)
    results.reach = Reach(context=32_768, longest=4096, limit="time")
    for model, size in zip(results.models, (2**30, 2**28), strict=True):
        model.kv_bytes, model.scores["mmlu"].answers[0].length = size, 4096
    results.models[1].steps = [Step(method="Trained", tokens=150_000, seconds=5400)]
    text = " ".join(str(results).split())
    assert "4x smaller at 32,768 tokens" in text and "Cache saved: 75%" in text and "Trained 150k 90 min" in text
    assert "only in texts of up to 4,096 tokens, of a context of 32,768. Longer texts take too long" in text
