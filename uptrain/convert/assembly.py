"""A converted model as a checkpoint that has not been written yet."""

from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.heads import fused
from uptrain.checkpoint.reader import Checkpoint
from uptrain.families import family_of
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.targets.converter import Converter


def assembled(source: Checkpoint, converter: Converter, config: RawConfig, replacements: LazyTensors) -> Checkpoint:
    joined = fused(replacements, family_of(config["model_type"]))
    available = converter.finished(source.tensors | replacements | joined)
    names = skeleton(parse_config(config)).state_dict()
    return Checkpoint(
        source.location, config, {name: available[name] for name in names if name in available}, source.files
    )
