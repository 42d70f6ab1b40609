"""`--dry-run`, on the configs of real models."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests import tiny
from uptrain.checkpoint.sizing import Size, training_flops
from uptrain.cli import main
from uptrain.pipeline import dry_run
from uptrain.recipe import load_recipe, shipped_recipes
from uptrain.settings.numbers import GIB

GPU_RECIPES = [name for name, file in shipped_recipes().items() if "H100-hours" in file.read_text()]


def config(family, layers, hidden, intermediate, heads, kv_heads, vocabulary, tied=False):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 4096,
    }


LONGROPE = {
    "max_position_embeddings": 131_072,
    "original_max_position_embeddings": 4096,
    "sliding_window": 262_144,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [float(n + 1) for n in range(48)]},
}
CONFIGS = {
    "meta-llama/Llama-2-7b-hf": config("llama", 32, 4096, 11_008, 32, 32, 32_000),
    "Qwen/Qwen1.5-7B": config("qwen2", 32, 4096, 11_008, 32, 32, 151_936),
    "HuggingFaceTB/SmolLM2-1.7B": config("llama", 24, 2048, 8192, 32, 32, 49_152, tied=True),
    "microsoft/Phi-3-mini-128k-instruct": config("phi3", 32, 3072, 8192, 32, 32, 32_064) | LONGROPE,
    "70b": config("llama", 80, 8192, 28_672, 64, 8, 32_000),
    "shallow": config("llama", 6, 4096, 11_008, 32, 32, 32_000),
    "experts": config("olmoe", 2, 2048, 1024, 16, 16, 1024) | {"num_experts": 64, "num_experts_per_tok": 8},
}


@pytest.fixture(autouse=True)
def only_configs(isolated, tmp_path):
    """A folder with a hub model's name is found before the hub is asked."""
    for name, content in CONFIGS.items():
        Path(name).mkdir(parents=True)
        Path(name, "config.json").write_text(json.dumps(content))


def shallow(**flags):
    return dry_run(load_recipe("llama-2-7b-short"), model="shallow", **flags)


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_each_recipe_fits_its_cards_in_the_time_that_it_states(name, tmp_path):
    before, (gpus, scheme) = set(tmp_path.rglob("*")), (32, " and 4 copies") if "paper" in name else (8, "")
    found = dry_run(load_recipe(name), "train", gpus=gpus, shards=8)
    is_long = bool(found.schedule.joined)
    assert found.precision.startswith("bfloat16") and ("each document" if is_long else "FlashAttention") in found.kernel
    assert found.launch == f"{gpus} cuda processes with FSDP2 in 8 shards{scheme}"
    assert not found.shortfalls and found.recomputes == is_long
    stated = re.search(r"([\d,.]+) H100-hours", shipped_recipes()[name].read_text())[1]
    assert found.gpu_hours == pytest.approx(float(stated.replace(",", "")), rel=0.1)
    assert set(tmp_path.rglob("*")) == before


def test_a_70b_model_fits_32_cards_by_recomputing():
    found = dry_run(load_recipe("llama-2-7b-short"), model="70b", groups=2, gpus=32)
    assert found.recomputes and not found.shortfalls and "32 shards" in found.launch
    assert found.state_bytes == pytest.approx(18 * 68e9 / 32, rel=0.02)
    assert replace(found, gpu="a100-40").shortfalls


@pytest.mark.parametrize("flags", [{"gpus": 4, "weights": "lora"}, {"activation_checkpointing": "always"}], ids=str)
def test_a_few_blocks_tell_the_memory_of_all(flags, monkeypatch):
    estimate = shallow(**flags).step_bytes
    monkeypatch.setattr("uptrain.training.rehearsal._BLOCKS_RUN", 5)
    assert estimate == pytest.approx(shallow(**flags).step_bytes, rel=0.02) and estimate > GIB


def test_frozen_experts_are_sharded_and_held_once_in_two_bytes():
    found = dry_run(load_recipe("llama-2-7b-short"), model="experts", weights="attention", gpus=2)
    experts = 2 * Size.of(CONFIGS["experts"]).expert_parameters / 2
    assert experts < found.state_bytes < 1.5 * experts


def test_a_latent_in_float32_under_the_launchers_ddp(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    found = shallow(latent=512, precision="float32")
    assert (found.precision, found.launch) == (
        "float32",
        "4 cuda processes with DDP",
    ) and "each document" in found.kernel
    monkeypatch.setenv("RANK", "1")
    assert shallow() is None


def test_the_command_reads_a_converted_checkpoint_and_fails_for_a_run_that_will_not_fit(converted, capsys):
    assert main(["train", "--model", str(converted), "--tokens", "1M", "--dry-run"]) == 0
    assert "1 cuda process" in capsys.readouterr().out
    assert main(["run", "llama-2-7b-short", "--model", "shallow", "--dry-run", "--gpu", "l4", "--weights", "all"]) == 3
    assert "would not fit" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run llama-2-7b-short --gpus 8", "--gpus is for --dry-run"),
        ("run llama-2-7b-short --dry-run --gpus 8 --shards 3", "must divide"),
        ("run llama-2-7b-short --dry-run --gpu h900", "choose from"),
        ("run llama-2-7b-short --dry-run --model experts --precision float32", "Leave out --precision"),
        ("train --model shallow --tokens 1B --dry-run", "--teacher"),
    ],
)
def test_mistakes_are_named(line, cause, capsys):
    assert main(line.split()) == 1
    assert cause in capsys.readouterr().err


def test_the_time_counts_attention_at_the_training_length():
    whole = Size.of(tiny.model().config.to_dict())
    windowed, per_key = replace(whole, windows=[4, 4]), 4 * tiny.LAYERS * tiny.HEADS * tiny.HEAD_DIM
    assert windowed.document_attention_flops(6) == per_key * (1 + 2 + 3 + 4 + 4 + 4)
    assert training_flops(whole, whole, 63) - training_flops(whole, whole, 1) == 4 * per_key * 31
