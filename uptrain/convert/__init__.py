"""Convert a checkpoint to fewer KV heads."""

from uptrain.convert.job import Conversion, check_inputs, convert, stage_of

__all__ = ["Conversion", "check_inputs", "convert", "stage_of"]
