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

from uptrain.checkpoint.config import Geometry, context_of, parse_config, skeleton
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from uptrain.checkpoint.servers import LATENT_TYPE, WINDOWED_TYPE, refusal
from uptrain.checkpoint.writer import require_finite
from uptrain.errors import UserError
from uptrain.families.host import RawConfig
from uptrain.runtime.folders import read_json_object, require_disk_space, working_on
from uptrain.runtime.progress import progress_bar
from uptrain.serving.vocabulary import add_vocabulary
from uptrain.settings import ExportSettings
from uptrain.settings.numbers import bytes_in_words
from uptrain.targets.units import units_of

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
    _require_exportable(read_config(location))
    checkpoint = open_checkpoint(location)
    config, rotary = checkpoint.config, skeleton(checkpoint.config).base_model.rotary_emb
    architecture = _architecture(checkpoint)
    # The gguf package has no name for it yet. Its tensors are named as Llama's.
    writer = gguf.GGUFWriter(
        None, WINDOWED_TYPE if config.model_type == WINDOWED_TYPE else gguf.MODEL_ARCH_NAMES[architecture]
    )
    _add_shape(writer, checkpoint)
    writer.add_rope_scaling_attn_factors(float(rotary.attention_scaling))
    add_vocabulary(writer, load_tokenizer(checkpoint), config.vocab_size, _stop_ids(checkpoint))
    tensors = dict(_tensors(checkpoint, architecture))
    if config.rope_parameters["rope_type"] != "default":
        tensors["rope_freqs.weight"] = partial(_frequency_factors, rotary.inv_freq, config)

    with working_on(file) as work, progress_bar("Writing", len(tensors), "tensors") as bar:
        require_disk_space(work, checkpoint.size)
        for name, read in tensors.items():
            tensor = _as_stored(read())
            require_finite(name, tensor)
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


def _architecture(checkpoint: Checkpoint) -> gguf.MODEL_ARCH:
    config = checkpoint.config
    # llama.cpp's qwen2 takes no other width or frequencies. Its llama does, and takes the biases too.
    is_usual = config.rope_parameters["rope_type"] == "default" and not checkpoint.raw_config.get("head_dim")
    if config.model_type == "qwen2" and is_usual:
        return gguf.MODEL_ARCH.QWEN2
    return gguf.MODEL_ARCH.DEEPSEEK2 if config.model_type == LATENT_TYPE else gguf.MODEL_ARCH.LLAMA


def _require_new(file: Path) -> None:
    if file.exists():
        raise UserError(f"{file} already exists. Give --gguf another name, or remove it.")


def _require_exportable(raw: RawConfig) -> None:
    units_of(parse_config(raw))
    if reason := refusal("llama.cpp", raw):
        raise UserError(
            f"llama.cpp can't run this checkpoint: {reason}. `convert --server llama.cpp` makes only those that it can."
        )


def _stop_ids(checkpoint: Checkpoint) -> list[int]:
    file = checkpoint.location.folder / "generation_config.json"
    ids = (read_json_object(file) if file.exists() else checkpoint.raw_config).get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def _add_shape(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config, geometry = checkpoint.config, Geometry.of(checkpoint.config)
    window = getattr(config, "sliding_window", None)
    if config.model_type == WINDOWED_TYPE:
        _add_windows(writer, config)
        window = None
    writer.add_name(Path(checkpoint.location.name).name)
    writer.add_file_type(_TYPES[checkpoint.dtype][1])
    # llama.cpp has no sliding window for the other architectures, so they are exact only within one.
    writer.add_context_length(min(filter(None, [window, context_of(config)])))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_block_count(geometry.layers)
    writer.add_head_count(geometry.heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == LATENT_TYPE:
        _add_latent(writer, config)
        return
    writer.add_head_count_kv(geometry.kv_heads)
    writer.add_key_length(geometry.head_dim)
    writer.add_value_length(geometry.head_dim)
    writer.add_rope_dimension_count(geometry.head_dim)


def _add_windows(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _add_latent(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    """To llama.cpp the latent is one KV head. It asks about experts even where every layer is dense."""
    writer.add_head_count_kv(1)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_value_length(config.kv_lora_rank)
    writer.add_key_length_mla(config.qk_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_q_lora_rank(0)
    writer.add_leading_dense_block_count(config.num_hidden_layers)
    writer.add_expert_feed_forward_length(config.intermediate_size)
    writer.add_expert_shared_count(0)
    writer.add_expert_weights_scale(1.0)


def _tensors(checkpoint: Checkpoint, architecture: gguf.MODEL_ARCH) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    geometry = Geometry.of(checkpoint.config)
    names = gguf.get_tensor_name_map(architecture, geometry.layers)

    def paired(read: Callable[[], Tensor]) -> Tensor:
        """llama.cpp's llama rotates neighbouring rows, where transformers pairs one half of a head with the other."""
        return read().unflatten(0, (-1, 2, geometry.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    def readers(read: Callable[[], Tensor], of_keys: bool) -> Tensor:
        """llama.cpp applies the keys' to each query, so it wants them transposed, and apart from the values'."""
        heads, still = read().unflatten(0, (geometry.heads, -1)), checkpoint.config.qk_nope_head_dim
        return heads[:, :still].mT if of_keys else heads[:, still:]

    for name, read in checkpoint.tensors.items():
        if ".kv_b_proj." in name:
            for part in ("k", "v"):
                yield (
                    str(names.get_name(name.replace("kv_b", f"{part}_b"), (".weight",))),
                    partial(readers, read, part == "k"),
                )
        elif name.endswith(".sinks"):
            yield f"blk.{name.split('.')[2]}.attn_sinks.weight", read
        elif name not in checkpoint.tied:
            rotates = architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name)
            yield str(names.get_name(name, (".weight", ".bias"))), partial(paired, read) if rotates else read


def _frequency_factors(frequencies: Tensor, config: PreTrainedConfig) -> Tensor:
    """llama.cpp divides each of the usual frequencies by one of these, which covers every fixed RoPE scaling."""
    exponents = torch.arange(len(frequencies), dtype=torch.float64) / len(frequencies)
    return config.rope_parameters["rope_theta"] ** -exponents / frequencies


def _as_stored(tensor: Tensor) -> Tensor:
    """llama.cpp wants its vectors in float32."""
    return (tensor if tensor.dim() > 1 else tensor.float()).contiguous()
