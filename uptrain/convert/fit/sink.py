"""Find the first tokens that no longer become the attention sink, and restore each of them exactly.

The sink grows from a few neurons that respond steeply to a first token. If they stay quiet, the whole text after it is
lost. That happens to a few tokens in a hundred, which averages over tokens and a few held-out windows both miss.
A first token attends to itself alone, so thousands are cheap to try, and a small change to O can put one right.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from uptrain.checkpoint.loading import load_tokenizer
from uptrain.convert.fit.blocks import Architecture, Block, TensorsOf
from uptrain.convert.fit.calibration import BatchLayout
from uptrain.convert.fit.objective import token_sizes
from uptrain.runtime.progress import progress_bar

_LONE = BatchLayout(window=0, openings=0, lone=512)
_SINK_SIZE_OVER_USUAL = 10
_LOST_ERROR, _SHAKY_ERROR = 0.6, 0.3
_ROUNDS = 3
# Each restored token uses up one direction of O, at some cost to all the other tokens.
_COLUMNS_PER_RESTORED_TOKEN = 4
_SHRINKAGE, _SLACK = 0.2, 1e-2


@dataclass(frozen=True)
class Repair:
    lost_before: int = 0
    lost_after: int = 0
    tensors_of: TensorsOf | None = None
    """None if nothing was changed."""


@torch.no_grad()
def repair_sink(source: Architecture, target: Architecture, fitted: TensorsOf, token_ids: Tensor, count: int) -> Repair:
    """Tries `count` first tokens. `token_ids` are calibration batches."""
    layers = range(_sink_depth(source, token_ids[0, : min(32, source.layout.window)]))
    if not (layers and count):
        return Repair()
    tokenizer = load_tokenizer(source.model.checkpoint)
    seen = token_ids.flatten().bincount(minlength=len(tokenizer))
    # White space and punctuation fail most often. After them, tokenizers number their entries roughly by frequency.
    texts = tokenizer.batch_decode([[number] for number in range(len(seen))])
    wordless = torch.tensor([not any(map(str.isalnum, text)) for text in texts])
    candidates = (2 * seen + wordless).argsort(descending=True, stable=True)[: min(count, source.config.vocab_size)]
    original, converted = source.with_layout(_LONE), target.with_layout(_LONE)
    wanted = _hidden_states(original, original.block, layers, candidates)

    def errors_with(tensors_of: TensorsOf) -> Tensor:
        found = _hidden_states(converted, lambda layer: converted.block(layer, tensors_of(layer)), layers, candidates)
        return ((found - wanted) / token_sizes(wanted)).norm(dim=-1).cpu()

    def harm(errors: Tensor) -> float:
        return (1 + seen[candidates])[errors > _LOST_ERROR].sum().item()

    first = least = errors = errors_with(fitted)
    if not harm(first):
        return Repair()
    best = None
    spreads = _usual_heads(target, fitted, layers, token_ids[:, : target.layout.window])
    room, chosen = min(_LONE.lone, len(spreads[0]) // _COLUMNS_PER_RESTORED_TOKEN), torch.zeros(0, dtype=torch.long)
    with progress_bar("Restoring the attention sink", _ROUNDS, "rounds") as bar:
        for done in range(_ROUNDS):
            # Restoring some moves the others, so room is left for later rounds.
            order = (errors * (1 + seen[candidates]) ** 0.25 * (errors > _SHAKY_ERROR)).topk(
                min(len(errors), (room - len(chosen)) * 2 // (1 + _ROUNDS - done))
            )
            chosen = torch.cat([chosen, candidates[order.indices[order.values > 0]]]).unique()
            restored = _restoring(original, converted, fitted, spreads, chosen)
            errors = errors_with(restored)
            if harm(errors) < harm(least):
                best, least = restored, errors
            bar.update()
            if not harm(least):
                break
    return Repair(int((first > _LOST_ERROR).sum()), int((least > _LOST_ERROR).sum()), best)


def _sink_depth(source: Architecture, text: Tensor) -> int:
    """How many blocks it takes the sink to form. 0 for a model without one."""
    hidden, sizes, usual = source.embed(text[None]), [], []
    for layer in range(source.geometry.layers):
        source.block(layer).advance(hidden)
        sizes.append(hidden[0, 0].norm().item())
        usual.append(hidden[0].norm(dim=-1).median().item())
    grown = next(layer for layer, size in enumerate(sizes) if size >= max(sizes) / 2)
    return grown + 1 if sizes[grown] > _SINK_SIZE_OVER_USUAL * usual[grown] else 0


def _hidden_states(lone: Architecture, block_of: Callable[[int], Block], layers: range, token_ids: Tensor) -> Tensor:
    parts = [lone.embed(ids[None]) for ids in token_ids.split(_LONE.lone)]
    for block in map(block_of, layers):
        for part in parts:
            block.advance(part)
    return torch.cat(parts, dim=1)[0]


def _usual_heads(target: Architecture, fitted: TensorsOf, layers: range, windows: Tensor) -> list[Tensor]:
    """For each layer, the second moment of O's inputs in ordinary text: what a change to O disturbs."""
    hidden, spreads = target.embed(windows), []
    for layer in layers:
        block = target.block(layer, fitted(layer))
        rows = torch.cat([(heads / token_sizes(after))[1:] for heads, after in map(block.attend, hidden)])
        moment = rows.T @ rows
        moment.diagonal().add_(_SHRINKAGE * moment.diagonal().median().clamp(min=1e-20))
        spreads.append(torch.linalg.cholesky(moment.double()).float().cpu())
        block.advance(hidden)
    return spreads


def _restoring(
    original: Architecture, converted: Architecture, fitted: TensorsOf, spreads: list[Tensor], token_ids: Tensor
) -> TensorsOf:
    """`fitted`, with the least disturbing changes to O that give these first tokens the original's hidden states."""
    wanted, hidden, changes = original.embed(token_ids[None]), converted.embed(token_ids[None]), {}
    for layer, spread in enumerate(spreads):
        source, block = original.block(layer), converted.block(layer, fitted(layer))
        heads, attended = block.attend(hidden[0])
        directions = torch.cholesky_solve(heads.T, spread.to(heads))
        overlaps = heads @ directions
        overlaps.diagonal().mul_(1 + _SLACK).add_(1e-30)
        # `attend` is in the units of O's output, and a target may have folded the source's multiplier into O.
        scale = converted.residual_weight / original.residual_weight if original.residual_weight else 1
        correction = directions @ torch.linalg.solve(overlaps, scale * source.attend(wanted[0])[1] - attended)
        matrices = block.matrices()
        changes[layer] = converted.tensors_of(matrices._replace(output=matrices.output + correction.T))
        block.module.load_state_dict(changes[layer], strict=False)
        source.advance(wanted)
        block.advance(hidden)
    return lambda layer: fitted(layer) | {name: tensor.cpu for name, tensor in changes.get(layer, {}).items()}
