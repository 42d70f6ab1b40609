import pytest

from tests import tiny
from tests.conversions import grouped
from tests.training.runs import interrupt, run


@pytest.fixture(autouse=True)
def fast_bfloat16(monkeypatch):
    monkeypatch.setattr("uptrain.engine.precision.has_fast_bfloat16", lambda device: True)


def make_scores_huge(model):
    for block in model.model.layers:
        block.self_attn.k_proj.bias.data.unflatten(0, (-1, tiny.HEAD_DIM))[:, -1] = 1e4
    return model


@pytest.mark.parametrize(("fragile", "chosen"), [("source", "float32"), ("student", "bfloat16")])
def test_the_source_decides_even_when_it_is_no_teacher(fragile, chosen, corpus, tmp_path, caplog):
    model = tiny.model("phi")
    student = grouped(tiny.save(make_scores_huge(model) if fragile == "source" else model, tmp_path / "source"), 2)
    replacement = tiny.model("phi", num_key_value_heads=2)
    (make_scores_huge(replacement) if fragile == "student" else replacement).save_pretrained(student)
    run(student, corpus, loss="ce", tokens=128)
    assert f"process, in {chosen}" in caplog.text


def test_a_run_needs_no_source_for_it_and_resumes_in_another_precision(source, converted, corpus, monkeypatch, caplog):
    source.rename("moved")
    options = {"loss": "ce", "tokens": 384, "save_every": 1}
    interrupt(monkeypatch, 2, converted, corpus, **options)
    assert "in bfloat16" in caplog.text and "--precision sets it" in caplog.text
    run(converted, corpus, precision="float32", **options)
    assert "in float32" in caplog.text and "Resuming from step 2" in caplog.text
