"""Join the processes that `accelerate launch` started."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from uptrain.errors import UserError
from uptrain.runtime.hardware import best_device, free_memory
from uptrain.runtime.roll_call import RollCall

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
    roll_call: RollCall | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def hardware(self) -> torch.device:
        """What kernels and number formats are chosen for. Only in a rehearsal is that not where the tensors are."""
        return self.device

    @property
    def shards(self) -> int:
        return self.mesh.shape[-1] if self.mesh else 1

    def free_memory(self, held: Iterable[Tensor]) -> int:
        """Beside these tensors. A real device has counted them already."""
        return free_memory(self.device)

    def replicated(self, module: nn.Module) -> nn.Module:
        """Under DDP, if that is the scheme. All processes have read the same weights, so none are broadcast."""
        if self.processes == 1 or self.mesh:
            return module
        return DistributedDataParallel(module, init_sync=False, gradient_as_bucket_view=True)

    def summed(self, *values: float | Tensor) -> list[float]:
        """Over all processes, which therefore wait for each other."""
        totals = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        if self.processes > 1:
            distributed.all_reduce(totals)
        return totals.tolist()

    def anywhere(self, condition: bool) -> bool:
        return self.summed(condition)[0] > 0

    def wait_for_all(self) -> None:
        if self.roll_call:
            self.roll_call.arrive()  # The others may be in `wait_for`.
        self.summed(0)

    def add_up(self, *tensors: Tensor) -> None:
        """In place, over all processes."""
        for tensor in tensors if self.processes > 1 else ():
            distributed.all_reduce(tensor)

    def wait_for(self, *paths: Path) -> None:
        """Until all processes are here, however long they work first, and what they wrote shows. Fails if one dies."""
        if self.roll_call:
            self.roll_call.meet()
        self.summed(0)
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

    def from_main[T](self, value: T) -> T:
        """The first process's value, in every process."""
        box = [value]
        if self.processes > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def from_each[T](self, value: T) -> list[T]:
        values = [value] * self.processes
        if self.processes > 1:
            distributed.all_gather_object(values, value)
        return values

    def __str__(self) -> str:
        scheme = f" with FSDP2 in {self.shards} shards" if self.mesh else " with DDP" * (self.processes > 1)
        if self.mesh and self.shards < self.processes:
            scheme += f" and {self.processes // self.shards} copies"
        return f"{self.processes} {self.hardware.type} process{'es' * (self.processes > 1)}{scheme}"


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. Every process has to ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def join_processes() -> Launch:
    """Accelerate's own wrapping turns FSDP into DDP on CPUs, so only its launch settings and process group are used."""
    _refuse_what_would_not_happen()
    on_cpu = best_device().type == "cpu"
    gpus = torch.cuda.device_count()
    if not on_cpu and (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > gpus:
        raise UserError(f"{wanted} processes were launched on a machine with {gpus} GPU(s). Lower --num_processes.")
    state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
    device = torch.device("cpu") if on_cpu else torch.device("cuda", torch.cuda.current_device())
    rank, processes = state.process_index, state.num_processes
    if not distributed.is_initialized():
        return Launch(device, rank, processes)
    shards = launched_shards(processes)
    mesh = mesh_of(device, processes, shards) if shards else None
    return Launch(device, rank, processes, mesh, reshards_after_forward(), _roll_call(device, rank, processes))


def launched_shards(processes: int) -> int | None:
    """Over how many processes the launcher was told to shard each weight. None without FSDP."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return None
    copies, shards = _size("DP_REPLICATE"), _size("DP_SHARD")
    if copies * shards == 1:
        return processes
    if copies * shards != processes:
        raise UserError(f"{copies} copies of {shards} shards need {copies * shards} processes, not {processes}.")
    return shards


def reshards_after_forward() -> bool:
    return os.environ.get("FSDP_RESHARD_AFTER_FORWARD") not in ("false", "no_reshard", "shard_grad_op")


def mesh_of(device: torch.device, processes: int, shards: int) -> DeviceMesh:
    if shards == processes:
        return init_device_mesh(device.type, (shards,))
    return init_device_mesh(device.type, (processes // shards, shards), mesh_dim_names=("copies", "shards"))


@contextmanager
def leaving_at_exit() -> Iterator[None]:
    """Around a stage, so that a script can go on to the next. Not after a failure, when leaving could hang."""
    atexit.unregister(_leave)
    yield
    atexit.register(_leave)


def _leave() -> None:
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


@cache
def _roll_call(device: torch.device, rank: int, processes: int) -> RollCall:
    roll_call = RollCall(distributed.distributed_c10d._get_default_store(), rank, processes)
    Launch(device, rank, processes).wait_for_all()
    return roll_call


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
