import pytest
import torch

from uptrain.checkpoint.blockwise import fits_easily
from uptrain.errors import UserError
from uptrain.runtime.hardware import best_device, fastest_float32, tf32_products
from uptrain.settings.numbers import GIB

CUDA = torch.device("cuda")


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "driver suits CUDA 13.0")])
@pytest.mark.parametrize(("name", "value"), [("ACCELERATE_USE_CPU", "true"), ("CUDA_VISIBLE_DEVICES", "")])
def test_the_cpu_beside_a_gpu_is_used_only_when_asked_for(cuda, cause, name, value, tmp_path, monkeypatch):
    for variable in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("uptrain.runtime.hardware._DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", cuda)
    assert best_device().type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match=cause):
        best_device()
    monkeypatch.setenv(name, value)
    assert best_device().type == "cpu"


def test_cached_blocks_count_as_free_so_that_a_7b_pair_stays_on_an_80_gb_card(monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (20 * GIB, 80 * GIB))
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda: 59 * GIB)
    for allocated, fits in ((2 * GIB, True), (58 * GIB, False)):
        monkeypatch.setattr("torch.cuda.memory_allocated", lambda held=allocated: held)
        assert fits_easily(2 * 2 * 7 * 10**9, CUDA) == fits


def test_the_fastest_float32_loses_no_precision_and_ends_with_its_block():
    left, right = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    wanted, usual = left.double() @ right.double(), torch.backends.mkldnn.matmul.fp32_precision
    with fastest_float32():
        assert (left @ right - wanted).norm() < 1e-5 * wanted.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == usual


def test_tf32_is_on_only_inside():
    with tf32_products(CUDA):
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
