"""The verdict at length, on a model with windows and sinks."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny
from uptrain.checkpoint.config import context_of, parse_config
from uptrain.checkpoint.loading import load_model
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.manifest import MANIFEST, Manifest, Source, Stage
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.checkpoint.sizing import Size
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.evaluation.cache_size import kv_values
from uptrain.evaluation.reach import reach_of
from uptrain.evaluation.subject import Subject
from uptrain.evaluation.writing import Prompt, Writer
from uptrain.report.results import Reach
from uptrain.report.verdict import reach_note
from uptrain.runtime.launch import Launch
from uptrain.settings import ConvertSettings, EvalSettings
from uptrain.targets.choice import chosen

CPU = torch.device("cpu")
WINDOW, MADE_FOR = 16, 320


def granite_swa(context=2048):
    shape = tiny.model().config.to_dict()
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = AutoConfig.for_model(
        "granite_swa",
        **{key: shape[key] for key in (*keys, "bos_token_id", "eos_token_id", "pad_token_id")},
        num_key_value_heads=tiny.HEADS,
        max_position_embeddings=context,
        attention_multiplier=tiny.HEAD_DIM**-0.5,
        sliding_window=WINDOW,
        layer_types=["sliding_attention", "full_attention"],
    )
    return tiny._randomised(AutoModelForCausalLM.from_config(config), seed=0)


@pytest.fixture
def windowed(tmp_path):
    folder = tiny.save(granite_swa(), tmp_path / "windowed")
    stage = Stage(command="convert", settings={"method": "fit", "window": WINDOW, "context": MADE_FOR})
    (folder / MANIFEST).write_text(Manifest(source=Source(model="source"), stages=[stage]).model_dump_json())
    return folder


@torch.no_grad()
def test_windows_are_scored_and_sized_at_the_context_of_their_conversion(windowed, data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("uptrain.evaluation.perplexity.WINDOW", 32)
    source = tiny.save(tiny.model(max_position_embeddings=2048), tmp_path / "source")
    options = {"tasks": "kl,long_perplexity,recall", "windows": 2, "limit": 6, "data_dir": data_dir}
    results = evaluate(EvalSettings(models=[windowed, source], out="eval", **options))
    ours, full = results.models
    assert results.reach == Reach(context=MADE_FOR, longest=MADE_FOR)
    assert ours.kv_bytes_per_token == full.kv_bytes_per_token
    assert ours.cache_share(full) == (WINDOW + MADE_FOR) / (2 * MADE_FOR)
    assert {answer.length for answer in ours.scores["recall"].answers} == {256, MADE_FOR}
    assert full.scores["kl"].value > 0 and reach_note(results).endswith("which covers the context.")
    shorter = results.model_copy(deep=True)
    del shorter.models[0].scores["long_perplexity"].windows[2:]
    assert reach_note(shorter).endswith("reaches only 80.")

    ids = torch.tensor(tiny.tokenizer()((data_dir / "wikitext2/wiki.test.raw").read_text()).input_ids[:MADE_FOR])
    losses = functional.cross_entropy(tiny.load(windowed)(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    expected = {end: losses[end - 33 : end - 1].mean().item() for end in range(40, MADE_FOR + 1, 40)}
    assert {each.position: each.mean for each in ours.scores["long_perplexity"].windows} == pytest.approx(expected)


@torch.no_grad()
def test_the_measured_cache_is_the_planned_one_and_what_a_long_text_leaves():
    model, lengths = granite_swa(), [1, 2, 3, WINDOW, WINDOW + 1, 100]
    assert kv_values(model, lengths) == [*map(Size.of(model.config.to_dict()).cached_values, lengths)]
    ids = torch.ones(1, 99, dtype=torch.long)
    layers = model.generate(ids, max_new_tokens=1, return_dict_in_generate=True).past_key_values.layers
    held = sum(layer.keys.numel() + layer.values.numel() for layer in layers)
    assert kv_values(model, [100]) == [held + kv_values(model, [1])[0]]


@pytest.mark.parametrize("family", ["granite_swa", "gpt_neox", "gpt2"])
def test_questions_that_share_a_text_read_it_once_and_get_the_answers_of_whole_prompts(family, tmp_path):
    stock = granite_swa() if family == "granite_swa" else tiny.model(family)
    model = load_model(open_checkpoint(locate(str(tiny.save(stock, tmp_path / "model")))), torch.float32, CPU)
    prompts = [Prompt(tuple(range(1, 41)), ending, 6) for ending in ((50,), (60, 61, 62), (70, 71))]
    prompts += [Prompt((5, 6, 7), (), 6), Prompt(tuple(range(9, 30)), (), 4)]
    read = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].shape[1]))
    answers = dict(Writer(model, tiny.tokenizer()).answers(prompts, batch_size=None))
    for number, prompt in enumerate(prompts):
        whole = stock.generate(torch.tensor([prompt.ids]), max_new_tokens=prompt.answer_tokens)[0, len(prompt.ids) :]
        assert answers[number].ids + [0] * answers[number].stopped == whole.tolist()
    assert sum(tokens >= 40 for tokens in read) == 1


def test_the_reach_stops_at_time_or_memory_and_knows_which(tmp_path, monkeypatch):
    model = tiny.save(tiny.model(max_position_embeddings=10**6), tmp_path / "model")
    subjects = [Subject(open_checkpoint(locate(str(model))), EvalSettings(models=[model], out="o"), Launch(CPU))]
    monkeypatch.setattr("uptrain.evaluation.reach.free_memory", lambda _: 2**40)
    assert reach_of(subjects, None) == Reach(context=10**6, longest=2**18, limit="time")
    assert reach_of(subjects, 10**6) == Reach(context=10**6, longest=10**6)
    monkeypatch.setattr("uptrain.evaluation.reach.free_memory", lambda _: 2**28)
    assert reach_of(subjects, 10**6) == Reach(context=10**6, longest=2**15, limit="memory")
    with pytest.raises(UserError, match="more than the models' context"):
        reach_of(subjects, 2**20)


def test_the_reach_is_that_of_a_stretched_context(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
    model = tiny.save(tiny.model(max_position_embeddings=64, rope_parameters=rope), tmp_path / "model")
    subject = Subject(open_checkpoint(locate(str(model))), EvalSettings(models=[model], out="o"), Launch(CPU))
    assert reach_of([subject], None) == Reach(context=256, longest=256)
    assert Size.of(tiny.config_of(model)).context == 256
    cut = chosen(ConvertSettings(model=model, window=32, context=32), tiny.config_of(model))[1].config()
    assert context_of(parse_config(cut)) == Size.of(cut).context == 32


def test_under_linear_scaling_the_reach_is_what_the_conversion_was_made_for(windowed, tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 100.0, "factor": 8.0}
    source = tiny.save(tiny.model(max_position_embeddings=64, rope_parameters=rope), tmp_path / "source")
    settings = EvalSettings(models=[source, windowed], out="o")
    subjects = [Subject(open_checkpoint(locate(str(each))), settings, Launch(CPU)) for each in (source, windowed)]
    assert reach_of(subjects, None) == Reach(context=MADE_FOR, longest=MADE_FOR)
    assert [reach_of(subjects[:1], asked).longest for asked in (None, 512)] == [64, 512]


def test_a_model_writes_enough_for_a_long_text_and_no_more_windows_are_scored(windowed, monkeypatch):
    monkeypatch.setattr("uptrain.evaluation.perplexity.WINDOW", 32)
    options = {"models": [windowed], "text": "self", "windows": 2}
    short, both = (
        evaluate(EvalSettings(tasks=tasks, out=f"eval{len(tasks)}", **options)).models[0].scores
        for tasks in ("perplexity", "perplexity,long_perplexity")
    )
    assert both["long_perplexity"].windows[-1].position == MADE_FOR
    assert both["perplexity"].count == short["perplexity"].count


def test_recall_goes_out_to_the_reach_unless_its_lengths_are_named():
    usual, named = (EvalSettings(models=["m"], out="o", **options) for options in ({}, {"suite": "quick"}))
    assert usual.recall_lengths_up_to(32_768) == [256, 1024, 4096, 16_384, 32_768]
    assert usual.recall_lengths_up_to(2048) == [256, 1024, 2048]
    assert named.recall_lengths_up_to(32_768) == [256, 1024]
