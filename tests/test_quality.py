"""Real models through a short fit and a short training. The limits are a little worse than what they reach today."""

import shutil
from random import Random

import pytest
import torch
from transformers import AutoTokenizer

from tests import tiny
from tests.conversions import divergence, fit_briefly, shaped
from uptrain.checkpoint.manifest import read_manifest
from uptrain.convert.fit.effort import Plan
from uptrain.settings import TrainSettings
from uptrain.training import train

TEXT = "licence.txt"
OTHER_TEXT = (
    "The river rises in the hills north of the town and flows south for forty miles before it meets the sea. In spring "
    "the melting snow makes it wide and fast, and the farmers move their sheep to higher ground. The old stone bridge "
    "was built in 1820, after a flood had carried away the wooden one, and it is still the only place where a cart can "
    "cross. Travellers used to stop at the inn beside it, where the landlord kept a book of everyone who had stayed."
)
KEYS = ("falcon", "garden", "hammer", "island", "kettle", "marble", "pencil", "violin")


@pytest.fixture(autouse=True)
def text(isolated):
    shutil.copyfile(tiny.ROOT / "LICENSE", TEXT)


def reachable(name):
    try:
        return tiny.load(name)
    except OSError as error:
        pytest.skip(f"from_pretrained can't reach {name}: {error}")


def recalled(model, tokenizer):
    """How many of 16 codes come back by their keys, in a wording that no drill has."""
    count = 0
    for random in map(Random, range(2)):
        codes = {key: str(random.randrange(10_000, 100_000)) for key in KEYS}
        text = "".join(f"The code for {key} is {code}.\n" for key, code in codes.items()) + OTHER_TEXT
        answers = []
        for key in random.sample(KEYS, len(KEYS)):
            text += f"\nAs stated, the code for {key} is "
            answers.append(slice(*(len(tokenizer(each).input_ids) - 1 for each in (text, text + codes[key]))))
            text += codes[key]
        ids = tokenizer(text, return_tensors="pt").input_ids
        right = model(ids).logits[0, :-1].argmax(-1) == ids[0, 1:]
        count += sum(right[answer].all().item() for answer in answers)
    return count


def test_half_the_cache_keeps_predictions_and_recall(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M"
    reachable(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    fit_briefly(monkeypatch, Plan(window=192, held_out=1, calibration=9, steps=9))
    fitted = shaped(name, "fitted", cache="50%", calibration=TEXT, context=512)
    trained = train(TrainSettings(model=fitted, data=TEXT, tokens=1536, seq_len=192, batch_tokens=192, out="out")).out
    with torch.no_grad():
        kl = divergence(trained, name, input_ids=tokenizer(OTHER_TEXT, return_tensors="pt").input_ids)
        recall = recalled(tiny.load(trained), tokenizer)
    assert kl < 0.25 and recall >= 11  # The source recalls 13.


@torch.no_grad()
def sink_sizes(model):
    """Of every fifth token as the first, over the median. The sink has formed after three blocks."""
    states = model.base_model(torch.arange(0, 50_277, 5)[:, None], output_hidden_states=True, use_cache=False)
    sizes = states.hidden_states[3].norm(dim=-1).flatten()
    return sizes / sizes.median()


def test_first_tokens_that_the_closed_form_loses_become_the_sink_again(monkeypatch):
    name = "EleutherAI/pythia-70m"
    wanted = sink_sizes(reachable(name))
    fit_briefly(monkeypatch, Plan(window=64, held_out=2, calibration=18, steps=40))
    fitted = shaped(name, "fitted", groups=2, calibration=TEXT)
    results = read_manifest(fitted).stages[0].results
    lost, kl = results["lost_first_tokens"], results["held_out_kl"]
    assert results["kept"] == "refined" and kl["refined"] < 0.7
    assert lost["before"] > 20 and lost["after"] == 0
    assert not ((wanted > 0.5) & (sink_sizes(tiny.load(fitted)) < 0.4 * wanted)).any()
