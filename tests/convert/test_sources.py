"""Checkpoints as they come. Each must give what the clean one does."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests import tiny
from tests.conversions import grouped
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.settings import EvalSettings


def taken(folder):
    tensors = {name: tensor.clone() for name, tensor in tiny.weights(folder).items()}
    (folder / "model.safetensors").unlink()
    return tensors


def in_shards(folder, save, whole_name):
    """Dealt in turn, so that every layer is split between them."""
    tensors = taken(folder)
    files = {name: f"{number % 3}-{whole_name}" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / f"{whole_name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def as_cache_snapshot(folder):
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(os.path.relpath(file.rename(folder.parent / f"blob{number}"), folder))


def with_old_names(folder):
    tensors = {name.removeprefix("model."): tensor for name, tensor in taken(folder).items()}
    save_file(tensors | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, folder / "model.safetensors")


FORMS = {
    "shards": lambda folder: in_shards(folder, save_file, "model.safetensors"),
    "pickle": lambda folder: torch.save(taken(folder), folder / "pytorch_model.bin"),
    "pickled shards": lambda folder: in_shards(folder, torch.save, "pytorch_model.bin"),
    "symlinks": as_cache_snapshot,
    "old names": with_old_names,
}


@pytest.mark.parametrize("form", FORMS)
def test_another_form_converts_to_the_same_weights(form, source, converted, tmp_path):
    folder = source.rename(tmp_path / "modèle à part")
    FORMS[form](folder)
    out = grouped(folder, 2)
    tiny.assert_same_weights(out, converted)
    assert {file.name for file in out.iterdir()} == {file.name for file in converted.iterdir()}
    assert not any(file.is_symlink() for file in out.iterdir())


def test_pickled_weights_with_tied_embeddings_convert_and_evaluate(corpus, tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    taken(source := tiny.save(model, tmp_path / "source"))
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    same = grouped(source, tiny.HEADS)
    results = evaluate(EvalSettings(models=[source, same], tasks="kl", text=corpus, windows=2, out="eval"))
    assert results.models[1].scores["kl"].value == pytest.approx(0, abs=1e-6)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_code_in_a_pickle_never_runs(source):
    torch.save(taken(source) | {"extra": LeavesAMark()}, source / "pytorch_model.bin")
    with pytest.raises(UserError, match="never runs pickled code"):
        grouped(source, 2)
    assert not Path("mark").exists()
