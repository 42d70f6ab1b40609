"""A chat model's own text, its drills, and the loss on its turns."""

import copy
import re
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

from tests import tiny
from tests.conversions import grouped
from tests.data.test_drills import LENGTH
from tests.training.runs import column, interrupt, run
from uptrain.checkpoint.manifest import read_manifest
from uptrain.data.chats import ChatForm
from uptrain.data.conversations import Conversation
from uptrain.data.curriculum import Curriculum
from uptrain.data.drills import ChatDrills
from uptrain.data.exercises import write_exercises
from uptrain.data.generated import generate_documents, sample
from uptrain.data.packed import NO_LABEL, Packed
from uptrain.data.records import Chat
from uptrain.data.store import TokenStore, unmarked, write_store
from uptrain.data.tokens import IGNORED, tokenised
from uptrain.engine.losses import token_weights
from uptrain.errors import UserError
from uptrain.training.corpus import Corpus

TURNS = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<|end|>\n{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}<a>{% endif %}"
WITH_A_THOUGHT = TURNS + "{% if add_generation_prompt %}<a><think>{% endif %}"
LIKE_LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
)


@cache
def chatty(template=TEMPLATE, bos=False):
    tokenizer = copy.deepcopy(tiny.tokenizer(bos))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = template
    return tokenizer


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.fixture
def ends_turns(monkeypatch):
    """A random model would end a turn too seldom, and at random."""
    end = chatty().convert_tokens_to_ids("<|end|>")

    def drawn(logits, uniform):
        return sample(logits[:, 1:end], uniform).add(1).where(uniform % 0.01 > 0.001, end)

    monkeypatch.setattr("uptrain.data.generated.sample", drawn)


@pytest.fixture
def chat_model(tmp_path):
    tiny.model(max_position_embeddings=1024).save_pretrained(tmp_path / "source")
    chatty().save_pretrained(tmp_path / "source")
    return grouped(tmp_path / "source", 2, out=tmp_path / "converted")


def chats_file(user_sentences, count=100):
    asked = (" ".join(tiny.sentences(user_sentences, seed)) for seed in range(count))
    return tiny.write_jsonl(Path("chats.jsonl"), [{"messages": turns(text, "42")} for text in asked])


@pytest.mark.usefixtures("ends_turns")
def test_every_other_text_of_self_is_a_chat_that_keeps_to_the_template():
    texts = list(generate_documents(tiny.model(), chatty(), 6 * 200, 200, "training", assistant_only=True))
    for marked in texts[::2]:
        *whole, _ = chatty().decode(unmarked(marked)).split("<|end|>")
        assert len(whole) > 3 and [turn.lstrip()[:3] for turn in whole] == (["<u>", "<a>"] * 99)[: len(whole)]
        answers = "".join(turn.removeprefix("\n<a>") + "<|end|>" for turn in whole[1::2])
        assert chatty().decode(marked[marked < IGNORED]).startswith(answers)
    assert not any("<u>" in chatty().decode(ids) for ids in texts[1::2])


def test_the_token_that_ends_an_answer_is_the_assistants_even_where_a_template_puts_a_space_before_it():
    tokenizer = chatty(LIKE_LLAMA_2)
    chat = Conversation(ChatForm.of(tokenizer), lambda: "the cat")
    assert chat.following(tokenizer.eos_token_id)[0] == tokenizer.eos_token_id
    assert chat.is_assistants[len(chat.opening)] and sum(chat.is_assistants) == 1


@pytest.mark.usefixtures("ends_turns")
@pytest.mark.parametrize("bos", [False, True])
def test_half_of_each_kind_of_exercise_is_asked_for_in_a_chat(bos, tmp_path):
    tokenizer, kinds = chatty(bos=bos), ["arithmetic", "code", "languages"] * 2
    texts = tokenizer.batch_decode(write_exercises(tiny.model(), tokenizer, kinds, 160, 0, tmp_path))
    assert all(re.match(r"<\|endoftext\|>" * bos + r"<u>[^<]+<\|end\|>\n<a>", text) for text in texts[:3])
    assert not any("<u>" in text for text in texts[3:])


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("drill", [ChatDrills.lookups, ChatDrills.choices])
def test_a_drills_answer_is_the_end_of_an_assistants_turn(drill, bos):
    tokenizer = chatty(bos=bos)
    prose = np.resize(tokenizer(" ".join(tiny.sentences(100))).input_ids[1:], LENGTH)
    for seed in range(4):
        window = drill(ChatDrills(prose, ChatForm.of(tokenizer), Random(seed)))
        assert len(window.token_ids) == LENGTH
        assert tokenizer.decode(window.token_ids).startswith("<|endoftext|>" * bos + "<u>")
        edges = np.flatnonzero(np.diff(window.answers.roll(1), prepend=False)).tolist()
        assert len(edges) > 4
        for start, stop in zip(edges[::2], edges[1::2], strict=False):
            before, answer, after = map(tokenizer.decode, window.token_ids.tensor_split([start, stop]))
            assert before.rfind("<a>") > before.rfind("<u>") and after.startswith("<|end|>")
            if key := re.findall(r"What goes with (.*?)\?", before)[-1:]:
                assert re.search(rf"{key[0]}\W[^\n;.]{{0,20}}{answer}", before)


