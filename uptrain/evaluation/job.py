"""`uptrain eval`."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from uptrain.checkpoint.loading import load_model, load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import library_versions
from uptrain.checkpoint.reader import Checkpoint, open_checkpoint
from uptrain.data.sources import documents
from uptrain.errors import UserError
from uptrain.evaluation.benchmarks import Benchmark, Harness
from uptrain.evaluation.cache_size import kv_values_per_token
from uptrain.evaluation.perplexity import perplexity, perplexity_texts, window_for
from uptrain.evaluation.sets import wikitext
from uptrain.folders import require_free, staged, working_on, write_atomically
from uptrain.hardware import best_device
from uptrain.progress import log
from uptrain.report.page import render_page
from uptrain.report.results import REPORT, RESULTS, ModelResult, Results, Score
from uptrain.report.tracking import log_results, require_login, tracked_run
from uptrain.settings import SELF, EvalSettings


def check_inputs(settings: EvalSettings) -> list[Benchmark]:
    """Fail now for anything but the models that would fail later. Returns the benchmarks, loaded."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("Evaluation runs in one process. Start it with plain `uptrain eval`.")
    require_login(settings.wandb_project)
    if "perplexity" in settings.tasks and settings.text != SELF:
        documents(settings.text) if settings.text else wikitext(settings.data_dir)
    return [Benchmark(name, settings) for name in dict.fromkeys(settings.tasks) if name != "perplexity"]


def evaluate(settings: EvalSettings, labels: list[str] | None = None) -> Results:
    """Score each model, and write results.json, report.html and a W&B run. `labels` name the models in them."""
    require_free(settings.out)
    checkpoints = [open_checkpoint(locate(name)) for name in settings.models]
    vocabularies = [load_tokenizer(checkpoint).get_vocab() for checkpoint in checkpoints]
    if "perplexity" in settings.tasks and any(vocabulary != vocabularies[0] for vocabulary in vocabularies):
        raise UserError("Models with different tokenizers can't be compared by perplexity. Leave it out of --tasks.")
    benchmarks = check_inputs(settings)

    with working_on(settings.out) as work:
        texts, text_name = perplexity_texts(settings, checkpoints) if "perplexity" in settings.tasks else ([], None)
        models = [
            _score_model(checkpoint, label, benchmarks, texts, window_for(checkpoints), settings, work)
            for checkpoint, label in zip(checkpoints, labels or settings.models, strict=True)
        ]
        results = Results(
            settings=settings.model_dump(mode="json"),
            versions=library_versions("lm_eval"),
            perplexity_text=text_name,
            models=models,
        )
        with staged(settings.out, work) as folder:
            (folder / RESULTS).write_text(results.model_dump_json(indent=1) + "\n", encoding="utf-8")
            (folder / REPORT).write_text(render_page(results), encoding="utf-8")
    # Last, so that trouble with W&B can't cost the results.
    with tracked_run("eval", settings.out, settings) as run:
        log_results(run, results)
    log.info("Wrote %s and %s", settings.out / RESULTS, settings.out / REPORT)
    return results


def _score_model(
    checkpoint: Checkpoint,
    label: str,
    benchmarks: list[Benchmark],
    texts: list[str],
    window: int,
    settings: EvalSettings,
    work: Path,
) -> ModelResult:
    log.info("Scoring %s", label)
    device = best_device()
    # On a CPU, 16-bit arithmetic is often very slow, and makes scores depend on the processor.
    dtype = torch.float32 if device.type == "cpu" else checkpoint.dtype
    model, tokenizer = load_model(checkpoint, dtype, device), load_tokenizer(checkpoint)

    def remembered(measure: Callable[[], Score], *inputs: object) -> Score:
        """An interrupted evaluation keeps its finished scores, each under a key of all that it depends on."""
        key = json.dumps([checkpoint.fingerprint, str(dtype), library_versions("lm_eval"), *inputs])
        file = work / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if not file.exists():
            write_atomically(file, measure().model_dump_json())
        return Score.model_validate_json(file.read_bytes())

    scores = {}
    if texts:
        inputs = (texts, window, settings.windows)
        scores["perplexity"] = remembered(partial(perplexity, model, tokenizer, *inputs), *inputs)
    for benchmark in benchmarks:
        log.info("Running %s", benchmark.name)
        # On a CPU, batching speeds up generation, but one long prompt already fills the processor.
        batch_size = settings.batch_size or (1 if device.type == "cpu" and benchmark.name == "mmlu" else 8)
        harness = Harness(pretrained=model, tokenizer=tokenizer, batch_size=batch_size)
        scores[benchmark.name] = remembered(partial(benchmark.score, harness), benchmark.parts, benchmark.sample)
    return ModelResult(
        label=label,
        model=checkpoint.location.name,
        fingerprint=checkpoint.fingerprint,
        stored_dtype=str(checkpoint.dtype).removeprefix("torch."),
        compute_dtype=str(dtype).removeprefix("torch."),
        parameters=model.num_parameters(),
        kv_bytes_per_token=kv_values_per_token(model) * checkpoint.dtype.itemsize,
        scores=scores,
    )
