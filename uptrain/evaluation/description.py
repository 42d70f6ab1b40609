"""What the results say of a model, apart from its scores."""

from typing import Any

from uptrain.evaluation.cache_size import kv_values
from uptrain.evaluation.subject import Subject
from uptrain.report.metrics import read_metrics
from uptrain.report.results import ModelResult
from uptrain.settings.rounding import cache_bytes


def described(subject: Subject, label: str, context: int) -> ModelResult:
    checkpoint, rounding = subject.checkpoint, subject.rounding
    windows = (window for window in subject.size.windows if window and window < context)
    lengths = sorted({1, *windows, *(context * eighth // 8 for eighth in range(1, 9))})
    parameters, values = subject.remembered(
        lambda: (subject.model.num_parameters(), kv_values(subject.model, lengths)), "size", lengths
    )
    sizes = {n: cache_bytes(each, rounding, checkpoint.dtype.itemsize) for n, each in zip(lengths, values, strict=True)}
    return ModelResult(
        label=f"{label} + {rounding}" if rounding else label,
        model=checkpoint.location.name,
        fingerprint=checkpoint.fingerprint,
        stored_dtype=str(checkpoint.dtype).removeprefix("torch."),
        compute_dtype=str(subject.dtype).removeprefix("torch."),
        rounding=rounding,
        parameters=parameters,
        kv_bytes_per_token=sizes[1],
        kv_bytes=sizes[context],
        kv_bytes_by_context=list(sizes.items()),
        scores={},
        **({} if rounding else _history(subject)),
    )


def _history(subject: Subject) -> dict[str, Any]:
    layers = subject.conversion.results.get("layers", []) if subject.conversion else []
    checks = [row for row in read_metrics(subject.checkpoint.location.folder) if "held_out_perplexity" in row]
    return {
        "layer_errors": [layer["error"] for layer in layers],
        "training_curve": [(int(row["tokens"]), row["held_out_perplexity"]) for row in checks],
    }
