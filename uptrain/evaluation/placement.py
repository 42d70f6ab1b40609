"""How many GPUs share one model."""

import math

import torch

from uptrain.errors import UserError
from uptrain.runtime.launch import Launch
from uptrain.settings import EvalSettings
from uptrain.settings.numbers import bytes_in_words

# The rest is for the cache and the logits.
_SHARE_FOR_WEIGHTS = 0.7


def gpus_for(name: str, weight_bytes: int, settings: EvalSettings, launch: Launch) -> int:
    """The fewest that hold it with room to work, or else all that there are."""
    asked = settings.gpus_per_model
    if launch.device.type == "cpu":
        if (asked or 1) > 1 and settings.backend != "vllm":  # vLLM also shares a model between CPUs.
            raise UserError(f"--gpus-per-model is {asked}, but this runs on a CPU.")
        return asked or 1
    memory = torch.cuda.get_device_properties(launch.device).total_memory
    present = torch.cuda.device_count() if launch.processes == 1 else 1
    roomy = math.ceil(weight_bytes / (_SHARE_FOR_WEIGHTS * memory))
    # Tensor parallelism has to divide the heads, which a power of two nearly always does.
    gpus = asked or min(present, 1 << (roomy - 1).bit_length())
    if gpus <= present and weight_bytes < gpus * memory:
        return gpus
    if launch.processes > 1:
        raise UserError(f"In a launch, {name} has to fit one GPU. Plain `uptrain eval` spreads it over several.")
    if gpus > present:
        raise UserError(f"--gpus-per-model is {gpus}, but this machine has {present}.")
    raise UserError(
        f"{name} has {bytes_in_words(weight_bytes)} of weights, too much for {gpus} GPU(s) of {bytes_in_words(memory)}."
    )
