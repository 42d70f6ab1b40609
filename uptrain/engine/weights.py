"""Which weights train, and how the trained ones become a checkpoint's tensors again."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from uptrain.checkpoint.reader import Checkpoint
from uptrain.engine.method import Method
from uptrain.errors import UserError
from uptrain.families import Family
from uptrain.runtime.launch import gathered
from uptrain.targets.units import units_of


def trains_in_full(name: str, method: Method, family: Family) -> bool:
    weights = method.weights
    parts = {
        "blocks": [""],
        "attention": [f".{each.attention}." for each in family.attentions],
        "lora": [f".{module}." for module in family.kv_modules],
        "adapters": [],
    }
    return weights == "all" or (name.startswith(f"{family.blocks}.") and any(part in name for part in parts[weights]))


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def add_adapters(block: nn.Module, family: Family, method: Method, layer: int) -> None:
    """`lora` is on each matrix but K and V, which pooling has changed too much for a low rank."""
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    linears = [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    in_full = family.kv_modules if method.weights == "lora" else ()
    places = "" if method.weights == "lora" else tuple(f"{each.attention}." for each in family.attentions)
    targets = [name for name in linears if name.startswith(places) and name not in in_full]
    rank = method.lora_rank
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(method.seed + layer)
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), block)
    for name in targets:
        # Autocast does that, without a float32 copy of each input.
        block.get_submodule(name).cast_input_dtype_enabled = False  # type: ignore[assignment]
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
