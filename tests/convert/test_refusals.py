import errno
import json
import os

import pytest
import torch

from tests import tiny
from uptrain.cli import main
from uptrain.runtime.folders import working_on


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def as_old_pickle(folder):
    torch.save(tiny.weights(folder), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "model.safetensors").unlink()


def index_with(shard):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "truncated"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com"),
            "git lfs pull",
        ),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "merge_and_unload"),
        (lambda folder: (folder / "config.json").rename(folder / "model.gguf"), "GGUF"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "damaged"),
        (as_old_pickle, "before PyTorch 1.6"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (index_with("part-2.safetensors"), "part-2.safetensors is missing"),
        (index_with("../other.safetensors"), "outside its folder"),
        (lambda folder: tiny.edit_config(folder, num_key_value_heads=2), "edited by hand"),
        (lambda folder: tiny.edit_config(folder, intermediate_size=64), "disagrees with the weights"),
        (lambda folder: tiny.edit_config(folder, num_hidden_layers=1), "has no place in the model"),
        (lambda folder: tiny.edit_config(folder, num_hidden_layers=3), "that the weights lack"),
        (lambda folder: tiny.edit_config(folder, model_type="bert"), "Known types: "),
        (lambda folder: tiny.edit_config(folder, quantization_config={"bits": 4}), "quantised"),
    ],
)
def test_a_damaged_checkpoint_gets_one_line_and_leaves_nothing(damage, cause, source, tmp_path, capsys):
    damage(source)
    capsys.readouterr()
    assert main(["convert", str(source), "--groups", "2", "--out", "out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--groups 3", "Choose from 1, 2, 4"),
        ("--groups 8", "Choose from 1, 2, 4"),
        ("--groups 0", "greater than 0"),
        ("--groups 2 --method median", "'mean', 'first', 'random' or 'fit'"),
        ("--groups 2 --widen 2", "needs --method fit"),
        ("--groups 2 --method fit --widen 4", "must divide"),
        ("--groups 2 --method mean --calibration self", "needs --method fit"),
        ("--groups 2 --calibration absent.txt", "No data files"),
        ("", "--groups is required"),
    ],
)
def test_bad_options_name_their_cause(options, cause, source, tmp_path, capsys):
    assert main(["convert", str(source), *options.split()]) == 1
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_an_occupied_folder_is_left_alone(source, capsys):
    before = {file: file.read_bytes() for file in source.iterdir()}
    assert main(["convert", str(source), "--groups", "2", "--out", str(source)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in source.iterdir()} == before


def test_a_second_run_on_the_same_folder_is_refused(source, tmp_path, capsys):
    with working_on(tmp_path / "out"):
        assert main(["convert", str(source), "--groups", "2", "--out", "out"]) == 1
    assert "Another run" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["convert source --groups 2 --out out", "export source --gguf out"])
def test_another_commands_unfinished_work_is_left_alone(command, source, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt), working_on(tmp_path / "out", "train") as work:
        (work / "run.json").write_text("{}")
        raise KeyboardInterrupt
    assert main(command.split()) == 1
    assert "unfinished work of `uptrain train`" in capsys.readouterr().err and (work / "run.json").exists()


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize(
    "command",
    [
        "convert source --groups 2 --out out",
        "export source --gguf out",
        "eval source --tasks mmlu --data-dir sets --limit 1 --out out",
        "eval source --tasks recall --limit 1 --out out",
    ],
)
def test_weights_that_are_not_finite_are_an_error(command, value, data_dir, tmp_path, capsys):
    model = tiny.model()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = value
    tiny.save(model, tmp_path / "source")
    assert main(command.split()) == 1
    assert "weights are damaged" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_missing_model_is_named_as_the_command_spells_it(capsys):
    assert main(["convert", "--groups", "2"]) == 1
    assert "MODEL is required" in capsys.readouterr().err


def test_a_failed_write_leaves_no_output(source, tmp_path, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("uptrain.checkpoint.writer.save_file", full_disk)
    assert main(["convert", str(source), "--groups", "2", "--out", "out"]) == 1
    assert "No space" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_checkpoints_own_code_never_runs(source, corpus, tmp_path):
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_config(source, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    assert main(["convert", str(source), "--groups", "2", "--out", "out"]) == 0
    assert main(["train", "--model", "out", "--data", str(corpus), "--tokens", "512", "--out", "trained"]) == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("role", ["model", "calibration"])
def test_a_path_that_may_not_be_read_is_not_taken_for_a_hub_name(role, source, corpus, monkeypatch, capsys):
    """File modes don't stop root, which CI may be."""
    real = os.stat

    def stat(path, **options):
        if str(path) == "private/thing":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    model, text = ({"model": str(source), "calibration": str(corpus)} | {role: "private/thing"}).values()
    assert main(["convert", model, "--groups", "2", "--calibration", text, "--out", "out"]) == 1
    assert "no permission to read private/thing" in capsys.readouterr().err
