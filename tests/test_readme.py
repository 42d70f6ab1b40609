"""The README's commands, as written but for the budget, in a folder where its model's name is a tiny model."""

import json
import re
import shlex
from importlib import import_module
from pathlib import Path

from tests import launches, tiny
from uptrain.cli import main

README = (tiny.ROOT / "README.md").read_text(encoding="utf-8")


@tiny.needs_sandbox
def test_the_commands_run_in_order(corpus, data_dir):
    tiny.save(tiny.model(num_attention_heads=16, num_key_value_heads=16), Path("HuggingFaceTB/SmolLM2-1.7B"))
    Path("text").mkdir()
    corpus.rename("text/corpus.jsonl")
    Path("uptrain.yaml").write_text(f"convert: {{effort: quick}}\neval: {{data_dir: {data_dir}, limit: 1}}")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", README, re.DOTALL))
    for command in re.findall(r"^(?:uptrain|accelerate launch) .*", blocks, re.MULTILINE):
        program, *arguments = shlex.split(re.sub(r"--tokens \S+", "--tokens 1k", command))
        if program == "uptrain":
            assert main(arguments) == 0
        else:
            launches.finish(launches.launch([], *arguments[2:], program=[tiny.ROOT / arguments[1]]))
    assert Path("comparison/report.html").exists() and Path("model.gguf").exists()


def test_the_results_page_has_the_recorded_figures(monkeypatch):
    monkeypatch.syspath_prepend(tiny.ROOT / "scripts/measure")
    page = (tiny.ROOT / "docs/results.md").read_text(encoding="utf-8")
    recorded = json.loads((tiny.ROOT / "eval/results/fit.json").read_text())
    assert "<!-- table -->\n| Model |" in page and import_module("draw_results").with_table(page, recorded) == page


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [tiny.ROOT / "README.md", *tiny.ROOT.glob("docs/*.md")]:
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if heading:
                headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page
