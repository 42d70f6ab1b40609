"""What the targets share that write another class around Llama's block."""

from functools import cached_property, partial

from uptrain.checkpoint.config import longest_context_of
from uptrain.checkpoint.servers import LLAMA_BLOCKS
from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.targets.converter import Converter

_KEPT_KEYS = ("torch_dtype", "dtype", "transformers_version", "use_cache")
_COPIED_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"),
    *("initializer_range", "attention_dropout", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)


class LlamaBlockConverter(Converter):
    needs_linear_source = True

    def __init__(self, raw: RawConfig, option: str) -> None:
        if raw["model_type"] not in LLAMA_BLOCKS or raw.get("mlp_bias"):
            raise UserError(
                f"{option} needs Llama's block with no biases in its MLP, as in {', '.join(LLAMA_BLOCKS)}. "
                "For this model use --cache, or --groups with --method fit."
            )
        super().__init__(raw)

    @cached_property
    def context(self) -> int:
        """The source's own sliding window is not kept, so it is the same model only within that."""
        return min(filter(None, [super().context, *Size.of(self.raw).windows]))

    def note_on_context(self, is_fitted_to_all: bool) -> str | None:
        if self.context < longest_context_of(self.source):
            return f"the source's own sliding window is not kept, so the context is only that: {self.context} tokens."
        return super().note_on_context(is_fitted_to_all)

    def block_settings(self) -> RawConfig:
        config = {key: self.raw[key] for key in _KEPT_KEYS if key in self.raw}
        config |= {key: getattr(self.source, key) for key in _COPIED_SETTINGS}
        return config | {"max_position_embeddings": self.context}

    def carried(self, block: LazyTensors) -> LazyTensors:
        """Phi-3 stores two of the MLP's matrices as one."""
        if not (fused := block.get("mlp.gate_up_proj.weight")):
            return {}
        halves = enumerate(("gate_proj", "up_proj"))
        return {f"mlp.{name}.weight": partial(lambda half: fused().chunk(2)[half].clone(), n) for n, name in halves}
