"""Export checkpoints and run them in llama.cpp, into llama-cpp.json. Its programs have to be on the PATH."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from measuring import record
from shapes import CONTEXT, save_random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import read_config
from uptrain.checkpoint.roofline import Serving
from uptrain.checkpoint.sizing import Size
from uptrain.serving.export import export
from uptrain.settings import ExportSettings
from uptrain.settings.gpus import CARDS

# Its second half is beyond a sliding window of the usual size.
TEXT_TOKENS = 1024
# Reading the whole context takes a CPU minutes for each few layers.
TIMED_LAYERS = 4
NEW_TOKENS, BATCH = 16, 4


def output_of(program: str, model: str | Path, options: str, *more: object) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        file = export(ExportSettings(model=model, gguf=Path(scratch, "model.gguf"))).file
        command = [program, "-m", file, "-t", str(torch.get_num_threads()), *options.split(), *map(str, more)]
        return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


@torch.no_grad()
def perplexities(model: str, text: Path) -> dict[str, float]:
    """llama.cpp scores the second half of the text. This assumes a tokenizer that adds no BOS token."""
    output = output_of("llama-perplexity", model, f"-c {TEXT_TOKENS} -b {TEXT_TOKENS} --chunks 1 --no-warmup -f", text)
    ids = AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8")[:50_000], verbose=False).input_ids
    row = torch.tensor([ids[:TEXT_TOKENS]])
    labels = row.masked_fill(torch.arange(TEXT_TOKENS) <= TEXT_TOKENS // 2, -100)
    loss = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(row, labels=labels, use_cache=False).loss
    return {"llama_cpp": float(re.findall(r"\[1\]([\d.]+)", output)[-1]), "transformers": round(loss.exp().item(), 4)}


def shallow(config: dict[str, Any]) -> dict[str, Any]:
    """With the same share of windowed layers."""
    cut: dict[str, Any] = {"num_hidden_layers": TIMED_LAYERS}
    if kinds := config.get("layer_types"):
        cut["layer_types"] = sorted(kinds)[:: len(kinds) // TIMED_LAYERS][:TIMED_LAYERS]
    return config | cut | {"first_k_dense_replace": TIMED_LAYERS}


def decode_speed(model: str) -> dict[str, float]:
    """On random weights. The prompt is processed once, and each request then gets its own copy of the cache."""
    config = shallow(read_config(locate(model)))
    sizes = f"-c {BATCH * CONTEXT} -npp {CONTEXT - 2 * NEW_TOKENS} -ntg {NEW_TOKENS} -npl {BATCH} -pps"
    with tempfile.TemporaryDirectory() as scratch:
        AutoTokenizer.from_pretrained(model).save_pretrained(save_random_model(config, Path(scratch)))
        output = output_of("llama-batched-bench", scratch, f"{sizes} --output-format jsonl")
    measured = json.loads(re.findall(r'\{"n_kv_max.*\}', output)[-1])["speed_tg"]
    planned = Serving(CARDS["h100"], 1, CONTEXT).tokens_per_second(Size.of(config), BATCH)
    return {"decode_tokens_per_second": round(measured, 2), "planned_for_an_h100": round(planned)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-speed", action="store_true")
    parser.add_argument("data_dir", type=Path, help="Holds wikitext2/.")
    parser.add_argument("models", nargs="+", metavar="LABEL=MODEL")
    arguments = parser.parse_args()
    for label, model in (each.split("=", 1) for each in arguments.models):
        figures = {} if arguments.only_speed else perplexities(model, arguments.data_dir / "wikitext2/wiki.test.raw")
        record("llama-cpp", label, figures | decode_speed(model))


if __name__ == "__main__":
    main()
