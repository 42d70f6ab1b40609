"""Sliding windows as a stock GraniteSWA, which is Llama's block with a window and sinks of its own in each layer."""

from dataclasses import replace

import torch
from torch.nn import functional

from uptrain.checkpoint.config import longest_context_of
from uptrain.checkpoint.servers import WINDOWED_TYPE
from uptrain.errors import UserError
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.targets.converter import Layers, Sight, Solved, Trials, Waves
from uptrain.targets.grouped_converter import GroupedConverter
from uptrain.targets.llama_block import LlamaBlockConverter
from uptrain.targets.solving.attention import Attention, Projections
from uptrain.targets.solving.sinks import NO_SINK, with_sinks
from uptrain.targets.windowed import Windowed

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")


class WindowedConverter(LlamaBlockConverter):
    """Its waves are those of any grouped heads, and then the numbers of the windowed layers."""

    adds_windows = True

    def __init__(self, raw: RawConfig, shape: Windowed) -> None:
        super().__init__(raw, "--window")
        self.shape, layers = shape, self.geometry.layers
        if shape.layers > layers:
            raise UserError(f"--windowed-layers {shape.layers} is more than the model's {layers} layers.")
        if shape.window > self.context:
            raise UserError(f"--window {shape.window} is more than the result's context of {self.context} tokens.")
        if shape.covers_context:  # It gets no sinks, so a longer text would be lost.
            self.context = shape.window
        if 2 * self.frequencies.shape[1] < self.geometry.head_dim:
            raise UserError("--window needs RoPE on all of a head's rows. For this model use --cache or --groups.")
        self.needs_linear_source = self.family.normalises_keys(self.modules.state_dict())
        self._heads = shape.grouped and GroupedConverter(self._ungrouped_config(), shape.grouped, fits=True)
        if self._heads:
            self._heads.context = self.context

    def note_on_context(self, is_fitted_to_all: bool) -> str | None:
        if self.shape.covers_context and self.context < longest_context_of(self.source):
            return f"the window covers the context, so the output takes only {self.context} tokens."
        return super().note_on_context(is_fitted_to_all)

    def config(self, waves: Waves | None = None) -> RawConfig:
        config = self._heads.config(waves and waves[:-1]) if self._heads else self._ungrouped_config()
        windowed = waves[-1] if waves else range(self.shape.layers)
        kinds = ["sliding_attention" if n in windowed else "full_attention" for n in range(self.geometry.layers)]
        return config | {"layer_types": kinds}

    def arrange(self, layers: Layers, context: int) -> Waves:
        return self._heads.arrange(lambda n: _with_biases(layers(n)), context) if self._heads else []

    def choose_layers(self, layers: Layers, trials: Trials, context: int) -> Waves:
        def sight(layer: int, is_windowed: bool) -> Sight:
            attention = _with_biases(layers(layer))
            return self._windowed(attention, context) if is_windowed else Sight(attention.matrices)

        has_a_choice = self.shape.window < context and self.shape.layers < self.geometry.layers
        return [trials(self.shape.layers, sight) if has_a_choice else list(range(self.shape.layers))]

    def solve(self, attention: Attention, block: LazyTensors, waves: Waves, context: int, seed: int) -> Solved:
        attention = _with_biases(attention)
        solved, is_windowed = Solved(attention.matrices), attention.layer in waves[-1]
        if self._heads:
            solved = self._heads.solve(attention, {}, waves[:-1], context, seed)
            rows = self._heads.rows(waves[:-1], attention.rows.waves.device)
            attention = replace(attention, matrices=solved.matrices, rows=rows)
        sight = Sight(solved.matrices)
        if is_windowed and self.shape.window < context:
            sight = self._windowed(attention, context)
        sinks = torch.full([self.geometry.heads], NO_SINK) if sight.sinks is None else sight.sinks
        sinks = sinks.to(block["input_layernorm.weight"]().dtype)
        return Solved(sight.matrices, {"self_attn.sinks": sinks}, solved.record | {"windowed": is_windowed})

    def _windowed(self, attention: Attention, context: int) -> Sight:
        # Under `longrope`, the texts that outgrow a window have the frequencies of the context's length.
        is_long = context > self.source.rope_parameters.get("original_max_position_embeddings", context)
        frequencies, scale = self.frequencies[-1 if is_long else 0], self.score_scale * self.rope_gain
        matrices, sinks = with_sinks(
            attention.matrices, attention.rows, frequencies, attention.statistics, self.shape.window, scale
        )
        return Sight(matrices, self.shape.window, sinks)

    def _ungrouped_config(self) -> RawConfig:
        return self.block_settings() | {
            "architectures": ["GraniteSWAForCausalLM"],
            "model_type": WINDOWED_TYPE,
            "num_key_value_heads": self.geometry.kv_heads,
            "head_dim": self.geometry.head_dim,
            "rms_norm_eps": self.source.rms_norm_eps,
            **self._rope_keys(),
            "attention_bias": True,
            "attention_multiplier": self.score_scale,
            **{key: getattr(self.source, key, 1.0) for key in _MULTIPLIERS},
            "sliding_window": self.shape.window,
        }

    def _rope_keys(self) -> RawConfig:
        rope = dict(self.source.rope_parameters)
        if rope["rope_type"] != "longrope":
            return {"rope_parameters": rope}
        # Each reader would work the gain out from the context, which may have been cut. vLLM reads the last two.
        rope |= dict.fromkeys(("attention_factor", "short_mscale", "long_mscale"), self.rope_gain**0.5)
        # Without this at the top, vLLM takes the long factors even for short texts.
        return {"rope_parameters": rope, "original_max_position_embeddings": rope["original_max_position_embeddings"]}


def _with_biases(attention: Attention) -> Attention:
    """Zeros where the source has none."""
    columns = [len(attention.statistics.key_inputs)] * 3 + [len(attention.matrices.query) + 1]
    padded = (functional.pad(each, (0, n - each.shape[1])) for each, n in zip(attention.matrices, columns, strict=True))
    return replace(attention, matrices=Projections(*padded))
