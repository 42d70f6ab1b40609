"""Any model's cache and weights, sized from its config. Usual families need neither torch nor transformers."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from uptrain.checkpoint.dimensions import SPELLINGS, Lookup, dimension, require_plausible, stretched
from uptrain.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LATENT_KEYS = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "q_lora_rank")
_ESSENTIAL = ("layers", "hidden", "heads", "vocabulary")
# fmt: off
_UNGATED_MLP = {
    "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "nemotron", "nemotron_h", "opt", "phi",
    "starcoder2", "t5", "uptrain_decoder", "uptrain_t5",
}
_TIED_BY_DEFAULT = {
    "bloom", "cohere", "falcon", "gemma", "gpt2", "gpt_bigcode", "mpt", "opt", "starcoder2", "t5", "uptrain_t5",
}
# transformers has no class to ask about these. Any other that it lacks is refused, since keys can mean anything.
_WITH_OWN_CODE = {"baichuan", "chatglm", "internlm", "internlm2", "qwen"}
# For these, config.json says it all. Other families keep layer patterns and defaults in their config class.
_SELF_DESCRIBING = (_UNGATED_MLP | _TIED_BY_DEFAULT | {
    "deepseek_v2", "deepseek_v3", "granite", "granite_swa", "llama", "mistral", "mixtral", "olmo", "olmo2", "olmoe",
    "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "stablelm",
} | _WITH_OWN_CODE) - {"nemotron_h", "t5", "uptrain_t5"}
# fmt: on
# Unless it leaves out one of these, which have unusual defaults.
_KEY_NEEDED = {
    "chatglm": "multi_query_attention",
    "falcon": "multi_query",
    "gemma": "head_dim",
    "gpt_bigcode": "multi_query",
    "granite_swa": "layer_types",
    "qwen3": "head_dim",
}
_WINDOW_OF_LAYER_TYPE = {
    **dict.fromkeys(("full_attention", "attention", "hybrid")),
    **dict.fromkeys(("sliding_attention", "hybrid_sliding"), "sliding_window"),
    "chunked_attention": "attention_chunk_size",
}
_CACHELESS_LAYER_TYPES = {"linear_attention", "mamba", "conv", "recurrent", "moe", "mlp"}


@dataclass(frozen=True)
class Size:
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    latent: tuple[int, int] | None
    """Under multi-head latent attention, its rank and rotating width: all that a layer caches for a token."""
    windows: list[int | None]
    """For each layer that has a cache, the most tokens that it keeps."""
    context: int | None
    parameters: int
    """From the shapes of the matrices."""
    attention_parameters: int
    """In one layer."""
    embedding_parameters: int
    expert_parameters: int
    active_expert_share: float
    vocabulary: int

    @classmethod
    def of(cls, raw: dict[str, Any]) -> Size:
        require_plausible(raw)
        if _describes_itself(raw):
            return cls._by_formula(raw.get)
        from uptrain.checkpoint.config import measured

        config = _text_config(raw)
        size = cls._by_formula(_lookup(config))
        parameters, cached_widths = measured(config)
        if cached_widths - {size.values_per_layer}:
            raise UserError(f"The layers of a {config.model_type} model cache other sizes than its heads imply.")
        return replace(size, parameters=parameters)

    @classmethod
    def _by_formula(cls, get: Lookup) -> Size:
        if missing := [SPELLINGS[name][0] for name in _ESSENTIAL if not dimension(get, name)]:
            raise UserError(f"config.json has no {missing[0]}, so this is no attention model that can be sized.")
        layers, hidden, heads, vocabulary = (dimension(get, name) for name in _ESSENTIAL)
        kv_heads, head_dim = _kv_heads(get, heads), dimension(get, "head_dim") or hidden // heads
        attention, latent = 2 * hidden * head_dim * (heads + kv_heads), None
        if get("kv_lora_rank"):
            attention, latent = (
                latent_attention_parameters(hidden, heads, *map(get, _LATENT_KEYS)),
                (get("kv_lora_rank"), get("qk_rope_head_dim")),
            )
            head_dim = get("v_head_dim")  # Its config's `head_dim` is only the rotating part.
        dense, experts = _mlp_parameters(get, layers, hidden)
        tied = get("tie_word_embeddings")
        embeddings = (
            vocabulary * hidden * (1 if (get("model_type") in _TIED_BY_DEFAULT if tied is None else tied) else 2)
        )
        return cls(
            *(heads, kv_heads, head_dim, hidden, latent, _windows(get, layers)),
            context=stretched(dimension(get, "context"), get) or None,
            parameters=embeddings + layers * attention + dense + experts,
            attention_parameters=attention,
            embedding_parameters=embeddings,
            expert_parameters=experts,
            active_expert_share=(get("num_experts_per_tok") or 1) / (dimension(get, "experts") or 1),
            vocabulary=vocabulary,
        )

    @property
    def values_per_layer(self) -> int:
        """Cached for one token."""
        return sum(self.latent) if self.latent else 2 * self.kv_heads * self.head_dim

    @property
    def row_width(self) -> int:
        """Of the rows in which a server stores, and so rounds, its cache."""
        return sum(self.latent) if self.latent else self.head_dim

    def attention_flops(self, tokens: int) -> int:
        """To decode one token after this many. Every head reads a latent whole, as its key and again as its value."""
        widths = sum(self.latent) + self.latent[0] if self.latent else 2 * self.head_dim
        return 2 * self.heads * widths * self.cached_tokens(tokens)

    def document_attention_flops(self, tokens: int) -> int:
        """To run a document whole. A latent is then expanded to each head's keys and values."""
        widths = 2 * self.head_dim + (self.latent[1] if self.latent else 0)
        reaches = (min(tokens, window or tokens) for window in self.windows)
        return 2 * self.heads * widths * sum(reach * tokens - reach * (reach - 1) // 2 for reach in reaches)

    def forward_flops(self, length: int) -> float:
        """For each token of a document of this length. The input embeddings are only looked up."""
        blocks = self.parameters - self.embedding_parameters - self.idle_parameters(1)
        return 2 * (blocks + self.vocabulary * self.hidden) + self.document_attention_flops(length) / length

    def cached_tokens(self, tokens: int) -> int:
        """Over all layers, in one request of this length."""
        return sum(min(tokens, window or tokens) for window in self.windows)

    def cached_values(self, tokens: int) -> int:
        return self.values_per_layer * self.cached_tokens(tokens)

    def with_attention(self, parameters: int) -> Size:
        change = len(self.windows) * (parameters - self.attention_parameters)
        return replace(self, parameters=self.parameters + change, attention_parameters=parameters)

    def idle_parameters(self, batch: int) -> float:
        """Those of the experts that no token of a decoding step is expected to use."""
        return self.expert_parameters * (1 - self.active_expert_share) ** batch


def training_flops(student: Size, teacher: Size | None, length: int, recomputes: bool = False) -> float:
    """For each token, when all weights train on documents of this length. Going back costs two passes forward."""
    return (3 + recomputes) * student.forward_flops(length) + (teacher.forward_flops(length) if teacher else 0)


def _describes_itself(raw: dict[str, Any]) -> bool:
    family = str(raw.get("model_type"))
    return (
        family in _SELF_DESCRIBING
        and all(dimension(raw.get, name) for name in _ESSENTIAL)
        and _KEY_NEEDED.get(family, "model_type") in raw
        and not raw.get("use_sliding_window")
    )


def _lookup(config: PreTrainedConfig) -> Lookup:
    def get(key: str) -> Any:
        try:
            return getattr(config, key, None)
        except Exception:  # transformers has an error of its own for this, but only in recent versions.
            raise UserError(f"{key} in config.json differs between layers, so the cache can't be sized.") from None

    return get


def _text_config(raw: dict[str, Any]) -> PreTrainedConfig:
    from uptrain.checkpoint.config import parse_config

    config = parse_config(raw)
    config = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    # A class takes its defaults for whatever it doesn't find where it looks, as LLaVA does for sizes at the top level.
    if all(dimension(raw.get, name) for name in _ESSENTIAL):
        for name in ("layers", "hidden", "heads"):
            stated, read = dimension(raw.get, name), dimension(_lookup(config), name)
            if stated != read:
                raise UserError(
                    f"config.json has a {SPELLINGS[name][0]} of {stated}, but transformers reads it as a "
                    f"{raw['model_type']} model with {read}. Plan the language model that it is built on."
                )
    return config


def _kv_heads(get: Lookup, heads: int) -> int:
    if get("multi_query") and not get("new_decoder_architecture"):
        return 1
    if get("multi_query_attention") is False:
        return heads
    return dimension(get, "kv_heads") or (get("attn_config") or {}).get("kv_n_heads") or heads


def _windows(get: Lookup, layers: int) -> list[int | None]:
    kinds = get("layer_types") or get("layers_block_type")
    if not kinds:
        # Qwen's configs name a window even when it is switched off.
        off = get("use_sliding_window") is False or str(get("model_type")).startswith("qwen")
        return [None if off else get("sliding_window")] * layers
    if unknown := set(kinds) - _WINDOW_OF_LAYER_TYPE.keys() - _CACHELESS_LAYER_TYPES:
        raise UserError(f"The cache of {min(unknown)} layers can't be sized.")
    own_cache = kinds[: len(kinds) - (get("num_kv_shared_layers") or 0)]
    keys = [_WINDOW_OF_LAYER_TYPE[kind] for kind in own_cache if kind not in _CACHELESS_LAYER_TYPES]
    return [get(key) if key else get("attention_window_size") for key in keys]


def latent_attention_parameters(
    hidden: int, heads: int, rank: int, turning: int, still: int, value: int, query_rank: int | None = None
) -> int:
    query_rows = heads * (turning + still)
    query = (hidden + query_rows) * query_rank if query_rank else hidden * query_rows
    return query + hidden * (rank + turning) + rank * heads * (still + value) + heads * value * hidden


def _mlp_parameters(get: Lookup, layers: int, hidden: int) -> tuple[int, int]:
    """Those that every token uses, and those of routed experts."""
    per_unit = hidden * (2 if get("model_type") in _UNGATED_MLP else 3)
    usual = get("intermediate_size")
    width = usual[0] if isinstance(usual, list) else dimension(get, "intermediate") or 4 * hidden
    if get("model_type") == "qwen":  # Its width counts the gate too.
        width //= 2
    if (experts := dimension(get, "experts")) <= 1:
        return layers * per_unit * width, 0
    every = get("expert_layer_period") or get("interleave_moe_layer_step") or 1
    sparse = (layers - (get("first_k_dense_replace") or 0)) // every
    expert_width = get("moe_intermediate_size") or width
    shared = get("shared_expert_intermediate_size") or (get("n_shared_experts") or 0) * expert_width
    return per_unit * ((layers - sparse) * width + sparse * shared), per_unit * sparse * experts * expert_width
