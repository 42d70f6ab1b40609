"""Each stage's settings: one schema for flags, recipes and the Python API."""

from uptrain.settings.bench import BenchSettings
from uptrain.settings.conversion import ConvertSettings
from uptrain.settings.evaluation import EvalSettings
from uptrain.settings.fields import SELF, SERVERS, Effort, Server, Settings, Weights
from uptrain.settings.serving import ExportSettings, PlanSettings
from uptrain.settings.sweep import SweepSettings
from uptrain.settings.training import TrainSettings

__all__ = [
    "SELF",
    "SERVERS",
    "BenchSettings",
    "ConvertSettings",
    "Effort",
    "EvalSettings",
    "ExportSettings",
    "PlanSettings",
    "Server",
    "Settings",
    "SweepSettings",
    "TrainSettings",
    "Weights",
]
