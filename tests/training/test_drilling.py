import pytest
import torch
from pydantic import ValidationError

from tests import launches, tiny
from tests.training.runs import column, interrupt, run
from uptrain.checkpoint.manifest import read_manifest
from uptrain.data.curriculum import PROSE, Curriculum
from uptrain.engine.schedule import Schedule
from uptrain.engine.trainer import Trainer
from uptrain.errors import UserError
from uptrain.settings import TrainSettings
from uptrain.training.corpus import Corpus
from uptrain.training.drilling import reach_of_drills


@pytest.fixture
def batches(monkeypatch):
    seen, real = [], Corpus.batch
    monkeypatch.setattr(Corpus, "batch", lambda *arguments: (seen.append(real(*arguments)), seen[-1])[1])
    return seen


def test_distilling_has_drills_that_reach_the_context(converted, corpus, batches):
    out = run(converted, corpus, context=60)
    assert read_manifest(out).stages[-1].settings["drills"] == 0.5 and any(batch.answers.any() for batch in batches)
    assert 45 < max(batch.positions.max() for batch in batches) < 60


def test_a_context_makes_some_sequences_that_long(converted, corpus, batches):
    run(converted, corpus, context=64, tokens=18 * 128)
    long = [batch for batch in batches if len(batch.positions) == 64]
    assert len(long) == 4 and all(batch.positions.tolist() == list(range(64)) for batch in long)
    assert sum(len(batch.positions) for batch in batches) == 18 * 128


@pytest.mark.parametrize("processes", [1, 2, 3, 8])
def test_long_sequences_are_the_same_for_any_number_of_processes(processes):
    shares = [Schedule(32, 7, 20, joined=3).micro_batches(16, rank, processes, 32) for rank in range(processes)]
    assert len({len(each) for each in shares}) == 1
    found = sorted(list(part) for each in shares for part in each if part)
    assert found == [[112, 113, 114], [115, 116, 117], [118]]


@pytest.mark.parametrize("options", [{"drills": 0}, {"loss": "ce"}])
def test_the_plain_recipes_have_none(options, converted, corpus, batches):
    run(converted, corpus, **options)
    assert len(batches) == 10 and not any(batch.answers.any() or batch.positions.max() >= 32 for batch in batches)


@pytest.mark.parametrize("weights", [(1, 1), (9, 1), (1, 3)])
def test_every_source_of_a_mixture_keeps_its_share_of_prose(weights, converted, corpus, tmp_path, monkeypatch):
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"text": f"{n} " + "#" * 40} for n in range(300)])
    marked, real = [], Curriculum.sequence

    def sequence(self, number, prose, exercises):
        if self.kind(number) == PROSE:
            marked.append("#" in tiny.tokenizer().decode(prose.token_ids))
        return real(self, number, prose, exercises)

    monkeypatch.setattr(Curriculum, "sequence", sequence)
    run(converted, dict(zip((corpus, other), weights, strict=True)))
    assert len(marked) == 20 and sum(marked) == 20 * weights[1] / sum(weights)


