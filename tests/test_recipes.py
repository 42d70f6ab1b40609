import subprocess
import sys

import pytest

from tests import tiny
from uptrain.cli import main
from uptrain.convert.fit.effort import PLANS, Plan
from uptrain.errors import UserError
from uptrain.pipeline import run
from uptrain.recipe import STAGES, load_recipe, shipped_recipes
from uptrain.settings import ConvertSettings, EvalSettings, TrainSettings
from uptrain.settings.yaml_files import shipped


def hub_dataset(name):
    return [{"text": text} for text in tiny.sentences(100, seed=name)]


def recipe(tmp_path, text):
    (tmp_path / "uptrain.yaml").write_bytes(text.encode())
    return load_recipe()


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_is_valid_and_runs_on_a_tiny_model(name, corpus, tmp_path, monkeypatch):
    conversion, uptraining, _ = (load_recipe(name).settings(schema) for schema in STAGES.values())
    assert (conversion.method, uptraining.loss) == (("mean", "ce") if name.endswith("-paper") else ("fit", "distill"))
    monkeypatch.setitem(PLANS, conversion.effort, Plan(32, 1, 2, 2, 1, 1, 1))
    monkeypatch.setattr("datasets.load_dataset", lambda path, *_, **__: hub_dataset(path))
    source = tiny.save(tiny.t5() if name.startswith("t5") else tiny.model(), tmp_path / "source")
    results = run(load_recipe(name), model=source, groups=2, tokens=1024, tasks="kl", text=corpus, windows=2)
    assert [model.kv_bytes_per_token for model in results.models] == [512, 256, 256]


def test_numbers_as_people_write_them_in_a_file_from_windows(tmp_path):
    text = "\ufefftrain:\r\n  pretrain_tokens: 500M\r\n  fraction: 5%\r\n  learning_rate: 3e-4\r\n"
    settings = recipe(tmp_path, text).settings(TrainSettings)
    assert (settings.budget, settings.learning_rate) == (25_000_000, 0.0003)


def test_flags_beat_the_recipe_and_cancel_what_contradicts_them(tmp_path):
    loaded = recipe(tmp_path, "model: m\nconvert: {groups: 4, method: fit, widen: 2}\ntrain: {tokens: 1M}")
    conversion = loaded.settings(ConvertSettings, {"groups": "2", "method": "mean"})
    assert (conversion.groups, conversion.method, conversion.widen) == (2, "mean", 1)
    assert loaded.settings(TrainSettings, {"pretrain_tokens": "1B"}).budget == 50_000_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("convert: {group: 2}", "Unknown key group in the convert section .* Did you mean groups"),
        ("trian: {}", "Did you mean train"),
        ("seed: 1\nseed: 2", "set twice"),
        ("convert: [", "not valid YAML"),
        ("convert: 4", "key: value"),
    ],
)
def test_bad_recipes_name_their_cause(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        recipe(tmp_path, text)


def test_bare_commands_work_in_a_prepared_folder(source, corpus, tmp_path, capsys):
    recipe(tmp_path, f"model: {source}\ntrain: {{data: {corpus}, tokens: 512}}")
    assert main(["convert", "--groups", "2"]) == 0
    printed = capsys.readouterr().out
    assert "512 -> 256" in printed and "unusable until it is uptrained" in printed and "uptrain train" in printed
    assert main(["train"]) == 0
    assert (tmp_path / "runs/uptrain/uptrained/model.safetensors").exists()


def test_convert_takes_the_current_folder_if_it_is_a_checkpoint(source, monkeypatch):
    monkeypatch.chdir(source)
    assert main(["convert", "--groups", "1"]) == 0
    assert (source / "source-gqa1/model.safetensors").exists()


@pytest.mark.parametrize("command", ["plan", "convert", "train", "eval", "bench", "export", "run"])
def test_help_needs_no_torch(command):
    program = f"import sys; sys.modules['torch'] = None; from uptrain.cli import main; main([{command!r}, '--help'])"
    assert "--recipe" in subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.parametrize("name", shipped("eval/suites"))
def test_a_suite_beats_the_recipe_and_flags_beat_the_suite(name, tmp_path):
    loaded = recipe(tmp_path, "model: m\neval: {tasks: gsm8k}")
    settings = loaded.settings(EvalSettings, {"suite": name, "windows": "3"})
    assert (settings.tasks[:2], settings.windows) == (["perplexity", "kl"], 3)
