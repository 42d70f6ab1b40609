"""The tests that run llama.cpp need its programs on the PATH."""

import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import sentencepiece
import torch
from transformers import AutoTokenizer

from tests import tiny
from tests.conversions import fit_briefly, grouped, shaped
from uptrain.cli import main
from uptrain.convert.fit.effort import Plan

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not installed")
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
CONTEXT = 64
TEXT = " ".join(tiny.sentences(400))


def exported(folder):
    assert main(["export", str(folder), "--gguf", "model.gguf"]) == 0
    return gguf.GGUFReader("model.gguf")


def llama_cpp(program, *arguments):
    done = subprocess.run([program, "-m", "model.gguf", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def perplexity_in_llama_cpp():
    Path("text").write_text(TEXT)
    output = llama_cpp("llama-perplexity", "-f", "text", "-c", CONTEXT, "-t", 1)
    # The running figure after four windows, since the last lines of its log are sometimes lost.
    return float(re.findall(r"\[4\]([\d.]+)", output)[0])


def perplexity_in_transformers(folder):
    rows = torch.tensor(AutoTokenizer.from_pretrained(folder)(TEXT).input_ids[: 4 * CONTEXT]).view(4, CONTEXT)
    labels = rows.masked_fill(torch.arange(CONTEXT) <= CONTEXT // 2, -100)  # It scores each window's second half.
    return tiny.load(folder)(rows, labels=labels).loss.exp().item()


@pytest.fixture
def widened(corpus, monkeypatch):
    fit_briefly(monkeypatch, Plan(48, 1, 2, 1))
    return lambda model: grouped(model, 2, widen=2, calibration=corpus, out="wide")


@pytest.fixture
def with_sentencepiece(source):
    for file in source.glob("tokenizer*"):
        file.unlink()
    trained = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 310, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.sentences(200)), model_writer=trained, minloglevel=2, **options
    )
    (source / "tokenizer.model").write_bytes(trained.getvalue())
    (source / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    return source


def test_the_context_is_the_one_that_yarn_gives(tmp_path):
    file = exported(tiny.save(tiny.model(max_position_embeddings=16, rope_parameters=YARN), tmp_path / "source"))
    assert file.fields["llama.context_length"].contents() == 64


def test_a_widened_model_keeps_its_dtype_ties_and_frequencies(tmp_path, widened):
    source = tiny.save(tiny.model(tie_word_embeddings=True).bfloat16(), tmp_path / "source")
    file = exported(widened(source))
    tensors = {tensor.name: tensor for tensor in file.tensors}
    assert file.fields["llama.attention.head_count_kv"].contents() == 1 and "output.weight" not in tensors
    assert [tensors[f"blk.1.attn_k.{kind}"].tensor_type.name for kind in ("weight", "bias")] == ["BF16", "F32"]
    stored = torch.tensor(tensors["token_embd.weight"].data).view(torch.bfloat16)
    assert torch.equal(stored, tiny.weights(source)["model.embed_tokens.weight"])
    frequencies = 10_000 ** -(torch.arange(8) / 8) / torch.tensor(tensors["rope_freqs.weight"].data)
    torch.testing.assert_close(frequencies, tiny.load(Path("wide")).model.rotary_emb.inv_freq)
    turning, sources = frequencies[frequencies > 1e-20], tiny.load(source).model.rotary_emb.inv_freq
    assert len(turning) and torch.isclose(turning[:, None], sources).any(1).all()


def test_sentencepiece_gets_scores_and_byte_tokens(with_sentencepiece):
    fields = {name: field.contents() for name, field in exported(with_sentencepiece).fields.items()}
    kinds = fields["tokenizer.ggml.token_type"]
    assert fields["tokenizer.ggml.model"] == "llama" and len(fields["tokenizer.ggml.scores"]) == tiny.VOCABULARY
    assert (kinds.count(gguf.TokenType.BYTE), kinds.count(gguf.TokenType.UNUSED)) == (256, 10)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("phi", {}, "not phi"),
        ("llama", {"hidden_act": "gelu"}, "gelu activation"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}, "with the length"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(family, options, cause, tmp_path, capsys):
    source = tiny.save(tiny.model(family, **options), tmp_path / "source")
    assert main(["export", str(source), "--gguf", "model.gguf"]) == 1
    assert cause in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


def test_each_stop_token_is_kept(source):
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 0, 9]}')
    fields = exported(source).fields
    assert [fields[f"tokenizer.ggml.{kind}_token_id"].contents() for kind in ("eos", "eot", "eom")] == [0, 7, 9]