def test_half_of_the_lookups_and_choices_are_chats_and_none_where_the_template_is_of_no_use():
    prose = Packed.document(torch.tensor(np.resize(chatty()(tiny.sentences(1)[0]).input_ids, 256)))

    def chats(tokenizer):
        curriculum = Curriculum(tokenizer, 0.5, 512, 0)
        made = {number: curriculum.sequence(number, prose, np.ones((1, 256), np.int32)) for number in range(40)}
        return [curriculum.kind(n) for n, each in made.items() if "<u>" in tokenizer.decode(each.token_ids)]

    assert chats(chatty()) == ["lookups", "choices"] * 2
    assert not chats(chatty("<u>" * 99 + TEMPLATE)) and not chats(chatty("<u>{{ raise_exception('No') }}"))


def test_a_templates_date_does_not_follow_the_clock():
    dated = "{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}"
    assert ChatForm.of(chatty(dated + TEMPLATE)).opening == "26 Jul 2024<u>"


@pytest.mark.parametrize(
    ("template", "learned"),
    [
        (TEMPLATE, "a dog<|end|>slowly<|end|>"),
        (WITH_A_THOUGHT, "a dog<|end|>slowly<|end|>"),
        (LIKE_LLAMA_2, " a dog <|endoftext|> slowly <|endoftext|>"),
    ],
    ids=["usual", "thought", "llama 2"],
)
def test_only_the_answers_and_their_ends_have_a_loss(template, learned, tmp_path):
    tokenizer, documents = chatty(template), [Chat(turns("the cat", "a dog", "and then", "slowly")), "a river"]
    write_store(tmp_path, tokenised(documents, tokenizer, assistant_only=True))
    store, (chat, plain) = TokenStore(tmp_path), tokenised(documents, tokenizer)
    assert store.ids.tolist() == [*chat, *plain]
    batch = store.packed([0], len(chat) - 1)
    assert tokenizer.decode(batch.labels[batch.labels != NO_LABEL]) == learned
    assert token_weights(batch).equal((batch.labels != NO_LABEL).float())
    assert token_weights(store.packed([len(chat)], len(plain) - 1)).all()


@pytest.mark.parametrize("opening", [[], [0]])
def test_every_document_that_fits_in_a_sequence_is_whole_in_one(opening, tmp_path):
    documents = [np.arange(100 * n, 100 * n + Random(n).randint(1, 24)) for n in range(1, 60)]
    write_store(tmp_path, documents)
    store = TokenStore(tmp_path)
    rows = [store.packed([start], 16).opened_by(opening) for start in store.starts_for_whole_documents(16, opening)]
    rows = [row.token_ids.numpy() for row in rows]
    assert set(np.concatenate(rows)) - {0} == set(store.ids)
    assert all(any(set(ids) <= set(row) for row in rows) for ids in documents if len(ids) <= 16 - len(opening))


def test_sequences_grow_to_hold_the_chats_and_a_cut_is_announced(chat_model, caplog, monkeypatch):
    data, options = chats_file(11), {"seq_len": None, "batch_tokens": 1024, "tokens": 2048, "drills": 0}
    seen, real = [], Corpus.batch
    monkeypatch.setattr(Corpus, "batch", lambda *arguments: (seen.append(real(*arguments)), seen[-1])[1])
    assert read_manifest(run(chat_model, data, **options)).stages[-1].settings["seq_len"] == 512
    assert all(chatty().decode(row).startswith("<u>") for batch in seen for row in batch.token_ids.view(-1, 512))
    assert "are longer than" not in caplog.text
    run(chat_model, data, "short", **options | {"seq_len": 128})
    assert "are longer than a sequence of 128 tokens" in caplog.text


@pytest.mark.parametrize("method", [{"loss": "distill"}, {"loss": "ce"}, {"weights": "adapters"}], ids=str)
def test_a_run_on_the_assistants_turns_survives_steps_without_any_and_resumes(method, chat_model, monkeypatch):
    data, options = chats_file(4), method | {"drills": 0, "batch_tokens": 32, "tokens": 512}
    straight = run(chat_model, data, "straight", assistant_only=True, **options)
    assert min(column(straight, "loss")) == 0 < max(column(straight, "loss"))
    interrupt(monkeypatch, 5, chat_model, data, assistant_only=True, save_every=4, **options)
    with pytest.raises(UserError, match="assistant_only was True"):
        run(chat_model, data, **options)
    tiny.assert_same_weights(run(chat_model, data, assistant_only=True, **options), straight)


def test_assistant_only_needs_a_template(converted, corpus):
    with pytest.raises(UserError, match="needs a chat template"):
        run(converted, corpus, assistant_only=True)


def test_assistant_only_says_when_there_are_no_chats(chat_model, corpus, caplog):
    run(chat_model, f"{corpus}=1,self=1", assistant_only=True)
    assert caplog.text.count("has no chats") == 1
