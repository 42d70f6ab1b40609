import json
import subprocess
import sys

import pytest
import torch

from tests import launches, tiny
from uptrain.convert import convert
from uptrain.settings import ConvertSettings


def run(source, groups, name="out", **options):
    return convert(ConvertSettings(model=source, groups=groups, out=source.parent / name, **options))


def kv_heads(model):
    """Views of every K and V weight and bias, each [heads, head_dim, ...]."""
    for name, weight in model.named_parameters():
        if "query_key_value" in name:
            yield from weight.data.unflatten(0, (-1, 3, tiny.HEAD_DIM)).unbind(1)[1:]
        elif "k_proj" in name or "v_proj" in name:
            yield weight.data.unflatten(0, (-1, tiny.HEAD_DIM))


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_are_those_of_the_source_with_each_head_replaced_by_its_groups_mean(family, groups, tmp_path):
    model = tiny.model(family)
    result = run(tiny.save(model, tmp_path / "source"), groups)
    for heads in kv_heads(model):
        for group in heads.chunk(groups):
            group[:] = group.mean(0)
    torch.testing.assert_close(tiny.logits(result.out), tiny.logits(model), atol=1e-4, rtol=0)
    per_head = 2 * tiny.LAYERS * tiny.HEAD_DIM * 4
    assert result.kv_bytes_per_token == (tiny.HEADS * per_head, groups * per_head)


@pytest.mark.parametrize("method", ["mean", "first", "random"])
def test_as_many_groups_as_heads_changes_nothing(source, method):
    tiny.assert_same_weights(run(source, tiny.HEADS, method=method).out, source)


def test_first_keeps_each_groups_first_head(source):
    kept = kv_heads(tiny.load(run(source, 2, method="first").out))
    for new, old in zip(kept, kv_heads(tiny.load(source)), strict=True):
        assert torch.equal(new, old[::2])


def test_random_follows_the_seed_and_the_models_initialiser(source):
    name = "model.layers.0.self_attn.k_proj.weight"
    first, again, other = (
        tiny.weights(run(source, 2, f"out{n}", method="random", seed=seed).out)[name]
        for n, seed in enumerate([1, 1, 2])
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.std().item() == pytest.approx(0.02, rel=0.2)


def test_a_grouped_source_shrinks_further(source, converted):
    twice, once = run(converted, 1, "twice"), run(source, 1, "once")
    torch.testing.assert_close(tiny.weights(twice.out), tiny.weights(once.out))
    assert json.loads((twice.out / "uptrain.json").read_text())["source"]["model"] == source.name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_averages_in_float32_and_stores_in_the_sources_dtype(dtype, tmp_path):
    source = tiny.save(tiny.model().to(dtype), tmp_path / "source")
    name, stored = "model.layers.1.self_attn.v_proj.weight", tiny.weights(run(source, 1).out)
    assert {tensor.dtype for tensor in stored.values()} == {dtype}
    assert torch.equal(stored[name], torch.stack(tiny.weights(source)[name].float().chunk(4)).mean(0).to(dtype))


def test_shards_in_and_out_give_the_same_weights(source, tmp_path, monkeypatch):
    whole = run(source, 2, "whole").out
    monkeypatch.setattr("uptrain.checkpoint.writer.SHARD_BYTES", 10_000)
    sharded = run(tiny.save(tiny.model(), tmp_path / "sharded", max_shard_size="5KB"), 2).out
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert torch.equal(tiny.logits(sharded), tiny.logits(whole))


def test_only_the_kv_head_count_changes_in_the_config_even_in_an_old_spelling(source):
    config = tiny.config_of(source) | {"rope_theta": 130000, "rope_scaling": None, "in_house_note": "é"}
    del config["rope_parameters"]
    (source / "config.json").write_text(json.dumps(config))
    assert tiny.config_of(run(source, 2).out) == config | {"num_key_value_heads": 2}


def test_side_files_arrive_unchanged_and_old_weights_and_secrets_do_not(source):
    (source / "onnx").mkdir()
    unwanted = [
        "pytorch_model.bin",
        "onnx/model.onnx",
        ".env",
        "prod.env",
        "hf_token.txt",
        "train.jsonl",
        "backup.tar.gz",
    ]
    for name in ["LICENSE", "tokenizer.model", "chat_template.jinja", *unwanted]:
        (source / name).write_bytes(b"\xff\r\n" + name.encode())
    out = run(source, 2).out
    for name in ["LICENSE", "tokenizer.model", "chat_template.jinja", "tokenizer.json", "generation_config.json"]:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not any((out / name).exists() for name in unwanted)


def test_the_card_keeps_the_licence_through_each_stage(source):
    (source / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# A model\n")
    assert 'license: "cc-by-nc-4.0"' in (run(run(source, 2).out, 1, "again").out / "README.md").read_text()


def test_a_command_ends_with_its_own_last_line(source):
    output = launches.finish(launches.start("-m", "uptrain", "convert", source, "--groups", 2, "--out", "out"))
    assert "uptrain train --model out" in output.splitlines()[-1]


def test_the_output_loads_without_uptrain(tmp_path):
    out = run(tiny.save(tiny.model("gpt_neox"), tmp_path / "source"), 2).out
    program = (
        "import sys; sys.modules['uptrain'] = None; from transformers import AutoModelForCausalLM as M;"
        "print(M.from_pretrained(sys.argv[1]).model.layers[0].self_attn.k_proj.out_features)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program, out])) == 2 * tiny.HEAD_DIM
