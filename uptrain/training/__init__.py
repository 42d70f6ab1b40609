"""Uptrain a converted checkpoint."""

from uptrain.training.job import Training, check_inputs, train

__all__ = ["Training", "check_inputs", "train"]
