"""A latent cache as a stock DeepseekV3 with no experts, which is Llama's block around another attention."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from uptrain.checkpoint.servers import LATENT_TYPE
from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.families import BLOCKS
from uptrain.families.host import LazyTensors, RawConfig
from uptrain.settings import Server
from uptrain.targets import units
from uptrain.targets.converter import Layers, Solved, Waves, most_useful
from uptrain.targets.latent import Latent
from uptrain.targets.llama_block import LlamaBlockConverter
from uptrain.targets.solving.attention import Attention, Projections
from uptrain.targets.solving.keys import Slots
from uptrain.targets.solving.shared_latent import SharedLatent

# Each head's query has this many more rows, and the solver's memory grows with the square of it.
_WIDEST_ROPE = 512
# A frequency that turns less than this over the whole context, in radians, is well served by still rows.
_LEAST_TURN = 4
_USUAL_NORM_WEIGHT = 0.25
_WRITERS = ("self_attn.o_proj", "mlp.down_proj")
_EMBEDDING, _HEAD, _FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class LatentConverter(LlamaBlockConverter):
    def __init__(self, raw: RawConfig, shape: Latent, server: Server) -> None:
        super().__init__(raw, "--latent")
        self.shape, self.server, self.pairs = shape, server, shape.rope_dim // 2
        if shape.rank > self.source.hidden_size:
            raise UserError(f"--latent {shape.rank} is more than the hidden size, {self.source.hidden_size}.")
        if shape.rope_dim > (most := min(_WIDEST_ROPE, self.geometry.kv_heads * self.geometry.head_dim)):
            raise UserError(f"--rope-dim {shape.rope_dim} is more than this model can use. Choose at most {most}.")
        self.still_width, self.value_width = shape.head_widths(Size.of(raw))

    def config(self, waves: Waves | None = None) -> RawConfig:
        return self.block_settings() | {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": LATENT_TYPE,
            "num_key_value_heads": self.geometry.heads,
            "kv_lora_rank": self.shape.rank,
            "rms_norm_eps": units.LATENT_EPS,
            "q_lora_rank": None,
            "qk_rope_head_dim": self.shape.rope_dim,
            "qk_nope_head_dim": self.still_width,
            "v_head_dim": self.value_width,
            "attention_bias": False,
            "rope_interleave": True,  # vLLM knows no other order.
            "first_k_dense_replace": self.geometry.layers,
            "num_nextn_predict_layers": 0,
            "routed_scaling_factor": 1.0,  # vLLM divides by it in float16, even with no experts.
            units.MARK: units.VERSION,
            **self._rope_keys(waves),
        }

    def arrange(self, layers: Layers, context: int) -> Waves:
        if not self._sets_frequencies:
            return self._nearest_source_pairs()
        savings = sum(self._latent(layers(n), context).keys.components()[0] for n in range(self.geometry.layers))
        pairs, ranks = most_useful(torch.as_tensor(savings)[:, : self.geometry.kv_heads], self.pairs)
        spare = [0] * (self.pairs - len(pairs))  # Under partial RoPE there are fewer pairs to fill them with.
        return [pairs + spare, pairs + spare, ranks + spare]

    def solve(self, attention: Attention, block: LazyTensors, waves: Waves, context: int, seed: int) -> Solved:
        latent = self._latent(attention, context)
        widths = self.still_width, self.value_width
        query, down, up, output = latent.share(Slots.of(waves, latent.frequencies), self.shape.rank, *widths)
        query = query * self.score_scale * math.sqrt(self.still_width + self.shape.rope_dim)
        # The shrinking in `units` is shared evenly only if the inputs have a usual size.
        norm = block[units.INPUT_NORM]()
        growth = 2.0 ** round(math.log2(_USUAL_NORM_WEIGHT / max(1e-3, norm.float().abs().median().item())))
        # The latent's norm is linear to a part in 10,000, and closer where float32 weights would show that.
        size = 0.25 if norm.dtype == torch.float32 else 1.0
        down[: self.shape.rank] *= size
        natural = {
            units.QUERY: query / growth,
            units.DOWN: down / growth,
            units.INPUT_NORM: norm * growth,
            units.LATENT_NORM: norm.new_full([self.shape.rank], 1 / size),
        }
        scales = units.LatentUnits(self.shape.rank)
        others = {name: scales.stored(name, tensor) for name, tensor in natural.items()}
        matrices = Projections(others.pop(units.QUERY), others.pop(units.DOWN), up, output * self._residual_multiplier)
        return Solved(matrices, others)

    def carried(self, block: LazyTensors) -> LazyTensors:
        scaled = _times(block["mlp.down_proj.weight"], self._residual_multiplier)
        return super().carried(block) | {"mlp.down_proj.weight": scaled}

    def finished(self, tensors: LazyTensors) -> LazyTensors:
        """Servers give the latent's norm the config's epsilon, and transformers 1e-6, so the config must say 1e-6.

        Every other norm sees the same as before if the hidden states shrink with the epsilon's root.
        """
        shrink = math.sqrt(units.LATENT_EPS / self.source.rms_norm_eps)
        writers = (f"{BLOCKS}.{n}.{name}.weight" for n in range(self.geometry.layers) for name in _WRITERS)
        factors = dict.fromkeys(writers, shrink)
        factors[_EMBEDDING] = shrink * getattr(self.source, "embedding_multiplier", 1)
        is_tied = _HEAD not in tensors or torch.equal(tensors[_HEAD](), tensors[_EMBEDDING]())
        factors[_FINAL_NORM] = 1 / getattr(self.source, "logits_scaling", 1) / (factors[_EMBEDDING] if is_tied else 1)
        finished = tensors | {name: _times(tensors[name], factor) for name, factor in factors.items()}
        # vLLM never ties the head, so a tied one is stored as well.
        return finished | ({_HEAD: lambda: finished[_EMBEDDING]().clone()} if is_tied else {})

    @property
    def _residual_multiplier(self) -> float:
        return getattr(self.source, "residual_multiplier", 1)

    def _latent(self, attention: Attention, context: int) -> SharedLatent:
        own = self._plain_frequencies.expand(len(self.frequencies), -1)[:, : 0 if self._sets_frequencies else None]
        frequencies = torch.cat([self.frequencies, own], dim=1).to(attention.matrices.key.device)
        return SharedLatent(attention.with_rope_gain(self.rope_gain), frequencies, context)

    @cached_property
    def _sets_frequencies(self) -> bool:
        """Only transformers gives a latent free frequencies, so they are kept for where plain RoPE falls short.

        That is a source with scaled RoPE, and a cache with room for all of several heads' keys.
        """
        is_scaled = self.source.rope_parameters["rope_type"] not in ("default", "dynamic")
        keeps_all = self.geometry.kv_heads > 1 and self.pairs >= self.geometry.kv_heads * self.frequencies.shape[1]
        return self.server == "transformers" and (is_scaled or keeps_all)

    @cached_property
    def _theta(self) -> float:
        """A base under which the slots cover the frequencies that turn, at a whole number to each of the source's.

        So each of those is met exactly, and the slots between them serve the heads that look only a short way back.
        """
        theta, count = self.source.rope_parameters["rope_theta"], self.frequencies.shape[1]
        if self.pairs == count:
            return theta
        turning = min(count, max(1, math.ceil(count * math.log(self.context / _LEAST_TURN, theta))))
        return theta ** (self.pairs / count / (self.pairs // turning or self.pairs / turning))

    @cached_property
    def _plain_frequencies(self) -> Tensor:
        return self._theta ** -(torch.arange(self.pairs, dtype=torch.float64) / self.pairs)

    def _nearest_source_pairs(self) -> Waves:
        """Each slot starts from the pair nearest in speed, and the nearest slots get its first components."""
        gaps, pairs = (self._plain_frequencies.log()[:, None] - self.frequencies[-1].log()).abs().min(dim=1)
        places = gaps.argsort(stable=True).argsort()
        ranks = ((pairs[:, None] == pairs) & (places[:, None] > places)).sum(1)
        is_same = (gaps < 1e-5) & (len(self.frequencies) == 1)
        waves = torch.where(is_same, pairs, self.frequencies.shape[1] + torch.arange(self.pairs))
        return [waves.tolist(), pairs.tolist(), ranks.tolist()]

    def _rope_keys(self, waves: Waves | None) -> RawConfig:
        """In the older spelling, which both major versions of transformers read."""
        if not self._sets_frequencies:
            return {"rope_theta": self._theta, "rope_scaling": None}
        theta = self.source.rope_parameters["rope_theta"]
        scaling = self.longrope(self.frequencies[:, waves[0] if waves else [0] * self.pairs], theta)
        # vLLM and SGLang would take these for YaRN, and run another model. With no factor, they fail to load it.
        return {"rope_theta": theta, "rope_scaling": scaling | {"attention_factor": 1.0, "factor": None}}


def _times(read: Callable[[], Tensor], factor: float) -> Callable[[], Tensor]:
    return read if factor == 1 else lambda: read() * factor
