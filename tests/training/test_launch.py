"""Real launches through Accelerate."""

import os
import signal
import time

import pytest

from tests import tiny
from uptrain.cli import main
from uptrain.training.metrics import read_metrics


def arguments(model, data, out, steps):
    sizes = f"--tokens {96 * steps} --seq-len 32 --batch-tokens 96 --save-every 5 --learning-rate 1e-3"
    return ["--model", str(model), "--data", str(data), "--out", out, *sizes.split()]


def finish(process):
    printed, logged = process.communicate(timeout=300)
    assert process.returncode == 0, logged
    return printed, logged


def kill_once_saved(process, save):
    while not save.exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def test_two_processes_match_one(converted, corpus, tmp_path):
    printed, logged = finish(tiny.launch(2, *arguments(converted, corpus, "two", 8)))
    assert "on 2 cpu process(es)" in logged
    assert printed.count("Held-out perplexity") == 1
    assert main(["train", *arguments(converted, corpus, "one", 8)]) == 0
    for one, two in zip(read_metrics(tmp_path / "one")[1:], read_metrics(tmp_path / "two")[1:], strict=True):
        assert two["learning_rate"] == one["learning_rate"]
        assert (two["loss"], two["gradient_norm"]) == pytest.approx((one["loss"], one["gradient_norm"]), rel=1e-2)


def test_a_killed_launch_resumes_to_identical_weights(converted, corpus, tmp_path):
    killed = arguments(converted, corpus, "killed", 40)
    kill_once_saved(tiny.launch(1, *killed), tmp_path / "killed.partial/step-10")
    assert not (tmp_path / "killed").exists()
    assert "Resuming from step" in finish(tiny.launch(1, *killed))[1]
    finish(tiny.launch(1, *arguments(converted, corpus, "straight", 40)))
    tiny.assert_same_weights(tmp_path / "killed", tmp_path / "straight")
