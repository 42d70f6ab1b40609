"""One of the source's blocks as calibration sees it: a function of hidden states, with four matrices."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from uptrain.checkpoint.blockwise import BlockwiseModel, StandIn
from uptrain.checkpoint.config import Geometry
from uptrain.checkpoint.heads import qkv_rows
from uptrain.families import family_of
from uptrain.runtime.hardware import has_fast_bfloat16, inference_dtype
from uptrain.targets.solving.attention import Projections


def _causal_mask(positions: Tensor) -> Tensor | None:
    """One document needs none, and a long one has no room for it."""
    documents = (positions == 0).cumsum(0)
    return (documents[:, None] == documents).tril()[None, None] if documents[-1] > 1 else None


class Block:
    def __init__(self, model: BlockwiseModel, layer: int) -> None:
        self.model, self.family = model, family_of(model.config.model_type)
        stored, mlp = model.checkpoint.dtype, self.family.mlp
        self._in_bfloat16 = inference_dtype(stored, model.device) == torch.bfloat16
        # The MLP is most of the work, and tolerates bfloat16 even in models whose attention scores do not.
        mlp_dtype = torch.bfloat16 if stored.itemsize == 2 and has_fast_bfloat16(model.device) else torch.float32
        self.module = model.block(layer, lambda name: mlp_dtype if name.startswith(f"{mlp}.") else torch.float32)
        if self.family.fused:
            self._unfuse(self.family.fused)
        self.module.get_submodule(mlp).register_forward_pre_hook(lambda _, inputs: inputs[0].to(mlp_dtype))
        self.module.get_submodule(mlp).register_forward_hook(lambda _, __, output: output.float())

    @property
    def linears(self) -> list[Any]:
        """In the order of `Projections`."""
        return [self.module.get_submodule(name) for name in self.family.projections]

    def matrices(self) -> Projections:
        return Projections(*(_with_bias_column(linear.weight, linear.bias).detach() for linear in self.linears))

    def __call__(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """One window, [tokens, hidden]."""
        row, positions = hidden[None].to(self.model.device), positions.to(self.model.device)
        with torch.autocast(row.device.type, torch.bfloat16, enabled=self._in_bfloat16):
            rotations = self.model.rotary(row, positions[None])
            return self.module(row, attention_mask=_causal_mask(positions), position_embeddings=rotations)[0]

    @torch.no_grad()
    def advance(self, hidden: Iterable[Tensor], positions: list[Tensor]) -> None:
        """Replace each window with this block's output."""
        for window, places in zip(hidden, positions, strict=True):
            window.copy_(self(window, places))

    def _unfuse(self, name: str) -> None:
        linears = []
        weights = self.module.get_parameter(f"{name}.weight").split(qkv_rows(Geometry.of(self.model.config)))
        for projection, weight in zip(self.family.projections, weights, strict=False):
            linears.append(nn.Linear(weight.shape[1], len(weight), bias=False, device="meta"))
            linears[-1].weight = nn.Parameter(weight.clone(), requires_grad=False)
            self.module.set_submodule(projection, linears[-1])
        self.module.set_submodule(name, StandIn(lambda hidden: torch.cat([each(hidden) for each in linears], dim=-1)))


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, tuple[Tensor, Tensor]]]:
    """Record each module's input and output, so that gradients can be taken at them."""
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        calls[module] = inputs[0], output.requires_grad_()
        return output.clone()  # OLMo clips it in place.

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record))
        yield calls


def _with_bias_column(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.clone() if bias is None else torch.cat([weight, bias[:, None]], dim=1)
