"""The settings of `sweep`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from uptrain.settings.conversion import ConvertSettings
from uptrain.settings.fields import SELF, CardName, Effort, Folder, Length, Name, Seed, Server, Settings, Share, as_list
from uptrain.settings.rounding import Roundings


def _as_shares(value: object) -> object:
    return [value] if isinstance(value, float) else as_list(value)


class SweepSettings(Settings):
    model: Name
    """Hub name or folder of the source checkpoint."""
    cache: Annotated[list[Share], BeforeValidator(_as_shares), Field(min_length=1, max_length=16)] = [0.5, 0.25, 0.125]
    """Shares of the KV cache to try, with commas (default: 50%,25%,12.5%). Each gets the best shape of each kind."""
    server: Server = "transformers"
    """Try only shapes that this server can run."""
    calibration: Name = SELF
    """Local files, a hub dataset, or self for text that the model writes."""
    context: Length | None = None
    """The length that you serve, such as 32k. With it, sliding windows are tried too (default: the model's context)."""
    effort: Effort = "default"
    """How many tokens the calibration uses."""
    round_first: Roundings | None = None
    """Score the source with its cache rounded to fp8, q8_0 or q4_0, with commas (default: those that --server has)."""
    round_others: Roundings = []
    """The same for each shape, which shows how a smaller cache stacks with a rounded one."""
    gpu: CardName = "h100"
    """The card for speed and cost, named as in plan."""
    out: Folder | None = None
    """New folder for sweep.json and sweep.svg (default: NAME-sweep in the current folder)."""
    seed: Seed = 0
    """Seed for everything random."""

    def conversion(self, share: float) -> ConvertSettings:
        same = self.model_dump(include={"model", "server", "calibration", "context", "effort", "seed"})
        return ConvertSettings(cache=share, **same)
