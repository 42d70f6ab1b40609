"""From `convert`'s options to a target that the source can take and the server can run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from uptrain.checkpoint.servers import LATENT_TYPE, WINDOWED_TYPE, name_of, refusal
from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.settings import ConvertSettings
from uptrain.targets import TARGETS, Target
from uptrain.targets.converter import Converter


def chosen(settings: ConvertSettings, raw: dict[str, Any]) -> tuple[Target, Converter]:
    """`raw` is the source's config, in the family that hosts it."""
    source = _size_of_source(raw)
    if settings.cache is None:
        target = next(filter(None, (kind.requested(settings, source) for kind in TARGETS)))
        return target, _servable(target, settings, raw)
    return next(candidates(settings, raw))


def candidates(settings: ConvertSettings, raw: dict[str, Any]) -> Iterator[tuple[Target, Converter]]:
    """The best shape of each kind that fits `--cache`, the likely best first. Raises UserError if there is none."""
    assert settings.cache
    source, kinds = _size_of_source(raw), set()
    shapes = _best_first(int(settings.cache * source.values_per_layer + 1e-6), source, settings.context)
    for target in shapes:
        if type(target) not in kinds and not target.is_slow_in(settings.server, source):
            with suppress(UserError):
                yield target, _servable(target, settings, raw)
                kinds.add(type(target))
    if not kinds:
        server = name_of(settings.server)
        problem = f"No shape of this model fits --cache {100 * settings.cache:g}% and runs well in {server}."
        raise UserError(f"{problem} {_nearest(settings, raw, source)}{_slow_one(shapes, settings, raw)}")


def _size_of_source(raw: dict[str, Any]) -> Size:
    if kept := {LATENT_TYPE: "caches a latent", WINDOWED_TYPE: "has windows and sinks"}.get(raw["model_type"]):
        raise UserError(f"This model {kept} already. Convert the model that it was made from.")
    return Size.of(raw)


def _best_first(values: int, source: Size, context: int | None = None) -> list[Target]:
    shapes = [shape for kind in TARGETS for shape in kind.within(values, source, context)]
    return sorted(shapes, key=lambda shape: shape.worth(source), reverse=True)


def _servable(target: Target, settings: ConvertSettings, raw: dict[str, Any]) -> Converter:
    converter = target.converter(raw, settings.server, fits=settings.method == "fit")
    if settings.context and settings.context > converter.context:
        raise UserError(
            f"--context {settings.context} is more than the result's context of {converter.context} tokens."
        )
    if reason := refusal(settings.server, converter.config()):
        raise UserError(f"{name_of(settings.server)} can't run the result of {target}: {reason}.")
    return converter


def _slow_one(shapes: list[Target], settings: ConvertSettings, raw: dict[str, Any]) -> str:
    """Any of these that loads was passed over for its speed."""
    for target in shapes:
        with suppress(UserError):
            _servable(target, settings, raw)
            return f" {target} fits and loads, but on a CPU it decodes more slowly than the source."
    return ""


def _nearest(settings: ConvertSettings, raw: dict[str, Any], source: Size) -> str:
    """The smallest share that would do, or else what rules out even the plainest shape."""
    shapes = _best_first(source.values_per_layer, source)[::-1]
    shapes = [shape for shape in shapes if not shape.is_slow_in(settings.server, source)]
    reasons = []
    for target in sorted(shapes, key=lambda shape: shape.resized(source).values_per_layer):
        try:
            _servable(target, settings, raw)
        except UserError as error:
            reasons.append(str(error))
        else:
            return f"{target} does at {target.resized(source).values_per_layer / source.values_per_layer:.1%}."
    return reasons[0]
