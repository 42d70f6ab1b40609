"""`uptrain eval`."""

from pathlib import Path

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import library_versions, read_manifest
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.sizing import Size
from uptrain.data.sources import documents
from uptrain.evaluation.benchmarks import Benchmark
from uptrain.evaluation.cache_size import kv_values_per_token
from uptrain.evaluation.perplexity import TextScorer
from uptrain.evaluation.recall import Recall
from uptrain.evaluation.sets import wikitext
from uptrain.evaluation.solutions import Solutions
from uptrain.evaluation.subject import Subject, require_same_tokens
from uptrain.evaluation.unseen import Unseen
from uptrain.evaluation.vllm_engine import require_vllm
from uptrain.report.comparison import compare, shortfalls
from uptrain.report.dashboard import log_results
from uptrain.report.metrics import read_metrics
from uptrain.report.page import render_page
from uptrain.report.results import REPORT, RESULTS, ModelResult, Results
from uptrain.report.tracking import require_login, tracked_run
from uptrain.runtime.folders import require_free, staged, working_on
from uptrain.runtime.launch import join_processes, leave_processes
from uptrain.runtime.progress import log
from uptrain.settings import SELF, EvalSettings
from uptrain.settings.evaluation import SOLUTION_TASKS, SOLUTIONS

_TEXT_TASKS = {"perplexity", "kl"}

Sets = tuple[list[Solutions], list[Benchmark]]


def check_inputs(settings: EvalSettings, processes: int = 1) -> Sets:
    """Fail now for anything but the models that would fail later. Returns the problems and questions, loaded."""
    require_login(settings.wandb_project)
    if settings.backend == "vllm":
        require_vllm(processes)
    if _TEXT_TASKS & set(settings.tasks) and settings.text != SELF:
        documents(settings.text) if settings.text else wikitext(settings.data_dir)
    names = [name for name in dict.fromkeys(settings.tasks) if name not in {*_TEXT_TASKS, "recall"}]
    solutions = [Solutions(name, settings) for name in names if name in SOLUTION_TASKS]
    return solutions, [Benchmark(name, settings) for name in names if name not in SOLUTION_TASKS]


def evaluate(
    settings: EvalSettings, labels: list[str] | None = None, gate_last_only: bool = False, checked: Sets | None = None
) -> Results | None:
    """Score each model, and write results.json, report.html and a W&B run. `labels` name the models in them.

    In a multi-process launch only the first process gets a result. `checked` is from a caller that has run
    `check_inputs`.
    """
    launch = join_processes()
    if launch.is_main:
        require_free(settings.out)
    subjects = [Subject(open_checkpoint(locate(name)), settings, launch) for name in settings.models]
    if not launch.is_main:
        for subject in subjects:
            subject.help_first_process()
            subject.unload()
        leave_processes()
        return None

    solutions, benchmarks = checked or check_inputs(settings, launch.processes)
    if solutions:
        require_same_tokens(subjects, SOLUTIONS)
    with working_on(settings.out) as work:
        results = _scored(subjects, labels or settings.models, solutions, benchmarks, settings)
        leave_processes()
        compare(results)
        if settings.min_retention:
            gated = results.models[-1 if gate_last_only else 1 :]
            results.shortfalls = shortfalls(gated, settings.min_retention)
        with staged(settings.out, work) as folder:
            (folder / RESULTS).write_text(results.model_dump_json(indent=1) + "\n", encoding="utf-8")
            (folder / REPORT).write_text(render_page(results), encoding="utf-8")
    # Last, so that trouble with W&B can't cost the results.
    manifest = read_manifest(subjects[-1].checkpoint.location.folder)
    with tracked_run("eval", settings.out, settings, manifest.lineage if manifest else None) as run:
        log_results(run, results)
    log.info("Wrote %s and %s", settings.out / RESULTS, settings.out / REPORT)
    return results


def _scored(
    subjects: list[Subject],
    labels: list[str],
    solutions: list[Solutions],
    benchmarks: list[Benchmark],
    settings: EvalSettings,
) -> Results:
    context = min(subject.max_length for subject in subjects)
    for benchmark in benchmarks:
        benchmark.limit_answers(min(context // 2, settings.answer_tokens or context))  # Prompts need the other half.
    unseen = Unseen(subjects)
    for each in solutions:
        unseen.require_new(each.name, map("".join, each.problems))
    for benchmark in benchmarks:
        unseen.require_new(benchmark.name, benchmark.texts())
    text = TextScorer(settings, subjects, unseen) if _TEXT_TASKS & set(settings.tasks) else None
    recall = [Recall(settings, subjects[0].tokenizer, context)] if "recall" in settings.tasks else []
    tests: list[Recall | Benchmark] = [*recall, *benchmarks]
    models = []
    for subject, label in zip(subjects, labels, strict=True):
        log.info("Scoring %s", label)
        models.append(_described(subject, label))
        scores = text.scores(subject) if text else {}
        for each in solutions:  # Before the rest, for which vLLM may take all of the GPU's memory.
            log.info("Running %s", each.name)
            scores[each.name] = each.score(subject, context)
        for test in tests:
            log.info("Running %s", test.name)
            scores[test.name] = test.score(subject)
        models[-1].scores = {task: scores[task] for task in settings.tasks}
        subject.dismiss_helpers()
        subject.unload()
    return Results(
        settings=settings.model_dump(mode="json") | ({"recall_lengths": recall[0].lengths} if recall else {}),
        versions=library_versions("lm_eval", *["vllm"] * (settings.backend == "vllm")),
        perplexity_text=text.text_name if text else None,
        models=models,
    )


def _described(subject: Subject, label: str) -> ModelResult:
    checkpoint, width = subject.checkpoint, subject.checkpoint.dtype.itemsize
    parameters, kv_values = subject.remembered(
        lambda: (subject.model.num_parameters(), kv_values_per_token(subject.model)), "size"
    )
    size = Size.of(checkpoint.raw_config)
    contexts = [subject.max_length * eighth // 8 for eighth in range(9)]
    return ModelResult(
        label=label,
        model=checkpoint.location.name,
        fingerprint=checkpoint.fingerprint,
        stored_dtype=str(checkpoint.dtype).removeprefix("torch."),
        compute_dtype=str(subject.dtype).removeprefix("torch."),
        parameters=parameters,
        kv_bytes_per_token=kv_values * width,
        kv_bytes_by_context=[(tokens, width * size.cached_values(tokens)) for tokens in contexts],
        layer_errors=_layer_errors(checkpoint.location.folder),
        training_curve=[
            (int(row["tokens"]), row["held_out_perplexity"])
            for row in read_metrics(checkpoint.location.folder)
            if "held_out_perplexity" in row
        ],
        scores={},
    )


def _layer_errors(folder: Path) -> list[float]:
    manifest = read_manifest(folder)
    conversions = [stage for stage in manifest.stages if stage.command == "convert"] if manifest else []
    return [layer["error"] for stage in conversions[-1:] for layer in stage.results.get("layers", [])]
