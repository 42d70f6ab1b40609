"""Run a model while holding one transformer block at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from uptrain.checkpoint.attention import PADDED_ATTENTION
from uptrain.checkpoint.config import skeleton
from uptrain.checkpoint.reader import Checkpoint
from uptrain.families import BLOCKS
from uptrain.runtime.hardware import bfloat16_products, free_memory, inference_dtype

_RESIDENT_BYTES_ON_CPU = 2**30
# So few stay in a core's cache. With whole matrices, SmolLM2-1.7B takes a third longer over 64 tokens.
_WEIGHTS_WIDENED_AT_ONCE = 2**18


def fits_easily(size: int, device: torch.device) -> bool:
    """Whether so many bytes take a small part of the device's memory."""
    return size < (_RESIDENT_BYTES_ON_CPU if device.type == "cpu" else free_memory(device) // 2)


class StandIn(nn.Module):
    """A function in the place of a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _copy_to(destination: Tensor, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    destination.copy_(hidden[0])
    return hidden


def _widened_product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """A linear layer in the inputs' precision, whose weight is never held whole in that precision."""
    parts = weight.split(max(1, _WEIGHTS_WIDENED_AT_ONCE // weight.shape[1]))
    outputs = torch.cat([functional.linear(inputs, part.to(inputs.dtype)) for part in parts], dim=-1)
    return outputs if bias is None else outputs + bias


class BlockwiseModel:
    """transformers' own modules, with the blocks left on disk until they are asked for."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self._model = skeleton(checkpoint.config)
        self.config = self._model.config
        self.config._attn_implementation = PADDED_ATTENTION
        self._block_type = type(self._model.get_submodule(BLOCKS)[0])
        self._model.set_submodule(BLOCKS, nn.ModuleList())
        outside = {
            name: read().to(device, torch.float32)
            for name, read in checkpoint.tensors.items()
            if not name.startswith(BLOCKS) and name not in checkpoint.tied
        }
        outside |= {head: outside[embedding] for head, embedding in checkpoint.tied.items()}
        self._model.load_state_dict(outside, assign=True)
        self._model.to(device).requires_grad_(False)
        self.rotary = self._model.base_model.rotary_emb

    def block(
        self,
        layer: int,
        dtype_of: Callable[[str], torch.dtype | None] = lambda name: torch.float32,
    ) -> nn.Module:
        with init_empty_weights(include_buffers=False):
            block = self._block_type(self.config, layer)
        weights = {name: self.checkpoint.tensors[f"{BLOCKS}.{layer}.{name}"]() for name in block.state_dict()}
        block.load_state_dict(
            {name: weight.to(self.device, dtype_of(name)) for name, weight in weights.items()}, assign=True
        )
        return block.requires_grad_(False).eval()

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """What the first block receives for one row of tokens, with any scaling that the family applies."""
        out = torch.empty(len(token_ids), self.config.hidden_size, device=self.device)
        with self._blocks([StandIn(partial(_copy_to, out))]):
            self._model.base_model(token_ids[None], position_ids=positions[None], use_cache=False)
        return out

    def logits(self, hidden: Tensor) -> Tensor:
        """What the model makes of the last block's output, [tokens, hidden]."""
        row, any_token = hidden[None].to(self.device), torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self._blocks([StandIn(lambda *_, **__: row)]):
            return self._model(any_token, use_cache=False).logits[0]

    def fast_products(self) -> AbstractContextManager[None]:
        """For sums and logits in float32, if the model itself tolerates bfloat16 and the CPU is faster with it."""
        return bfloat16_products(inference_dtype(self.checkpoint.dtype, self.device) == torch.bfloat16)

    def whole(self, dtype: torch.dtype | None = None, keep: bool = True) -> AbstractContextManager[PreTrainedModel]:
        """The complete model. Unless its blocks fit easily and are to be kept, each is read again for every call."""
        dtype = dtype or inference_dtype(self.checkpoint.dtype, self.device)
        fits = keep and fits_easily(self.checkpoint.parameters * dtype.itemsize, self.device)
        # Weights that need no conversion stay views of the file, which cost nothing to keep.
        if fits or (self.device.type == "cpu" and dtype == self.checkpoint.dtype):
            return self._running(dtype, partial(self._block_in, dtype))
        return self.streamed(dtype, nullcontext)

    def streamed(
        self, dtype: torch.dtype, around: Callable[[nn.Module], AbstractContextManager[Any]]
    ) -> AbstractContextManager[PreTrainedModel]:
        """The complete model, which reads each block when it is called, and runs it within `around`."""
        widens = self.device.type == "cpu" and dtype == torch.float32 != self.checkpoint.dtype
        read = self._widening_block if widens else partial(self._block_in, dtype)

        def run(layer: int, *arguments: Any, **options: Any) -> Tensor:
            block = read(layer)
            with around(block):
                return block(*arguments, **options)

        return self._running(dtype, lambda layer: StandIn(partial(run, layer)))

    def _block_in(self, dtype: torch.dtype, layer: int) -> nn.Module:
        return self.block(layer, dtype_of=lambda name: torch.float32 if "norm" in name else dtype)

    def _widening_block(self, layer: int) -> nn.Module:
        """It computes in float32, but its linear layers keep their weights as they are stored."""
        block = self.block(layer, dtype_of=lambda name: None)
        for module in block.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_widened_product, module.weight, module.bias)  # type: ignore[method-assign]
            else:
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.float()
        return block

    @contextmanager
    def _running(self, dtype: torch.dtype, block: Callable[[int], nn.Module]) -> Iterator[PreTrainedModel]:
        with (
            self._blocks([block(layer) for layer in range(self.config.num_hidden_layers)]),
            torch.autocast(self.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16),
        ):
            yield self._model

    @contextmanager
    def _blocks(self, blocks: list[nn.Module]) -> Iterator[None]:
        self._model.set_submodule(BLOCKS, nn.ModuleList(blocks))
        try:
            yield
        finally:
            self._model.set_submodule(BLOCKS, nn.ModuleList())
