"""Uptrain a converted checkpoint."""

from uptrain.training.job import Training, check_inputs, is_finished, train

__all__ = ["Training", "check_inputs", "is_finished", "train"]
