"""Where to compute, in which number format, and what the hardware can do."""

import gc
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch
from accelerate.utils import parse_flag_from_env

from uptrain.errors import UserError
from uptrain.settings.gpus import Card, card_named

WIDEST_FLASH_HEAD = 256
_FEWEST_TRIES, _FEWEST_SECONDS = 8, 0.25
_DEVICE_FILES = Path("/dev")


def best_device() -> torch.device:
    """Beside a GPU, the CPU is used only if it was asked for: a job there would take hundreds of times as long."""
    if parse_flag_from_env("ACCELERATE_USE_CPU") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        cause = "was built without CUDA. Install a build that has it"
        if torch.version.cuda:
            cause = f"can't use it. Check CUDA_VISIBLE_DEVICES, and that the driver suits CUDA {torch.version.cuda}"
        raise UserError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} {cause}. "
            "To run on the CPU, set ACCELERATE_USE_CPU=true."
        )
    return torch.device("cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it can be 150 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_bfloat16_without_amx() -> bool:
    """As AMD's recent CPUs do."""
    return has_fast_bfloat16(torch.device("cpu")) and not torch.cpu._is_amx_tile_supported()


@contextmanager
def bfloat16_products(wanted: bool) -> Iterator[None]:
    """On a CPU, round the factors of float32 matrix products to bfloat16, if it has AMX."""
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    usual = backend.fp32_precision
    backend.fp32_precision = "bf16" if wanted else usual
    try:
        yield
    finally:
        backend.fp32_precision = usual


@contextmanager
def fastest_float32() -> Iterator[None]:
    """Twice the speed on AMD's CPUs, with no loss of precision.

    Allowing bfloat16 is the only way to move products from MKL to oneDNN, and oneDNN rounds only where there is AMX.
    """
    with bfloat16_products(has_bfloat16_without_amx() and _onednn_keeps_float32()):
        yield


@cache
def _onednn_keeps_float32() -> bool:
    """A later version might not, and solves and scores depend on it."""
    unroundable = torch.full((256, 256), 1 + 2**-20)
    with bfloat16_products(True):
        return (unroundable @ torch.eye(256)).equal(unroundable)


@contextmanager
def tf32_products(device: torch.device) -> Iterator[None]:
    """On a GPU, give float32 matrix products to the tensor cores, whose factors keep the precision of float16."""
    if device.type != "cuda":
        yield
        return
    backend = torch.backends.cuda.matmul
    usual, backend.allow_tf32 = backend.allow_tf32, True
    try:
        yield
    finally:
        backend.allow_tf32 = usual


def inference_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 only for weights released in it: other models, such as Pythia, can lose much of their quality."""
    return torch.bfloat16 if stored == torch.bfloat16 and has_fast_bfloat16(device) else torch.float32


def scoring_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, 16-bit arithmetic is often very slow, and makes results depend on the processor."""
    return torch.float32 if device.type == "cpu" else stored


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{threads} CPU thread{'s' * (threads > 1)}"


def release_memory() -> None:
    """Hooks and wrapped forward passes make cycles, which keep a model alive after its last use."""
    gc.collect()
    torch.cuda.empty_cache()


def free_memory(device: torch.device) -> int:
    """On a GPU this counts the blocks that PyTorch has cached, which CUDA takes to be in use."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return psutil.virtual_memory().available


def mapped_zeros(folder: Path, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """They live in a file, and so in as much or as little memory as the system has free."""
    # The mapping outlives the file's name, and its space is freed with the tensor, even after a crash.
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype).view(shape)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet for a known card. Anything else is timed on one large matrix product."""
    if card := _card(device):
        return card.teraflops * 1e12
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / _least_seconds(lambda: (matrix @ matrix)[0, 0])


@cache
def peak_bandwidth(device: torch.device) -> float:
    """Bytes a second: from the data sheet, or timed on reading a tensor too large for any cache."""
    if card := _card(device):
        return card.gb_per_second * 1e9
    values = torch.ones(2**27, device=device)
    return values.nbytes / _least_seconds(values.sum)


def _card(device: torch.device) -> Card | None:
    return card_named(device_name(device))


def _least_seconds(work: Callable[[], torch.Tensor]) -> float:
    """A shared CPU can be slow for several tries in a row, so small work is tried many times."""
    times: list[float] = []
    while len(times) < _FEWEST_TRIES or sum(times) < _FEWEST_SECONDS:
        began = time.perf_counter()
        work().item()
        times.append(time.perf_counter() - began)
    return min(times)
