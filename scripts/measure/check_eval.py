"""Check `uptrain eval` on the real sets, into checks.json.

`sets` scores known answers. `lm-eval` compares each response, and the time taken, with lm-eval's own command line.
`rounding` compares the KL that a rounded cache causes with llama.cpp's, whose programs have to be on the PATH.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lm_eval.tasks
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from measuring import record
from tokenizers import SentencePieceBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from uptrain.checkpoint.rounding import rounded_cache
from uptrain.data.files import read_records
from uptrain.evaluation import sets
from uptrain.evaluation.backends import Harness
from uptrain.evaluation.benchmarks import Benchmark
from uptrain.report.results import Results
from uptrain.serving.export import export
from uptrain.settings import EvalSettings, ExportSettings

STOCK_TASKS = Path(lm_eval.tasks.__file__).parent


class Oracle(LM):
    """Answers from the question's own record."""

    max_length, loglikelihood_rolling = 10**6, None

    def __init__(self, answer: Callable[[dict], str], tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.answer, self.tokenizer = answer, tokenizer

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return [self.answer(request.doc) for request in requests]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [(-float(request.args[1].strip() != self.answer(request.doc)), False) for request in requests]


def check_sets(model_name: str, data_dir: Path) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(model_name), AutoModelForCausalLM.from_pretrained(model_name)
    (file,) = data_dir.glob("humaneval/HumanEval.jsonl*")
    solutions = {problem["prompt"]: problem["canonical_solution"] for _, problem in read_records(file)}
    pieces = SentencePieceBPETokenizer()
    pieces.train_from_iterator([*solutions, *solutions.values()], special_tokens=["<unk>", "</s>"], show_progress=False)
    sentencepiece = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="</s>", unk_token="<unk>")

    def through(tokenizer: PreTrainedTokenizerBase) -> Callable[[dict], str]:
        harness = Harness(pretrained=model, tokenizer=tokenizer)

        def solve(problem: dict) -> str:
            # A model's tokens continue the prompt's, so they have no dummy space of their own in front.
            ids = tokenizer.encode("§" + solutions[problem["prompt"]], add_special_tokens=False)
            return harness.tok_decode(ids[len(tokenizer.encode("§", add_special_tokens=False)) :])

        return solve

    checks = {
        "HumanEval, canonical solutions, the model's tokenizer": ("humaneval", through(tokenizer)),
        "HumanEval, canonical solutions, a SentencePiece tokenizer": ("humaneval", through(sentencepiece)),
        "GSM8K, its own solutions": ("gsm8k", lambda problem: problem["answer"]),
        "MMLU, always A": ("mmlu", lambda problem: "A"),
    }
    for name, (task, answer) in checks.items():
        benchmark = Benchmark(task, EvalSettings(models=[model_name], out="unused", data_dir=data_dir))
        benchmark.limit_answers(Oracle.max_length // 2)
        score = benchmark.score(Oracle(answer, tokenizer))
        record("checks", name, {"questions": score.count, "score": round(score.value, 5)})


def write_local_tasks(folder: Path, data_dir: Path, names: list[str]) -> None:
    """lm-eval's own tasks, reading the same rows from files."""
    parts = {f"mmlu_{subject}": splits for subject, splits in sets.mmlu(data_dir).items()}
    parts["gsm8k"] = sets.gsm8k(data_dir)
    for name in names:
        files = {split: folder / f"{name}-{split}.jsonl" for split in parts[name]}
        for split, file in files.items():
            file.write_text("".join(json.dumps(row) + "\n" for row in parts[name][split]))
        config = {
            "include": str(STOCK_TASKS / ("gsm8k" if name == "gsm8k" else "mmlu/default") / f"{name}.yaml"),
            "task": f"local_{name}",
            "tag": [],
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {split: str(file) for split, file in files.items()}},
        }
        (folder / f"{name}.yaml").write_text(json.dumps(config))


def seconds_of(*command: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - began, 1)


