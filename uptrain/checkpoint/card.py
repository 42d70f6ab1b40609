"""A short model card that says what was done to a checkpoint."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from yaml import YAMLError

from uptrain.checkpoint.config import auto_class, parse_config
from uptrain.checkpoint.manifest import MANIFEST, Manifest, Stage
from uptrain.checkpoint.servers import LATENT_TYPE, WINDOWED_TYPE, caveat, name_of, refusal
from uptrain.checkpoint.sizing import Size
from uptrain.families.modelling import MODELLING_FILES
from uptrain.settings import SERVERS, Server
from uptrain.settings.rounding import BLOCK

CARD = "README.md"
SOURCE_CARD = "README-source.md"
_MARK = "<!-- Written by uptrain. -->"
_SERVING_COMMANDS: dict[Server, str] = {
    "vllm": "vllm serve .",
    "sglang": "python -m sglang.launch_server --model-path .",
    "llama.cpp": "uptrain export . --gguf model.gguf\nllama-server --model model.gguf",
}
_FP8, _Q8_0 = "--kv-cache-dtype fp8_e4m3", "--cache-type-k q8_0 --cache-type-v q8_0"
_SLOW_LATENT = (
    "On a CPU, most latents decode long texts more slowly than their source. Rounding needs flash attention, "
    "which llama.cpp's CUDA kernels lack for nearly every size of latent but 512 + 64."
)


def write_card(folder: Path, manifest: Manifest, config: dict[str, Any]) -> None:
    """Any other card would pass the source's scores off as this model's, so it is kept under another name."""
    card, source = folder / CARD, manifest.source
    licence = _licence_in(card)
    if card.exists() and _MARK.encode() not in card.read_bytes():
        number = len(list(folder.glob("README-source*.md")))
        card.rename(folder / (f"README-source-{number + 1}.md" if number else SOURCE_CARD))
    name = source.model
    cache, tag = _shape_in_words(config)
    lines = [
        *("---", f"tags: [uptrain, {tag}-attention]"),
        *([f"base_model: {json.dumps(name)}"] if source.revision else []),
        *(f"{key}: {json.dumps(value)}" for key, value in licence.items()),
        *("---", _MARK, ""),
        f"# {_as_code(name)} with {cache}",
        "",
        *(f"{number}. {_in_words(stage)}" for number, stage in enumerate(manifest.stages, start=1)),
        "",
        "A smaller cache costs quality, above all in recalling from the context. Compare it with its source by "
        f"`uptrain eval` before you rely on it. The source's licence applies, and `{MANIFEST}` has the settings.",
        *_serving(config),
    ]
    card.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _shape_in_words(config: dict[str, Any]) -> tuple[str, str]:
    if rank := config.get("kv_lora_rank"):
        return f"a latent cache of rank {rank}", "multi-head-latent"
    heads = f"{config.get('num_key_value_heads')} KV heads"
    if config["model_type"] != WINDOWED_TYPE:
        return heads, "grouped-query"
    layers = config["layer_types"].count("sliding_attention")
    return f"{heads}, and a window of {config['sliding_window']} tokens in {layers} layers", "sliding-window"


def _serving(config: dict[str, Any]) -> list[str]:
    load = '("."' + ", trust_remote_code=True" * (config["model_type"] in MODELLING_FILES) + ")"
    lines = ["", "## Serving", "", "Run these in the model's folder."]
    lines += ["", f"transformers: `{auto_class(parse_config(config)).__name__}.from_pretrained{load}`"]
    for server, command in _SERVING_COMMANDS.items():
        if reason := refusal(server, config):
            lines += ["", f"{name_of(server)} can't run this model: {reason}."]
        else:
            lines += ["", f"{name_of(server)}:", "", "```sh", command, "```"]
            flags = _FP8 if server != "llama.cpp" else _Q8_0 * (Size.of(config).row_width % BLOCK == 0)
            lines += ["", f"Add `{flags}` to round the cache to about half of its size."] * bool(flags)
            lines += ["", _SLOW_LATENT] * ((server, config["model_type"]) == ("llama.cpp", LATENT_TYPE))
    return lines + [part for server in SERVERS if (note := caveat(server, config)) for part in ("", note)]


def _licence_in(card: Path) -> dict[str, Any]:
    try:
        metadata = metadata_load(card) or {}
    except OSError, ValueError, YAMLError:  # It is kept whole all the same.
        return {}
    return {key: metadata[key] for key in ("license", "license_name", "license_link") if key in metadata}


def _in_words(stage: Stage) -> str:
    settings, results = stage.settings, stage.results
    if settings.get("latent"):
        done = "Keys and values fitted into a latent of {latent} numbers and {rope_dim} that rotate.".format(**settings)
    elif stage.command == "convert":
        wider = f", stored as heads {settings['widen']} times as wide" * (settings["widen"] > 1)
        done = f"KV heads merged into {settings['groups']} groups by `{settings['method']}`{wider}."
        done = done if settings["groups"] else ""
        if settings.get("window"):
            done = "{} {windowed_layers} layers fitted to a window of {window} tokens.".format(done, **settings).strip()
    else:
        way = "distillation from the source" if settings["loss"] == "distill" else "next-token prediction"
        done = f"Uptrained on {results['tokens']:,} tokens by {way}, with `--weights {settings['weights']}`."
    # Each stage has a text of its own, so their perplexities would invite a comparison that means nothing.
    if perplexity := results.get("held_out_perplexity"):
        text = "calibration" if stage.command == "convert" else "training"
        change = perplexity["after"] / perplexity["before"] - 1
        done += f" On held-out {text} text, this step changed perplexity by {change:+,.1%}."
    return done


def _as_code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
