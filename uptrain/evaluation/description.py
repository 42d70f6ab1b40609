"""What the results say of a model, apart from its scores."""

from typing import Any

from uptrain.checkpoint.manifest import Stage
from uptrain.checkpoint.servers import servers_for
from uptrain.evaluation.cache_size import kv_values
from uptrain.evaluation.speed import predicted_speeds
from uptrain.evaluation.subject import Subject
from uptrain.report.metrics import read_metrics
from uptrain.report.results import ModelResult, Step
from uptrain.settings.rounding import cache_bytes

_SHAPE_OPTIONS = ("groups", "widen", "latent", "rope_dim", "window", "windowed_layers")
_METHODS = {"fit": "a fit", "mean": "mean pooling", "first": "keeping first heads", "random": "random heads"}


def described(subject: Subject, subjects: list[Subject], label: str, context: int) -> ModelResult:
    checkpoint, rounding = subject.checkpoint, subject.rounding
    windows = (window for window in subject.size.windows if window and window < context)
    lengths = sorted({1, *windows, *(context * eighth // 8 for eighth in range(1, 9))})
    parameters, values = subject.remembered(
        lambda: (subject.model.num_parameters(), kv_values(subject.model, lengths)), "size", lengths
    )
    # Servers that round a cache hold an unrounded one in 16 bits, even for a model that is stored in 32.
    width = 2 if any(each.rounding for each in subjects) else checkpoint.dtype.itemsize
    sizes = {n: cache_bytes(each, rounding, width) for n, each in zip(lengths, values, strict=True)}
    return ModelResult(
        label=label,
        model=checkpoint.location.name,
        fingerprint=checkpoint.fingerprint,
        stored_dtype=str(checkpoint.dtype).removeprefix("torch."),
        compute_dtype=str(subject.dtype).removeprefix("torch."),
        rounding=rounding,
        parameters=parameters,
        kv_bytes_per_token=sizes[1],
        kv_bytes=sizes[context],
        kv_bytes_by_context=list(sizes.items()),
        predicted_speeds=predicted_speeds(subject, subjects[0], context),
        scores={},
        **({} if rounding else _history(subject)),
    )


def _history(subject: Subject) -> dict[str, Any]:
    layers = subject.conversion.results.get("layers", []) if subject.conversion else []
    checks = [row for row in read_metrics(subject.checkpoint.location.folder) if "held_out_perplexity" in row]
    return {
        "servers": servers_for(subject.checkpoint.raw_config) if subject.conversion else [],
        "layer_errors": [layer["error"] for layer in layers],
        "training_curve": [(int(row["tokens"]), row["held_out_perplexity"]) for row in checks],
        "teacher_perplexity": checks[-1].get("source_perplexity") if checks else None,
        "steps": [*map(_step, subject.manifest.stages if subject.manifest else [])],
    }


def _step(stage: Stage) -> Step:
    settings = stage.settings
    if stage.command == "convert":
        shape = {key: settings.get(key) for key in _SHAPE_OPTIONS if (key, settings.get(key)) != ("widen", 1)}
        options = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in shape.items() if value)
        method = f"Converted with {options}, by {_METHODS[settings['method']]}"
    else:
        way = "distillation" if settings["loss"] == "distill" else "next-token prediction"
        method = f"Uptrained with --weights {settings['weights']}, by {way}"
    return Step(method=method, tokens=stage.results.get("tokens"), seconds=stage.results.get("seconds"))
