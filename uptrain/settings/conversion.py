"""The settings of `convert`."""

from typing import Any, Literal, Self

from pydantic import model_validator

from uptrain.settings.fields import (
    SELF,
    Effort,
    Folder,
    Length,
    Name,
    Seed,
    Server,
    Share,
    Tracked,
    Width,
)

SHAPE_OPTIONS = ("cache", "latent", "groups")


class ConvertSettings(Tracked):
    model: Name
    """Hub name or folder of the source checkpoint."""
    cache: Share | None = None
    """Keep this share of the KV cache, such as 25%, in the best shape that fits and loads on --server."""
    server: Server = "transformers"
    """Refuse any shape that this server can't run."""
    groups: Width | None = None
    """Keep this many KV heads' worth of cache. 1 is multi-query attention."""
    latent: Width | None = None
    """Cache one latent of this rank for all heads, as a stock DeepseekV3."""
    rope_dim: Width | None = None
    """With --latent, how many rotating numbers are cached beside it (default: about an eighth of the rank)."""
    window: Length | None = None
    """Let some layers keep only this many tokens, as a stock GraniteSWA. Alone, or with --groups."""
    windowed_layers: Width | None = None
    """With --window, how many layers have it (default: half). The fit measures which."""
    out: Folder | None = None
    """New folder for the result (default: NAME-gqaGROUPS, NAME-latentRANK or NAME-windowW, in this folder)."""
    method: Literal["mean", "first", "random", "fit"] = "mean"
    """How heads are merged. --cache, --latent, --window and --calibration imply fit, which keeps far more quality."""
    calibration: Name | None = None
    """Text for fit: local files, a hub dataset, or self (the default) for text that the model writes."""
    widen: Width = 1
    """With fit, store GROUPS/WIDEN heads that are WIDEN times as wide: the same cache, a better fit."""
    context: Length | None = None
    """With fit, the longest distance that the result must handle, such as 32k (default: the model's context)."""
    effort: Effort = "default"
    """How many tokens and steps fit uses."""
    seed: Seed = 0
    """Seed for everything random."""

    @model_validator(mode="before")
    @classmethod
    def _calibration_and_fit_imply_each_other(cls, values: dict[str, Any]) -> dict[str, Any]:
        if any(values.get(option) is not None for option in ("calibration", "cache", "latent", "window")):
            values = {"method": "fit", **values}
        return (
            values | {"calibration": SELF}
            if values.get("method") == "fit" and values.get("calibration") is None
            else values
        )

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        given = [f"--{option}" for option in SHAPE_OPTIONS if getattr(self, option)]
        given += ["--window"] * bool(self.window and not self.groups)
        if not given:
            raise ValueError("one of --cache, --latent, --window and --groups is required")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the cache's shape, so give only one")
        if self.widen > 1 and not self.groups:
            raise ValueError("--widen needs --groups")
        if self.windowed_layers and not self.window:
            raise ValueError("--windowed-layers needs --window")
        if self.rope_dim and (self.rope_dim % 2 or not self.latent):
            raise ValueError("--rope-dim needs --latent, and must be even")
        return self

    @model_validator(mode="after")
    def _fit_options_need_fit(self) -> Self:
        used = {option: getattr(self, option) for option in ("calibration", "cache", "latent", "window", "context")}
        for option, given in (used | {"widen": self.widen > 1, "effort": self.effort != "default"}).items():
            if given and self.method != "fit":
                raise ValueError(f"--{option} needs --method fit, not {self.method}")
        if self.groups and self.groups % self.widen:
            raise ValueError(f"--widen {self.widen} must divide --groups {self.groups}")
        return self
