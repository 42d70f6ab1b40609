"""Many shapes from one calibration, scored side by side."""

from uptrain.convert.sweep.job import sweep
from uptrain.convert.sweep.results import Sweep

__all__ = ["Sweep", "sweep"]
