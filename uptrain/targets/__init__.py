"""What a conversion can make the cache hold. docs/architecture.md says how to add a target."""

from uptrain.targets.grouped import Grouped
from uptrain.targets.latent import Latent
from uptrain.targets.target import Target
from uptrain.targets.windowed import Windowed

__all__ = ["TARGETS", "Target"]

TARGETS: tuple[type[Target], ...] = (Windowed, Grouped, Latent)
"""Explicit options go to the first that takes them."""
