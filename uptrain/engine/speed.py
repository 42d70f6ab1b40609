"""Trade time against memory in the blocks, and measure how much of the hardware a step uses."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from uptrain.checkpoint.sizing import Size
from uptrain.data.spans import Batch, Corrupted
from uptrain.engine.attention import document_lengths
from uptrain.engine.pair import Pair
from uptrain.families import blocks_of
from uptrain.runtime.hardware import peak_flops
from uptrain.runtime.launch import Launch

# Of the free memory. The rest is for logits, gathered weights and fragmentation. It is a guess.
_SHARE_FOR_ACTIVATIONS = 0.6
# The most that a fit counts as free. Its real activations then stay under about 2 GB, or its blocks are recomputed.
_FRUGAL_BYTES = 8 * 2**30
# Of one function, after which it runs uncompiled. torch allows 8, but one wrapper in transformers serves blocks and
# attention alike, each for the teacher, the student's first block and its others, and then for any size of batch.
_MOST_COMPILATIONS = 64


def compile_blocks(pair: Pair) -> None:
    """Only `forward` is wrapped, here and below, so that names stay as they are and FSDP's hooks stay outside."""
    torch._dynamo.config.recompile_limit = _MOST_COMPILATIONS
    for model in filter(None, (pair.student, pair.teacher)):
        for block in blocks_of(model):
            block.forward = torch.compile(block.forward)


def recompute_blocks(student: PreTrainedModel) -> None:
    for block in blocks_of(student):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def activations_fit(pair: Pair, tokens: int, free: int, launch: Launch, frugal: bool) -> bool:
    """An estimate, on the generous side, for a micro-batch of this many tokens once the optimiser has its state."""
    blocks = blocks_of(pair.student)
    uses = {2: 1, 3: getattr(pair.student.config, "num_experts_per_tok", 1)}
    # Each product keeps its input, and what follows keeps its output. The norms keep float32 copies.
    per_token = pair.dtype.itemsize * sum(
        uses[w.dim()] * (w.shape[-1] + 2 * w.shape[-2]) for w in blocks.parameters() if w.dim() > 1
    )
    per_token += 16 * len(blocks) * pair.student.config.hidden_size
    trained = sum(weight.numel() for weight in pair.parameters() if weight.requires_grad)
    gradients = 4 * trained // launch.shards
    rounded_copies = 2 * trained * (pair.dtype != torch.float32 and launch.mesh is None)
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
        self._passes = [(3 if m is student else 1, Size.of(m.config.to_dict())) for m in (student, *teachers)]
        encoders = [model.encoder.block for model in (student, *teachers) if model.config.is_encoder_decoder]
        self._per_input = sum((2 + 4 * w.requires_grad) * w.numel() for each in encoders for w in each.parameters())
        self._device, self._dtype = device, pair.dtype

    @property
    def peak(self) -> float:
        return peak_flops(self._device, self._dtype)

    def of(self, batch: Batch) -> float:
        """A token attends to those before it in its own document. For an encoder-decoder, only the matrices count."""
        if isinstance(batch, Corrupted):
            return self._per_token * len(batch.labels) + self._per_input * batch.inputs["attention_mask"].sum().item()
        lengths = document_lengths(batch.positions)
        attention = sum(passes * size.document_attention_flops(n) for passes, size in self._passes for n in lengths)
        return self._per_token * len(batch.labels) + attention


def _products(model: PreTrainedModel) -> Iterator[tuple[int, bool]]:
    """How many weights of each matrix a token is multiplied by, and whether they train."""
    for weight in (*blocks_of(model).parameters(), model.get_output_embeddings().weight):
        if weight.dim() == 3:  # A stack of experts.
            yield weight.numel() // len(weight) * model.config.num_experts_per_tok, weight.requires_grad
        elif weight.dim() == 2:
            yield weight.numel(), weight.requires_grad
