"""`uptrain export`: a checkpoint as a GGUF file for llama.cpp."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from uptrain.checkpoint.config import Geometry, parse_config, skeleton
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from uptrain.errors import UserError
from uptrain.families.servers import EXPORTED_AS_GGUF
from uptrain.folders import require_disk_space, working_on
from uptrain.progress import progress_bar
from uptrain.serving.vocabulary import add_vocabulary
from uptrain.settings import ExportSettings
from uptrain.units import bytes_in_words

_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


@dataclass(frozen=True)
class Export:
    file: Path

    def __str__(self) -> str:
        return f"Wrote {self.file} ({bytes_in_words(self.file.stat().st_size)})"


def export(settings: ExportSettings) -> Export:
    """Matrices keep their dtype. llama.cpp's own `llama-quantize` can shrink them afterwards."""
    file, location = settings.gguf, locate(settings.model)
    _require_new(file)
    _require_exportable(parse_config(read_config(location)))
    checkpoint = open_checkpoint(location)
    config, rotary = checkpoint.config, skeleton(checkpoint.config).base_model.rotary_emb
    # llama.cpp's qwen2 takes no other width or frequencies. Its llama does, and takes the biases too.
    is_usual = config.rope_parameters["rope_type"] == "default" and not checkpoint.raw_config.get("head_dim")
    architecture = gguf.MODEL_ARCH.QWEN2 if config.model_type == "qwen2" and is_usual else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
    _add_shape(writer, checkpoint)
    writer.add_rope_scaling_attn_factors(float(rotary.attention_scaling))
    add_vocabulary(writer, load_tokenizer(checkpoint), config.vocab_size)
    tensors = dict(_tensors(checkpoint, architecture))
    if config.rope_parameters["rope_type"] != "default":
        tensors["rope_freqs.weight"] = partial(_frequency_factors, rotary.inv_freq, config)

    with working_on(file) as work, progress_bar("Writing", len(tensors), "tensors") as bar:
        require_disk_space(work, checkpoint.size)
        for name, read in tensors.items():
            tensor = _as_stored(read())
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, _TYPES[tensor.dtype][0])
        writer.write_header_to_file(work / file.name)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for read in tensors.values():
            writer.write_tensor_data(_as_stored(read()).view(torch.uint8).numpy())
            bar.update()
        writer.close()
        _require_new(file)
        (work / file.name).rename(file)
    return Export(file)


def _require_new(file: Path) -> None:
    if file.exists():
        raise UserError(f"{file} already exists. Give --gguf another name, or remove it.")


def _require_exportable(config: PreTrainedConfig) -> None:
    if config.model_type not in EXPORTED_AS_GGUF:
        raise UserError(f"GGUF export takes {', '.join(EXPORTED_AS_GGUF)} checkpoints, not {config.model_type}.")
    if config.hidden_act not in ("silu", "swish"):
        raise UserError(f"llama.cpp would run this model's {config.hidden_act} activation as silu.")
    rope = config.rope_parameters
    if rope["rope_type"] == "dynamic" or rope.get("short_factor") != rope.get("long_factor"):
        raise UserError("This model's RoPE frequencies change with the length, which GGUF export can't express.")


def _add_shape(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config, geometry = checkpoint.config, Geometry.of(checkpoint.config)
    # llama.cpp has no sliding window for these architectures, so they are exact only within one.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_name(Path(checkpoint.location.name).name)
    writer.add_file_type(_TYPES[checkpoint.dtype][1])
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_block_count(geometry.layers)
    writer.add_head_count(geometry.heads)
    writer.add_head_count_kv(geometry.kv_heads)
    writer.add_key_length(geometry.head_dim)
    writer.add_value_length(geometry.head_dim)
    writer.add_rope_dimension_count(geometry.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _tensors(checkpoint: Checkpoint, architecture: gguf.MODEL_ARCH) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    geometry = Geometry.of(checkpoint.config)
    names = gguf.get_tensor_name_map(architecture, geometry.layers)

    def paired(read: Callable[[], Tensor]) -> Tensor:
        """llama.cpp's llama rotates neighbouring rows, where transformers pairs one half of a head with the other."""
        return read().unflatten(0, (-1, 2, geometry.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    for name, read in checkpoint.tensors.items():
        if name not in checkpoint.tied:
            rotates = architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name)
            yield str(names.get_name(name, (".weight", ".bias"))), partial(paired, read) if rotates else read


def _frequency_factors(frequencies: Tensor, config: PreTrainedConfig) -> Tensor:
    """llama.cpp divides each of the usual frequencies by one of these, which covers every fixed RoPE scaling."""
    exponents = torch.arange(len(frequencies), dtype=torch.float64) / len(frequencies)
    return config.rope_parameters["rope_theta"] ** -exponents / frequencies


def _as_stored(tensor: Tensor) -> Tensor:
    """llama.cpp wants its vectors in float32."""
    return (tensor if tensor.dim() == 2 else tensor.float()).contiguous()
