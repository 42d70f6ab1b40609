import json
from pathlib import Path

import pytest
import torch

from tests import tiny
from uptrain.data.records import Chat
from uptrain.errors import UserError
from uptrain.evaluation import evaluate
from uptrain.evaluation.chat import fault_of, read_prompts
from uptrain.evaluation.writing import Written
from uptrain.settings import EvalSettings

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<reply>' if add_generation_prompt }}"
VARIED = list(range(100, 200))


def chat_model(folder, always=None):
    """With `always`, it writes only that token."""
    model = tiny.model("phi", max_position_embeddings=256)
    if always is not None:
        model.lm_head.bias.data[always] = 100
    tiny.save(model, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize(
    ("ids", "stopped", "must_stop", "fault"),
    [
        (VARIED, True, True, None),
        (VARIED * 2, True, True, None),
        (VARIED, False, True, "never stops"),
        (VARIED, False, False, None),
        (VARIED + VARIED[:25] * 4, False, True, "loops"),
        ([7] * 50, True, False, "loops"),
        ([], True, True, "is empty"),
    ],
)
def test_faults(ids, stopped, must_stop, fault):
    assert fault_of(Written(ids, stopped), "a" * len(ids), must_stop) == fault


def test_white_space_is_no_answer():
    assert fault_of(Written([7], stopped=True), "\n", must_stop=True) == "is empty"


def test_the_users_prompts_and_ours_are_answered_through_the_template_and_faults_counted(tmp_path):
    models = [chat_model(tmp_path / name, always) for name, always in (("first", None), ("mute", 0), ("stuck", 70))]
    Path("mine.txt").write_text("\nIs <b>this</b> bold?\n")
    options = {"tasks": "chat", "prompts": "mine.txt", "limit": 2, "answer_tokens": 48}
    results = evaluate(EvalSettings(models=models, out="eval", **options))
    first, mute, stuck = (model.scores["chat"] for model in results.models)
    assert (first.count, first.total, first.prompts["chat"]) == (3, 17, "<user>Is <b>this</b> bold?<reply>")
    ids = tiny.tokenizer().encode(first.prompts["chat"])
    own = tiny.load(models[0]).generate(torch.tensor([ids]), max_new_tokens=48)[0, len(ids) :]
    assert first.answers[0].response == tiny.tokenizer().decode(own, skip_special_tokens=True)
    assert [{answer.fault for answer in score.answers} for score in (mute, stuck)] == [{"is empty"}, {"loops"}]
    page = Path("eval/report.html").read_text()
    assert "Is &lt;b&gt;this&lt;/b&gt; bold?" in page and stuck.answers[0].response in page
    assert ["3", "0", "0"] in [line.split()[-3:] for line in str(results).splitlines() if "stuck" in line]


def test_a_prompt_keeps_its_tools_and_one_that_a_template_refuses_is_named_before_any_scoring(tmp_path, caplog):
    model, turn = chat_model(tmp_path / "model"), {"role": "user", "content": "hi \ud83d"}
    strict = "{{ raise_exception('one turn only') if messages[1:] }}{{ tools[0].name if tools }}"
    (model / "chat_template.jinja").write_text(strict + TEMPLATE)
    options = {"models": [model], "prompts": "p.jsonl", "limit": 1, "answer_tokens": 2, "out": "eval"}
    Path("p.jsonl").write_text(json.dumps({"messages": [turn, turn]}))
    with pytest.raises(UserError, match=r"p\.jsonl.* line 1: .*one turn only"):
        evaluate(EvalSettings(tasks="recall,chat", **options))
    assert "Running" not in caplog.text
    Path("p.jsonl").write_text(json.dumps({"messages": [turn], "tools": [{"name": "clock"}]}))
    score = evaluate(EvalSettings(tasks="chat", **options)).models[0].scores["chat"]
    assert score.prompts["chat"] == "clock<user>hi ?<reply>"


def test_a_base_model_has_no_chat_task_but_continues_the_users_prompts(source):
    with pytest.raises(UserError, match="chat needs models with a chat template"):
        evaluate(EvalSettings(models=[source], out="eval", tasks="chat"))
    Path("mine.txt").write_text("the old cat\nthe dog")
    options = {"tasks": "recall", "limit": 1, "prompts": "mine.txt"}
    score = evaluate(EvalSettings(models=[source], out="eval", **options)).models[0].scores["chat"]
    assert (score.prompts["chat"], score.count, score.value) == ("the old cat", 2, 1)


def test_prompts_are_read_from_logged_chats_and_bad_ones_refused(tmp_path):
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    file = tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "user", "completion": "x"}, {"messages": turns}])
    assert read_prompts(file) == [Chat(turns[1:2]), Chat(turns[:2])]
    alpaca = {"instruction": "Capital?", "input": "France", "output": "Paris", "text": "Capital? France Paris"}
    assert read_prompts(tiny.write_jsonl(file, [alpaca]))[0].turns[0]["content"] == "Capital?\n\nFrance"
    with pytest.raises(UserError, match="line 1: expected"):
        read_prompts(tiny.write_jsonl(file, [{"question": "a"}]))
    with pytest.raises(UserError, match="line 2: expected"):
        read_prompts(tiny.write_jsonl(file, [{"prompt": "a"}, {"messages": turns[2:]}]))
    with pytest.raises(UserError, match=r"Give a \.txt file"):
        read_prompts(tmp_path / "missing.txt")
