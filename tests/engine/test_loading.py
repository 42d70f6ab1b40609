import weakref
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from tests.conversions import grouped
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import hosted, open_checkpoint
from uptrain.data.packed import Packed
from uptrain.engine.loading import load_pair
from uptrain.engine.losses import Predictions
from uptrain.engine.method import Method
from uptrain.engine.precision import rounding_cost
from uptrain.engine.speed import Flops, compile_blocks
from uptrain.engine.streaming import reading_again
from uptrain.runtime.launch import Launch

CPU = torch.device("cpu")
IDS = torch.randint(tiny.VOCABULARY, (40,), generator=torch.Generator().manual_seed(0))
BATCH = Packed.document(IDS)


def opened(folder):
    return hosted(open_checkpoint(locate(str(folder))))


def pair_of(student, teacher, weights, dtype=torch.float32, **options):
    return load_pair(opened(student), opened(teacher), Method(weights, **options), dtype, Launch(CPU))


def unshared(pair):
    students = set(pair.student.parameters())
    return {name.split(".")[-2] for name, w in pair.teacher.named_parameters() if w.dim() == 2 and w not in students}


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_both_models_predict_what_transformers_does(family, tied, tmp_path):
    source = tiny.save(tiny.model(family, tie_word_embeddings=tied), tmp_path / "source")
    converted = grouped(source, 2)
    pair = pair_of(converted, source, "lora")
    for model, folder in ((pair.student, converted), (pair.teacher, source)):
        predicted = Predictions.of(model, BATCH).log_probabilities(slice(None))
        torch.testing.assert_close(predicted, tiny.load(folder)(IDS[None]).logits[0].log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("weights", "own"),
    [
        ("lora", "k_proj v_proj"),
        ("attention", "q_proj k_proj v_proj o_proj"),
        ("blocks", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
    ],
)
def test_the_teacher_holds_only_what_differs_or_trains(weights, own, source, converted):
    assert unshared(pair_of(converted, source, weights)) == set(own.split())


def test_a_teacher_with_other_weights_shares_none(converted, tmp_path):
    other = tiny.save(tiny.model(seed=1, num_hidden_layers=3), tmp_path / "other")
    assert len(unshared(pair_of(converted, other, "attention"))) == 9


@pytest.mark.parametrize("weights", ["all", "lora"])
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_mixed_precision_keeps_float32_masters_and_nearly_the_same_gradient(family, weights, tmp_path):
    source = tiny.save(tiny.model(family).bfloat16(), tmp_path / "source")
    converted, gradients = grouped(source, 2), []
    for dtype in (torch.float32, torch.bfloat16):
        pair = pair_of(converted, source, weights, dtype)
        trained = [weight for weight in pair.parameters() if weight.requires_grad]
        assert {weight.dtype for weight in trained} == {torch.float32}
        gradients.append(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(pair(BATCH), trained)]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


@pytest.mark.parametrize("weights", ["all", "attention"])
@pytest.mark.parametrize("family", ["olmoe", "qwen2_moe"])
def test_experts_multiply_in_bfloat16_and_frozen_ones_are_held_once(family, weights, tmp_path, monkeypatch):
    source = tiny.save(tiny.model(family, num_experts_per_tok=3).bfloat16(), tmp_path / "source")
    converted, real, used, gradients = grouped(source, 2), torch.nn.functional.grouped_mm, {}, []

    def grouped_mm(inputs, weight, **options):
        used.setdefault(pair.dtype, set()).add(weight.dtype)
        return real(inputs, weight, **options)

    monkeypatch.setattr("torch.nn.functional.grouped_mm", grouped_mm)
    for dtype in (torch.float32, torch.bfloat16):
        pair = pair_of(converted, source, weights, dtype)
        trained = [weight for weight in pair.parameters() if weight.requires_grad]
        gradients.append(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(pair(BATCH), trained)]))
        assert used[dtype] == {dtype}
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()
    ours, theirs = (model.model.layers[0].mlp.experts.down_proj for model in (pair.student, pair.teacher))
    assert theirs.dtype == torch.bfloat16 and (ours is theirs) == (weights == "attention")


def test_batches_of_several_sizes_stay_compiled(source, converted, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    pair = pair_of(converted, source, "blocks")
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8, fail_on_recompile_limit_hit=True):
        compile_blocks(pair)
        for length in (40, 20):
            pair(Packed.document(IDS[:length]))
        with torch.compiler.set_stance("fail_on_recompile"):
            found = pair(batch := Packed.joined([Packed.document(IDS[:7]), Packed.document(IDS[:23])]))
    torch.testing.assert_close(found.detach(), pair.measured(batch, None))


def test_a_model_with_huge_attention_scores_is_found_to_need_float32(tmp_path):
    model = tiny.model("phi")
    usual = rounding_cost(opened(tiny.save(model, tmp_path / "usual")), IDS[None])
    for block in model.model.layers:
        block.self_attn.k_proj.bias.data.unflatten(0, (tiny.HEADS, -1))[:, -1] = 1e4
    assert usual < 0.002 and rounding_cost(opened(tiny.save(model, tmp_path / "huge")), IDS[None]) > 0.02


def test_the_arithmetic_behind_mfu_agrees_with_a_count_of_the_real_products(source, converted):
    pair = pair_of(converted, source, "blocks")
    with FlopCounterMode(display=False) as counter:
        pair(BATCH).backward()
    counts = counter.get_flop_counts()["Global"]
    products = sum(count for operation, count in counts.items() if "attention" not in str(operation))
    # Each document here is one token long, so the attention itself adds next to nothing.
    assert Flops(pair, CPU).of(Packed(*torch.zeros(4, 40))) == pytest.approx(products, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_streamed_pair_holds_no_frozen_matrix_and_gives_the_same_gradient(family, tmp_path, monkeypatch):
    source = tiny.save(tiny.model(family).half(), tmp_path / "source")
    converted, read, gradients = grouped(source, 2), [], []
    held = pair_of(converted, source, "adapters")
    monkeypatch.setattr("uptrain.checkpoint.blockwise._RESIDENT_BYTES_ON_CPU", 0)
    streamed = pair_of(converted, source, "adapters", streams=True)
    mlp = streamed.student.model.layers[1].mlp.down_proj
    mlp.register_forward_pre_hook(lambda module, _: read.append(weakref.ref(module.weight)))
    for pair in (held, streamed):
        with reading_again():
            loss = pair(BATCH)
        assert all(weight() is None for weight in read)
        gradients.append(torch.autograd.grad(loss, [weight for weight in pair.parameters() if weight.requires_grad]))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert len(read) == 1 and mlp.weight.untyped_storage().nbytes() == 4
