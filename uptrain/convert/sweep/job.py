"""`uptrain sweep`."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.checkpoint.config import parse_config
from uptrain.checkpoint.gguf_tokenizers import require_tokenizer_for
from uptrain.checkpoint.location import Location, locate
from uptrain.checkpoint.reader import Checkpoint, hosted, hosted_config, open_checkpoint, read_config
from uptrain.checkpoint.roofline import Serving
from uptrain.checkpoint.rounding import require_roundable
from uptrain.checkpoint.servers import servers_for
from uptrain.checkpoint.sizing import Size
from uptrain.convert.assembly import assembled
from uptrain.convert.fit.closed_form import solve_decoder
from uptrain.convert.fit.effort import plan_for
from uptrain.convert.fit.job import calibration_bytes, claim
from uptrain.convert.fit.workspace import keep_for_later, kept_calibrations
from uptrain.convert.job import check_inputs
from uptrain.convert.sweep.probes import Probes
from uptrain.convert.sweep.results import ORIGINAL, Candidate, Choice, Scores, Sweep
from uptrain.errors import UserError, one_line
from uptrain.runtime.folders import FIT, require_disk_space, require_free, staged, working_on
from uptrain.runtime.hardware import best_device, fastest_float32
from uptrain.runtime.hints import command_line
from uptrain.runtime.launch import Launch
from uptrain.runtime.progress import log
from uptrain.settings import SweepSettings
from uptrain.settings.gpus import CARDS
from uptrain.settings.rounding import ABOUT_AS_SMALL, BITS, BLOCK, Rounding
from uptrain.settings.yaml_files import DEFAULT_RECIPE, NO_RECIPE
from uptrain.targets import Target
from uptrain.targets.choice import candidates
from uptrain.targets.converter import Converter


@fastest_float32()
def sweep(settings: SweepSettings) -> Sweep:
    began, location = time.monotonic(), locate(settings.model)
    out = settings.out or Path(f"{Path(location.name).name}-sweep")
    require_free(out)
    shapes = _shapes(settings, location)
    source = hosted(open_checkpoint(location))
    require_tokenizer_for(settings.server, source)
    before, context = Size.of(source.raw_config), settings.context or min(each.context for each in shapes.values())
    table = _Table(before, Serving.of(before, CARDS[settings.gpu], context))
    with working_on(out, FIT) as work:
        claim(work, source, Launch(best_device()))
        rows = list(_scored(settings, source, shapes, table, work))
        best = [choice for share in settings.cache if (choice := _best(share, rows))]
        result = Sweep(
            model=location.public_name,
            context=context,
            gpu=f"{table.serving.gpus} x {settings.gpu}",
            candidates=rows,
            best=best,
            seconds=round(time.monotonic() - began),
            commands=[_command(settings, choice) for choice in best],
            out=out,
        )
        with staged(out, work) as folder:
            result.write_into(folder)
        try:
            keep_for_later(work)
            result.calibration = kept_calibrations()
        except OSError as error:
            log.warning("The calibration could not be kept, so `convert` will repeat it: %s", one_line(error))
    return result


def _shapes(settings: SweepSettings, location: Location) -> dict[Target, Converter]:
    """A share that no shape fits is passed over, unless all are."""
    raw, _ = hosted_config(read_config(location))
    if parse_config(raw).is_encoder_decoder:
        raise UserError("sweep takes decoders only. For T5, try `convert --groups` with a few counts.")
    check_inputs(settings.conversion(max(settings.cache)), location)
    shapes: dict[Target, Converter] = {}
    for share in sorted(settings.cache, reverse=True):
        try:
            shapes |= dict(candidates(settings.conversion(share), raw))
        except UserError as error:
            log.warning("%s", error)
    source = Size.of(raw)
    for kind in settings.round_first or ():
        require_roundable(location.name, source, False, kind)
    for target in shapes:
        for kind in settings.round_others:
            require_roundable(str(target), target.resized(source), False, kind)
    # A calibration for these serves the others too.
    return dict(sorted(shapes.items(), key=lambda shape: not shape[1].needs_linear_source))


@dataclass(frozen=True)
class _Table:
    source: Size
    serving: Serving

    def row(
        self, target: Target | None, rounding: Rounding | None, scores: Scores, servers: Sequence[str] = ()
    ) -> Candidate:
        serving, bits = self.serving, BITS[rounding] if rounding else 16
        size = target.resized(self.source) if target else self.source
        requests = serving.requests(size, bits)
        speed = serving.tokens_per_second(size, max(1, requests), bits)
        return Candidate(
            kind=type(target).__name__.lower() if target else ORIGINAL,
            options=str(target or ""),
            rounding=rounding,
            cache=size.cached_values(serving.context) / self.source.cached_values(serving.context) * bits / 16,
            parameters=size.parameters,
            scores=scores,
            servers=list(servers),
            requests=requests,
            decode_tokens_per_second=speed,
            gpu_hours_per_billion_tokens=1e9 / speed * serving.gpus / 3600,
        )


def _scored(
    settings: SweepSettings, source: Checkpoint, shapes: dict[Target, Converter], table: _Table, work: Path
) -> Iterator[Candidate]:
    launch, conversion, probes = Launch(best_device()), settings.conversion(1), None
    plan = plan_for(settings.effort, source.parameters, launch.device.type, settings.context)
    is_long = any(converter.adds_windows for converter in shapes.values())
    require_disk_space(work, source.size + calibration_bytes(next(iter(shapes.values())), plan))
    for number, (target, converter) in enumerate(shapes.items(), start=1):
        log.info("Shape %d of %d: %s", number, len(shapes), target)
        solution = solve_decoder(BlockwiseModel(source, launch.device), converter, conversion, plan, work, launch)
        if probes is None:
            reach = min(table.serving.context, solution.context)
            probes = Probes(source, solution.text, is_long, reach, settings.seed, launch.device)
            yield table.row(None, None, probes.of_source)
            for kind in (
                _usual_roundings(settings, table.source) if settings.round_first is None else settings.round_first
            ):
                yield table.row(None, kind, probes.scores(source, kind))
        converted = assembled(source, converter, solution.config, solution.tensors)
        for rounding in (None, *settings.round_others):
            yield table.row(target, rounding, probes.scores(converted, rounding), servers_for(solution.config))
        shutil.rmtree(solution.workspace.folder)


def _usual_roundings(settings: SweepSettings, source: Size) -> list[Rounding]:
    in_blocks = settings.server in ("transformers", "llama.cpp") and source.head_dim % BLOCK == 0
    return [kind for kind in BITS if (settings.server != "llama.cpp" if kind == "fp8" else in_blocks)]


def _best(share: float, rows: list[Candidate]) -> Choice | None:
    by_loss = sorted(rows, key=lambda row: row.scores.loss)
    best = next((row for row in by_loss if row.options and not row.rounding and row.cache <= share + 1e-9), None)
    if best is None:
        return None
    rivals = [row for row in by_loss[: by_loss.index(best)] if row.rounding and row.cache <= ABOUT_AS_SMALL * share]
    return Choice(
        cache=share,
        options=best.options,
        beaten_by=next((row.rounding for row in rivals if not row.options), None),
        stacked=next((row.options + row.suffix for row in rivals if row.options), None),
        servers=best.servers,
    )


def _command(settings: SweepSettings, choice: Choice) -> str:
    """With every option that the calibration depends on, and none of a recipe's, which may be for another shape."""
    given = settings.model_dump(include={"server", "context", "effort", "seed"}, exclude_defaults=True)
    given |= {"recipe": NO_RECIPE} if DEFAULT_RECIPE.is_file() else {}
    flags = [part for key, value in given.items() for part in (f"--{key}", value)]
    return command_line(
        "convert", settings.model, *choice.options.split(), "--calibration", settings.calibration, *flags
    )
