"""Which weights train, and how the trained ones become a checkpoint's tensors again."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from uptrain.checkpoint.reader import Checkpoint
from uptrain.errors import UserError
from uptrain.families import Family
from uptrain.runtime.launch import gathered
from uptrain.settings import Weights
from uptrain.targets.units import units_of


def trains_in_full(name: str, weights: Weights, family: Family) -> bool:
    parts = {
        "blocks": [""],
        "attention": [f".{each.attention}." for each in family.attentions],
        "lora": [f".{module}." for module in family.kv_modules],
    }
    return weights == "all" or (name.startswith(f"{family.blocks}.") and any(part in name for part in parts[weights]))


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def add_adapters(block: nn.Module, family: Family, rank: int, seed: int) -> None:
    """LoRA on each of the block's matrices but K and V, which have changed too much for a low rank."""
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    in_full = family.kv_modules
    targets = [name for name, module in block.named_modules() if isinstance(module, nn.Linear) and name not in in_full]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), block)
    for name in in_full:
        block.get_submodule(name).requires_grad_()
    for weight in block.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()  # peft gives adapters the dtype of the frozen matrix.


@torch.no_grad()
def trained_tensors(student: PreTrainedModel, like: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """The same tensors as `like` has, each in its dtype, with adapters merged. Every process has to go through them."""
    trained = {name: w for name, w in student.named_parameters(remove_duplicate=False) if w.requires_grad}
    units = units_of(like.config)
    for name, read in like.tensors.items():
        stored = tensor = read()
        up, down = (name.removesuffix("weight") + f"lora_{side}.default.weight" for side in "BA")
        if name in trained:
            tensor = units.stored(name, gathered(trained[name]))
        elif up in trained:
            tensor = stored.float() + units.stored(name, gathered(trained[up]) @ gathered(trained[down])).cpu()
        # A copy, because safetensors refuses tied weights that share their memory.
        tensor = tensor.to("cpu", stored.dtype, copy=True)
        if not tensor.isfinite().all():
            raise UserError(f"{name} has grown too large for {stored.dtype}. Start again with a lower --learning-rate.")
        yield name, tensor
