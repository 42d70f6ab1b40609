"""What release 0.1.0 wrote still opens. make.py made the archive."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.conversions import grouped
from tests.released.make import ARCHIVE, FOLDER
from uptrain.checkpoint.manifest import read_manifest
from uptrain.cli import main
from uptrain.report.page import render_page
from uptrain.report.results import Results

TRAIN = ["train", "--recipe", "recipe.yaml"]


@pytest.fixture(autouse=True)
def unpacked(isolated, tmp_path):
    """As if it had been made here."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in [Path("recipe.yaml"), *Path("run").rglob("*.json")]:
        file.write_text(file.read_text().replace(str(FOLDER), str(tmp_path)))


def test_a_checkpoint_opens_whole_and_scores_as_it_did():
    manifest, stored = read_manifest(Path("run/uptrained")), json.loads(Path("run/uptrained/uptrain.json").read_text())
    assert [stage.results for stage in manifest.stages] == [stage["results"] for stage in stored["stages"]]
    assert main(["eval", "--recipe", "recipe.yaml", "--out", "again"]) == 0
    then, now = (Results.read(Path(folder)) for folder in ("run/eval", "again"))
    assert now.perplexity_text.startswith("the held-out part")
    assert now.models[-1].training_curve == then.models[-1].training_curve
    for old, new in zip(then.models, now.models, strict=True):
        assert new.scores["perplexity"].value == pytest.approx(old.scores["perplexity"].value, rel=1e-4)


def test_results_open_whole():
    results, stored = Results.read(Path("run/eval")), json.loads(Path("run/eval/results.json").read_text())
    assert results.model_dump(mode="json", exclude_unset=True) == stored
    score = str(results.models[-1].scores["perplexity"])
    assert score in str(results) and score in render_page(results)


def test_an_unfinished_run_resumes_to_the_weights_that_the_release_reached(capsys, tmp_path):
    assert main([*TRAIN, "--out", "unfinished"]) == 0
    assert "Resuming from step 4." in capsys.readouterr().err
    reached, wanted = (tiny.weights(Path(folder)) for folder in ("unfinished", "run/uptrained"))
    torch.testing.assert_close(reached, wanted, rtol=0, atol=2e-4)
    assert not tiny.files_that_mention(tmp_path, Path("unfinished"))


def test_an_unfinished_run_still_notices_other_data(capsys):
    Path("text.jsonl").write_text(Path("text.jsonl").read_text().replace("cat", "dog"))
    assert main([*TRAIN, "--out", "unfinished"]) == 1
    assert "data was 1 file" in capsys.readouterr().err


def test_a_finished_run_is_up_to_date_until_something_changes(capsys):
    assert main(["run", "recipe.yaml"]) == 0
    assert capsys.readouterr().err.count("is up to date") == 3
    assert main(["run", "recipe.yaml", "--windows", "1"]) == 0
    assert [folder.name for folder in Path("run").glob("*.old-*")] == ["eval.old-1"]


def test_a_model_made_from_an_old_one_finds_the_source_without_its_path(tmp_path):
    twice = grouped("run/converted", 1, out="twice")
    assert not tiny.files_that_mention(tmp_path, twice)
    shutil.rmtree("run")
    assert main([*TRAIN, "--model", "twice", "--out", "trained"]) == 0


def test_an_old_trained_model_refuses_a_changed_source(capsys):
    tiny.save(tiny.model(seed=1, hidden_size=16, intermediate_size=16, num_hidden_layers=1), Path("source"))
    assert main([*TRAIN, "--model", "run/uptrained", "--out", "more"]) == 1
    assert "is not the model that it was made from" in capsys.readouterr().err
