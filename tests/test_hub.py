"""Loading by name: from a local stand-in for the hub and its mirrors, and a real checkpoint from the hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from tests import local_hub, tiny
from tests.conversions import grouped
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import read_manifest
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.writer import save_tensors
from uptrain.cli import main
from uptrain.convert import convert
from uptrain.errors import UserError
from uptrain.report.results import Results
from uptrain.settings import ConvertSettings

PYTHIA = "EleutherAI/pythia-70m"
NAME = "owner/model"
SIDE_FILES = ["LICENSE.txt", "NOTICE", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
with_and_without_listings = pytest.mark.parametrize("hub", [None, 404], ids=["hub", "mirror"], indirect=True)


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    with local_hub.serving(monkeypatch, tmp_path / "hub-cache") as running:
        running.mirror_status = getattr(request, "param", None)
        yield running


@pytest.fixture
def source(source):
    add_files(source, *SIDE_FILES)
    return source


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"This is {name}.")


def side_files_in(folder):
    return {str(name): (folder / name).read_bytes() for name in locate(str(folder)).side_files()}


def assert_converts_as_its_folder_does(source):
    by_name, by_path = grouped(NAME, 2, out="by-name"), grouped(source, 2, out="by-path")
    tiny.assert_same_weights(by_name, by_path)
    card = {"README.md": None}  # It names the source.
    assert side_files_in(by_name) | card == side_files_in(by_path) | card


def store_weights(folder, stem, suffix, shards):
    weights = tiny.weights(folder)
    (folder / "model.safetensors").unlink()
    files = [f"{stem}-{n}.{suffix}" for n in range(shards)] if shards > 1 else [f"{stem}.{suffix}"]
    places = {name: files[n % shards] for n, name in enumerate(weights)}
    for file in files:
        save = torch.save if suffix == "bin" else save_tensors
        save({name: weights[name].clone() for name in weights if places[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.mark.parametrize("hub", [None, 404, 403], indirect=True)
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(("stem", "suffix"), [("model", "safetensors"), ("pytorch_model", "bin")])
def test_weights_and_side_files_arrive_by_name(stem, suffix, shards, hub, source):
    store_weights(source, stem, suffix, shards)
    hub.publish(NAME, source)
    assert_converts_as_its_folder_does(source)


@with_and_without_listings
def test_only_the_config_comes_first_and_other_weights_never_do(hub, source):
    wanted = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    add_files(source, "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", ".env")
    hub.publish(NAME, source)
    assert main(["plan", NAME]) == 0 and hub.downloads == ["config.json"]
    open_checkpoint(locate(NAME))
    assert sorted(hub.downloads) == sorted(wanted)


def test_a_listing_brings_side_files_of_any_name(hub, source):
    add_files(source, "TERMS.pdf", "additional_chat_templates/own.jinja")
    hub.publish(NAME, source)
    assert_converts_as_its_folder_does(source)


@pytest.mark.parametrize("hub", [404], indirect=True)
def test_without_a_listing_every_familys_tokenizer_files_are_asked_for(hub, source):
    families = [*tiny.FAMILIES, *tiny.VARIANTS, "t5"]
    classes = filter(None, map(TOKENIZER_MAPPING_NAMES.get, families))
    names = {name for each in classes for name in tokenizer_class_from_name(each).vocab_files_names.values()}
    assert {"merges.txt", "spiece.model"} < names
    add_files(source, *names, "tokenizer.5.0.json", "tokenization_own.py")
    own = {
        "fast_tokenizer_files": ["tokenizer.5.0.json"],
        "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]},
    }
    (source / "tokenizer_config.json").write_text(json.dumps(own))
    hub.publish(NAME, source)
    assert side_files_in(open_checkpoint(locate(NAME)).location.folder) == side_files_in(source)


@with_and_without_listings
def test_a_published_conversion_trains_and_reports_by_name(hub, corpus, tmp_path):
    commit = hub.publish(NAME, tiny.save(tiny.model("mpt"), tmp_path / "mpt"))
    hub.publish("owner/converted", grouped(NAME, 2, out="converted"))
    assert (
        main(["train", "--model", "owner/converted", "--data", str(corpus), "--tokens", "512", "--out", "trained"]) == 0
    )
    assert read_manifest(Path("trained")).source.revision == commit
    hub.publish("owner/trained", Path("trained"))
    options = ["--tasks", "perplexity", "--text", str(corpus), "--windows", "1", "--out", "eval"]
    assert main(["eval", "owner/trained", *options]) == 0
    assert Results.read(Path("eval")).models[0].training_curve
    assert (locate("owner/trained").folder / "modeling_grouped_decoder.py").exists()


@with_and_without_listings
def test_the_revision_is_pinned_when_the_branch_moves(hub, source, tmp_path):
    commit, location = hub.publish(NAME, source), locate(NAME)
    hub.publish(NAME, tiny.save(tiny.model(seed=1), tmp_path / "later"))
    tiny.assert_same_weights(open_checkpoint(location).location.folder, source)
    assert location.revision == commit and locate(f"{NAME}@{commit}") == location != locate(NAME)


@with_and_without_listings
@pytest.mark.parametrize("filled_by", ["uptrain", "transformers"])
@pytest.mark.parametrize("offline", [True, False], ids=["offline", "hub down"])
def test_a_cached_model_needs_no_hub(offline, filled_by, hub, source, monkeypatch, caplog):
    hub.publish(NAME, source)
    if filled_by == "uptrain":
        open_checkpoint(locate(NAME))
    else:
        AutoModelForCausalLM.from_pretrained(NAME)
        AutoTokenizer.from_pretrained(NAME)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    arrived = side_files_in(grouped(NAME, 2, out="out"))
    assert {"tokenizer.json", "chat_template.jinja"} < arrived.keys()
    assert ("LICENSE.txt" in arrived) == (filled_by == "uptrain")
    assert "only its cached side files" in caplog.text and "Retrying" not in caplog.text


@with_and_without_listings
def test_a_cache_that_transformers_began_is_completed(hub, source):
    hub.publish(NAME, source)
    AutoModelForCausalLM.from_pretrained(NAME)
    hub.failures["tokenizer.json"] = 503
    with pytest.raises(UserError, match=r"did not supply its tokenizer\.json"):
        grouped(NAME, 2, out="out")
    hub.failures.clear()
    assert_converts_as_its_folder_does(source)


@with_and_without_listings
@pytest.mark.parametrize("status", [None, 429, 500], ids=["dropped", "429", "500"])
@pytest.mark.parametrize("file", ["chat_template.jinja", "model.safetensors"])
def test_a_failed_download_is_an_error_and_never_passes_for_a_cached_model(file, status, hub, source):
    hub.publish(NAME, source)
    hub.failures[file] = status
    with pytest.raises(UserError, match=f"did not supply its {file}"):
        grouped(NAME, 2, out="out")
    hub.stop()
    with pytest.raises(UserError, match="did not supply"):
        grouped(NAME, 2, out="out")


def test_a_model_arrives_whole_though_the_hub_throttles_and_cuts_connections(hub, source):
    converted = grouped(source, 2, out="converted")
    hub.publish(NAME, converted)
    hub.throttled = 1
    hub.cuts.update({"model.safetensors": 2, "tokenizer.json": 1})
    location = locate(NAME)
    assert read_manifest(location.folder) == read_manifest(converted)
    tiny.assert_same_weights(open_checkpoint(location).location.folder, converted)
    assert side_files_in(location.folder) == side_files_in(converted) and not hub.cuts.total()


def test_a_file_that_is_listed_but_withheld_is_named(hub, source, caplog):
    hub.publish(NAME, source)
    hub.failures["NOTICE"] = 403
    open_checkpoint(locate(NAME))
    assert "does not serve: NOTICE." in caplog.text


@pytest.mark.parametrize(
    ("hub", "name", "message"),
    [
        (None, "owner/gated", "is gated"),
        (None, "owner/missing", "neither a folder nor a public hub model"),
        (None, f"{NAME}@missing", "no branch, tag or commit missing"),
        (None, "owner/model-GGUF", "GGUF files are for serving"),
        (404, "owner/missing", "Check the name"),
        (403, f"{NAME}@missing", "any revision"),
        (404, "owner/adapter", "PEFT adapter"),
        (404, "owner/both", "PEFT adapter"),
        (404, "owner/weightless", "no model.safetensors or pytorch_model.bin for owner/weightless"),
    ],
    indirect=["hub"],
)
def test_what_cant_be_loaded_is_refused_with_its_cause(name, message, hub, source):
    hub.publish(NAME, source)
    hub.publish("owner/gated", source)
    hub.gated.add("owner/gated")
    (source / "model.safetensors").unlink()
    hub.publish("owner/weightless", source)
    add_files(source, "adapter_config.json")
    hub.publish("owner/both", source)
    (source / "config.json").unlink()
    hub.publish("owner/adapter", source)
    (source / "adapter_config.json").unlink()
    hub.publish("owner/model-GGUF", source)
    with pytest.raises(UserError, match=message):
        open_checkpoint(locate(name))


@pytest.fixture(scope="module")
def pythia():
    try:
        return tiny.load(PYTHIA)
    except OSError as error:
        pytest.skip(f"from_pretrained can't reach {PYTHIA}: {error}")


@torch.no_grad()
def test_pythia_keeps_its_loss_as_phi_in_float16(pythia):
    result = convert(ConvertSettings(model=PYTHIA, groups=8))
    assert result.kv_bytes_per_token == (12_288, 12_288)
    text = (tiny.ROOT / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(result.out)(" ".join(text.split()[:250]), return_tensors="pt").input_ids
    before, after = (model(ids, labels=ids).loss.item() for model in (pythia, tiny.load(result.out)))
    assert after == pytest.approx(before, abs=0.02)


@pytest.mark.usefixtures("pythia")
def test_a_hub_name_can_carry_a_revision():
    latest = locate(PYTHIA)
    assert locate(f"{PYTHIA}@{latest.revision}") == locate(f"{PYTHIA}@main") == latest
    with pytest.raises(UserError, match=PYTHIA):
        locate(f"{PYTHIA}@no-such-branch")


def test_a_timeout_of_decades_still_lets_a_file_be_fetched(hub, source, tmp_path):
    hub.publish(NAME, source)
    program = f"from uptrain.checkpoint.hub import Repository; hub = Repository('{NAME}', None)"
    program += "; assert hub.serves('NOTICE'); print(hub.fetch('NOTICE'))"
    settings = local_hub.environment(hub, tmp_path / "hub-home") | {"HF_HUB_ETAG_TIMEOUT": str(10**9)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings, text=True)
    assert Path(printed.strip()).read_text() == "This is NOTICE."
