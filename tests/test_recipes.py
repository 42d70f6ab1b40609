import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import local_hub, tiny
from uptrain.cli import main
from uptrain.convert.fit.effort import PLANS, Plan
from uptrain.data.mixture import Mixture
from uptrain.errors import UserError
from uptrain.pipeline import run
from uptrain.recipe import STAGES, load_recipe, shipped_recipes
from uptrain.settings import ConvertSettings, EvalSettings, TrainSettings
from uptrain.settings.yaml_files import shipped


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub.serving(monkeypatch, tmp_path / "hub-cache") as running:
        yield running


def publish(hub, data):
    name, _, config = data.partition(":")
    folder = Path("published", name)
    tiny.write_jsonl(folder / "train.jsonl", [{"text": text} for text in tiny.sentences(100, seed=name)])
    configs = [{"config_name": config or "default", "data_files": "train.jsonl"}]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    hub.publish(name, folder)


def recipe(tmp_path, text):
    (tmp_path / "uptrain.yaml").write_bytes(text.encode())
    return load_recipe()


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_is_valid_and_runs_on_a_tiny_model(name, hub, corpus, tmp_path, monkeypatch):
    conversion, uptraining, _ = (load_recipe(name).settings(schema) for schema in STAGES.values())
    assert (conversion.method, uptraining.loss) == (("mean", "ce") if name.endswith("-paper") else ("fit", "distill"))
    monkeypatch.setitem(PLANS, conversion.effort, Plan(32, 1, 2, 1))
    for data in {conversion.calibration, *Mixture.of(uptraining.data).sources} - {None, "self"}:
        publish(hub, data)
    source = tiny.save(tiny.t5() if name.startswith("t5") else tiny.model(), tmp_path / "source")
    windows = {"window": 64, "windowed_layers": 1, "context": 64} if conversion.window else {}
    scoring = {"tasks": "kl", "text": corpus, "windows": 2, "round_first": [], "round_others": []}
    length = {"seq_len": 32} if uptraining.seq_len else {}
    results = run(load_recipe(name), model=source, groups=2, **windows, tokens=1024, **length, **scoring)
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
        ("out: [a, b]", "one folder's name"),
        ("model: &a [*a]", "aliases expand"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases expand"),
        (
            "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "aliases expand",
        ),
        ("model: " + "[" * 5000, "nested too deeply"),
        ("#" * 300_000, "too large"),
    ],
    ids=lambda value: value[:20],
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


@pytest.mark.parametrize("name", ["0101", "1.10", "1e3", "no", "2024-01-02", "1:30"])
def test_a_name_stays_as_it_is_written(name, tmp_path):
    loaded = recipe(tmp_path, f"model: {name}\nout: {name}\nseed: 010\nconvert: {{groups: 010}}")
    settings = loaded.settings(ConvertSettings)
    assert (settings.model, str(settings.out), settings.seed, settings.groups) == (name, f"{name}/converted", 10, 10)


CLEAN = "seed: 3\ntrain:\n  tokens: 5000\n  compile: true\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-16"),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.replace("5000", "5,000").replace("true", "yes").encode(),
        f"```yaml\n{CLEAN}```".encode(),
        f"{CLEAN}  seed:\n  loss:\n".encode(),
    ],
    ids=["utf-16", "tabs", "no-break spaces", "spellings", "fence", "blank values"],
)
def test_recipes_as_people_save_them(content, tmp_path):
    clean = recipe(tmp_path, CLEAN).settings(TrainSettings)
    (tmp_path / "uptrain.yaml").write_bytes(content)
    assert load_recipe().settings(TrainSettings) == clean and (clean.tokens, clean.compile) == (5000, True)


def test_k_is_1024_in_every_length_and_the_help_says_where(capsys):
    settings = TrainSettings(model="m", out="o", tokens="32k", seq_len="1.5k", batch_tokens="3M")
    assert (settings.tokens, settings.seq_len, settings.batch_tokens) == (32_000, 1536, 3 * 2**20)
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    flags = [" ".join(text.split()) for text in capsys.readouterr().out.split("\n  --")]
    assert {text.split()[0] for text in flags if "1k is 1,024" in text} == {
        *("context", "window", "seq-len", "batch-tokens", "micro-batch-tokens", "answer-tokens", "recall-lengths")
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --model m --out o --tokens 1T --batch-tokens 1T", "--batch-tokens is '1T'"),
        ("train --model m --out o --tokens 100.000", "100 or 100000"),
        ("eval m --out o --windows 1e12", "--windows is '1e12'"),
        ("convert m --latent 1e9", "less than or equal to 65536"),
        ("bench m --contexts 1e12", "--contexts is '1e12'"),
        ("plan m --gpu-memory 1e308", "--gpu-memory is"),
    ],
)
def test_absurd_or_doubtful_sizes_are_refused(line, cause, capsys):
    assert main(line.split()) == 1
    assert cause in capsys.readouterr().err
