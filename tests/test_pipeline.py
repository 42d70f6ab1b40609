import hashlib
import json
import re
import shutil
from collections import Counter

import pytest

from tests import tiny
from uptrain.cli import main
from uptrain.report.results import Results


@pytest.fixture
def run(source, corpus, tmp_path):
    """Runs a recipe, and returns the stages that it wrote anew."""
    (tmp_path / "mine.yaml").write_text(
        f"model: {source}\nconvert: {{groups: 2}}\ntrain: {{data: {corpus}, tokens: 1024}}\n"
        "eval: {tasks: perplexity, text: self, windows: 2}"
    )

    def stamps():
        return {(file.parent.name, file.stat().st_mtime_ns) for file in tmp_path.glob("runs/mine/*/*.json")}

    def changed(*flags):
        before = stamps()
        assert main(["run", "mine.yaml", *flags]) == 0
        return {stage for stage, _ in stamps() - before if ".old-" not in stage}

    return changed


def test_a_rerun_repeats_only_what_changed_and_keeps_the_old_results(run, corpus, tmp_path, capsys):
    assert run() == {"converted", "uptrained", "eval"}
    table = capsys.readouterr().out
    assert re.search(r"^original .*\nconverted .*\nuptrained ", table, re.MULTILINE)
    assert run() == set()
    assert capsys.readouterr().out == table
    assert run("--windows", "3") == {"eval"}
    assert run("--windows", "3", "--tokens", "512") == {"uptrained", "eval"}
    assert (tmp_path / "runs/mine/uptrained.old-1/model.safetensors").exists()
    corpus.write_text(corpus.read_text().replace("cat", "dog"))
    assert run("--windows", "3", "--tokens", "512") == {"uptrained", "eval"}


def test_new_source_weights_repeat_everything(run, source):
    run()
    tiny.save(tiny.model(seed=1), source)
    assert run() == {"converted", "uptrained", "eval"}


@pytest.mark.parametrize(
    "flags",
    [
        *("--data absent.txt", "--tasks mmlu --data-dir absent", "--seq-len 4096", "--groups 3"),
        *("--round-first q4_0", "--round-others q4_0", "--assistant-only"),
    ],
)
def test_a_mistake_in_any_stage_shows_before_the_first_starts(flags, run, tmp_path):
    assert main(["run", "mine.yaml", *flags.split()]) == 1
    assert not (tmp_path / "runs").exists()


def test_a_launch_on_several_processes_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["run", "demo"]) == 1 and "takes one process" in capsys.readouterr().err


def test_a_folder_that_the_run_did_not_write_is_left_alone(run, tmp_path, capsys):
    mine = tiny.write_jsonl(tmp_path / "runs/mine/eval/notes.jsonl", ["keep"])
    assert main(["run", "mine.yaml"]) == 1
    assert "already exists" in capsys.readouterr().err and mine.exists()


@tiny.needs_sandbox
def test_the_demo_recipe_runs_with_the_benchmarks(source, data_dir, tmp_path):
    flags = f"--tokens 1k --seq-len 32 --tasks perplexity,mmlu,gsm8k,humaneval --data-dir {data_dir} --limit 1"
    assert main(["run", "demo", "--model", str(source), *flags.split()]) == 0
    assert [len(model.scores) for model in Results.read(tmp_path / "runs/demo/eval").models] == [4, 4, 4]


def test_a_record_from_before_a_setting_existed_is_still_up_to_date(run, tmp_path):
    run()
    file = tmp_path / "runs/mine/uptrain-run.json"
    record = json.loads(file.read_text())
    for key in ("cache", "server", "latent", "rope_dim", "context"):
        del record["stages"]["converted"][key]
    file.write_text(json.dumps(record))
    assert run() == set()


@pytest.mark.parametrize("saw_it_finish", [True, False])
@pytest.mark.parametrize(
    ("stage", "command"),
    [
        ("converted", "convert --groups 1"),
        ("converted", "convert other"),
        ("uptrained", "train --seed 1"),
        ("eval", "eval other"),
    ],
)
def test_a_stage_that_was_made_from_something_else_is_made_again(stage, command, saw_it_finish, run, tmp_path):
    run()
    tiny.save(tiny.model(seed=1), tmp_path / "other")
    shutil.rmtree(tmp_path / "runs/mine" / stage)
    assert main([*command.split(), "--recipe", "mine.yaml"]) == 0
    if not saw_it_finish:
        file = tmp_path / "runs/mine/uptrain-run.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"outputs": {}}))
    assert run() == {stage}


def test_moved_inputs_and_outputs_are_still_up_to_date(run, source, corpus, tmp_path, capsys):
    run()
    for old, new in ((source, "renamed"), (corpus, "renamed.jsonl"), (tmp_path / "runs/mine", "moved")):
        old.rename(new)
    flags = ["--model", "renamed", "--data", "renamed.jsonl", "--out", "moved", "--save-every", "7"]
    run(*flags)
    assert capsys.readouterr().err.count("is up to date") == 3
    run(*flags, "--tokens", "512")  # Which needs the teacher.


def test_other_weights_in_a_mixture_or_other_test_sets_repeat_their_stage(run, corpus, data_dir):
    flags = ["--tasks", "gsm8k_loss", "--data-dir", str(data_dir), "--data"]
    run(*flags, f"{corpus}=1,self=1")
    assert run(*flags, f"{corpus}=3,self=1") == {"uptrained", "eval"}
    tiny.write_jsonl(data_dir / "gsm8k/test.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}])
    assert run(*flags, f"{corpus}=3,self=1") == {"eval"}


def test_each_input_is_hashed_and_checked_once(run, monkeypatch):
    calls, real_digest = Counter(), hashlib.file_digest

    def file_digest(stream, name):
        calls[stream.name] += stream.name.endswith((".safetensors", ".jsonl"))
        return real_digest(stream, name)

    monkeypatch.setattr(hashlib, "file_digest", file_digest)
    monkeypatch.setattr("uptrain.runtime.digests._FRESH_NANOSECONDS", 0)
    for stage in ("convert", "training", "evaluation"):
        monkeypatch.setattr(f"uptrain.{stage}.job.check_inputs", lambda *_: pytest.fail("It was checked again."))
    run()
    assert list((+calls).values()) == [1] * 4  # Three models and the text.
