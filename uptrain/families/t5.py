"""T5, which keeps its tensors and gains a modelling file."""

from transformers import PreTrainedConfig

from uptrain.families.host import Host, RawConfig
from uptrain.families.modelling import T5, loading_keys


def _config(raw: RawConfig, config: PreTrainedConfig) -> RawConfig:
    return raw | loading_keys(T5, raw) | {"num_key_value_heads": config.num_heads}


HOST = Host(_config, lambda tensors, config: tensors)
