"""Export checkpoints and run them in llama.cpp, into llama-cpp.json. Its programs have to be on the PATH."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from measuring import record
from transformers import AutoModelForCausalLM, AutoTokenizer

from uptrain.serving.export import export
from uptrain.settings import ExportSettings

WINDOW, WINDOWS = 512, 2
CONTEXT, NEW_TOKENS, BATCH = 4096, 16, 4


def output_of(program: str, file: Path, options: str, *more: object) -> str:
    command = [program, "-m", file, "-t", str(torch.get_num_threads()), *options.split(), *map(str, more)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


@torch.no_grad()
def perplexities(model: str, file: Path, text: Path) -> dict[str, float]:
    """llama.cpp scores the second half of each window. This assumes a tokenizer that adds no BOS token."""
    output = output_of("llama-perplexity", file, f"-c {WINDOW} -b {WINDOW} --chunks {WINDOWS} --no-warmup -f", text)
    ids = AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8")[:50_000], verbose=False).input_ids
    rows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    labels = rows.masked_fill(torch.arange(WINDOW) <= WINDOW // 2, -100)
    loss = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(rows, labels=labels, use_cache=False).loss
    return {"llama_cpp": float(re.findall(r"\[\d+\]([\d.]+)", output)[-1]), "transformers": round(loss.exp().item(), 4)}


def decode_speed(file: Path) -> dict[str, float]:
    """The prompt is processed once, and each request then gets its own copy of the cache."""
    quantised = file.with_stem("quantised")  # As CPUs usually serve it. Few have bfloat16 instructions.
    subprocess.run(["llama-quantize", file, quantised, "Q8_0"], check=True, capture_output=True)
    sizes = f"-c {BATCH * (CONTEXT + 256)} -npp {CONTEXT} -ntg {NEW_TOKENS} -npl {BATCH} -pps --output-format jsonl"
    row = json.loads(re.findall(r'\{"n_kv_max.*\}', output_of("llama-batched-bench", quantised, sizes))[-1])
    return {"context": CONTEXT, "batch": BATCH, "decode_tokens_per_second": round(row["speed_tg"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="Holds wikitext2/.")
    parser.add_argument("models", nargs="+", metavar="LABEL=MODEL")
    arguments = parser.parse_args()
    for label, model in (each.split("=", 1) for each in arguments.models):
        with tempfile.TemporaryDirectory() as scratch:
            file = export(ExportSettings(model=model, gguf=Path(scratch, "model.gguf"))).file
            figures = perplexities(model, file, arguments.data_dir / "wikitext2/wiki.test.raw")
            record("llama-cpp", label, figures | decode_speed(file))


if __name__ == "__main__":
    main()
