"""Common GPUs, from their makers' data sheets, and what any GPU allows."""

import re
from dataclasses import dataclass

from uptrain.settings.numbers import GIB

# The rest goes to CUDA, NCCL and fragmentation.
USABLE_MEMORY = 0.9
# An assumption, since none has been measured.
TRAINING_MFU = 0.4


@dataclass(frozen=True)
class Card:
    pattern: str
    """Matches the name that CUDA reports."""
    memory_gb: float
    """As sold, which for memory means GiB."""
    gb_per_second: float
    teraflops: int
    """Dense bfloat16, with float32 accumulation."""

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_MEMORY * self.memory_gb * GIB)

    def training_hours(self, flops: float) -> float:
        """On one card, in bfloat16."""
        return flops / (TRAINING_MFU * self.teraflops * 1e12) / 3600


CARDS = {
    "b200": Card(r"\bB200", 180, 8000, 2250),
    "h200": Card(r"\bH200(?! NVL)", 141, 4800, 989),
    "h100-pcie": Card(r"\bH100 PCIe", 80, 2000, 756),
    "h100": Card(r"\bH100 80GB", 80, 3350, 989),
    "a100": Card(r"\bA100.*80GB", 80, 2039, 312),
    "a100-40": Card(r"\bA100.*40GB", 40, 1555, 312),
    "l40s": Card(r"\bL40S", 48, 864, 362),
    "l4": Card(r"\bL4\b", 24, 300, 121),
    "rtx4090": Card(r"RTX 4090$", 24, 1008, 165),
}


def card_named(cuda_name: str) -> Card | None:
    return next((card for card in CARDS.values() if re.search(card.pattern, cuda_name)), None)


def roofline_seconds(read_bytes: float, flops: float, bytes_per_second: float, flops_per_second: float) -> float:
    """Reading and arithmetic can overlap, so the slower of the two is the bound."""
    return max(read_bytes / bytes_per_second, flops / flops_per_second)


def tensor_parallel_sizes(heads: int, kv_heads: int) -> list[int]:
    """Each GPU needs whole query heads, and either whole KV heads or a copy of one."""
    return [size for size in (1, 2, 4, 8) if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)]
