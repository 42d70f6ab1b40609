"""Short runs in this process."""

import pytest

from uptrain.engine.trainer import Trainer
from uptrain.report.metrics import read_metrics
from uptrain.settings import TrainSettings
from uptrain.training import train


def run(model, data, out="out", **options):
    options = {"tokens": 1280, "seq_len": 32, "batch_tokens": 128, "learning_rate": 3e-3} | options
    return train(TrainSettings(model=model, data=data, out=out, **options)).out


def interrupt(monkeypatch, at, *arguments, **options):
    real = Trainer.step

    def step(self, number, *rest):
        if number == at:
            raise KeyboardInterrupt
        return real(self, number, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", step)
        run(*arguments, **options)


def column(out, name):
    return [metrics[name] for metrics in read_metrics(out) if name in metrics]
