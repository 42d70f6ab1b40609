"""What uptrain knows about each model family, as data."""

from dataclasses import dataclass

from uptrain.errors import UserError
from uptrain.families import gpt_neox
from uptrain.families.host import Host

BLOCKS = "model.layers"


@dataclass(frozen=True)
class Family:
    """A stock architecture with grouped-query attention. Module names are relative to a block."""

    attention: str = "self_attn"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    output: str = "self_attn.o_proj"
    mlp: str = "mlp"
    interleaved_rope: bool = False
    unsupported_options: tuple[str, ...] = ()
    caveat: str = ""

    @property
    def projections(self) -> tuple[str, str, str, str]:
        return self.query, self.key, self.value, self.output


FAMILIES = {
    "cohere": Family(interleaved_rope=True, unsupported_options=("use_qk_norm",)),
    "llama": Family(),
    "mistral": Family(),
    "phi": Family(
        output="self_attn.dense",
        unsupported_options=("qk_layernorm",),
        caveat="it is a phi checkpoint, whose grouped heads transformers loads but vLLM and llama.cpp do not.",
    ),
    "qwen2": Family(),
}

# Families that ignore `num_key_value_heads`, each rewritten as an equivalent one that honours it.
HOSTS = {"gpt_neox": Host(gpt_neox.as_phi_config, gpt_neox.as_phi_tensors)}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(sorted(FAMILIES | HOSTS))
        raise UserError(f"The model type {model_type!r} is not supported. Known types: {known}.")
    return FAMILIES[model_type]
