import pytest
import torch

from tests import launches, tiny
from tests.conversions import divergence, fit_briefly, shaped
from tests.training.runs import column, run
from uptrain.checkpoint.manifest import read_manifest
from uptrain.cli import main
from uptrain.convert import convert
from uptrain.convert.fit.effort import Plan
from uptrain.errors import UserError
from uptrain.settings import ConvertSettings

WHOLE = {"latent": 32, "rope_dim": 32}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    fit_briefly(monkeypatch, Plan(48, 2, 9, 1))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "granite"])
def test_llamas_block_is_exact_with_nothing_dropped(family, kv_heads, tied, corpus, tmp_path):
    options = {"attention_bias": False} if family == "llama" else {}
    model = tiny.model(family, num_key_value_heads=kv_heads, tie_word_embeddings=tied, rms_norm_eps=0.01, **options)
    width = kv_heads * tiny.HEAD_DIM
    # Half of phi3's rows here don't rotate, and go in the latent.
    rank, rope_dim = (min(32, width * 3 // 2), width // 2) if family == "phi3" else (width, width)
    out = shaped(tiny.save(model, tmp_path / "source"), "out", latent=rank, rope_dim=rope_dim, calibration=corpus)
    assert tiny.config_of(out)["max_position_embeddings"] == (24 if family == "mistral" else 64)
    torch.testing.assert_close(tiny.logits(out, 24), tiny.logits(model, 24), atol=2e-3, rtol=0)
    assert tiny.config_of(out)["rms_norm_eps"] == 1e-6 and "lm_head.weight" in tiny.weights(out)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_biases_and_head_norms_are_fitted_and_their_loss_is_reported(family, corpus, tmp_path):
    model = tiny.model(family)
    model.model.embed_tokens.weight.data[:, 0] = 1  # Real models have features that are nearly constant.
    source = tiny.save(model, tmp_path / "source")
    result = convert(ConvertSettings(model=source, calibration=corpus, **WHOLE))
    assert result.linear_source_kl == pytest.approx(
        read_manifest(result.out).stages[0].results["held_out_kl"]["closed form"], rel=0.02
    )
    assert f"biases or norms alone: {result.linear_source_kl:.3f}" in str(result)

    for block in model.model.layers:
        for name, module in list(block.self_attn.named_children()):
            if name.endswith("norm"):
                setattr(block.self_attn, name, torch.nn.Identity())
            else:
                module.bias = None
    ids = torch.tensor(tiny.tokenizer()(" ".join(tiny.sentences(20, seed=9))).input_ids[:192]).view(4, 48)
    wanted, dropped = (each(ids).logits.log_softmax(-1) for each in (tiny.load(source), model))
    assert divergence(result.out, source, input_ids=ids) < (wanted.exp() * (wanted - dropped)).sum(-1).mean()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_float16_harms_a_latent_no_more_than_bfloat16_harms_its_source(stored, corpus, tmp_path):
    source = tiny.save(tiny.model(attention_bias=False).to(stored), tmp_path / "source")
    out = shaped(source, "out", calibration=corpus, **WHOLE)
    assert {tensor.dtype for tensor in tiny.weights(out).values()} == {stored}
    harm, usual = (
        (tiny.logits(tiny.load(folder).to(dtype)).float() - tiny.logits(folder)).std()
        for folder, dtype in ((out, torch.float16), (source, torch.bfloat16))
    )
    assert harm < usual


def test_free_frequencies_are_only_for_transformers_and_fail_to_load_as_yarn(corpus, tmp_path, capsys):
    model = tiny.model(attention_bias=False, rope_parameters={"rope_theta": 500.0} | tiny.SCALED_ROPE["llama3"])
    source, shape = tiny.save(model, tmp_path / "source"), {"latent": 16, "rope_dim": 8, "calibration": corpus}
    free, plain = shaped(source, "free", **shape), shaped(source, "plain", server="llama.cpp", **shape)
    assert tiny.config_of(free)["rope_scaling"]["factor"] is None and tiny.config_of(plain)["rope_scaling"] is None
    assert [main(["export", str(each), "--gguf", "model.gguf"]) for each in (free, plain)] == [1, 0]
    assert "--server llama.cpp" in capsys.readouterr().err


def test_vllms_shape_pads_the_heads_and_stays_exact(corpus, tmp_path):
    shape = {"hidden_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    model = tiny.model(attention_bias=False, **shape)
    for weight in model.parameters():
        weight.data /= 4 if weight.dim() == 2 else 1
    out = shaped(tiny.save(model, tmp_path / "source"), "out", latent=512, server="vllm", calibration=corpus)
    assert [tiny.config_of(out)[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v")] == [64, 64, 128]
    torch.testing.assert_close(tiny.logits(out), tiny.logits(model), atol=2e-3, rtol=0)


def test_two_sharded_processes_train_a_latent_as_one_does(source, corpus):
    latent = shaped(source, "latent", latent=16, calibration=corpus)
    flags = "--tokens 512 --seq-len 32 --batch-tokens 128 --learning-rate 3e-3 --out two".split()  # noqa: SIM905
    launches.finish(launches.launch(launches.two("fsdp"), "--model", latent, "--data", corpus, *flags))
    alone = run(latent, corpus, tokens=512)
    assert column(alone.with_name("two"), "loss") == pytest.approx(column(alone, "loss"), rel=launches.ROUNDING)
    assert divergence(alone.with_name("two"), alone) < divergence(latent, alone) / 10


def test_a_latent_is_not_converted_again_nor_trained_in_unknown_units(source, corpus):
    latent = shaped(source, "latent", latent=16, calibration=corpus)
    with pytest.raises(UserError, match="latent already"):
        shaped(latent, "again", groups=1)
    tiny.edit_config(latent, uptrain_latent_version=2)
    with pytest.raises(UserError, match="Upgrade uptrain"):
        run(latent, corpus)
