"""The first model's predictions, for KL divergence, without keeping that model or its logits."""

import secrets
from copy import deepcopy
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.weight_files import read_tensor
from uptrain.checkpoint.writer import save_tensors
from uptrain.evaluation.answer_cache import key_of
from uptrain.evaluation.subject import Subject


class Reference:
    """Keeps what the first model's output head received, which is a small fraction of what it gave."""

    def __init__(self, first: Subject) -> None:
        self.first = first

    def has(self, ids: list[int]) -> bool:
        return self._file(ids).exists()

    def record(self, ids: list[int]) -> Tensor:
        """Run the first model, and return its logits."""
        model, file = self.first.model, self._file(ids)
        received: list[Tensor] = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: received.append(inputs[0])):
            logits = logits_of(model, ids)
        pending = file.with_suffix(f".{secrets.token_hex(4)}")  # Another run may be reading the same cache.
        save_tensors({"hidden": received[0].cpu()}, pending)
        pending.replace(file)
        return logits

    def logits(self, ids: list[int]) -> Tensor:
        hidden = read_tensor(self._file(ids), "hidden").to(self._stump.device)
        with self._stump.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden):
            return logits_of(self._stump, ids[:1])

    @cached_property
    def _stump(self) -> PreTrainedModel:
        """The model with one block. Its own code then applies whatever scaling or capping its logits get."""
        config = deepcopy(self.first.checkpoint.config)
        config.num_hidden_layers = 1
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:1]
        return load_model(self.first.checkpoint, self.first.dtype, self.first.launch.device, config)

    def _file(self, ids: list[int]) -> Path:
        return self.first.answers.folder / f"{key_of(ids)}.safetensors"


@torch.no_grad()
def logits_of(model: PreTrainedModel, ids: list[int]) -> Tensor:
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float()
