"""The modelling files that an output carries when no stock architecture can host it.

They import nothing from uptrain. Registering them makes uptrain use these copies, and never a checkpoint's.
"""

import inspect
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from uptrain.families.host import RawConfig
from uptrain.families.modelling.modeling_grouped_decoder import GroupedDecoderForCausalLM
from uptrain.families.modelling.modeling_grouped_t5 import GroupedT5ForConditionalGeneration

DECODER, T5 = "uptrain_decoder", "uptrain_t5"
_CLASSES: dict[str, tuple[Any, Any]] = {
    DECODER: (GroupedDecoderForCausalLM, AutoModelForCausalLM),
    T5: (GroupedT5ForConditionalGeneration, AutoModelForSeq2SeqLM),
}
MODELLING_FILES = {model_type: Path(inspect.getfile(model)) for model_type, (model, _) in _CLASSES.items()}

for _model_type, (_model, _auto) in _CLASSES.items():
    AutoConfig.register(_model_type, _model.config_class)
    _auto.register(_model.config_class, _model)


def loading_keys(model_type: str, source: RawConfig) -> RawConfig:
    """The config keys that lead transformers to the modelling file, and to the source's tokenizer."""
    (model, auto), module = _CLASSES[model_type], MODELLING_FILES[model_type].stem
    classes = {"AutoConfig": model.config_class, auto.__name__: model}
    return {
        "model_type": model_type,
        "architectures": [model.__name__],
        "auto_map": {name: f"{module}.{each.__name__}" for name, each in classes.items()},
        "tokenizer_class": source.get("tokenizer_class") or TOKENIZER_MAPPING_NAMES.get(source["model_type"]),
    }
