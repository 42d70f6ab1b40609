"""`uptrain convert`."""

import os
import time
from collections import deque
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.gguf_tokenizers import require_tokenizer_for
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.location import Location, locate
from uptrain.checkpoint.manifest import Manifest, Stage, read_manifest
from uptrain.checkpoint.origin import as_source, handed_on
from uptrain.checkpoint.reader import Checkpoint, hosted, hosted_config, open_checkpoint, read_config
from uptrain.checkpoint.servers import layers_added_by_vllm, where_it_loads
from uptrain.checkpoint.sizing import Size
from uptrain.checkpoint.writer import write_checkpoint
from uptrain.convert.assembly import assembled
from uptrain.convert.fit.job import fit
from uptrain.convert.pooling import pooled_tensors
from uptrain.data.generated import require_writer
from uptrain.data.identity import data_identity
from uptrain.data.seen import Hasher, Seen
from uptrain.data.sources import documents
from uptrain.families.host import RawConfig
from uptrain.runtime.folders import FIT, require_disk_space, require_free, staged, work_folder_of, working_on
from uptrain.runtime.hints import command_line, unused_beside
from uptrain.runtime.launch import Launch, join_processes, leaving_at_exit
from uptrain.runtime.progress import log
from uptrain.settings import SELF, ConvertSettings
from uptrain.settings.gpus import tensor_parallel_sizes
from uptrain.targets import Target
from uptrain.targets.choice import chosen
from uptrain.targets.converter import Converter

USABLE_PERPLEXITY_RATIO = 10


