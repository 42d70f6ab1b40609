"""Weighted principal components across heads: the one piece of algebra behind keys and values."""

import torch
from torch import Tensor

from uptrain.targets.solving.balance import balanced


class Subspace:
    """Rows of every KV head that may be mixed freely with the same rows of other heads.

    Values, and key rows without RoPE, are one real channel. Each RoPE frequency is a complex channel of one
    row, since only multiplying by a complex number commutes with the rotation.
    """

    def __init__(self, rows: Tensor, moment: Tensor, importance: Tensor) -> None:
        """
        rows: [channels, heads, size, columns].
        moment: [channels, heads * size, heads * size], the second moment of the rows' outputs.
        importance: [channels, heads, size, size], the cost of an error in them.
        """
        self.rows = rows
        self.channels, self.heads, self.size, _ = rows.shape
        values, vectors = torch.linalg.eigh(importance)
        # The floor keeps every row representable, so that nothing is lost where there is room for it.
        floor = 1e-3 * values.median() + 1e-9 * values.mean() + 1e-30
        scales = (values.clamp(min=0) + floor).sqrt()
        self._weigh = (vectors * scales[..., None, :]).mH
        self._unweigh = vectors / scales[..., None, :]
        moment = moment.reshape(self.channels, self.heads, self.size, self.heads, self.size)
        weighted = torch.einsum("chij,chjgk->chigk", self._weigh, moment)
        self._gram = torch.einsum("chigk,cglk->chigl", weighted, self._weigh.conj())

    def loss(self, group: list[int], widen: int) -> float:
        """The error left when these heads share one that is `widen` times as wide."""
        return torch.linalg.eigvalsh(self._gram_of(group))[:, : -self.size * widen].sum().item()

    def share(self, group: list[int], widen: int) -> tuple[Tensor, Tensor]:
        """Of one real channel: the shared rows, [kept, columns], and how heads read them, [heads, size, kept]."""
        costs, components = (
            each.flip(-1)[..., : self.size * widen] for each in torch.linalg.eigh(self._gram_of(group)[0])
        )
        rows, sizes = self.rows[0, group], (costs.clamp(min=0) + 1e-6 * costs[0] + 1e-100).sqrt()
        shared = components.T @ (self._weigh[0, group] @ rows).flatten(0, 1) / sizes[:, None]
        readings = self._unweigh[0, group] @ components.unflatten(0, (len(group), self.size)) * sizes
        shared, readings = balanced(shared, readings, costs)
        # Rows as large as the source's keep weights and cached values in the range that 16 and 8 bits handled.
        scale = (rows.square().mean().clamp(min=1e-60) / shared.square().mean().clamp(min=1e-60)).sqrt()
        return shared * scale, readings / scale

    def _gram_of(self, group: list[int]) -> Tensor:
        return self._gram[:, group][:, :, :, group].flatten(1, 2).flatten(2, 3)


class Unmixable(Subspace):
    """Rows that a norm or a clip acts on one by one. Nothing can undo a mixing of those, so heads share their mean."""

    def __init__(self, rows: Tensor, moment: Tensor, importance: Tensor) -> None:
        self.rows, self._importance = rows, importance
        self.channels, self.heads, self.size, _ = rows.shape
        self._moment = moment.reshape(self.channels, self.heads, self.size, self.heads, self.size)

    def loss(self, group: list[int], widen: int) -> float:
        moment = self._moment[:, group][:, :, :, group]
        from_mean = torch.eye(len(group)).to(moment) - 1 / len(group)
        errors = torch.einsum("ha,caibj,hb->chij", from_mean, moment, from_mean)
        return torch.einsum("chij,chji->", self._importance[:, group], errors).real.item()

    def share(self, group: list[int], widen: int) -> tuple[Tensor, Tensor]:
        unchanged = torch.eye(self.size).to(self.rows).expand(len(group), -1, -1)
        return self.rows[0, group].mean(0), unchanged
