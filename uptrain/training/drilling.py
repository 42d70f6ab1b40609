"""How much of a run is drills, and how far they reach."""

from transformers import PreTrainedConfig

from uptrain.checkpoint.config import context_of
from uptrain.checkpoint.manifest import Manifest
from uptrain.errors import UserError
from uptrain.settings import TrainSettings

# Drills are narrow, so a large budget is spent mostly on real text. The limits have not been tuned.
_LARGEST_SHARE, _USUAL_TOKENS, _SMALLEST_SHARE = 0.5, 2_000_000, 0.02


def share_of_drills(settings: TrainSettings, config: PreTrainedConfig) -> float:
    if config.is_encoder_decoder and settings.drills:
        raise UserError("An encoder-decoder is trained by span corruption, which has no --drills.")
    if settings.loss != "distill" or config.is_encoder_decoder:
        return 0
    usual = min(_LARGEST_SHARE, max(_SMALLEST_SHARE, _USUAL_TOKENS / settings.budget))
    return usual if settings.drills is None else settings.drills


def reach_of_drills(settings: TrainSettings, config: PreTrainedConfig, earlier: Manifest | None = None) -> int:
    context = context_of(config)
    if settings.context and settings.context > context:
        raise UserError(f"--context {settings.context} is more than the model's context of {context} tokens.")
    asked = [
        stage.settings.get("context") for stage in (earlier.stages if earlier else []) if stage.command == "convert"
    ]
    # A sliding window's mask counts tokens, so it would not notice a jump.
    limits = [settings.context or next(filter(None, reversed(asked)), None), getattr(config, "sliding_window", None)]
    return min([context, *filter(None, limits)])