@pytest.mark.parametrize("shape", [{}, {"hidden_size": 64}])
def test_another_teachers_sink_is_not_imposed(shape, converted, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("uptrain.engine.first_tokens._SINK_SIZE_OVER_USUAL", 0)
    other = tiny.save(tiny.model(seed=1, **shape), tmp_path / "other")
    assert column(run(converted, corpus, "own"), "lost_first_tokens")
    assert not column(run(converted, corpus, teacher=other), "lost_first_tokens")


def test_drills_that_cannot_be_are_refused(converted, corpus):
    with pytest.raises(ValidationError, match="needs --loss distill"):
        run(converted, corpus, loss="ce", drills="20%")
    with pytest.raises(UserError, match="more than the model's context"):
        run(converted, corpus, context="8k")


def test_under_linear_scaling_drills_reach_as_far_as_a_fit_may():
    config = tiny.model(rope_parameters={"rope_theta": 100.0} | tiny.SCALED_ROPE["linear"]).config
    settings = (TrainSettings(model="model", data="self", tokens=64, out="out", context=n) for n in (None, 128))
    assert [reach_of_drills(each, config) for each in settings] == [64, 128]


def test_damaged_exercises_are_written_again(converted, corpus, monkeypatch, tmp_path):
    interrupt(monkeypatch, 5, converted, corpus, save_every=4)
    file = tmp_path / "out.partial/corpus/exercises/tokens.bin"
    file.write_bytes(bytes(file.stat().st_size))
    tiny.assert_same_weights(run(converted, corpus), run(converted, corpus, "straight"))


def full_disk(*_):
    raise OSError("No space left on device")


@pytest.mark.parametrize("options", [{}, {"target_kl": 1e-9, "save_every": 3}])
def test_a_failure_after_the_last_step_loses_no_training(options, converted, corpus, monkeypatch):
    straight = run(converted, corpus, "straight", **options)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("uptrain.training.job.write_checkpoint", full_disk)
        run(converted, corpus, **options)
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("A step was taken again."))
    tiny.assert_same_weights(run(converted, corpus, **options), straight)


WITH_A_SINK = """
import sys
from uptrain.cli import main
from uptrain.engine import first_tokens
first_tokens._SINK_SIZE_OVER_USUAL = 0
first_tokens._SHAKY, first_tokens._LOST = 0.02, 0.2
sys.exit(main(sys.argv[1:]))
"""


def test_two_processes_guard_first_tokens_as_one_does(converted, corpus, tmp_path, monkeypatch):
    """No random model has a sink, so this one is said to have one. test_launch.py does the same with shards."""
    (tmp_path / "guarded.py").write_text(WITH_A_SINK)
    flags = ["--model", converted, "--data", corpus, "--tokens", 1280, "--seq-len", 32, "--batch-tokens", 128]
    flags += ["--learning-rate", 3e-3, "--out", "two"]
    launches.finish(launches.launch(launches.two("ddp"), "train", *flags, program=["guarded.py"]))
    for name, value in (("_SINK_SIZE_OVER_USUAL", 0), ("_SHAKY", 0.02), ("_LOST", 0.2)):
        monkeypatch.setattr(f"uptrain.engine.first_tokens.{name}", value)
    interrupt(monkeypatch, 6, converted, corpus, save_every=5)
    alone = run(converted, corpus)
    before, after = column(alone, "lost_first_tokens")
    monkeypatch.setattr("uptrain.engine.first_tokens._WEIGHT_OF_A_TOKEN", 0)
    assert after < min(before, column(run(converted, corpus, "unguarded"), "lost_first_tokens")[-1])
    norms = [torch.tensor(column(each, "gradient_norm")) for each in (alone, tmp_path / "two")]
    torch.testing.assert_close(*norms, rtol=launches.ROUNDING, atol=0)


def test_lost_first_tokens_are_mended_at_the_end_and_a_crash_in_that_changes_nothing(converted, corpus, monkeypatch):
    for name, value in (("_SINK_SIZE_OVER_USUAL", 0), ("_SHAKY", 0.02)):
        monkeypatch.setattr(f"uptrain.engine.first_tokens.{name}", value)
    options, real = {"tokens": 384, "save_every": 2}, Trainer.mend_first_tokens
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "mend_first_tokens", lambda self: None)
        unmended = column(run(converted, corpus, "unmended", **options), "lost_first_tokens")[-1]
        patch.setattr(Trainer, "mend_first_tokens", lambda self: (real(self), full_disk()))
        with pytest.raises(OSError, match="No space"):
            run(converted, corpus, **options)
    straight = run(converted, corpus, "straight", **options)
    assert column(straight, "lost_first_tokens")[-1] < unmended
    tiny.assert_same_weights(run(converted, corpus, **options), straight)
