"""GPT-2, OPT, BLOOM or MPT with grouped-query attention. Written by uptrain (Apache-2.0); needs only transformers.

The stock Phi classes do the masking, caching and generation. Positions are learned or ALiBi's, and never rotary.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PhiConfig, PhiForCausalLM, PhiModel, PhiPreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.phi.modeling_phi import PhiMLP, eager_attention_forward

ALIBI_COLUMNS = 8  # Two are used. Flash kernels want a multiple of eight.


class GroupedDecoderConfig(PhiConfig):
    model_type = "uptrain_decoder"
    base_model_tp_plan = base_model_pp_plan = None

    attention_scale = 1.0
    scale_by_inverse_layer = False
    clip_qkv = None
    alibi = False
    positions_skip_padding = False
    embedding_size = None
    embedding_norm = False
    norm_first = True
    final_norm = True


def _cache_in(arguments: dict[str, Any]) -> Any:
    """Its name depends on the version of transformers."""
    return arguments.get("cache", arguments.get("past_key_values"))


def _norm(config: GroupedDecoderConfig, wanted: bool = True) -> nn.Module:
    return nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps) if wanted else nn.Identity()


class GroupedAttention(nn.Module):
    def __init__(self, config: GroupedDecoderConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal, self.head_dim = config, layer_idx, True, config.head_dim
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.scaling = config.attention_scale / (layer_idx + 1 if config.scale_by_inverse_layer else 1)
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * self.head_dim)
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * self.head_dim)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * self.head_dim)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, config.hidden_size)
        if config.alibi:  # Stored, because each layer has its heads in an order of its own.
            self.register_buffer("slopes", torch.zeros(config.num_attention_heads))

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None, **kwargs: Any) -> tuple[Tensor, Any]:
        query, key, value = (self._heads(linear(hidden_states)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        if (cache := _cache_in(kwargs)) is not None:
            key, value = cache.update(key, value, self.layer_idx)
        if self.config.alibi:
            query, key, value = self._with_alibi(query, key, value)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        output, weights = attend(self, query, key, value, attention_mask, dropout=0.0, scaling=self.scaling, **kwargs)
        return self.o_proj(output[..., : self.head_dim].flatten(2)), weights

    def _heads(self, rows: Tensor) -> Tensor:
        if clip := self.config.clip_qkv:
            rows = rows.clamp(-clip, clip)
        return rows.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def _with_alibi(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Extra columns add each head's slope times the key's position to the scores, in any attention kernel."""
        query, key, value = (functional.pad(heads, (0, ALIBI_COLUMNS)) for heads in (query, key, value))
        positions = torch.arange(1 - key.shape[2], 1, device=key.device)
        # As two digits, each of which 16 bits hold exactly.
        key[..., -2], key[..., -1] = positions // 256, positions % 256
        query[..., -1] = slopes = self.get_buffer("slopes")[:, None].float() / self.scaling
        query[..., -2] = 256 * slopes
        return query, key, value


class GroupedLayer(GradientCheckpointingLayer):
    def __init__(self, config: GroupedDecoderConfig, layer_idx: int) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.self_attn, self.mlp = GroupedAttention(config, layer_idx), PhiMLP(config)
        self.attention_norm, self.mlp_norm = _norm(config), _norm(config)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        if self.norm_first:
            attended, _ = self.self_attn(self.attention_norm(hidden_states), attention_mask, **kwargs)
            hidden_states = hidden_states + attended
            return hidden_states + self.mlp(self.mlp_norm(hidden_states))
        attended, _ = self.self_attn(hidden_states, attention_mask, **kwargs)
        hidden_states = self.attention_norm(hidden_states + attended)
        return self.mlp_norm(hidden_states + self.mlp(hidden_states))


class NoRotation(nn.Module):
    @property
    def inv_freq(self) -> Tensor:
        return torch.zeros(0)

    def forward(self, hidden_states: Tensor, position_ids: Tensor) -> None:
        return None


class GroupedDecoderPreTrainedModel(PhiPreTrainedModel):
    config_class = GroupedDecoderConfig
    _no_split_modules = ["GroupedLayer"]  # noqa: RUF012
    _can_record_outputs = {"hidden_states": GroupedLayer, "attentions": GroupedAttention}  # noqa: RUF012


class GroupedDecoderModel(GroupedDecoderPreTrainedModel, PhiModel):
    def __init__(self, config: GroupedDecoderConfig) -> None:
        PhiPreTrainedModel.__init__(self, config)  # PhiModel's own would build its layers as well.
        width, hidden = config.embedding_size or config.hidden_size, config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.project_in = nn.Identity() if width == hidden else nn.Linear(width, hidden, bias=False)
        self.project_out = nn.Identity() if width == hidden else nn.Linear(hidden, width, bias=False)
        if not config.alibi:
            self.embed_positions = nn.Embedding(config.max_position_embeddings, hidden)
        self.embedding_norm = _norm(config, config.embedding_norm)
        self.embed_dropout, self.rotary_emb, self.gradient_checkpointing = nn.Identity(), NoRotation(), False
        self.layers = nn.ModuleList(GroupedLayer(config, number) for number in range(config.num_hidden_layers))
        self.final_layernorm = _norm(config, config.final_norm)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        hidden = self.project_in(self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)
        if not self.config.alibi:
            position_ids = self._positions(hidden, attention_mask, kwargs) if position_ids is None else position_ids
            hidden = hidden + self.embed_positions(position_ids)
        kwargs |= {"attention_mask": attention_mask, "position_ids": position_ids, "return_dict": True}
        output = super().forward(inputs_embeds=self.embedding_norm(hidden), **kwargs)
        output.last_hidden_state = self.project_out(output.last_hidden_state)
        return output

    def _positions(self, hidden: Tensor, mask: Tensor | None, arguments: dict[str, Any]) -> Tensor:
        if self.config.positions_skip_padding and mask is not None and mask.dim() == 2:
            return (mask.long().cumsum(1) - 1).clamp(min=0)[:, -hidden.shape[1] :]
        seen = 0 if (cache := _cache_in(arguments)) is None else cache.get_seq_length()
        return torch.arange(hidden.shape[1], device=hidden.device)[None] + seen


class GroupedDecoderForCausalLM(GroupedDecoderPreTrainedModel, PhiForCausalLM):
    def __init__(self, config: GroupedDecoderConfig) -> None:
        PhiPreTrainedModel.__init__(self, config)
        self.model = GroupedDecoderModel(config)
        self.lm_head = nn.Linear(self.model.embed_tokens.embedding_dim, config.vocab_size, bias=False)
        self.post_init()
