import json
import re
from base64 import b64decode
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests import tiny
from uptrain.pipeline import run
from uptrain.recipe import Recipe
from uptrain.report.contents import tables_of
from uptrain.report.dashboard import report_of
from uptrain.report.metrics import read_metrics
from uptrain.report.page import render_page
from uptrain.serving.plan import plan
from uptrain.settings import PlanSettings


def run_record(folder):
    """A run's file has a 7-byte header. So does each record, with its length in bytes 4 and 5."""
    (file,) = folder.glob("wandb/offline-run-*/run-*.wandb")
    content, start = file.read_bytes(), 7
    while True:
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        if (record := Record.FromString(content[start + 7 : end])).HasField("run"):
            return record.run
        start = end


def test_a_whole_run_reaches_the_page_wandb_and_the_model_card(source, corpus, tmp_path):
    (source / "README.md").write_text("The source scores 99.")
    stages = {
        "convert": {"groups": 2, "calibration": corpus, "effort": "quick"},
        "train": {"data": corpus, "tokens": 1024},
        "eval": {"tasks": "perplexity,long_perplexity,recall", "text": corpus, "limit": 6},
    }
    results, root = run(Recipe({"model": source, "out": "all", **stages})), tmp_path / "all"

    page = (root / "eval/report.html").read_text()
    findings = dict(re.findall("<div>(.*) <b>(.*)</b>", page))
    assert list(findings) == ["Cache saved", "Scores kept", "Predicted speed"] and findings["Cache saved"] == "50%"
    assert "Not measured" in page and "http" not in page
    images = {title: b64decode(image) for title, image in re.findall('<img alt="(.*)" src="data:.*,(.*)">', page)}
    assert [title.split()[0] for title in images] == [
        *("Perplexity", "Perplexity", "Recall", "Recall", "Perplexity", "KV", "Conversion")
    ]
    assert "converted" in ElementTree.fromstring(images["Conversion error by layer"]).itertext()

    def table(name):
        (file,) = root.glob(f"eval/wandb/offline-run-*/files/media/table/{name}_*")
        return json.loads(file.read_text())["data"]

    assert table("layer_error_table") == [["converted", *each] for each in enumerate(results.models[1].layer_errors)]
    curve, level = results.models[2].training_curve, read_metrics(root / "uptrained")[-1]["source_perplexity"]
    original = [["original", tokens, level] for tokens in (0, 1024)]
    assert table("training_table") == [*original, *(["uptrained", *point] for point in curve)]
    assert dict(row[:2] for row in table("findings")).items() >= findings.items()
    assert [row[:3] for row in table("making")][1:] == [
        ["uptrained", "Uptrained with --weights adapters, by distillation", "1.02k"]
    ]
    assert table("making")[0][:2] == ["converted", "Converted with --groups 2, by a fit"]
    planned = plan(PlanSettings(model=source)).options
    for model, option in zip(results.models[:2], planned, strict=False):
        assert model.predicted_speeds[32] == pytest.approx(option.bits16.decode_tokens_per_second)
    assert table("kv_memory_table")[-1] == ["uptrained", 64, pytest.approx(64 * 256 / 2**20)]
    assert [row[:2] for row in table("changes")][-2:] == [["uptrained", "Long perplexity"], ["uptrained", "Recall"]]
    runs = [run_record(root / stage) for stage in ("converted", "uptrained", "eval")]
    assert [each.job_type for each in runs] == ["convert", "train", "eval"]
    assert len({each.run_group for each in runs}) == 1 and runs[0].run_group.startswith("source-")

    report = report_of(SimpleNamespace(group=runs[0].run_group, entity="team", project="uptrain"), results)
    (grid,) = (block for block in report.blocks if hasattr(block, "panels"))
    assert len(grid.panels) == 1 + len(tables_of(results)) + len(images)

    card = (root / "uptrained/README.md").read_text()
    assert "2 groups by `fit`" in card and "1,024 tokens by distillation" in card and str(tmp_path) not in card
    assert [file.read_text() for file in root.glob("uptrained/README-*")] == ["The source scores 99."]
    assert len(results.models[1].layer_errors) == tiny.LAYERS

    first, last = (results.models[n].scores["recall"].answers[0] for n in (0, -1))
    first.correct, last.correct, last.response = 1, 0, "<script>alert(1)</script>"
    assert "&lt;script&gt;" in render_page(results) and "<script" not in render_page(results)
