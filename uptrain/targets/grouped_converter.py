"""Grouped heads as the source's own class, with only what has to change in its config."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from uptrain.checkpoint.config import parse_config, skeleton
from uptrain.checkpoint.heads import regrouped_by_head
from uptrain.errors import UserError
from uptrain.families import BLOCKS
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.families.modelling.modeling_grouped_decoder import ALIBI_COLUMNS
from uptrain.runtime.hardware import WIDEST_FLASH_HEAD
from uptrain.targets.converter import Converter, Layers, Solved, Waves, most_useful, sample_of
from uptrain.targets.grouped import Grouped, divisors
from uptrain.targets.solving.attention import Attention
from uptrain.targets.solving.keys import Slots
from uptrain.targets.solving.rotation import STILL, Rows
from uptrain.targets.solving.shared_heads import SharedHeads

_ROTATING_SHARES = (0.2, 0.3, 0.4, 0.55, 0.75, 1.0)


class GroupedConverter(Converter):
    def __init__(self, raw: RawConfig, shape: Grouped, fits: bool) -> None:
        super().__init__(raw)
        self.shape, self.fits, geometry = shape, fits, self.geometry
        if geometry.kv_heads % shape.groups:
            valid = ", ".join(map(str, divisors(geometry.kv_heads)))
            raise UserError(
                f"--groups {shape.groups} does not divide the model's {geometry.kv_heads} KV heads. "
                f"Choose from {valid}."
            )
        self.kv_heads, self.width = shape.groups // shape.widen, geometry.head_dim * shape.widen
        self.mixable_values = not raw.get("clip_qkv")
        self.mixable_keys = self.mixable_values and not self.family.normalises_keys(self.modules.state_dict())
        self.pairs = self.frequencies.shape[1] * shape.widen
        if shape.widen > 1:
            self._require_wider_heads()

    def config(self, waves: Waves | None = None) -> RawConfig:
        config = self.raw | {"num_key_value_heads": self.kv_heads}
        config |= {"head_dim": self.width} if self.shape.widen > 1 else {}
        return config | (self._rope_keys(waves or self._repeated()) if self._sets_frequencies else {})

    def arrange(self, layers: Layers, context: int) -> Waves:
        """More slots leave fewer still rows. A few splits are solved on a few layers, and the best is taken."""
        if not self._sets_frequencies or self.shape.groups == self.geometry.kv_heads:
            return self._repeated()
        savings = torch.zeros(())
        for layer in range(self.geometry.layers):
            heads = self._heads(layers(layer), context)
            savings = savings + sum(heads.keys(group).components()[0] for group in heads.groups(self.kv_heads, 1, None))
        candidates = list(self._candidates(savings))
        errors = torch.zeros(len(candidates), dtype=torch.float64)
        for layer in sample_of(self.geometry.layers):
            heads = self._heads(layers(layer), context)
            for group in heads.groups(self.kv_heads, self.shape.widen, 0):
                found = [
                    heads.shared_keys(group, Slots.of(waves, heads.frequencies), self.width) for waves in candidates
                ]
                errors += torch.tensor([keys.error for keys in found])
        return candidates[errors.argmin()]

    def solve(self, attention: Attention, block: LazyTensors, waves: Waves, context: int, seed: int) -> Solved:
        heads = self._heads(attention, context)
        slots, groups = Slots.of(waves, heads.frequencies), heads.groups(self.kv_heads, self.shape.widen, seed)
        rows = self.rows(waves, slots.waves.device)
        shared = heads.share(groups, rows, slots)
        query = rows.scaled(shared.query.unflatten(0, (-1, self.width)), 1 / self.rope_gain) * self._query_scale
        others = regrouped_by_head(block, self.family, self.geometry, groups)
        return Solved(shared._replace(query=query.flatten(0, 1)), others, {"groups": groups})

    def rows(self, waves: Waves, device: torch.device) -> Rows:
        """Of a new head."""
        padded = torch.tensor(waves[0] + [STILL] * (self.pairs - len(waves[0])), dtype=torch.long, device=device)
        return Rows.of(padded, self.width, self.family.interleaved_rope)

    def _heads(self, attention: Attention, context: int) -> SharedHeads:
        frequencies = self.frequencies.to(attention.matrices.key.device)
        attention = attention.with_rope_gain(self.rope_gain)
        return SharedHeads(attention, frequencies, context, self.mixable_keys, self.mixable_values)

    def _repeated(self) -> Waves:
        """Each of the source's frequencies once for each time that a head is as wide."""
        pairs, ranks = ([divmod(n, self.shape.widen)[part] for n in range(self.pairs)] for part in (0, 1))
        return [pairs, pairs, ranks]

    def _candidates(self, savings: torch.Tensor) -> Iterator[Waves]:
        yield self._repeated()
        for count in sorted({min(self.pairs, round(share * self.width / 2)) for share in _ROTATING_SHARES} - {0}):
            pairs, ranks = most_useful(savings, count)
            yield [pairs, pairs, ranks]

    @cached_property
    def _query_scale(self) -> float:
        """Makes up for any change that a wider head makes to the scale of the scores."""
        return self.score_scale / self._attention_of(self.config()).scaling

    @cached_property
    def _sets_frequencies(self) -> bool:
        if not (self.fits and self.pairs and self.mixable_keys):
            return False
        # vLLM refuses `longrope` for interleaved pairs, so those keep the source's frequencies while they can.
        is_fixed = self.family.interleaved_rope or self.source.rope_parameters["rope_type"] == "dynamic"
        return self.shape.widen > 1 or not (is_fixed or self.shape.groups == self.geometry.kv_heads)

    def _rope_keys(self, waves: Waves) -> RawConfig:
        raw, rope = self.raw, self.source.rope_parameters
        frequencies = self.frequencies.new_zeros(len(self.frequencies), self.pairs)
        frequencies[:, : len(waves[0])] = self.frequencies[:, waves[0]]
        scaling = self.longrope(frequencies, rope["rope_theta"])
        switch_at, gain = scaling["original_max_position_embeddings"], self.rope_gain**0.5
        scaling |= {"factor": self.context / switch_at, "attention_factor": gain}
        if gain != 1 and (rope["rope_type"] == "yarn" or switch_at == self.context):
            # vLLM's own longrope ignores attention_factor, and reads these.
            scaling |= dict.fromkeys(("short_mscale", "long_mscale"), gain)
        # transformers lets a top-level value of this key override the one above, and phi3 has a default for it.
        has_top_level = "original_max_position_embeddings" in raw or raw["model_type"] == "phi3"
        changes = {"original_max_position_embeddings": switch_at} if has_top_level else {}
        if self.context != self.source.max_position_embeddings:
            changes["max_position_embeddings"] = self.context
        spelling = "rope_parameters" if raw.get("rope_parameters") else "rope_scaling"
        kept = {k: v for k, v in (raw.get(spelling) or {}).items() if k in ("rope_theta", "partial_rotary_factor")}
        return changes | {spelling: kept | scaling}

    def _attention_of(self, config: RawConfig) -> Any:
        return skeleton(parse_config(config)).get_submodule(f"{BLOCKS}.0.{self.family.attention}")

    def _require_wider_heads(self) -> None:
        if self.family.cross_attention:
            raise UserError(
                "--widen is not for T5: one width serves its encoder and decoder, which rules out wider heads."
            )
        if (width := self.width + ALIBI_COLUMNS * bool(self.raw.get("alibi"))) > WIDEST_FLASH_HEAD:
            raise UserError(
                f"--widen {self.shape.widen} needs attention of width {width}, and FlashAttention stops at "
                f"{WIDEST_FLASH_HEAD}. Choose a smaller one."
            )
        if not self.mixable_keys:
            raise UserError(
                "--widen mixes the rows of several heads, which this model's key norm or clip_qkv rules out."
            )
        if self.source.rope_parameters["rope_type"] == "dynamic":
            raise UserError("--widen can't express dynamic RoPE scaling, whose frequencies change with the length.")
        try:
            stored = self._attention_of(self.config()).head_dim == self.width
        except UserError:  # Some configs check the RoPE factors against the hidden size.
            stored = False
        if not stored:
            raise UserError(
                f"--widen can't be stored as {self.raw['model_type']}, which ties its heads' width to its hidden size."
            )
