"""Where to compute, and in which number format."""

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it can be 150 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def inference_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 only for weights released in it: other models, such as Pythia, can lose much of their quality."""
    return torch.bfloat16 if stored == torch.bfloat16 and has_fast_bfloat16(device) else torch.float32
