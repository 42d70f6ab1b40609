"""What each server loads and runs correctly, judged by a config. docs/families.md says how each rule was checked."""

from typing import Any

from uptrain.checkpoint.sizing import Size
from uptrain.settings import SERVERS, Server

LATENT_TYPE, WINDOWED_TYPE = "deepseek_v3", "granite_swa"
LLAMA_BLOCKS = ("granite", "llama", "mistral", "phi3", "qwen2", "qwen3")
"""The sources that those two classes can hold."""
EXPORTED_AS_GGUF = ("llama", "mistral", "qwen2", LATENT_TYPE, WINDOWED_TYPE)
VLLM_LATENT_SHAPE = (512, 64)
"""The rank and the rotating width."""
VLLM_LATENT_HEADS = ((64, 128), (128, 128), (192, 256))
"""The widths of still keys and of values that its CUDA kernels take beside those."""

_NAMES = {"transformers": "transformers", "vllm": "vLLM", "sglang": "SGLang", "llama.cpp": "llama.cpp"}
_WITH_MODELLING_FILE = ("uptrain_decoder", "uptrain_t5")
# Those whose own code in SGLang was read, and takes any head width and `longrope`.
_CHECKED_IN_SGLANG = ("granite", "llama", "mistral", "qwen2", LATENT_TYPE, WINDOWED_TYPE)
_ONLY_WITH_SILU = ("granite", "mistral", LATENT_TYPE, WINDOWED_TYPE)


def refusal(server: Server, config: dict[str, Any]) -> str | None:
    """Why this server can't run such a checkpoint, if it can't."""
    if server == "transformers":
        return None
    if config["model_type"] in _WITH_MODELLING_FILE:
        return "no stock architecture can hold this family with fewer heads"
    rope = _rope_of(config)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if config["model_type"] == LATENT_TYPE and rope_type != "default":
        return "a latent's RoPE can't have frequencies of its own there"
    if server == "llama.cpp":
        return _gguf_refusal(config, rope_type == "dynamic" or has_two_rope_regimes(rope))
    if server == "sglang" and config["model_type"] not in _CHECKED_IN_SGLANG:
        return f"its code for {config['model_type']} has not been checked with fewer heads"
    if config["model_type"] in _ONLY_WITH_SILU and (activation := config.get("hidden_act", "silu")) != "silu":
        return f"its code for {config['model_type']} has no {activation} activation"
    if server == "sglang" and config["model_type"] in ("granite", WINDOWED_TYPE) and config.get("attention_bias"):
        return "it would leave out the attention's biases without a word, and give wrong answers"
    if config["model_type"] == LATENT_TYPE:
        shape = config["kv_lora_rank"], config["qk_rope_head_dim"]
        if shape != VLLM_LATENT_SHAPE or (config["qk_nope_head_dim"], config["v_head_dim"]) not in VLLM_LATENT_HEADS:
            return "its latent kernels need --latent {} --rope-dim {}".format(*VLLM_LATENT_SHAPE)
        return None
    if config["model_type"] == "cohere" and rope_type == "longrope":
        return "it refuses cohere's interleaved RoPE in widened heads"
    if (width := Size.of(config).head_dim) % 8 or width < 32:
        return f"its kernels need a head width that is a multiple of 8 from 32 on, not {width}"
    return None


def caveat(server: Server, config: dict[str, Any]) -> str | None:
    """What to know before running such a checkpoint in a server that takes it."""
    kind, rope = config["model_type"], _rope_of(config)
    if refusal(server, config):
        return None
    if (server, kind) == ("llama.cpp", WINDOWED_TYPE):
        return "llama.cpp has to be a build that knows granite_swa, which b9222 doesn't."
    if (server, kind) == ("vllm", "phi"):
        return "Older versions of vLLM assume that phi's heads are ungrouped."
    if server == "transformers" and kind != "phi3" and has_two_rope_regimes(rope):
        switch = (config | rope).get("original_max_position_embeddings") or config["max_position_embeddings"]
        return (
            f"RoPE's frequencies change past {switch:,} tokens, and transformers "
            "keeps this class's old keys when a text grows across that length. Stop `generate` there and call it again."
        )
    return None


def has_two_rope_regimes(rope: dict[str, Any] | None) -> bool:
    """Whether `longrope` takes other frequencies in a long text."""
    return rope is not None and rope.get("short_factor") != rope.get("long_factor")


def layers_added_by_vllm(windowed: int, full: int) -> int:
    """It pads the two kinds of layer into groups of one size. These are the full ones that it adds."""
    fewer, more = sorted((windowed, full))
    return -full % (more if more < 1.5 * fewer else fewer) if fewer else 0


def name_of(server: Server) -> str:
    return _NAMES[server]


def servers_for(config: dict[str, Any]) -> list[str]:
    return [name_of(server) for server in SERVERS if not refusal(server, config)]


def where_it_loads(config: dict[str, Any]) -> str:
    if config["model_type"] in _WITH_MODELLING_FILE:
        return "The output will load in transformers alone, with trust_remote_code=True: no stock class can hold it."
    *others, last = servers_for(config)
    exported = " (after `uptrain export`)" * (last == "llama.cpp")
    caveats = filter(None, (caveat(server, config) for server in SERVERS))
    return " ".join([f"The output will load in {', '.join(others)}{' and ' * bool(others)}{last}{exported}.", *caveats])


def _rope_of(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _gguf_refusal(config: dict[str, Any], rope_varies: bool) -> str | None:
    if config["model_type"] not in EXPORTED_AS_GGUF:
        return f"GGUF export takes {', '.join(EXPORTED_AS_GGUF)} checkpoints, not {config['model_type']}"
    if len({*(config.get("layer_rope_theta") or ()), (config.get("rope_parameters") or {}).get("rope_theta")}) > 1:
        return "its layers have RoPE bases of their own, which GGUF export can't express"
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        return f"it would run this model's {activation} activation as silu"
    return "this model's RoPE frequencies change with the length, which GGUF export can't express" * rope_varies or None
