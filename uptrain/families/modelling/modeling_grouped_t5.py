"""T5 with grouped-query attention in its decoder. Written by uptrain (Apache-2.0); needs only transformers."""

from copy import deepcopy

from torch import nn
from transformers import T5Config, T5ForConditionalGeneration


class GroupedT5Config(T5Config):
    model_type = "uptrain_t5"


class GroupedT5ForConditionalGeneration(T5ForConditionalGeneration):
    config_class = GroupedT5Config

    def __init__(self, config: GroupedT5Config) -> None:
        super().__init__(config)
        # T5's own attention takes the number of KV heads from the projections, but its eager kernel can't group them.
        with_sdpa = deepcopy(self.decoder.config)
        with_sdpa._attn_implementation = "sdpa"
        for block in self.decoder.block:
            for attention in (block.layer[0].SelfAttention, block.layer[1].EncDecAttention):
                attention.k = nn.Linear(config.d_model, config.num_key_value_heads * config.d_kv, bias=False)
                attention.v = nn.Linear(config.d_model, config.num_key_value_heads * config.d_kv, bias=False)
                attention.num_key_value_groups = config.num_heads // config.num_key_value_heads
                attention.config = with_sdpa
