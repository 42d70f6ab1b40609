"""Trade time against memory in the blocks, and measure how much of the hardware a step uses."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from uptrain.checkpoint.config import Geometry
from uptrain.data.spans import Batch, Corrupted
from uptrain.engine.attention import document_lengths
from uptrain.engine.pair import Pair
from uptrain.families import blocks_of
from uptrain.runtime.hardware import free_memory, peak_flops
from uptrain.runtime.launch import Launch

# Of the free memory. The rest is for logits, gathered weights and fragmentation.
_SHARE_FOR_ACTIVATIONS = 0.6
# The most that a fit counts as free. Its real activations then stay under about 2 GB, or its blocks are recomputed.
_FRUGAL_BYTES = 8 * 2**30


def compile_blocks(pair: Pair) -> None:
    """Only `forward` is wrapped, here and below, so that names stay as they are and FSDP's hooks stay outside."""
    for model in filter(None, (pair.student, pair.teacher)):
        for block in blocks_of(model):
            block.forward = torch.compile(block.forward)


def recompute_blocks(student: PreTrainedModel) -> None:
    for block in blocks_of(student):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def activations_fit(pair: Pair, tokens: int, launch: Launch, frugal: bool) -> bool:
    """An estimate, on the generous side, for a micro-batch of this many tokens once the optimiser has its state."""
    blocks = blocks_of(pair.student)
    uses = {2: 1, 3: getattr(pair.student.config, "num_experts_per_tok", 1)}
    # Each product keeps its input, and what follows keeps its output. The norms keep float32 copies.
    per_token = pair.dtype.itemsize * sum(
        uses[w.dim()] * (w.shape[-1] + 2 * w.shape[-2]) for w in blocks.parameters() if w.dim() > 1
    )
    per_token += 16 * len(blocks) * pair.student.config.hidden_size
    trained = sum(weight.numel() for weight in pair.parameters() if weight.requires_grad)
    gradients = 4 * trained // (launch.mesh.shape[-1] if launch.mesh else 1)
    rounded_copies = 2 * trained * (pair.dtype != torch.float32 and launch.mesh is None)
    free = free_memory(launch.device)
    if frugal and launch.device.type == "cpu":
        free = min(free, _FRUGAL_BYTES)
    return not launch.anywhere(tokens * per_token + rounded_copies > _SHARE_FOR_ACTIVATIONS * (free - gradients))


class Flops:
    """The arithmetic that a step needs, the teacher's included and recomputation not."""

    def __init__(self, pair: Pair, device: torch.device) -> None:
        student, teachers = pair.student, [pair.teacher] if pair.teacher else []
        # Forward, and back to the inputs; then to the weights that train.
        self._per_token = sum((4 + 2 * trains) * size for size, trains in _products(student))
        self._per_token += sum(2 * size for teacher in teachers for size, _ in _products(teacher))
        self._per_key = 3 * _attention_flops(student) + sum(map(_attention_flops, teachers))
        encoders = [model.encoder.block for model in (student, *teachers) if model.config.is_encoder_decoder]
        self._per_input = sum((2 + 4 * w.requires_grad) * w.numel() for each in encoders for w in each.parameters())
        self.peak = peak_flops(device, pair.dtype)

    def of(self, batch: Batch) -> float:
        """A token attends to those before it in its own document. For an encoder-decoder, only the matrices count."""
        if isinstance(batch, Corrupted):
            return self._per_token * len(batch.labels) + self._per_input * batch.inputs["attention_mask"].sum().item()
        keys = sum(length * (length + 1) // 2 for length in document_lengths(batch.positions))
        return self._per_token * len(batch.labels) + self._per_key * keys


def _products(model: PreTrainedModel) -> Iterator[tuple[int, bool]]:
    """How many weights of each matrix a token is multiplied by, and whether they train."""
    for weight in (*blocks_of(model).parameters(), model.get_output_embeddings().weight):
        if weight.dim() == 3:  # A stack of experts.
            yield weight.numel() // len(weight) * model.config.num_experts_per_tok, weight.requires_grad
        elif weight.dim() == 2:
            yield weight.numel(), weight.requires_grad


def _attention_flops(model: PreTrainedModel) -> int:
    geometry = Geometry.of(model.config)
    return 4 * geometry.layers * geometry.heads * geometry.head_dim