@dataclass(frozen=True)
class Conversion:
    out: Path
    kv_bytes_per_token: tuple[int, int]
    """Before and after, in the dtype of the weights. Under new windows, it is the mean over the whole context."""
    parameters: tuple[int, int]
    held_out_perplexity: tuple[float, float] | None = None
    data: str | None = SELF
    """Text that is at hand for uptraining it."""
    options: str = ""
    """The explicit ones that name the shape."""
    linear_source_kl: float | None = None
    """What dropping the source's biases or head norms alone costs, if the target has no place for them."""

    def summary(self) -> str:
        kv_before, kv_after = self.kv_bytes_per_token
        before, after = self.parameters
        lines = [
            f"Wrote {self.out}" + f" with {self.options}" * bool(self.options),
            f"Parameters: {before:,} -> {after:,} ({after / before - 1:+.1%})",
            f"KV bytes per token: {kv_before:,} -> {kv_after:,} ({kv_before / kv_after:.3g}x smaller)",
        ]
        if self.held_out_perplexity:
            lines.append("Held-out perplexity: {:,.2f} -> {:,.2f}".format(*self.held_out_perplexity))
        if self.linear_source_kl is not None:
            lines.append(
                f"Held-out KL from replacing its attention's biases or norms alone: {self.linear_source_kl:.3f}"
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        unusable = "This model is unusable until it is uptrained"
        if self.kv_bytes_per_token[0] <= self.kv_bytes_per_token[1]:
            return f"{self.summary()}\nThe cache is no smaller. Choose a lower --cache, --groups, --latent or --window."
        if self.held_out_perplexity is None:
            advice = f"{unusable} (`--method fit` gives a far better start)."
        elif self.held_out_perplexity[1] <= USABLE_PERPLEXITY_RATIO * self.held_out_perplexity[0]:
            advice = "Uptrain it to win back more of the original's quality."
        else:
            advice = f"{unusable}: the fit lost most of its quality."
        options = ("--data", self.data or "TEXT", "--tokens", "1M", "--out", unused_beside(self.out, "uptrained"))
        next_step = "Next:" if self.data else "Next, with your files or a hub dataset as TEXT:"
        return f"{self.summary()}\n{advice} {next_step}\n  {command_line('train', '--model', self.out, *options)}"


def check_inputs(settings: ConvertSettings, location: Location) -> tuple[Target, Converter]:
    """Fail now, before any download of weights, for what would fail later."""
    source_config, _ = hosted_config(read_config(location))
    if settings.wandb_project:
        from uptrain.report.tracking import require_login

        require_login(settings.wandb_project)
    if settings.calibration == SELF:
        require_writer(parse_config(source_config))
    elif settings.calibration:
        documents(settings.calibration)
    return chosen(settings, source_config)


def stage_of(settings: ConvertSettings, target: Target, source: Checkpoint) -> Stage:
    """What the manifest says of a conversion, with content in place of paths."""
    data = settings.calibration and data_identity(settings.calibration)
    options = settings.model_dump(mode="json", exclude={"out", "wandb_project"}) | target.options
    return Stage(command="convert", settings=options | {"model": source.fingerprint, "calibration": data}, data=data)


@leaving_at_exit()
def convert(settings: ConvertSettings, checked: tuple[Target, Converter] | None = None) -> Conversion | None:
    """Write a checkpoint with a smaller KV cache. `checked` is from a caller that has run `check_inputs`.

    In a multi-process launch all share the work of a fit, and only the first gets a result.
    """
    launch = join_processes() if settings.method == "fit" or "RANK" in os.environ else Launch(torch.device("cpu"))
    began, location = time.monotonic(), locate(settings.model)
    if settings.out:
        require_free(settings.out)
    target, converter = checked or check_inputs(settings, location)
    out = settings.out or Path(f"{Path(location.name).name}-{target.label}")
    require_free(out)
    stored = open_checkpoint(location)
    config, source = converter.config(), hosted(stored)
    if settings.method == "fit":  # llama.cpp's own converter can take a pooled model.
        require_tokenizer_for(settings.server, source)
    before, after = Size.of(source.raw_config), Size.of(config)
    if not launch.is_main:
        launch.wait_for(work_folder_of(out))
        if settings.method == "fit":
            fitted = fit(source, converter, settings, work_folder_of(out), launch)
            deque(fitted.tensors if launch.mesh else [], maxlen=0)
        launch.wait_for(out)
        return None
    length = (settings.context or converter.context) if converter.adds_windows else 1
    _announce(target, converter, settings, before, after, length)
    earlier = read_manifest(location.folder)
    parameters = _parameter_count(source.raw_config, source.tied), _parameter_count(config, source.tied)
    width = source.dtype.itemsize
    stage, seen = stage_of(settings, target, stored), Seen.by(location.folder)

    with working_on(out, FIT if settings.method == "fit" else "") as work:
        require_disk_space(work, parameters[1] * width)
        launch.wait_for_all()
        if settings.method == "fit":
            fitted = fit(source, converter, settings, work, launch)
            config, tensors, stage.results = fitted.config, fitted.tensors, fitted.results
            stage.data_fingerprint = fitted.text.fingerprint
            seen |= Seen.in_tokens(fitted.text.read, Hasher(load_tokenizer(source)))
        else:
            pooled = pooled_tensors(source, converter.family, after.kv_heads, settings)
            tensors = ((name, read()) for name, read in assembled(source, converter, config, pooled).tensors.items())
        stage.results["seconds"] = round(time.monotonic() - began)
        # A conversion that was never uptrained would make a poor teacher.
        if earlier and earlier.stages[-1].command == "convert":
            origin = handed_on(earlier.source, location.folder)
        else:
            origin = as_source(stored)
        manifest = Manifest(source=origin, stages=[*(earlier.stages if earlier else []), stage])
        with staged(out, work) as folder:
            write_checkpoint(folder, config, tensors, source, manifest)
            seen.write_into(folder)
        launch.wait_for_all()  # The others may still be reading the work folder.
    perplexity = stage.results.get("held_out_perplexity")
    conversion = Conversion(
        out,
        (before.cached_values(length) * width // length, after.cached_values(length) * width // length),
        parameters,
        perplexity and (perplexity["before"], perplexity["after"]),
        data=settings.calibration or (None if converter.family.cross_attention else SELF),
        options=str(target),
        linear_source_kl=stage.results.get("held_out_kl_of_linear_source"),
    )
    # Pooling measures nothing, and W&B would take as long to start as pooling does to finish.
    if settings.method == "fit" or settings.wandb_project:
        _track(conversion, manifest, settings)
    return conversion


def _announce(
    target: Target, converter: Converter, settings: ConvertSettings, before: Size, after: Size, length: int
) -> None:
    if settings.cache:
        share, when = (
            after.cached_values(length) / before.cached_values(length),
            f" at {length:,} tokens" * (length > 1),
        )
        log.info("Chose %s, which keeps %.1f%% of the cache%s.", target, 100 * share, when)
    if target.is_slow_in(settings.server, before):
        log.warning("Note: on a CPU, llama.cpp decodes long texts more slowly with this shape than with the source.")
    elif settings.cache and settings.server == "llama.cpp":
        log.info("Shapes that llama.cpp runs more slowly than the source on a CPU were passed over. Some lose less.")
    full = after.windows.count(None)
    if converter.adds_windows and (added := layers_added_by_vllm(len(after.windows) - full, full)):
        log.warning("Note: with this many windowed layers, vLLM reserves a whole cache for %d more layers.", added)
    if converter.adds_windows:
        log.info("The fit's own figures are on short texts. Check the result at length, with `uptrain eval`.")
    suit_queries, suit_both = (tensor_parallel_sizes(after.heads, kv) for kv in (after.heads, after.kv_heads))
    if sizes := [size for size in suit_queries if size not in suit_both]:
        log.warning("Note: %d KV heads can't be split over %s GPUs.", after.kv_heads, " or ".join(map(str, sizes)))
    if note := converter.note_on_context(settings.method == "fit" and not settings.context):
        log.warning("Note: %s", note)
    log.info("%s", where_it_loads(converter.config()))


def _track(conversion: Conversion, manifest: Manifest, settings: ConvertSettings) -> None:
    from uptrain.report.tracking import tracked_run

    names = {"model": manifest.source.model, "calibration": manifest.stages[-1].data, "out": Path(conversion.out.name)}
    with tracked_run("convert", conversion.out, settings.model_copy(update=names), manifest.lineage) as run:
        for layer, found in enumerate(manifest.stages[-1].results.get("layers", [])):
            run.log({"layer_error": found["error"]}, step=layer)
        for name, pair in asdict(conversion).items():
            if isinstance(pair, tuple):
                run.summary.update({f"{name}_before": pair[0], f"{name}_after": pair[1]})


def _parameter_count(config: RawConfig, tied: Container[str]) -> int:
    shapes = skeleton(parse_config(config)).state_dict()
    return sum(tensor.numel() for name, tensor in shapes.items() if name not in tied)
