"""Converting a tiny model, and measuring what that cost."""

import torch

from tests import tiny
from uptrain.convert import convert
from uptrain.convert.fit.effort import PLANS
from uptrain.settings import ConvertSettings


def shaped(source, out, **options):
    return convert(ConvertSettings(model=source, out=out, **options)).out


def grouped(source, groups, out=None, **options):
    return shaped(source, out, groups=groups, **options)


def fit_briefly(monkeypatch, plan):
    monkeypatch.setitem(PLANS, "default", plan)
    monkeypatch.setattr("uptrain.convert.job._track", lambda *_: None)  # W&B takes longer than these fits.


@torch.no_grad()
def divergence(folder, source, **inputs):
    """KL from the source, on random tokens if there are no inputs."""
    models = map(tiny.load, (folder, source))
    predicted, wanted = ((each(**inputs).logits if inputs else tiny.logits(each)).log_softmax(-1) for each in models)
    return (wanted.exp() * (wanted - predicted)).sum(-1).mean().item()
