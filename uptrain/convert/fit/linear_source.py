"""Plain matrices in place of an attention's biases and head norms, by least squares on the calibration text."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from uptrain.checkpoint.blockwise import BlockwiseModel
from uptrain.convert.fit.blocks import Block
from uptrain.data.packed import Packed
from uptrain.data.spans import Batch
from uptrain.engine.losses import divergence
from uptrain.targets.converter import Converter
from uptrain.targets.solving.attention import Projections, Statistics
from uptrain.targets.solving.rotation import Averages

# Enough to keep the least squares solvable on little text. It has not been tuned.
_RIDGE = 1e-3
_TOKENS_AT_ONCE = 128


class LinearSource:
    def __init__(self, block: Block) -> None:
        self._block, self._has_norms = block, bool(_norms_of(block))
        query, key, *_ = (linear.weight for linear in block.linears)
        size = query.shape[1]
        self._moment = query.new_zeros(size + 1, size + 1, dtype=torch.float64)
        self._products = self._moment.new_zeros((len(query) + len(key)) * self._has_norms, size)
        self.sums = self._moment, self._products

    @staticmethod
    def differs_from(block: Block) -> bool:
        return bool(_norms_of(block)) or any(linear.bias is not None for linear in block.linears)

    def add(self, inputs: Tensor, query: Tensor, key: Tensor) -> None:
        """The heads are [heads, tokens, width], after their norms and before any rotation."""
        inputs = functional.pad(inputs, (0, 1), value=1.0).double()
        self._moment.addmm_(inputs.T, inputs)
        if self._has_norms:
            self._products.addmm_(torch.cat([query, key]).mT.flatten(0, 1).double(), inputs[:, :-1])

    def result(self, converter: Converter, statistics: Statistics, context: int) -> Projections:
        linears, geometry = self._block.linears, converter.geometry
        query, key, value, output = (linear.weight.double() for linear in linears)
        query_bias, key_bias, value_bias, output_bias = (
            output.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias.double() for linear in linears
        )
        moment, sums, count = self._moment[:-1, :-1], self._moment[-1, :-1], self._moment[-1, -1]
        ridged = moment + _RIDGE * moment.diagonal().median() * torch.eye(len(moment)).to(moment)
        one = torch.linalg.solve(ridged, sums)  # The combination of the inputs that is nearest to a constant.
        if output_bias.any():  # Attention's shares add up to one, so the values can carry this.
            by_kv_head = output.unflatten(1, (geometry.kv_heads, -1, geometry.head_dim)).sum(2).flatten(1)
            value_bias = value_bias + torch.linalg.pinv(by_kv_head, rtol=0.05) @ output_bias
        if self._has_norms:
            rows = torch.cat([query, key])
            rows *= ((self._products * rows).sum(1) / (rows @ moment * rows).sum(1).clamp(min=1e-30))[:, None]
            rows += torch.linalg.solve(ridged, self._products - rows @ moment, left=False)
            query, key = rows.split([len(query), len(key)])
        else:
            # The softmax ignores a key's bias as far as it doesn't turn, but not the noise of a stand-in for it.
            waves, frequencies = converter.source_rows(key.device).waves, converter.frequencies.to(key.device)
            distances = statistics.distances.unflatten(0, (geometry.kv_heads, -1)).mean(1)
            turning = (
                (1 - Averages(frequencies, distances, context).turn[:, waves].abs().square()).clamp(min=0).flatten()
            )
            noise = (1 - one @ sums / count).clamp(min=1e-12)
            query, key = query.addr(query_bias, one), key.addr(key_bias * turning / (turning + noise), one)
        return Projections(*(each.float() for each in (query, key, value.addr(value_bias, one), output)))


@torch.no_grad()
def linear_source_divergence(
    model: BlockwiseModel, stand_ins: Callable[[int], Projections | None], windows: Sequence[Batch]
) -> float:
    """The KL that the stand-ins alone cost, for each token."""
    texts = [window.to(model.device) for window in windows if isinstance(window, Packed)]
    positions = [text.positions for text in texts]
    wanted = torch.stack([model.embed(text.token_ids, text.positions) for text in texts])
    found = wanted.clone()
    for layer in range(model.config.num_hidden_layers):
        block, matrices = Block(model, layer), stand_ins(layer)
        block.advance(wanted, positions)
        (_made_linear(block, matrices) if matrices else block).advance(found, positions)
    chunks = zip(*(each.flatten(0, 1).split(_TOKENS_AT_ONCE) for each in (found, wanted)), strict=True)
    total = sum(divergence(*(model.logits(rows).log_softmax(-1) for rows in pair)).item() for pair in chunks)
    return total / wanted.shape[:2].numel()


def _made_linear(block: Block, matrices: Projections) -> Block:
    for name in _norms_of(block):
        block.module.set_submodule(name, nn.Identity())
    for linear, matrix in zip(block.linears, matrices, strict=True):
        linear.weight.data, linear.bias = matrix.to(linear.weight), None
    return block


def _norms_of(block: Block) -> list[str]:
    modules = dict(block.module.named_modules())
    return [name for name in block.family.norms or () if name in modules]
