"""Llamas of real sizes with random weights, for benchmarks that download nothing."""

import json
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.location import Location
from uptrain.checkpoint.reader import Checkpoint
from uptrain.checkpoint.sizing import Size
from uptrain.checkpoint.weight_index import WEIGHTS
from uptrain.checkpoint.writer import save_tensors
from uptrain.runtime.hardware import best_device
from uptrain.targets import TARGETS, Target
from uptrain.targets.units import Units, units_of

CONTEXT = 8192


def llama(layers: int, hidden: int, intermediate: int, heads: int, vocabulary: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": CONTEXT,
    }


CONFIGS = {
    "SmolLM2-1.7B": llama(24, 2048, 8192, 32, 49_152, tied=True),
    "Llama-2-7B": llama(32, 4096, 11_008, 32, 32_000, tied=False),
    "150k-vocabulary": llama(4, 256, 1024, 4, 151_936, tied=True),
}


def one_of_each_target(config: dict[str, Any]) -> dict[Target, dict[str, Any]]:
    """Of each kind's usual shapes, the one nearest to a quarter of the cache, with its config."""
    source = Size.of(config)

    def distance(target: Target) -> float:
        return abs(target.resized(source).cached_values(CONTEXT) - source.cached_values(CONTEXT) / 4)

    targets = [min(kind.usual(config, CONTEXT), key=distance) for kind in TARGETS]
    return {target: target.converter(config, "transformers", fits=True).config() for target in targets}


def random_checkpoint(config: dict[str, Any]) -> Checkpoint:
    """Each weight depends on its name and shape alone."""
    model = skeleton(parse_config(config))
    shapes, units = {name: weight.shape for name, weight in model.state_dict().items()}, units_of(model.config)
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    tensors = {name: partial(_random_weight, name, shape, units) for name, shape in shapes.items()}
    return Checkpoint(Location("random", Path()), config, tensors, [])


def save_random_model(config: dict[str, Any], folder: Path) -> Path:
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(config["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_tensors({name: read() for name, read in random_checkpoint(config).tensors.items()}, folder / WEIGHTS)
    return folder


def _random_weight(name: str, shape: torch.Size, units: Units) -> torch.Tensor:
    generator = torch.Generator(best_device()).manual_seed(zlib.crc32(name.encode()))
    weight = torch.randn(shape, generator=generator, device=generator.device) * 0.02 + (len(shape) == 1)
    return units.stored(name, weight).bfloat16()
