"""One transformer block as the fit sees it: a function of hidden states, with four matrices to change."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from uptrain.checkpoint.blockwise import BlockwiseModel, StandIn
from uptrain.checkpoint.config import Geometry, skeleton
from uptrain.checkpoint.heads import fused, qkv_rows
from uptrain.convert.fit.calibration import BatchLayout
from uptrain.families import BLOCKS, Family
from uptrain.families.host import LazyTensors
from uptrain.runtime.hardware import has_fast_bfloat16, inference_dtype
from uptrain.targets.solving.attention import Projections

TensorsOf = Callable[[int], LazyTensors]
"""For each layer, the tensors that replace the source's."""


class _Attended(Exception):
    """Leaves a block once its attention has run."""


class Architecture:
    """Builds blocks of one shape: the source's or the target's."""

    def __init__(self, model: BlockwiseModel, family: Family, config: PreTrainedConfig, layout: BatchLayout) -> None:
        self.model, self.family, self.layout = model, family, layout
        modules = skeleton(config)
        self.config, self.geometry = modules.config, Geometry.of(config)
        self.rotary = modules.base_model.rotary_emb.to(model.device)
        first_block = modules.get_submodule(f"{BLOCKS}.0")
        self._block_type, self._names = type(first_block), set(first_block.state_dict())
        # A norm in between hides how much of the hidden state an attention's output makes up.
        self.residual_weight = 0 if family.norm_after_attention else 1 / getattr(config, "residual_multiplier", 1)
        self.positions = layout.positions.to(model.device)
        parts = (self.positions == 0).cumsum(0)
        self.mask = (parts[:, None] == parts).tril()
        stored = model.checkpoint.dtype
        self.attention_dtype = inference_dtype(stored, model.device)
        # The MLP is most of the work, and tolerates bfloat16 even in models whose attention scores do not.
        fast = stored.itemsize == 2 and has_fast_bfloat16(model.device)
        self.mlp_dtype = torch.bfloat16 if fast else torch.float32

    def with_layout(self, layout: BatchLayout) -> "Architecture":
        return Architecture(self.model, self.family, self.config, layout)

    def embed(self, token_ids: Tensor, out: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        """Here and in `Block`, the positions are the layout's unless others are given."""
        return self.model.embed(
            token_ids, (self.positions if positions is None else positions)[..., : token_ids.shape[1]], out
        )

    def block(self, layer: int, replacements: LazyTensors | None = None) -> "Block":
        def dtype_of(name: str) -> torch.dtype:
            return self.mlp_dtype if name.startswith(f"{self.family.mlp}.") else torch.float32

        stored = (replacements or {}) | fused(replacements or {}, self.family)
        # Copies of the attention's, which may be changed in place.
        tensors = {
            name: read() if name.startswith(self.family.mlp) else read().clone() for name, read in stored.items()
        }
        module = self.model.block(layer, self.config, tensors, dtype_of, self._block_type)
        if self.family.fused:
            self._unfuse(module, self.family.fused)
        if self.mlp_dtype != torch.float32:
            mlp = module.get_submodule(self.family.mlp)
            mlp.register_forward_pre_hook(lambda _, inputs: inputs[0].to(self.mlp_dtype))
            mlp.register_forward_hook(lambda _, __, output: output.float())
        return Block(self, module)

    def _unfuse(self, block: nn.Module, name: str) -> None:
        linears = []
        weights = block.get_parameter(f"{name}.weight").split(qkv_rows(self.geometry))
        for projection, weight in zip(self.family.projections, weights, strict=False):
            linears.append(nn.Linear(weight.shape[1], len(weight), bias=False, device="meta"))
            linears[-1].weight = nn.Parameter(weight.clone(), requires_grad=False)
            block.set_submodule(projection, linears[-1])
        block.set_submodule(name, StandIn(lambda hidden: torch.cat([linear(hidden) for linear in linears], dim=-1)))

    def tensors_of(self, matrices: Iterable[Tensor], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Copies of the matrices under their names within the block, by default rounded as they will be stored."""
        checkpoint = self.model.checkpoint
        tensors: dict[str, Tensor] = {}
        for name, matrix in zip(self.family.projections, matrices, strict=True):
            has_bias = f"{name}.bias" in self._names
            parts = {"weight": matrix[:, :-1], "bias": matrix[:, -1]} if has_bias else {"weight": matrix}
            tensors |= {f"{name}.{kind}": part.to(dtype or checkpoint.dtype, copy=True) for kind, part in parts.items()}
        return tensors


@dataclass(frozen=True)
class Block:
    architecture: Architecture
    module: nn.Module

    @property
    def linears(self) -> list[Any]:
        """In the order of `Projections`."""
        return [self.module.get_submodule(name) for name in self.architecture.family.projections]

    @property
    def mlp_linears(self) -> dict[str, Any]:
        mlp = self.module.get_submodule(self.architecture.family.mlp)
        return {name: module for name, module in mlp.named_modules() if isinstance(module, nn.Linear)}

    def matrices(self) -> Projections:
        return Projections(*(_with_bias_column(linear.weight, linear.bias).detach() for linear in self.linears))

    def trainable(self, matrices: Iterable[Tensor]) -> "Block":
        """Take on these matrices, and collect their gradients from now on."""
        self.module.load_state_dict(self.architecture.tensors_of(matrices, torch.float32), strict=False)
        for linear in self.linears:
            linear.requires_grad_().zero_grad()
        return self

    def gradients(self) -> list[Tensor]:
        return [_with_bias_column(linear.weight.grad, getattr(linear.bias, "grad", None)) for linear in self.linears]

    def __call__(self, hidden: Tensor, positions: Tensor | None = None) -> Tensor:
        """One batch, [tokens, hidden]. Its lone tokens may have been left off."""
        architecture, tokens = self.architecture, len(hidden)
        row, mask = hidden[None].to(architecture.model.device), architecture.mask[None, None, :tokens, :tokens]
        positions = architecture.positions if positions is None else positions.to(row.device)
        with self.precision():
            rotations = architecture.rotary(row, positions[None, :tokens])
            return self.module(row, attention_mask=mask, position_embeddings=rotations)[0]

    @torch.no_grad()
    def attend(self, hidden: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What O's matrix multiplies, and the hidden states with the result added. The costly MLP is not run."""
        found: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            found.extend((inputs[0][0].float(), output[0]))
            raise _Attended

        with self.linears[-1].register_forward_hook(stop), suppress(_Attended):
            self(hidden, positions)
        heads, output = found
        heads = functional.pad(heads, (0, int(self.linears[-1].bias is not None)), value=1.0)
        return heads, self.architecture.residual_weight * hidden.to(output.device) + output

    def precision(self) -> torch.autocast:
        enabled = self.architecture.attention_dtype == torch.bfloat16
        return torch.autocast(self.architecture.model.device.type, torch.bfloat16, enabled=enabled)

    @torch.no_grad()
    def advance(self, hidden: Tensor, positions: Tensor | None = None) -> None:
        """Replace each batch with this block's output."""
        for number, batch in enumerate(hidden):
            batch.copy_(self(batch, None if positions is None else positions[number]))


def _with_bias_column(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.clone() if bias is None else torch.cat([weight, bias[:, None]], dim=1)
