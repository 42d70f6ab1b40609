"""What a conversion can make the cache hold. docs/architecture.md says how to add a target."""

from uptrain.targets.grouped import Grouped
from uptrain.targets.latent import Latent
from uptrain.targets.target import Target

__all__ = ["TARGETS", "Target"]

TARGETS: tuple[type[Target], ...] = (Grouped, Latent)
