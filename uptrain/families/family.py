"""The description of one family."""

from collections.abc import Iterable
from dataclasses import dataclass

BLOCKS = "model.layers"


@dataclass(frozen=True)
class Family:
    """An architecture with grouped-query attention. Module names are relative to a block."""

    blocks: str = BLOCKS
    attention: str = "self_attn"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    output: str = "self_attn.o_proj"
    mlp: str = "mlp"
    fused: str | None = None
    """One projection with the rows of Q, then K, then V. Conversion takes it apart under the names above."""
    norms: tuple[str, str] | None = None
    """The norms of the queries and the keys, in those models of the family that have them."""
    slopes: str | None = None
    """ALiBi's, one for each query head, in those models of the family that have them."""
    cross_attention: Family | None = None
    norm_after_attention: bool = False
    interleaved_rope: bool = False

    @property
    def attentions(self) -> tuple[Family, ...]:
        return (self, self.cross_attention) if self.cross_attention else (self,)

    @property
    def projections(self) -> tuple[str, str, str, str]:
        return self.query, self.key, self.value, self.output

    @property
    def kv_modules(self) -> tuple[str, ...]:
        separate = tuple(name for each in self.attentions for name in (each.key, each.value))
        return (self.fused,) if self.fused else separate

    def normalises_keys(self, tensor_names: Iterable[str]) -> bool:
        return self.norms is not None and any(f".{self.norms[1]}." in name for name in tensor_names)
