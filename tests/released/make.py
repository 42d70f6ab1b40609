"""How 0.1.0.tar.xz was made. It needs that release's code, so from the repository's root:

mkdir /tmp/old && git archive d0b3775 | tar -x -C /tmp/old && PYTHONPATH=/tmp/old python tests/released/make.py
"""

import contextlib
import os
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

from tests import tiny
from uptrain.cli import main

ARCHIVE = Path(__file__).resolve().with_name("0.1.0.tar.xz")
# That release wrote absolute paths into its files, so the folder has a name that is the same on any machine.
FOLDER = Path("/tmp/uptrain-0.1.0")
RECIPE = f"""\
model: source
out: run
convert: {{groups: 2, calibration: {FOLDER}/text.jsonl, effort: quick}}
train: {{data: text.jsonl, tokens: 512, seq_len: 32, batch_tokens: 64, learning_rate: 0.003, save_every: 4}}
eval: {{tasks: perplexity, text: text.jsonl, windows: 2}}
"""


def without_owner_or_logs(member):
    return None if "wandb" in member.name else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    from uptrain.training.trainer import Trainer

    FOLDER.mkdir()
    with contextlib.chdir(FOLDER):
        os.environ["XDG_CACHE_HOME"] = str(FOLDER / "cache")
        tiny.save(tiny.model(hidden_size=16, intermediate_size=16, num_hidden_layers=1), Path("source"))
        Path("source/LICENSE").write_text("That release counted this file in a model's fingerprint.\n")
        tiny.write_jsonl(Path("text.jsonl"), [{"text": text} for text in tiny.sentences(100)])
        Path("recipe.yaml").write_text(RECIPE)
        assert main(["run", "recipe.yaml"]) == 0
        real_step = Trainer.step

        def step(self, number):
            if number == 5:
                raise KeyboardInterrupt
            return real_step(self, number)

        with patch.object(Trainer, "step", step):
            assert main(["train", "--recipe", "recipe.yaml", "--out", "unfinished"]) == 130
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in ("source", "text.jsonl", "recipe.yaml", "run", "unfinished.partial"):
                archive.add(name, filter=without_owner_or_logs)
    shutil.rmtree(FOLDER)
