"""A checkpoint's config.json, and the shapes that it implies."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.nn import Linear
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from uptrain.checkpoint.dimensions import require_plausible, stretched
from uptrain.checkpoint.servers import WINDOWED_TYPE
from uptrain.errors import UserError, one_line
from uptrain.families.host import RawConfig

_USUAL_CONTEXT = 2048


@dataclass(frozen=True)
class Geometry:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Geometry:
        heads = config.num_attention_heads
        return cls(
            layers=getattr(config, "num_decoder_layers", None) or config.num_hidden_layers,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            # A latent's `head_dim` is only its rotating part.
            head_dim=getattr(config, "qk_head_dim", None)
            or getattr(config, "head_dim", None)
            or config.hidden_size // heads,
        )

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def has_sinks(config: PreTrainedConfig) -> bool:
    """Such a model's windows were added by a conversion, and only some layers have them."""
    return config.model_type == WINDOWED_TYPE


def context_of(config: PreTrainedConfig) -> int:
    """ALiBi and relative positions set no limit, so some configs name none."""
    named = (getattr(config, key, None) for key in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return stretched(next(filter(None, named), _USUAL_CONTEXT), lambda key: getattr(config, key, None))


def longest_context_of(config: PreTrainedConfig) -> int:
    """Under linear scaling the config's figure may be from before it or after, so room is left for either."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_unclear = rope.get("rope_type") == "linear" and not has_sinks(config)  # A conversion writes the whole context.
    return int(context_of(config) * (rope["factor"] if is_unclear else 1))


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def parse_config(raw: RawConfig) -> PreTrainedConfig:
    """Interpret a config with transformers' own class, never with code from the checkpoint."""
    require_plausible(raw)
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise UserError(
            f"transformers does not know the model type {model_type!r} in config.json, "
            "and uptrain never runs a checkpoint's own code."
        )
    try:
        return CONFIG_MAPPING[model_type].from_dict(deepcopy(raw))
    except Exception as error:  # Validation raises many types, some from huggingface_hub.
        raise UserError(f"config.json is not a valid {model_type} config: {one_line(error)}") from None


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model's modules with shapes but no weights."""
    try:
        with init_empty_weights(include_buffers=False):
            return auto_class(config).from_config(deepcopy(config), dtype=torch.float32, trust_remote_code=False).eval()
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise UserError(f"config.json does not describe a language model: {one_line(error)}") from None


def measured(config: PreTrainedConfig) -> tuple[int, set[int]]:
    """From transformers' own modules: the parameters, and each width of K and V together that separate ones show."""
    has_head = config.is_encoder_decoder or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    try:
        with torch.device("meta"):
            model = (auto_class(config) if has_head else AutoModel).from_config(
                deepcopy(config), trust_remote_code=False
            )
        head = (
            0 if has_head or getattr(config, "tie_word_embeddings", False) else config.vocab_size * config.hidden_size
        )
    except Exception as error:  # Each of hundreds of classes fails in its own way.
        raise UserError(f"config.json does not describe a language model: {one_line(error)}") from None
    cached = (module for module in model.modules() if hasattr(module, "layer_idx"))  # An image encoder has no cache.
    pairs = ([getattr(module, name, None) for name in ("k_proj", "v_proj")] for module in cached)
    widths = {k.out_features + v.out_features for k, v in pairs if isinstance(k, Linear) and isinstance(v, Linear)}
    return model.num_parameters() + head, widths
