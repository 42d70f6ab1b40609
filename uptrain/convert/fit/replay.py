"""Keep the products of a block's frozen matrices on disk, so that running it again for its gradients is cheap."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uptrain.convert.fit.blocks import Block
from uptrain.convert.fit.workspace import Workspace


class Replay:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._products: dict[int, dict[str, Tensor]] = defaultdict(dict)

    @contextmanager
    def recording(self, layer: int, block: Block) -> Iterator[None]:
        products = self._products[layer]

        def record(name: str, _: nn.Module, __: Any, output: Tensor) -> None:
            if name not in products:
                products[name] = self._workspace.scratch(output.shape)
            products[name].copy_(output)

        with ExitStack() as hooks:
            for name, linear in block.mlp_linears.items():
                hooks.enter_context(linear.register_forward_hook(partial(record, name)))
            yield

    def replaying(self, layer: int, block: Block) -> Block:
        """The block is good for the recorded batch only."""
        for name, linear in block.mlp_linears.items():
            linear.forward = partial(_KnownProduct.apply, self._products[layer][name], linear.weight)
        return block


class _KnownProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return product.to(weight).view_as(product)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, None, Tensor]:
        return None, None, upstream[0] @ ctx.saved_tensors[0]
