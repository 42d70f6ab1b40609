"""Join the processes that `accelerate launch` started."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from uptrain.errors import UserError
from uptrain.runtime.hardware import best_device

T = TypeVar("T")

# The first process does some slow work alone, such as writing the result. The usual limit is ten minutes.
_PATIENCE = timedelta(hours=2)
# A network file system can take a while to show what another machine wrote.
_SECONDS_TO_SEE_A_FILE = 90
_UNSUPPORTED_FLAGS = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "FSDP_OFFLOAD_PARAMS": "Offloading weights to the CPU",
}
_UNSUPPORTED_SIZES = {"TP": "Tensor parallelism", "CP": "Context parallelism", "SP": "Sequence parallelism"}


@dataclass(frozen=True)
class Launch:
    device: torch.device
    rank: int = 0
    processes: int = 1
    mesh: DeviceMesh | None = None
    """What the weights are sharded over, under FSDP."""
    reshard_after_forward: bool = True

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def summed(self, *values: float | Tensor) -> list[float]:
        """Over all processes, which therefore wait for each other."""
        totals = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        if self.processes > 1:
            distributed.all_reduce(totals)
        return totals.tolist()

    def anywhere(self, condition: bool) -> bool:
        return self.summed(condition)[0] > 0

    def wait_for_all(self) -> None:
        self.summed(0)

    def add_up(self, *tensors: Tensor) -> None:
        """In place, over all processes."""
        for tensor in tensors if self.processes > 1 else ():
            distributed.all_reduce(tensor)

    def wait_for(self, *paths: Path) -> None:
        """Until what other processes write shows here. The barrier comes first, so that one that died is noticed."""
        self.wait_for_all()
        deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE
        while missing := [path for path in paths if not path.exists()]:
            if time.monotonic() > deadline:
                raise UserError(f"Some processes can't see {missing[0]}. Put --out on a file system that all share.")
            time.sleep(0.2)

    @contextmanager
    def main_first(self, written: Path) -> Iterator[None]:
        """The first process makes `written` in this block, and the others enter it only then."""
        if not self.is_main:
            self.wait_for(written)
        yield
        if self.is_main:
            self.wait_for_all()

    def from_main(self, value: T) -> T:
        """The first process's value, in every process."""
        box = [value]
        if self.processes > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def from_each(self, value: T) -> list[T]:
        values = [value] * self.processes
        if self.processes > 1:
            distributed.all_gather_object(values, value)
        return values

    def __str__(self) -> str:
        scheme = f" with FSDP2 in {self.mesh.shape[-1]} shards" if self.mesh else " with DDP" * (self.processes > 1)
        return f"{self.processes} {self.device.type} process{'es' * (self.processes > 1)}{scheme}"


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every process has to ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def join_processes() -> Launch:
    """Accelerate's own wrapping turns FSDP into DDP on CPUs, so only its launch settings and process group are used."""
    _refuse_what_would_not_happen()
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or best_device().type == "cpu"
    gpus = torch.cuda.device_count()
    if not on_cpu and (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > gpus:
        raise UserError(f"{wanted} processes were launched on a machine with {gpus} GPU(s). Lower --num_processes.")
    state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
    device = torch.device("cpu") if on_cpu else torch.device("cuda", torch.cuda.current_device())
    if not (parse_flag_from_env("ACCELERATE_USE_FSDP") and distributed.is_initialized()):
        return Launch(device, state.process_index, state.num_processes)
    reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD") not in ("false", "no_reshard", "shard_grad_op")
    return Launch(device, state.process_index, state.num_processes, _mesh(device, state.num_processes), reshard)


def leave_processes() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """SIGTERM and a first Ctrl-C are only added to the list, so that the step under way can be finished and saved."""
    arrived: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in arrived:
            raise KeyboardInterrupt
        arrived.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield arrived
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _size(name: str) -> int:
    return int(os.environ.get(f"PARALLELISM_CONFIG_{name}_SIZE", "1"))


def _mesh(device: torch.device, processes: int) -> DeviceMesh:
    copies, shards = _size("DP_REPLICATE"), _size("DP_SHARD")
    if copies * shards == 1:
        shards = processes
    if copies * shards != processes:
        raise UserError(f"{copies} copies of {shards} shards need {copies * shards} processes, not {processes}.")
    if copies == 1:
        return init_device_mesh(device.type, (shards,))
    return init_device_mesh(device.type, (copies, shards), mesh_dim_names=("copies", "shards"))


def _refuse_what_would_not_happen() -> None:
    asked = [scheme for flag, scheme in _UNSUPPORTED_FLAGS.items() if parse_flag_from_env(flag)]
    asked += [scheme for name, scheme in _UNSUPPORTED_SIZES.items() if _size(name) > 1]
    if asked:
        raise UserError(f"{asked[0]} is not supported. Launch with a config from recipes/accelerate/.")
    if _is_the_only_one_of_several():
        raise UserError("Several processes were asked for, but Accelerate started one. Add --multi_gpu, even on CPUs.")


def _is_the_only_one_of_several() -> bool:
    """The only trace of the request is an address for the others, which the launcher added to its own environment."""
    if "WORLD_SIZE" in os.environ or not {"MASTER_ADDR", "ACCELERATE_DYNAMO_MODE"} <= os.environ.keys():
        return False
    return "MASTER_ADDR" not in psutil.Process(os.getppid()).environ()
