"""Real launches, by default on the CPU."""

import os
import socket
import subprocess
import sys

from tests import tiny
from uptrain.runtime.hardware import best_device, has_fast_bfloat16

SCRIPT = tiny.ROOT / "uptrain/train.py"
ROUNDING = 2e-2 if has_fast_bfloat16(best_device()) else 1e-3
ON_CPU = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
KILLED_AT_A_SAVE = """
import os, signal, sys, torch
from uptrain.cli import main
from uptrain.convert.fit import effort, workspace
from uptrain.engine.state import Saves
torch.set_num_threads(1)
effort.PLANS["default"] = effort.{plan!r}
def killing(real):
    def save(self, name, *rest):
        if name == {name!r}:
            os.kill(os.getpid(), signal.SIGKILL)
        real(self, name, *rest)
    return save
workspace.Workspace.save, Saves.save = killing(workspace.Workspace.save), killing(Saves.save)
sys.exit(main(sys.argv[1:]))
"""


def start(*command, environment=ON_CPU):
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        # With WANDB_SERVICE, a killed run would live on in this process's W&B service.
        env={name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def launch(launcher_options, *arguments, program=(SCRIPT,), environment=ON_CPU):
    return start("-m", "accelerate.commands.launch", *launcher_options, *program, *arguments, environment=environment)


def two(config):
    return with_config(config, 2)


def with_config(config, processes):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free.getsockname()[1]]
    return ["--config_file", tiny.ROOT / f"recipes/accelerate/{config}.yaml", "--num_processes", processes, *address]


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output
