"""Load a checked checkpoint through transformers, without running any code that came with it."""

import codecs

import torch
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from uptrain.checkpoint.attention import PADDED_ATTENTION
from uptrain.checkpoint.config import auto_class, has_sinks
from uptrain.checkpoint.latent_attention import read_latents_in_place
from uptrain.checkpoint.reader import Checkpoint
from uptrain.checkpoint.servers import LATENT_TYPE
from uptrain.checkpoint.tokenizer import order_merges_by_score, within_embedding
from uptrain.errors import UserError, one_line
from uptrain.families import FAMILIES


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    config: PreTrainedConfig | None = None,
    gpus: int = 1,
) -> PreTrainedModel:
    """With several `gpus`, each holds some of the blocks, and they take turns."""
    spread = gpus > 1 and device.type == "cuda"
    model = auto_class(checkpoint.config).from_pretrained(
        checkpoint.location.folder,
        dtype=dtype,
        config=config,
        trust_remote_code=False,
        use_safetensors=checkpoint.files[0].suffix == ".safetensors",
        weights_only=True,
        device_map="balanced" if spread else None,
        max_memory={gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus)} if spread else None,
    )
    checkpoint.require_unchanged()
    # With grouped heads in float32, transformers' own call would hold all of a long text's scores on a GPU.
    lacks_kernel = (device.type, dtype) == ("cuda", torch.float32) and model.config.model_type in FAMILIES
    if (
        has_sinks(model.config)
        or getattr(model.config, "kv_lora_rank", None)
        or (lacks_kernel and not model.config.is_encoder_decoder)
    ):
        model.config._attn_implementation = PADDED_ATTENTION
    if model.config.model_type == LATENT_TYPE:
        read_latents_in_place(model)
    return model if spread else model.to(device)


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    problem = f"{checkpoint.location.name} has no usable tokenizer"
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.location.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        for file in checkpoint.location.folder.glob("*config.json"):
            if file.read_bytes().startswith(codecs.BOM_UTF8):
                raise UserError(f"transformers can't read {file}. Save it without a byte-order mark.") from None
        raise UserError(f"{problem}: {one_line(error)}") from None
    # Without tokenizer files, transformers returns one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{problem}. Copy the model's tokenizer files into its folder.")
    order_merges_by_score(tokenizer, checkpoint.location.folder)
    return within_embedding(tokenizer, checkpoint.config.get_text_config().vocab_size, checkpoint.location.name)