def test_a_file_is_never_replaced(source, capsys):
    Path("mine.gguf").write_text("mine")
    assert main(["export", str(source), "--gguf", "mine.gguf"]) == 1
    assert "already exists" in capsys.readouterr().err and Path("mine.gguf").read_text() == "mine"


@needs_llama_cpp
@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2", {}), ("mistral", {"sliding_window": 64}), ("llama", {"rope_parameters": YARN})],
)
def test_llama_cpp_measures_the_same_perplexity(family, options, widen, widened, tmp_path):
    folder = tiny.save(tiny.model(family, num_key_value_heads=2, **options), tmp_path / "source")
    folder = widened(folder) if widen else folder
    exported(folder)
    assert perplexity_in_llama_cpp() == pytest.approx(perplexity_in_transformers(folder), rel=1e-3)


@pytest.fixture
def latent(corpus, tmp_path, monkeypatch):
    fit_briefly(monkeypatch, Plan(48, 1, 9, 1))
    source = tiny.save(
        tiny.model(attention_bias=False, tie_word_embeddings=True, head_dim=32, intermediate_size=64),
        tmp_path / "source",
    )
    return shaped(source, "latent", latent=32, rope_dim=32, calibration=corpus)


def test_a_latent_is_one_kv_head_with_its_readers_apart(latent):
    file = exported(latent)
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
    assert [file.fields[f"deepseek2.attention.{key}"].contents() for key in ("head_count_kv", "key_length")] == [1, 64]
    readers = torch.cat([tensors["blk.1.attn_k_b.weight"].mT, tensors["blk.1.attn_v_b.weight"]], dim=1)
    assert torch.equal(readers.flatten(0, 1), tiny.weights(latent)["model.layers.1.self_attn.kv_b_proj.weight"])


@needs_llama_cpp
def test_llama_cpp_runs_a_latent_also_once_it_is_quantised(latent):
    exported(latent)
    expected = perplexity_in_transformers(latent)
    assert perplexity_in_llama_cpp() == pytest.approx(expected, rel=1e-3)
    subprocess.run(["llama-quantize", Path("model.gguf").rename("whole.gguf"), "model.gguf", "Q8_0"], check=True)
    assert perplexity_in_llama_cpp() == pytest.approx(expected, rel=1e-2)


@pytest.fixture
def windowed(corpus, tmp_path, monkeypatch):
    fit_briefly(monkeypatch, Plan(48, 1, 4, 1))
    monkeypatch.setattr("uptrain.targets.solving.sinks._LEAST_SHARE_OF_A_SINK", 0)
    source = tiny.save(tiny.model("granite", **tiny.VARIANTS["granite"]), tmp_path / "source")
    return shaped(source, "windowed", window=16, groups=2, widen=2, calibration=corpus)


def test_windows_keep_their_pattern_and_sinks(windowed):
    file, kinds = exported(windowed), tiny.config_of(windowed)["layer_types"]
    pattern = file.fields["granite_swa.attention.sliding_window_pattern"].contents()
    assert pattern == [kind == "sliding_attention" for kind in kinds]
    sinks = next(each for each in file.tensors if each.name == f"blk.{pattern.index(True)}.attn_sinks.weight")
    assert sinks.data.tolist() == tiny.weights(windowed)[f"model.layers.{pattern.index(True)}.self_attn.sinks"].tolist()


@needs_llama_cpp
def test_llama_cpp_runs_windows_if_it_knows_the_class(windowed):
    exported(windowed)
    try:
        found = perplexity_in_llama_cpp()
    except AssertionError as error:
        if "unknown model architecture: 'granite_swa'" in str(error):
            pytest.skip("this llama.cpp is older than granite_swa")
        raise
    assert found == pytest.approx(perplexity_in_transformers(windowed), rel=1e-3)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["source", "with_sentencepiece"])
def test_llama_cpp_tokenises_alike(kind, request):
    folder, text = request.getfixturevalue(kind), f"{tiny.sentences(1)[0]}\nIt's 1234 é 猫  the\triver"
    exported(folder)
    ids = re.findall(r"^\[[\d, ]+\]", llama_cpp("llama-tokenize", "--ids", "-p", text), re.MULTILINE)[0]
    assert json.loads(ids) == AutoTokenizer.from_pretrained(folder)(text).input_ids
