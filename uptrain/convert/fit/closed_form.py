"""Share K and V between heads in closed form, folding each head's correction into Q and O."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uptrain.convert.fit.blocks import Projections
from uptrain.convert.fit.curvature import Curvature
from uptrain.convert.fit.subspace import Subspace, Unmixable
from uptrain.convert.heads import Groups

# Inputs that calibration never showed still count a little, so that they survive where there is room.
_UNSEEN_INPUTS = 1e-5


@dataclass(frozen=True)
class HeadLayout:
    """Which rows of a query or key head rotate, how fast, and whether rows may be mixed."""

    head_dim: int
    frequencies: Tensor
    interleaved: bool
    mixable_keys: bool
    mixable_values: bool

    def rows(self, widen: int = 1) -> tuple[slice, slice, slice]:
        """The real and imaginary rows of the rotating pairs, and the rows that don't rotate."""
        pairs = len(self.frequencies) * widen
        still = slice(2 * pairs, None)
        if self.interleaved:
            return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2), still
        return slice(0, pairs), slice(pairs, 2 * pairs), still

    def split(self, heads: Tensor) -> list[Tensor]:
        """[heads, head_dim, columns] as the rotating and the still rows, each [channels, heads, size, columns]."""
        real, imaginary, still = (heads[:, rows] for rows in self.rows())
        rotating = torch.complex(real, imaginary).transpose(0, 1)[:, :, None]
        return [rotating, still[None]] if still.numel() else [rotating]

    def join(self, parts: list[Tensor], widen: int) -> Tensor:
        """The inverse of `split`, for heads that may have been widened."""
        rotating = parts[0].transpose(0, 1).flatten(1, 2)
        heads = rotating.real.new_empty(len(rotating), self.head_dim * widen, rotating.shape[-1])
        real, imaginary, still = self.rows(widen)
        heads[:, real], heads[:, imaginary] = rotating.real, rotating.imag
        if len(parts) > 1:
            heads[:, still] = parts[1][0]
        return heads


class ClosedForm:
    """One layer's attention, analysed once and then shared in any grouping."""

    def __init__(self, source: Projections, layout: HeadLayout, key: Curvature, value: Curvature, context: int) -> None:
        self.source, self.layout = source, layout
        self.key_mean, self.value_mean = key.input_mean.double(), value.input_mean.double()
        self.kv_heads = len(source.key) // layout.head_dim
        self.heads = len(source.query) // layout.head_dim
        self.has_key_bias = source.key.shape[1] > len(source.output)
        self.has_output_bias = source.output.shape[1] > len(source.query)
        self.keys = self._key_subspaces(key, context)
        rows = self._by_head(source.value)[None]
        # An output bias can carry the values' mean, which then needs no room in the cache.
        mean_weight = torch.tensor([0.0 if self.has_output_bias else 1.0])
        kind = Subspace if layout.mixable_values else Unmixable
        self.values = kind(rows, _moment(rows, value, mean_weight), value.outputs.double()[None])

    @property
    def subspaces(self) -> list[Subspace]:
        return [*self.keys, self.values]

    def share(self, groups: Groups, widen: int, query_scale: float) -> Projections:
        """`query_scale` makes up for any change that a wider head makes to the scale of the scores."""
        per_kv_head = self.heads // self.kv_heads
        queries = self.source.query.unflatten(0, (self.kv_heads, per_kv_head, -1))
        outputs = self.source.output[:, : len(self.source.query)].unflatten(1, (self.kv_heads, per_kv_head, -1))
        bias = self.source.output[:, len(self.source.query) :].double()
        new_queries, new_keys, new_values, new_outputs = [], [], [], []
        for group in groups:
            shared_keys, key_readings = zip(*(keys.share(group, widen) for keys in self.keys), strict=True)
            if self.has_key_bias and self.layout.mixable_keys and len(shared_keys) > 1:
                # The softmax ignores an offset in still rows, and without one they round less.
                shared_keys[1][..., -1] -= shared_keys[1] @ self.key_mean
            new_keys.append(self.layout.join([shared[:, None] for shared in shared_keys], widen))
            old_queries = self.layout.split(queries[group].flatten(0, 1).double())
            corrected = [
                readings.repeat_interleave(per_kv_head, dim=1).mH @ rows
                for readings, rows in zip(key_readings, old_queries, strict=True)
            ]
            new_queries.append((self.layout.join(corrected, widen) * query_scale).float())

            (shared_values,), (value_readings,) = self.values.share(group, widen)
            new_values.append(shared_values)
            old_outputs = outputs[:, group].double()
            new_outputs.append(torch.einsum("dhqi,hik->dhqk", old_outputs, value_readings).flatten(1).float())
            if self.has_output_bias:
                lost_mean = (self.values.rows[0, group] - value_readings @ shared_values) @ self.value_mean
                bias = bias + torch.einsum("dhqi,hi->d", old_outputs, lost_mean)[:, None]
        return Projections(
            query=torch.cat(new_queries).flatten(0, 1),
            key=torch.cat(new_keys).flatten(0, 1).float(),
            value=torch.cat(new_values).float(),
            output=torch.cat([*new_outputs, bias.float()], dim=1),
        )

    def _key_subspaces(self, curvature: Curvature, context: int) -> list[Subspace]:
        rotating, *still = self.layout.split(self._by_head(self.source.key))
        real, imaginary, still_rows = self.layout.rows()
        importance = curvature.outputs.double()
        by_row = importance.diagonal(dim1=1, dim2=2)
        by_pair = ((by_row[:, real] + by_row[:, imaginary]) / 2).T[..., None, None].to(rotating.dtype)
        mean_weight = _turning(self.layout.frequencies, context)
        kind = Subspace if self.layout.mixable_keys else Unmixable
        return [
            kind(rotating, _moment(rotating, curvature, mean_weight), by_pair),
            *(
                kind(rows, _moment(rows, curvature, torch.zeros(1)), importance[None, :, still_rows, still_rows])
                for rows in still
            ),
        ]

    def _by_head(self, matrix: Tensor) -> Tensor:
        return matrix.double().unflatten(0, (-1, self.layout.head_dim))


def _moment(rows: Tensor, curvature: Curvature, mean_weight: Tensor) -> Tensor:
    """The covariance of the rows' outputs, plus as much of their mean's square as matters in each channel."""
    mean = curvature.input_mean.double()
    covariance = curvature.inputs.double().addr_(mean, mean, alpha=-1)
    covariance.diagonal().add_(_UNSEEN_INPUTS * covariance.diagonal().mean())
    rows = rows.flatten(1, 2)
    if rows.is_complex():
        spread = torch.complex(rows.real.contiguous() @ covariance, rows.imag.contiguous() @ covariance)
    else:
        spread = rows @ covariance
    means = rows @ mean.to(rows.dtype)[:, None]
    return spread @ rows.mH + mean_weight.to(rows)[:, None, None] * (means @ means.mH)


def _turning(frequencies: Tensor, context: int) -> Tensor:
    """How much of a constant key the softmax sees at each frequency: none if it hardly turns, all if it spins.

    Attention is taken to spread evenly over the logarithm of distance.
    """
    distances = torch.logspace(0, 1, 256, base=context, dtype=torch.float64, device=frequencies.device)
    return 1 - torch.exp(1j * frequencies.double()[:, None] * distances).mean(-1).abs().square()
