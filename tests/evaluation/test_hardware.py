"""Batches, several GPUs and vLLM's arguments, as far as a CPU can show them."""

from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from uptrain.errors import UserError
from uptrain.evaluation.backends import Harness
from uptrain.evaluation.batching import by_batch_size
from uptrain.evaluation.placement import gpus_for
from uptrain.evaluation.vllm_engine import engine_arguments
from uptrain.recipe import Recipe
from uptrain.runtime.launch import Launch
from uptrain.settings import EvalSettings
from uptrain.settings.numbers import GIB

GPU = torch.device("cuda")


def settings(**flags):
    return Recipe().settings(EvalSettings, {"models": ["m"], "out": "o"} | flags)


def test_long_questions_go_alone_and_short_ones_together():
    lengths = [100, 16_384, 1300, 40_000, 1100]
    assert by_batch_size(lengths, True, GPU) == {1: [3, 1], 8: [2, 4], 64: [0]}
    assert by_batch_size(lengths, False, GPU) == {1: [3, 1], 4: [2, 4], 64: [0]}
    assert by_batch_size(lengths, True, GPU, asked=3) == {3: [3, 1, 2, 4, 0]}


def test_lm_eval_keeps_to_the_tokens_of_a_batch_and_each_answer_finds_its_question(monkeypatch):
    monkeypatch.setattr("uptrain.evaluation.batching._TOKENS_WRITTEN", 64)
    model, shapes = tiny.model(), []
    harness = Harness(pretrained=model, tokenizer=tiny.tokenizer())
    options = {"until": [], "max_gen_toks": 2, "do_sample": False}
    questions = [(text, options) for text in ("a", "the old cat " * 15, "dog", "a red town " * 16, "cat")]
    alone = dict(harness.answers("generate_until", questions, batch_size=1))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    assert dict(harness.answers("generate_until", questions, batch_size=None)) == alone and len(alone) == 5
    assert max(rows * tokens for rows, tokens in shapes) <= 64 and max(rows for rows, _ in shapes) == 3


def test_a_model_gets_the_fewest_gpus_that_hold_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    def gpus(gib, processes=1, **flags):
        return gpus_for("m", gib * GIB, settings(**flags), Launch(GPU, processes=processes))

    assert [gpus(14), gpus(65), gpus(140), gpus(280), gpus(140, gpus_per_model=2), gpus(65, 4)] == [1, 2, 4, 4, 2, 1]
    for arguments, message in [
        ({"gib": 140, "processes": 4}, "Plain `uptrain eval` spreads"),
        ({"gib": 14, "gpus_per_model": 8}, "this machine has 4"),
        ({"gib": 800}, "too much for 4 GPU"),
    ]:
        with pytest.raises(UserError, match=message):
            gpus(**arguments)


def test_vllm_gets_the_users_arguments_over_the_usual_ones():
    given = settings(backend="vllm", vllm_args="max-model-len=16k,gpu_memory_utilization=0.5, enforce_eager=true")
    assert given.vllm_args == {"max_model_len": 16_384, "gpu_memory_utilization": 0.5, "enforce_eager": True}
    arguments = engine_arguments(given, torch.bfloat16, context=8192, gpus=2)
    assert arguments.items() >= {"gpu_memory_utilization": 0.5, "max_model_len": 8192, "dtype": "bfloat16"}.items()
    assert arguments["tensor_parallel_size"] == 2 and arguments["trust_remote_code"] is False


@pytest.mark.parametrize(
    ("backend", "arguments", "message"),
    [
        ("vllm", "trust_remote_code=true", "never runs a checkpoint's own code"),
        ("vllm", "tensor_parallel_size=2", "give --gpus-per-model"),
        ("vllm", "enforce_eager", "expected name=value"),
        ("vllm", "max_model_len=-1", "number of tokens"),
        ("transformers", "enforce_eager=true", "needs --backend vllm"),
    ],
)
def test_arguments_that_vllm_should_not_get_are_refused(backend, arguments, message):
    with pytest.raises(UserError, match=message):
        settings(backend=backend, vllm_args=arguments)
