"""How much of a run is drills, and how far its sequences reach."""

from dataclasses import replace

from transformers import PreTrainedConfig

from uptrain.checkpoint.config import context_of, has_sinks, longest_context_of
from uptrain.checkpoint.manifest import Manifest
from uptrain.engine.schedule import Schedule
from uptrain.errors import UserError
from uptrain.settings import TrainSettings

# Drills are narrow, so a large budget is spent mostly on real text. The limits have not been tuned.
_LARGEST_SHARE, _USUAL_TOKENS, _SMALLEST_SHARE = 0.5, 2_000_000, 0.02


def schedule_for(settings: TrainSettings, config: PreTrainedConfig, chat_tokens: int = 0) -> Schedule:
    """A window that a conversion added is full only in a sequence that is longer."""
    return Schedule.of(
        settings, context_of(config), max(chat_tokens, 2 * config.sliding_window if has_sinks(config) else 0)
    )


def share_of_drills(settings: TrainSettings, config: PreTrainedConfig) -> float:
    if config.is_encoder_decoder and settings.drills:
        raise UserError("An encoder-decoder is trained by span corruption, which has no --drills.")
    if settings.loss != "distill" or config.is_encoder_decoder:
        return 0
    usual = min(_LARGEST_SHARE, max(_SMALLEST_SHARE, _USUAL_TOKENS / settings.budget))
    return usual if settings.drills is None else settings.drills


def reach_of_drills(settings: TrainSettings, config: PreTrainedConfig, earlier: Manifest | None = None) -> int:
    asked = asked_context(settings, earlier)
    context = longest_context_of(config) if asked else context_of(config)
    if settings.context and settings.context > context:
        raise UserError(f"--context {settings.context} is more than the model's context of {context} tokens.")
    # Beyond a source's own window, no layer sees a jump.
    window = None if has_sinks(config) else getattr(config, "sliding_window", None)
    return min([context, *filter(None, [asked, window])])


def with_long_steps(
    schedule: Schedule, settings: TrainSettings, config: PreTrainedConfig, earlier: Manifest | None
) -> Schedule:
    """Where a context was asked for, some sequences really are that long, or as long as a step's batch."""
    if not (asked_context(settings, earlier) and share_of_drills(settings, config)):
        return schedule
    joined = min(schedule.sequences_per_step, reach_of_drills(settings, config, earlier) // schedule.seq_len)
    return replace(schedule, joined=joined) if joined > 1 else schedule


def asked_context(settings: TrainSettings, earlier: Manifest | None) -> int | None:
    stages = reversed(earlier.stages) if earlier else []
    asked = (stage.settings.get("context") for stage in stages if stage.command == "convert")
    return settings.context or next(filter(None, asked), None)
