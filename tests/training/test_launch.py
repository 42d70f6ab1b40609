"""Real launches through Accelerate, with the launcher configs that are shipped."""

import re
import time
from pathlib import Path

import psutil
import pytest

from tests import tiny
from tests.conversions import grouped
from tests.launches import ROUNDING, finish, launch, start, two, with_config
from tests.training.runs import column
from uptrain.cli import main
from uptrain.errors import UserError
from uptrain.report.metrics import read_metrics
from uptrain.runtime.launch import join_processes

STEPS = 30


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Tied embeddings that train; 3 sequences a step, which 2 processes can't share evenly; about 8 steps an epoch."""
    folder = tmp_path_factory.mktemp("launches")
    source = tiny.save(tiny.model(tie_word_embeddings=True), folder / "source")
    model = grouped(source, 2, out=folder / "converted")
    data = tiny.write_jsonl(folder / "data.jsonl", [{"text": text} for text in tiny.sentences(37)])
    sizes = f"--tokens {96 * STEPS} --seq-len 32 --batch-tokens 96 --micro-batch-tokens 32 --save-every 5"
    return ["--model", str(model), "--data", str(data), "--weights", "all", *sizes.split()]


@pytest.fixture(scope="module")
def sharded(options, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded") / "out"
    assert "2 cpu processes with FSDP2 in 2 shards" in finish(launch(two("fsdp"), *options, "--out", out))
    return out


def wait_for_step(process, step):
    while len(read_metrics(Path("out.partial"))) <= step:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def alone(*arguments, out="alone"):
    assert main(["train", *arguments, "--out", out]) == 0
    return Path(out)


def assert_same_course(first, second, rounding=ROUNDING):
    assert column(first, "learning_rate") == column(second, "learning_rate")
    for name in ("loss", "gradient_norm", "held_out_loss"):
        assert column(first, name) == pytest.approx(column(second, name), rel=rounding)
    assert tiny.weights(first).keys() == tiny.weights(second).keys()
    assert (tiny.logits(first) - tiny.logits(second)).abs().mean() < 0.01


def test_one_process_ddp_and_fsdp_agree(options, sharded):
    output = finish(launch(two("ddp"), *options, "--out", "ddp"))
    assert "2 cpu processes with DDP" in output and output.count("Held-out perplexity") == 1
    expected = alone(*options)
    for out in (Path("ddp"), sharded):
        assert_same_course(out, expected)
        model = tiny.load(out)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_two_machines_shard_lora_with_shared_frozen_weights_and_recomputation(options):
    options = [*options, "--weights", "lora", "--lora-rank", "3", "--activation-checkpointing", "always"]
    machines = [*two("hybrid"), "--num_machines", 2]
    machines += ["--parallelism_config_dp_replicate_size", 1, "--parallelism_config_dp_shard_size", 2]
    launchers = [launch([*machines, "--machine_rank", rank], *options, "--out", "out") for rank in (0, 1)]
    first, _ = map(finish, launchers)
    assert "FSDP2 in 2 shards" in first
    assert_same_course(Path("out"), alone(*options))


COUNTING_EXCHANGES = """
import os, sys
from torch import distributed
from uptrain.cli import main
from uptrain.engine import first_tokens
first_tokens._SINK_SIZE_OVER_USUAL, first_tokens._SHAKY, first_tokens._LOST = 0, 0.02, 9
real, between_copies = distributed.all_reduce, []
def all_reduce(tensor, *arguments, **options):
    between_copies.extend(filter(None, [options.get("group")]))
    return real(tensor, *arguments, **options)
distributed.all_reduce = all_reduce
status = main(sys.argv[1:])
print(f"{len(between_copies)} exchanges between copies")
sys.exit(status)
"""


def test_two_copies_of_two_shards_give_the_losses_of_one_and_exchange_once_a_step(options, monkeypatch):
    """11 sequences a step are 3 micro-batches, the last of them empty in one process. First tokens are guarded."""
    options, steps = [*options, "--batch-tokens", "352", "--tokens", "1408", "--precision", "float32"], 4
    Path("counting.py").write_text(COUNTING_EXCHANGES)
    machines = [*with_config("hybrid", 4), "--num_machines", 1]
    machines += ["--parallelism_config_dp_replicate_size", 2, "--parallelism_config_dp_shard_size", 2]
    output = finish(launch(machines, "train", *options, "--out", "out", program=["counting.py"]))
    assert "4 cpu processes with FSDP2 in 2 shards and 2 copies" in output
    # Each block and the rest of the model exchange once for a step's batches. The guard reaches one or two blocks.
    (exchanges,) = set(map(int, re.findall(r"(\d+) exchanges between copies", output)))
    assert steps * (tiny.LAYERS + 1) < exchanges <= 2 * steps * (tiny.LAYERS + 1)
    for name, value in (("_SINK_SIZE_OVER_USUAL", 0), ("_SHAKY", 0.02), ("_LOST", 9)):
        monkeypatch.setattr(f"uptrain.engine.first_tokens.{name}", value)
    assert_same_course(Path("out"), alone(*options), rounding=1e-4)


def test_sigkill_in_the_second_epoch_resumes_to_identical_weights(options, sharded):
    launcher = launch(two("fsdp"), *options, "--out", "out")
    wait_for_step(launcher, 12)
    for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
        process.kill()
    assert "the budget repeats them 3." in finish(launcher, status=-9)
    assert len(list(Path("out.partial/step-10").glob("*.distcp"))) == 2
    assert "Resuming from step" in finish(launch(two("fsdp"), *options, "--out", "out"))
    tiny.assert_same_weights(Path("out"), sharded)


def test_sigkill_in_the_middle_of_a_save_resumes_to_identical_weights(options):
    program = """
import os, sys
from uptrain.cli import main

def kill_during_the_second_save(event, arguments):
    if event == "open" and ".metadata" in str(arguments[0]) and os.path.exists("out.partial/step-5"):
        os.kill(os.getpid(), 9)

sys.addaudithook(kill_during_the_second_save)
main(sys.argv[1:])
"""
    finish(start("-c", program, "train", *options, "--out", "out"), status=-9)
    assert list(Path("out.partial/saving").glob("*.distcp"))
    tiny.assert_same_weights(alone(*options, out="out"), alone(*options))
    assert column(Path("out"), "step") == list(range(STEPS + 1))


def test_sigterm_saves_and_two_processes_resume_as_one(options, sharded, capsys):
    launcher = launch(two("fsdp"), *options, "--save-every", 1000, "--out", "out")
    wait_for_step(launcher, 3)
    launcher.terminate()
    assert "Stopped by SIGTERM" in finish(launcher, status=143)
    assert_same_course(alone(*options, out="out"), sharded)
    assert "Resuming from step" in capsys.readouterr().err


def test_a_launch_that_starts_fewer_processes_than_asked_is_an_error(options):
    output = finish(launch(["--quiet", "--cpu", "--num_processes", 2], *options, "--out", "out"), status=1)
    assert "Accelerate started one" in output


@pytest.mark.parametrize(
    ("name", "value"),
    [("ACCELERATE_USE_DEEPSPEED", "true"), ("FSDP_OFFLOAD_PARAMS", "true"), ("PARALLELISM_CONFIG_TP_SIZE", "2")],
)
def test_schemes_that_would_be_ignored_are_refused(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="not supported"):
        join_processes()


EVERY_STAGE = """
import sys
from uptrain.convert import convert
from uptrain.evaluation import evaluate
from uptrain.settings import ConvertSettings, EvalSettings, TrainSettings
from uptrain.training import train
convert(ConvertSettings(model=sys.argv[1], groups=1, out="pooled"))
print(train(TrainSettings(model="pooled", data=sys.argv[2], tokens=128, seq_len=32, batch_tokens=64, out="out")))
evaluate(EvalSettings(models=[sys.argv[1], "out"], tasks=["kl"], text="unseen.txt", windows=2, out="compared"))
"""


def test_a_launched_script_converts_trains_and_evaluates(source, corpus):
    Path("stages.py").write_text(EVERY_STAGE)
    Path("unseen.txt").write_text("\n".join(tiny.sentences(100, seed=1)))
    assert "out is trained on 128 tokens" in finish(launch(two("ddp"), source, corpus, program=["stages.py"]))
    assert Path("compared/results.json").exists()
