"""From `convert`'s options to a target that the source can take and the server can run."""

from typing import Any

from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.settings import ConvertSettings
from uptrain.targets import TARGETS, Target
from uptrain.targets.converter import Converter
from uptrain.targets.servers import LATENT_TYPE, name_of, refusal


def chosen(settings: ConvertSettings, raw: dict[str, Any]) -> tuple[Target, Converter]:
    """`raw` is the source's config, in the family that hosts it."""
    if raw["model_type"] == LATENT_TYPE:
        raise UserError("This model caches a latent already. Convert the model that it was made from.")
    source = Size.of(raw)
    if settings.cache is None:
        target = next(filter(None, (kind.requested(settings, source) for kind in TARGETS)))
        return target, _servable(target, settings, raw)
    allowed = int(settings.cache * source.values_per_layer + 1e-6)
    for target in _best_first(allowed, source):
        try:
            return target, _servable(target, settings, raw)
        except UserError:
            continue
    problem = f"No shape of this model fits --cache {100 * settings.cache:g}% and loads in {name_of(settings.server)}."
    raise UserError(f"{problem} {_nearest(settings, raw, source)}")


def _best_first(values: int, source: Size) -> list[Target]:
    shapes = [shape for kind in TARGETS for shape in kind.within(values, source)]
    return sorted(shapes, key=lambda shape: shape.worth(source), reverse=True)


def _servable(target: Target, settings: ConvertSettings, raw: dict[str, Any]) -> Converter:
    converter = target.converter(raw, settings.server, fits=settings.method == "fit")
    if reason := refusal(settings.server, converter.config()):
        raise UserError(f"{name_of(settings.server)} can't run the result of {target}: {reason}.")
    return converter


def _nearest(settings: ConvertSettings, raw: dict[str, Any], source: Size) -> str:
    """The smallest share that would do, or else what rules out even the plainest shape."""
    shapes = _best_first(source.values_per_layer, source)[::-1]
    reasons = []
    for target in sorted(shapes, key=lambda shape: shape.resized(source).values_per_layer):
        try:
            _servable(target, settings, raw)
        except UserError as error:
            reasons.append(str(error))
        else:
            return f"{target} does at {target.resized(source).values_per_layer / source.values_per_layer:.1%}."
    return reasons[0]
