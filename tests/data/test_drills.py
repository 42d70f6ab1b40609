import re
from random import Random

import numpy as np
import pytest
import torch

from tests import tiny
from uptrain.data.curriculum import PROSE, Curriculum
from uptrain.data.drills import Drills
from uptrain.data.exercises import write_exercises
from uptrain.data.packed import Packed

LENGTH = 768


def drills(seed, text=None):
    ids = tiny.tokenizer()(text or " ".join(tiny.sentences(100))).input_ids
    return Drills(np.resize(ids, LENGTH), tiny.tokenizer(), Random(seed))


def answers_in(window):
    """Each whole answer, with the text before it."""
    edges = np.flatnonzero(np.diff(window.answers.roll(1), prepend=False)).tolist()
    return [
        tuple(map(tiny.tokenizer().decode, (window.token_ids[:a], window.token_ids[a:b])))
        for a, b in zip(edges[::2], edges[1::2], strict=False)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_a_lookup_is_answered_by_what_was_stated_for_its_key(seed):
    source = drills(seed)
    found = answers_in(source.lookups())
    for before, answer in found:
        key = max(source.words, key=lambda word: (before.rfind(word) + len(word), len(word)))
        assert re.search(rf"{key}\W[^\n;.]{{0,20}}{answer}", before), (key, answer)
    assert found


@pytest.mark.parametrize("seed", range(12))
def test_a_choice_is_answered_by_the_right_label(seed):
    found = answers_in(drills(seed).choices())
    for before, label in found:
        question = before.rpartition("\n\n")[2]
        (option,) = re.findall(rf"^\(?{label.strip()}[.):] (.*)$", question, re.MULTILINE)
        if numbers := re.match(r"What is (\d+) (\S+) (\d+)", question):
            a, b = int(numbers[1]), int(numbers[3])
            assert int(option) == (a + b if numbers[2] == "+" else a * b)
        elif listed := re.search(r"\[(.*)\]", question):
            assert option in listed[1].split(", ")
    assert len(found) > 3


def test_a_copied_span_was_seen_before():
    window = drills(0).copying()
    span, before = window.labels[window.answers], window.token_ids[: LENGTH // 2]
    assert len(span) > 50 and span.numpy().tobytes() in before.numpy().tobytes()


@pytest.mark.parametrize("text", ["猫が好き。" * 9, "1 2 3 " * 9, "a" * 99])
def test_text_without_words_still_gives_whole_windows(text):
    assert [len(window.token_ids) for window in (drills(0, text).lookups(), drills(0, text).choices())] == [LENGTH] * 2


def test_jumps_reach_the_context_and_never_pass_it():
    window = Packed.document(torch.zeros(64))
    jumped = np.stack([window.with_jump(4096, Random(seed)).positions for seed in range(200)])
    assert 4000 < jumped.max() < 4096 and ((np.diff(jumped) != 1).sum(1) <= 1).all() and jumped[:, -1].min() < 400
    assert (window.with_jump(64, Random(0)).positions == window.positions).all()


def test_the_model_goes_on_from_each_opening(tmp_path):
    model, kinds = tiny.model(max_position_embeddings=128), ["code", "code"]
    first, other = (write_exercises(m, tiny.tokenizer(), kinds, 128, 0, tmp_path) for m in (model, tiny.model(seed=1)))
    assert first.shape == (2, 128) and (first[:, :16] == other[:, :16]).all() and (first != other)[:, 100:].mean() > 0.5
    assert re.match(r"def |# Python|import re|class |function ", tiny.tokenizer().decode(first[0]))


@pytest.mark.parametrize("seed", range(20))
def test_a_jump_never_hides_where_a_document_starts(seed):
    random = Random(seed)
    packed = Packed.joined([Packed.document(torch.zeros(random.randint(1, 9))) for _ in range(6)])
    assert torch.equal(packed.with_jump(999, random).positions == 0, packed.positions == 0)


@pytest.mark.parametrize(("share", "sequences"), [(0.5, 64), (5 / 9, 37), (0.02, 700)])
def test_a_curriculum_has_its_share_of_drills_and_uses_each_exercise_once(share, sequences):
    curriculum, prose = Curriculum(tiny.tokenizer(), share, 512, 0), Packed.document(torch.arange(100, 164))
    kinds, asked = list(map(curriculum.kind, range(sequences))), curriculum.exercises(sequences)
    assert sequences - kinds.count(PROSE) == int(share * sequences) and len(set(kinds)) == 7
    exercises = np.arange(len(asked)).repeat(64).reshape(-1, 64)
    made = [curriculum.sequence(number, prose, exercises) for number in range(sequences)]
    assert {len(each.token_ids) for each in made} == {64} and 64 < max(each.positions.max() for each in made) < 512
    used = [(kind, each.token_ids[0].item()) for kind, each in zip(kinds, made, strict=True) if kind in asked]
    assert used == [(kind, number) for number, kind in enumerate(asked)]
    assert curriculum.exercises(10**9, most=12) == curriculum.exercises(10**3 * 50)[:10]
