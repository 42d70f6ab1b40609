"""Uptrain a converted checkpoint."""

from uptrain.training.job import Training, check_inputs, is_finished, require_turns, train

__all__ = ["Training", "check_inputs", "is_finished", "require_turns", "train"]
