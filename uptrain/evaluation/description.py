"""What the results say of a model, apart from its scores."""

from uptrain.evaluation.cache_size import kv_values
from uptrain.evaluation.subject import Subject
from uptrain.report.metrics import read_metrics
from uptrain.report.results import ModelResult


def described(subject: Subject, label: str, context: int) -> ModelResult:
    checkpoint, conversion = subject.checkpoint, subject.conversion
    windows = (window for window in subject.size.windows if window and window < context)
    lengths = sorted({1, *windows, *(context * eighth // 8 for eighth in range(1, 9))})
    parameters, values = subject.remembered(
        lambda: (subject.model.num_parameters(), kv_values(subject.model, lengths)), "size", lengths
    )
    sizes = {length: each * checkpoint.dtype.itemsize for length, each in zip(lengths, values, strict=True)}
    checks = [row for row in read_metrics(checkpoint.location.folder) if "held_out_perplexity" in row]
    return ModelResult(
        label=label,
        model=checkpoint.location.name,
        fingerprint=checkpoint.fingerprint,
        stored_dtype=str(checkpoint.dtype).removeprefix("torch."),
        compute_dtype=str(subject.dtype).removeprefix("torch."),
        parameters=parameters,
        kv_bytes_per_token=sizes[1],
        kv_bytes=sizes[context],
        kv_bytes_by_context=list(sizes.items()),
        layer_errors=[layer["error"] for layer in conversion.results.get("layers", [])] if conversion else [],
        training_curve=[(int(row["tokens"]), row["held_out_perplexity"]) for row in checks],
        scores={},
    )
