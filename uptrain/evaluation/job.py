"""`uptrain eval`."""

from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import library_versions
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.data.sources import documents
from uptrain.errors import UserError
from uptrain.evaluation.benchmarks import Benchmark
from uptrain.evaluation.chat import Talk, read_prompts
from uptrain.evaluation.description import described
from uptrain.evaluation.perplexity import TextScorer
from uptrain.evaluation.reach import longest_in_memory, reach_of
from uptrain.evaluation.recall import Recall
from uptrain.evaluation.sets import wikitext
from uptrain.evaluation.solutions import Solutions
from uptrain.evaluation.subject import Subject, require_same_tokens
from uptrain.evaluation.unseen import Unseen
from uptrain.evaluation.vllm_engine import require_vllm
from uptrain.report.comparison import compare, shortfalls
from uptrain.report.dashboard import log_results
from uptrain.report.page import render_page
from uptrain.report.results import REPORT, RESULTS, Results
from uptrain.report.tracking import require_login, tracked_run
from uptrain.runtime.folders import require_free, staged, working_on
from uptrain.runtime.hardware import fastest_float32
from uptrain.runtime.launch import join_processes, leaving_at_exit
from uptrain.runtime.progress import log
from uptrain.settings import SELF, EvalSettings
from uptrain.settings.evaluation import CHAT, LONG_PERPLEXITY, SOLUTION_TASKS, SOLUTIONS

_TEXT_TASKS = {"perplexity", "kl", LONG_PERPLEXITY}
# vLLM needs room for one request of its whole context. This much holds the prompts of usual benchmarks.
_LEAST_CONTEXT_OF_VLLM = 8192

Sets = tuple[list[Solutions], list[Benchmark]]


def check_inputs(settings: EvalSettings, processes: int = 1) -> Sets:
    """Fail now for anything but the models that would fail later. Returns the problems and questions, loaded."""
    require_login(settings.wandb_project)
    if settings.backend == "vllm":
        require_vllm(processes)
    if _TEXT_TASKS & set(settings.tasks) and settings.text != SELF:
        documents(settings.text) if settings.text else wikitext(settings.data_dir)
    if settings.prompts:
        read_prompts(settings.prompts)
    names = [name for name in dict.fromkeys(settings.tasks) if name not in {*_TEXT_TASKS, "recall", CHAT}]
    solutions = [Solutions(name, settings) for name in names if name in SOLUTION_TASKS]
    return solutions, [Benchmark(name, settings) for name in names if name not in SOLUTION_TASKS]


@leaving_at_exit()
@fastest_float32()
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
        checked = checked or check_inputs(settings, launch.processes)  # Before any weights are fetched.
    checkpoints = [open_checkpoint(locate(name)) for name in settings.models]
    entries = [
        (number, rounding)
        for number in range(len(checkpoints))
        for rounding in dict.fromkeys([None, *(settings.round_others if number else settings.round_first)])
    ]
    subjects = [Subject(checkpoints[number], settings, launch, rounding) for number, rounding in entries]
    if not launch.is_main:
        for subject in subjects:
            subject.help_first_process()
            subject.unload()
        return None

    assert checked
    solutions, benchmarks = checked
    if solutions:
        require_same_tokens(subjects, SOLUTIONS)
    with working_on(settings.out) as work:
        names = [(labels or settings.models)[number] + (f" + {kind}" if kind else "") for number, kind in entries]
        results = _scored(subjects, names, solutions, benchmarks, settings)
        compare(results)
        if settings.min_retention:
            first_gated = len(checkpoints) - 1 if gate_last_only else 1
            gated = [model for model, (n, _) in zip(results.models, entries, strict=True) if n >= first_gated]
            results.shortfalls = shortfalls(gated, settings.min_retention)
        with staged(settings.out, work) as folder:
            (folder / RESULTS).write_text(results.model_dump_json(indent=1) + "\n", encoding="utf-8")
            (folder / REPORT).write_text(render_page(results), encoding="utf-8")
    # Last, so that trouble with W&B can't cost the results.
    manifest = subjects[-1].manifest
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
    tasks, reach = _applicable(settings, subjects), reach_of(subjects, settings.context)
    lengths = settings.recall_lengths_up_to(reach.longest)
    longest = longest_in_memory(subjects, max(lengths))
    if settings.backend == "vllm" and "max_model_len" not in settings.vllm_args:
        for subject in subjects:
            subject.max_length = min(subject.max_length, max(reach.longest, longest, _LEAST_CONTEXT_OF_VLLM))
    context = min(subject.max_length for subject in subjects)
    for benchmark in benchmarks:
        benchmark.limit_answers(min(context // 2, settings.answer_tokens or context))  # Prompts need the other half.
    unseen = Unseen(subjects)
    for each in solutions:
        unseen.require_new(each.name, map("".join, each.problems))
    for benchmark in benchmarks:
        unseen.require_new(benchmark.name, benchmark.texts())
    text = TextScorer(settings, tasks, subjects, unseen, reach.longest) if _TEXT_TASKS & set(tasks) else None
    recall = [Recall(settings, subjects[0].tokenizer, lengths, min(context, longest))] if "recall" in tasks else []
    talk = [Talk(settings, subjects, _have_templates(subjects), context)] if CHAT in tasks else []
    tests: list[Recall | Talk | Benchmark] = [*recall, *talk, *benchmarks]
    models = []
    for subject, label in zip(subjects, labels, strict=True):
        log.info("Scoring %s", label)
        models.append(described(subject, subjects, label, reach.context))
        scores = text.scores(subject) if text else {}
        for each in solutions:  # Before the rest, for which vLLM may take all of the GPU's memory.
            log.info("Running %s", each.name)
            scores[each.name] = each.score(subject, context)
        for test in tests:
            log.info("Running %s", test.name)
            scores[test.name] = test.score(subject)
        models[-1].scores = {task: scores[task] for task in tasks}
        subject.dismiss_helpers()
        subject.unload()
    return Results(
        settings=settings.model_dump(mode="json"),
        versions=library_versions("lm_eval", *["vllm"] * (settings.backend == "vllm")),
        perplexity_text=text.text_name if text else None,
        reach=reach,
        models=models,
    )


def _applicable(settings: EvalSettings, subjects: list[Subject]) -> list[str]:
    """The default tasks and the suites are for any model, so a task that these can't take is left out."""
    tasks, reasons = dict.fromkeys([*settings.tasks, *[CHAT] * bool(settings.prompts)]), {}
    if not (settings.prompts or _have_templates(subjects)):
        reasons[CHAT] = "needs models with a chat template, or --prompts"
    if any(subject.checkpoint.config.is_encoder_decoder for subject in subjects):
        reasons[LONG_PERPLEXITY] = "needs a decoder"
    left_out = [f"{task} {reasons[task]}" for task in tasks if task in reasons]
    if len(left_out) == len(tasks):
        raise UserError(f"There is nothing to score: {left_out[0]}.")
    for reason in left_out:
        log.info("%s, so it is left out.", reason)
    return [task for task in tasks if task not in reasons]


def _have_templates(subjects: list[Subject]) -> bool:
    return all(subject.tokenizer.chat_template for subject in subjects)
