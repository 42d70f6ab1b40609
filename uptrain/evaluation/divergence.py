"""The first model's predictions, for KL divergence, without keeping that model or its logits."""

import secrets
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.weight_files import read_tensor
from uptrain.checkpoint.writer import save_tensors
from uptrain.data.spans import SpanCorruption
from uptrain.evaluation.answer_cache import key_of
from uptrain.evaluation.subject import Subject


@dataclass(frozen=True)
class Passage:
    """One window of text, as what a model is given and what it should predict."""

    ids: list[int]
    inputs: dict[str, Tensor]
    labels: Tensor

    @classmethod
    def of(cls, ids: list[int], corruption: SpanCorruption | None) -> Passage:
        if corruption:
            corrupted = corruption([ids])
            return cls(ids, corrupted.inputs, corrupted.labels)
        return cls(ids, {"input_ids": torch.tensor([ids])}, torch.tensor(ids[1:]))


class Reference:
    """Keeps what the first model's output head received, which is a small fraction of what it gave."""

    def __init__(self, first: Subject) -> None:
        self.first = first

    def has(self, passage: Passage) -> bool:
        return self._file(passage).exists()

    def record(self, passage: Passage) -> Tensor:
        """Run the first model, and return its logits."""
        model, file = self.first.model, self._file(passage)
        received: list[Tensor] = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: received.append(inputs[0])):
            logits = logits_of(model, passage.inputs)
        pending = file.with_suffix(f".{secrets.token_hex(4)}")  # Another run may be reading the same cache.
        save_tensors({"hidden": received[0].cpu()}, pending)
        pending.replace(file)
        return logits

    def logits(self, passage: Passage) -> Tensor:
        hidden = read_tensor(self._file(passage), "hidden").to(self._stump.device)
        with self._stump.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden):
            return logits_of(self._stump, {name: row[:, :1] for name, row in passage.inputs.items()})

    def unload(self) -> None:
        """vLLM needs the memory next."""
        self.__dict__.pop("_stump", None)

    @cached_property
    def _stump(self) -> PreTrainedModel:
        """The model with one block. Its own code then applies whatever scaling or capping its logits get."""
        config = deepcopy(self.first.checkpoint.config)
        config.num_hidden_layers = 1
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:1]
        return load_model(self.first.checkpoint, self.first.dtype, self.first.launch.device, config)

    def _file(self, passage: Passage) -> Path:
        return self.first.answers.folder / f"{key_of(passage.ids)}.safetensors"


@torch.no_grad()
def logits_of(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    return model(**{name: row.to(model.device) for name, row in inputs.items()}, use_cache=False).logits[0].float()
