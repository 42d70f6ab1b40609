"""Text that a model learned from is never scored, in whatever shape it comes."""

import json
import random
import textwrap
from pathlib import Path

import pytest

from tests import tiny
from tests.conversions import grouped
from tests.training.runs import run
from uptrain.errors import UserError
from uptrain.evaluation import evaluate, perplexity
from uptrain.settings import EvalSettings

TEXTS = tiny.sentences(100)
LEARNED, FRESH = TEXTS[20:], tiny.sentences(20, seed=1)
SHAPES = {
    "lines": "\n".join(LEARNED),
    "a part": "\n".join(LEARNED[30:35]),
    "shuffled": "\n\n".join(random.Random(0).sample(LEARNED, len(LEARNED))),
    "wrapped": "\r\n".join(textwrap.wrap(" ".join(LEARNED).upper(), 30)),
    "repeated": "\n".join(LEARNED[:10] * 5),
}


def records(name, texts):
    return tiny.write_jsonl(Path(name), [{"text": text} for text in texts])


def trained_on(model, texts):
    return run(model, records("train.jsonl", texts), tokens=8192, seq_len=64, batch_tokens=4096)


@pytest.fixture
def scored(monkeypatch):
    """The text that a model is given for perplexity."""
    real, windows = perplexity.logits_of, []
    monkeypatch.setattr(perplexity, "logits_of", lambda model, inputs: (windows.append(inputs), real(model, inputs))[1])

    def text_of(model, **options):
        evaluate(EvalSettings(models=[model], out="eval", tasks="perplexity", windows=1000, **options))
        return tiny.tokenizer().decode([token for each in windows for token in each["input_ids"].flatten().tolist()])

    return text_of


def test_the_training_text_is_refused_in_any_shape(converted, scored):
    trained = trained_on(converted, TEXTS)
    Path("train.jsonl").unlink()
    for name, text in SHAPES.items():
        Path(f"{name}.txt").write_text(text)
        with pytest.raises(UserError, match=f"trained on {name}"):
            scored(trained, text=f"{name}.txt")


def test_only_the_fresh_part_of_a_mixed_text_is_scored(converted, scored):
    text = scored(trained_on(converted, TEXTS), text=records("mixed.jsonl", [*LEARNED[:9], *FRESH, *LEARNED[9:20]]))
    assert not any(each in text for each in LEARNED) and sum(each in text for each in FRESH) > 8


def test_a_renamed_copy_is_scored_on_its_held_out_part(converted, scored):
    text = scored(trained_on(converted, TEXTS), text=records("test.jsonl", TEXTS))
    assert TEXTS[0] in text and not any(each in text for each in LEARNED)


def test_fresh_text_with_the_same_template_is_scored_whole(converted, scored):
    opening = "You are a helpful assistant, who answers briefly, politely, and always in the language of the question. "
    trained = trained_on(converted, [opening + text for text in TEXTS[:40]])
    text = scored(trained, text=records("test.jsonl", [opening + text for text in FRESH]))
    assert all(each in text for each in FRESH)


def test_calibration_text_is_remembered_through_later_stages(source, scored):
    fitted = grouped(source, 2, out="fitted", calibration=records("fit.jsonl", TEXTS), effort="quick")
    Path("copy.txt").write_text(SHAPES["lines"])
    with pytest.raises(UserError, match="fitted or trained on"):
        scored(grouped(trained_on(fitted, FRESH), 1, out="again"), text="copy.txt")


def test_test_sets_that_were_trained_on_are_refused(converted, data_dir, scored):
    problems = [{"question": question, "answer": "#### 1"} for question in LEARNED[:20]]
    (data_dir / "gsm8k/test.jsonl").write_text("\n".join(map(json.dumps, problems)))
    (data_dir / "wikitext2/wiki.test.raw").write_text(SHAPES["lines"])
    trained = trained_on(converted, TEXTS)
    for task, named in (("perplexity", "WikiText"), ("gsm8k", "gsm8k"), ("gsm8k_loss", "gsm8k_loss")):
        with pytest.raises(UserError, match=f"trained on .*{named}"):
            evaluate(EvalSettings(models=[trained], out="eval", tasks=task, data_dir=data_dir))
