"""Each attention kernel, against the softmax written out in float64.

Without a GPU, torch's `varlen_attn` runs as it is down to its two CUDA operators, whose places the same softmax takes.
"""

import sys
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, LlamaConfig

from uptrain.checkpoint.attention import _SEEN_ACROSS_A_JUMP
from uptrain.engine import attention
from uptrain.engine.attention import PACKAGE_2, PACKAGE_3, PACKED_ATTENTION, VARLEN_ATTENTION, best_attention
from uptrain.engine.plain_attention import plain_attention
from uptrain.runtime.hardware import best_device

DEVICE, CUDA = best_device(), torch.device("cuda")
HEADS, WINDOW = 4, 24
# Lone tokens, a document longer than the window, and one with a jump that is longer than the window.
POSITIONS = torch.cat([*map(torch.arange, (5, 1, 1, 150, 10)), 100 + torch.arange(9)])
# Besides those that need nothing, whichever this machine would choose.
KERNELS = sorted({PACKED_ATTENTION, VARLEN_ATTENTION, best_attention(DEVICE, torch.bfloat16, LlamaConfig())})


def softmax_attention(query, key, value, visible, scale, sinks=None):
    """All are [tokens, heads, width]."""
    key, value = (each.double().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = (scale * torch.einsum("qhw,khw->hqk", query.double(), key)).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], dim=-1)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(key)], value)


def flash(query, key, value, boundaries, longest, causal, scale, left, right):
    """With the conditions that `mha_varlen_fwd` checks, and its meaning of a window."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16 and boundaries.dtype == torch.int32
    assert query.shape[2] % 8 == 0 and key.shape == value.shape == (len(query), key.shape[1], query.shape[2])
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    lengths = [end - start for start, end in pairwise(boundaries.tolist())]
    assert sum(lengths) == len(query) and max(lengths) <= longest
    visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()
    visible = visible.tril(0 if causal else right) if causal or right >= 0 else visible
    return softmax_attention(query, key, value, visible.triu(-left) if left >= 0 else visible, scale).bfloat16()


@pytest.fixture(autouse=True)
def flash_operators():
    def forward(q, k, v, boundaries, _, longest, __, dropout, causal, debug, *, scale, **window):
        assert not torch.backends.cuda.cudnn_sdp_enabled(), "An H100 would take cuDNN's kernel."
        output = flash(q, k, v, boundaries, longest, causal, scale, *window.values())
        return output, torch.zeros(q.shape[1], len(q)), *(torch.zeros(2) for _ in range(3))

    def backward(upstream, q, k, v, out, lse, boundaries, _, longest, __, dropout, causal, *rng, scale, **window):
        def function(*heads):
            return flash(*heads, boundaries, longest, causal, scale, *window.values())

        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
            return torch.autograd.functional.vjp(function, (q, k, v), upstream)[1]

    with ExitStack() as stack:
        if DEVICE.type == "cpu":
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            library.impl("_flash_attention_forward", forward, "CPU")
            library.impl("_flash_attention_backward", backward, "CPU")
        yield


def assert_right(kernel, kv_heads, widths, window, positions=POSITIONS, has_sinks=False, dtype=torch.bfloat16):
    generator, positions = torch.Generator().manual_seed(0), positions.to(DEVICE)
    shapes = (HEADS, widths[0]), (kv_heads, widths[0]), (kv_heads, widths[1]), (HEADS, widths[1])
    *heads, upstream = (torch.randn(len(positions), *shape, generator=generator).to(DEVICE, dtype) for shape in shapes)
    sinks = torch.randn(HEADS, generator=generator).to(DEVICE) if has_sinks else None
    inputs = [each.requires_grad_() for each in (*heads, sinks) if each is not None]
    documents, places = (positions == 0).cumsum(0), torch.arange(len(positions), device=DEVICE)
    apart, distances, reach = places[:, None] - places, positions[:, None] - positions, window or torch.inf
    visible = (documents[:, None] == documents) & (apart >= 0) & (apart < reach)
    if has_sinks:
        visible &= (distances < reach) | (apart < _SEEN_ACROSS_A_JUMP)
    wanted = softmax_attention(*heads, visible, widths[0] ** -0.5, sinks).to(dtype)
    options = {"sliding_window": window, "s_aux": sinks, **attention.boundary_arguments(positions, kernel)}
    (found,), _ = AttentionInterface()[kernel](None, *(h.transpose(0, 1)[None] for h in heads), None, **options)
    results = [[output, *torch.autograd.grad(output, inputs, upstream)] for output in (found, wanted)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < (0.02 if dtype == torch.bfloat16 else 1e-4) * max(1, theirs.norm())


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize(
    ("kv_heads", "widths"), [(4, (64, 64)), (1, (128, 128)), (2, (256, 256)), (4, (192, 128)), (4, (70, 64))], ids=str
)
def test_outputs_and_gradients_are_those_of_a_softmax(kernel, window, kv_heads, widths):
    assert_right(kernel, kv_heads, widths, window)


def test_plain_products_stay_precise_where_all_keys_share_a_huge_part():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 300, HEADS, 64).bfloat16()
    key[..., :4], visible = 500, torch.ones(300, 300).tril().bool()
    wanted = softmax_attention(query, key, value, visible, 0.125)
    found = plain_attention(*(each.transpose(0, 1)[None] for each in (query, key, value)), 0.125)[0].transpose(0, 1)
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_batch_of_lone_tokens(kernel):
    assert_right(kernel, 1, (64, 64), None, torch.zeros(40, dtype=torch.long))


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize(("width", "has_sinks", "dtype"), [(64, True, torch.bfloat16), (512, False, torch.float32)])
def test_what_flash_attention_does_not_take(window, width, has_sinks, dtype):
    assert_right(PACKED_ATTENTION, 2, (width, width), window, has_sinks=has_sinks, dtype=dtype)


@pytest.mark.parametrize(("kernel", "package"), [(PACKAGE_2, "flash_attn"), (PACKAGE_3, "flash_attn_interface")])
def test_the_package_is_given_the_boundaries_and_the_window(kernel, package, monkeypatch):
    def flash_attn_varlen_func(q, k, v, boundaries, _, longest, __, *, softmax_scale, causal, window_size):
        with torch.device(DEVICE):
            return flash(q, k, v, boundaries, longest, causal, softmax_scale, *window_size)

    monkeypatch.setitem(sys.modules, package, SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    assert_right(kernel, 2, (70, 64), WINDOW)


def test_a_gpu_gets_flash_attention_wherever_that_can_run(monkeypatch):
    def chosen(packages=(), generation=9, dtype=torch.bfloat16, family="llama", **options):
        for version in (2, 3):
            monkeypatch.setattr(attention, f"is_flash_attn_{version}_available", lambda v=version: v in packages)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        return best_attention(CUDA, dtype, AutoConfig.for_model(family, **options))

    assert chosen() == chosen(head_dim=256) == chosen(family="deepseek_v3") == VARLEN_ATTENTION
    assert (chosen([2]), chosen([2, 3]), chosen([2, 3], generation=8)) == (PACKAGE_2, PACKAGE_3, PACKAGE_2)
    assert chosen(dtype=torch.float32) == chosen(head_dim=512) == chosen([2], family="granite_swa") == PACKED_ATTENTION
