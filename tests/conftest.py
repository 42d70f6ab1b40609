import gc
import logging

import pytest
import torch

from tests import tiny
from tests.conversions import grouped
from uptrain.runtime.progress import log

# The models are so small that more threads only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each unloaded model sets off a collection, which would otherwise walk all that the libraries have imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or triton ends the run with a long list of leaks.


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, and sees none of the user's W&B settings."""
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path.parent / name.lower()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / f"{tmp_path.name}-cache"))
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    log.setLevel(logging.INFO)


@pytest.fixture
def source(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "source")


@pytest.fixture
def converted(source, tmp_path):
    return grouped(source, 2, out=tmp_path / "converted")


@pytest.fixture
def corpus(tmp_path):
    return tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in tiny.sentences(300)])


@pytest.fixture
def data_dir(tmp_path):
    """A few questions in each benchmark's original format."""
    folder = tmp_path / "sets"
    for subject in ("anatomy", "virology"):
        for split, count in (("dev", 5), ("test", 4)):
            file = folder / f"mmlu/{split}/{subject}_{split}.csv"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(f'"Which, of {n}?",w,x,y,z,{"ABCD"[n % 4]}\n' for n in range(count)))
    for split, count in (("train", 8), ("test", 3)):
        sums = [{"question": f"{n} + 999?", "answer": f"Add.\n#### {n + 999:,}"} for n in range(count)]
        tiny.write_jsonl(folder / f"gsm8k/{split}.jsonl", sums)
    problems = [
        {"prompt": f"def add{n}(x):\n", "entry_point": f"add{n}", "test": f"def check(f):\n    assert f(1) == {n + 1}"}
        for n in range(3)
    ]
    problems = [problem | {"canonical_solution": f"    return x + {n}\n"} for n, problem in enumerate(problems)]
    tiny.write_jsonl(folder / "humaneval/HumanEval.jsonl", problems)
    (folder / "wikitext2").mkdir()
    (folder / "wikitext2/wiki.test.raw").write_text("\n".join(tiny.sentences(100, seed=1)))
    return folder
