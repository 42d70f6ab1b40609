"""Join the processes that `accelerate launch` started."""

import os

from accelerate import Accelerator, DistributedType

from uptrain.errors import UserError

_CPU_LAUNCH = "ACCELERATE_USE_CPU=true accelerate launch --multi_gpu --num_processes N"


def join_processes() -> Accelerator:
    """Refuse any launch that would quietly do something other than what was asked."""
    for scheme in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{scheme}", "").lower() == "true":
            raise UserError(f"{scheme} is not supported. Launch with --multi_gpu, for plain data parallelism.")
    # The number format is chosen by measurement, in precision.py.
    accelerator = Accelerator(mixed_precision="no")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and accelerator.distributed_type == DistributedType.NO:
        raise UserError(f"The launched processes can't work together. Without GPUs, use `{_CPU_LAUNCH}`.")
    return accelerator