def check_against_lm_eval(model: str, data_dir: Path, limit: int, batch_size: int, folder: Path) -> None:
    ours = seconds_of(
        *("uptrain", "eval", model, "--tasks", "mmlu,gsm8k", "--data-dir", data_dir, "--limit", limit),
        *("--batch-size", batch_size, "--cache-dir", folder / "cache", "--out", folder / "ours"),
    )
    scores = Results.read(folder / "ours").models[0].scores.values()
    answers = {(each.task, each.question): (each.correct, each.response) for score in scores for each in score.answers}
    names = sorted({name for name, _ in answers})
    write_local_tasks(folder, data_dir, names)
    samples = {f"local_{name}": [number for task, number in answers if task == name] for name in names}
    theirs = seconds_of(
        *("lm_eval", "--model", "hf", "--model_args", f"pretrained={model},dtype=float32", "--device", "cpu"),
        *("--tasks", ",".join(samples), "--include_path", folder, "--samples", json.dumps(samples), "--num_fewshot", 5),
        *("--batch_size", batch_size, "--log_samples", "--output_path", folder / "theirs"),
    )
    expected = {}
    for name in names:
        (file,) = folder.glob(f"theirs/*/samples_local_{name}_2*.jsonl")
        for _, row in read_records(file):
            if row["filter"] == "strict-match":
                expected[name, row["doc_id"]] = (row["exact_match"], row["resps"][0][0])
            elif name != "gsm8k":
                likelihoods = [float(choice[0][0]) for choice in row["resps"]]
                expected[name, row["doc_id"]] = (row["acc"], "ABCD"[likelihoods.index(max(likelihoods))])
    equal = sum(answers[key] == expected.get(key) for key in answers)
    figures = {"questions": len(answers), "equal": equal, "uptrain_seconds": ours, "lm_eval_seconds": theirs}
    record("checks", f"{model} beside lm-eval at batch size {batch_size}", figures)


@torch.no_grad()
def check_rounding(name: str, data_dir: Path, folder: Path, window: int = 512, windows: int = 4) -> None:
    """llama.cpp scores the second half of each window. This assumes a tokenizer that adds no BOS token."""
    file, text = export(ExportSettings(model=name, gguf=folder / "m.gguf")).file, data_dir / "wikitext2/wiki.test.raw"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(sets.wikitext(data_dir)[:50_000], verbose=False).input_ids
    rows = torch.tensor(ids[: windows * window]).view(windows, window)

    def in_llama_cpp(options: str) -> str:
        command = ["llama-perplexity", "-m", file, "-f", text, "--kl-divergence-base", folder / "logits"]
        options += f" -c {window} -b {window} --chunks {windows} --no-warmup -t {torch.get_num_threads()}"
        return subprocess.check_output([*command, *options.split()], text=True, stderr=subprocess.STDOUT)

    def predictions(kind: str | None) -> torch.Tensor:
        with rounded_cache(model, kind):
            return model(rows, use_cache=False).logits[:, window // 2 : -1].flatten(0, 1).log_softmax(-1)

    in_llama_cpp("")
    exact = predictions(None)
    for kind in ("q8_0", "q4_0"):
        (theirs,) = re.findall(r"Mean +KLD: +([\d.]+)", in_llama_cpp(f"--kl-divergence -ctk {kind} -ctv {kind}"))
        ours = torch.nn.functional.kl_div(predictions(kind), exact, reduction="batchmean", log_target=True).item()
        record("checks", f"{name}'s KL with a {kind} cache", {"llama_cpp": float(theirs), "uptrain": round(ours, 6)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["sets", "lm-eval", "rounding"])
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--limit", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.check == "sets":
        check_sets(arguments.model, arguments.data_dir)
        return
    if arguments.check == "rounding":
        with tempfile.TemporaryDirectory() as folder:
            check_rounding(arguments.model, arguments.data_dir, Path(folder))
        return
    for batch_size in (1, 8):
        with tempfile.TemporaryDirectory() as folder:
            check_against_lm_eval(arguments.model, arguments.data_dir, arguments.limit, batch_size, Path(folder))


if __name__ == "__main__":
    main()
