"""Load student and teacher a block at a time, sharding each block before the next is read."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from uptrain.checkpoint.blockwise import fits_easily
from uptrain.checkpoint.config import skeleton
from uptrain.checkpoint.experts import ROUNDED_EXPERTS, is_experts
from uptrain.checkpoint.reader import Checkpoint
from uptrain.engine.attention import best_attention
from uptrain.engine.method import Method
from uptrain.engine.pair import Pair
from uptrain.engine.streaming import Readers, stream
from uptrain.engine.weights import add_adapters, trains_in_full
from uptrain.families import blocks_of, family_of
from uptrain.runtime.launch import Launch
from uptrain.targets.units import units_of


def is_streamed(student: Checkpoint, method: Method, dtype: torch.dtype, launch: Launch) -> bool:
    too_large = launch.anywhere(not fits_easily(2 * student.parameters * dtype.itemsize, launch.device))
    return method.streams and launch.mesh is None and too_large


def load_pair(
    student: Checkpoint, teacher: Checkpoint | None, method: Method, dtype: torch.dtype, launch: Launch
) -> Pair:
    family, streamed = family_of(student.config.model_type), is_streamed(student, method, dtype, launch)
    learner = _Loader(student, dtype, launch, streamed)
    for name, weight in learner.model.named_parameters():
        weight.requires_grad_(trains_in_full(name, method, family))
    source = teacher and _Loader(teacher, dtype, launch, streamed)
    shared = _share_frozen_modules(learner, source, skipped=family.blocks if streamed else None) if source else set()

    for layer, block in enumerate(blocks_of(learner.model)):
        left_on_disk = learner.fill(block, f"{family.blocks}.{layer}")
        if method.weights in ("lora", "adapters"):
            add_adapters(block, family, method, layer)
        stream(block, left_on_disk)
        # A weight can belong to one unit of sharding only, so those in both models are units of their own.
        for module in [*(module for module in block.modules() if module in shared), block]:
            _shard(module, dtype, launch)
    learner.fill(learner.model)
    if source:
        for layer, block in enumerate(blocks_of(source.model)):
            stream(block, source.fill(block, f"{family.blocks}.{layer}"))
            _shard(block, dtype, launch)
        source.fill(source.model)
    pair = Pair(learner.model, source and source.model, dtype, method.layer_weight)
    _shard(pair, torch.float32, launch, outermost=True)
    return pair


@dataclass
class _Loader:
    checkpoint: Checkpoint
    dtype: torch.dtype
    launch: Launch
    streamed: bool
    _tied_weights: dict[str, nn.Parameter] = field(default_factory=dict)

    @unset_fake_temporarily()  # In a dry run too, an empty weight must differ from one that has been read.
    def __post_init__(self) -> None:
        self.model: PreTrainedModel = skeleton(self.checkpoint.config).requires_grad_(False)
        config = self.model.config
        self._units = units_of(config)
        for block in blocks_of(self.model):
            self._units.adapt(block)
        config._attn_implementation = best_attention(self.launch.hardware, self.dtype, config)
        if self.dtype == torch.bfloat16 and any(map(is_experts, self.model.modules())):
            config._experts_implementation = ROUNDED_EXPERTS
        for name, buffer in self.model.named_buffers():
            buffer.data = self.checkpoint.tensors.get(name, buffer.clone)().to(self.launch.device, copy=True)
        self._tied = self.checkpoint.tied
        for head, embedding in self._tied.items():
            self.model.get_submodule(head.removesuffix(".weight")).weight = self.model.get_parameter(embedding)

    def read(self, name: str) -> Tensor | None:
        read = self.checkpoint.tensors.get(self._tied.get(name, name))
        return self._units.natural(name, read()) if read else None

    def fill(self, part: nn.Module, prefix: str = "") -> Readers:
        """Give values to the weights that have none yet. Returns those that are to be left on disk."""
        is_block = part is not self.model
        readers: Readers = {}
        for name, empty in list(part.named_parameters(prefix, remove_duplicate=False)):
            if not empty.is_meta:
                continue
            owner_name, _, kind = name.rpartition(".")
            owner, stored_name = self.model.get_submodule(owner_name), self._tied.get(name, name)
            weight = self._tied_weights.get(stored_name)
            if weight is None:
                # A frozen matrix in a block is only ever multiplied, so it needs no float32 master.
                narrow = is_block and (isinstance(owner, nn.Linear) or is_experts(owner)) and not empty.requires_grad
                read = partial(self._on_device, stored_name, self.dtype if narrow else torch.float32)
                if self.streamed and is_block and empty.dim() > 1 and not empty.requires_grad:
                    readers[owner, kind] = read
                weight = nn.Parameter(read(), empty.requires_grad)
            if stored_name in self._tied.values():
                self._tied_weights[stored_name] = weight
            setattr(owner, kind, weight)
        return readers

    def _on_device(self, name: str, dtype: torch.dtype) -> Tensor:
        stored = self._units.natural(name, self.checkpoint.tensors[name]())
        return stored.to(self.launch.device, dtype, copy=not self.streamed)


def _share_frozen_modules(student: _Loader, teacher: _Loader, skipped: str | None) -> set[nn.Module]:
    """Put the student's module in the teacher wherever it is frozen and the two have the same weights."""
    theirs = dict(teacher.model.named_modules())
    shared: set[nn.Module] = set()
    for name, module in student.model.named_modules():
        if (
            not (isinstance(module, nn.Linear | nn.Embedding) or is_experts(module))
            or name not in theirs
            or (skipped and name.startswith(skipped))
        ):
            continue
        weights = dict(module.named_parameters(name))
        if not any(weight.requires_grad for weight in weights.values()) and all(
            _same(student.read(each), teacher.read(each)) for each in dict.fromkeys([*weights, f"{name}.bias"])
        ):
            teacher.model.set_submodule(name, module)
            shared.add(module)
    return shared


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and torch.equal(first, second))


def _shard(module: nn.Module, dtype: torch.dtype, launch: Launch, outermost: bool = False) -> None:
    if launch.mesh is None:
        return
    # Gathering in 16 bits halves the traffic. On a CPU, LayerNorm would refuse such weights for a float32 input.
    gathered_dtype = dtype if launch.hardware.type == "cuda" else None
    fully_shard(
        module,
        mesh=launch.mesh,
        reshard_after_forward=launch.reshard_after_forward and not outermost,
        mp_policy=MixedPrecisionPolicy(gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
    )
