import bz2
import copy
import gzip
import json
import lzma
from compression import zstd

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests import tiny
from uptrain.data.faults import Skipped
from uptrain.data.identity import data_identity
from uptrain.data.records import Chat
from uptrain.data.sources import documents
from uptrain.data.tokens import hold_out, tokenised
from uptrain.errors import UserError

TEXTS = ["première ligne", "two\nlines", "a \u2028 separator"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
TABLE = ("id,text\n" + "".join(f'1,"{text}"\n' for text in TEXTS)).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl.gz", gzip.compress(LINES)),
        ("a.jsonl.bz2", bz2.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.jsonl.zst", zstd.compress(LINES)),
        ("renamed.jsonl", LINES.replace(b'"text"', b'"Content"')),
        ("a.csv", TABLE),
        ("excel.csv", b"\xef\xbb\xbf" + TABLE.replace(b",", b";").replace(b"\n", b"\r\n") + b";\r\n"),
        ("a.tsv.gz", gzip.compress(TABLE.replace(b",", b"\t"))),
        ("My data [1].JSONL", LINES.rstrip()),
        ("windows.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
        ("array.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode()),
        ("powershell.jsonl", LINES.decode().encode("utf-16")),
        ("pasted.jsonl", b"```json\n// Notes\n" + LINES.replace(b"}", b",},") + b"```"),
        ("pasted.json", b"// Notes\n[" + LINES.replace(b"}", b"},") + b"]"),
        ("titled.csv", b"sep=;\nA report, by us;\n\n" + TABLE.replace(b",", b";")),
        ("pasted.csv", b"```csv\n" + TABLE.replace(b",", b", ") + b"```"),
        ("gaps.jsonl", b'{"text": null}\n{"text": " "}\n' + LINES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(documents(name)) == TEXTS


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.table({"text": [*TEXTS, None], "id": range(4)}), "a.parquet")
    assert list(documents("a.parquet")) == TEXTS


def test_plain_text_is_the_same_from_windows(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert list(documents("a.txt")) == ["one\ntwo"]


@pytest.mark.parametrize("data", ["corpus", "corpus/**/*.jsonl"])
def test_folders_and_globs_take_documents_from_every_file_in_turn(data, tmp_path):
    for name in ("a", "deeper/b"):
        tiny.write_jsonl(tmp_path / f"corpus/{name}.jsonl", [{"text": name}] * 3)
    (tmp_path / "corpus/README.md").write_text("About this corpus")
    found = list(documents(data))
    assert len(found) == 6 and set(found[:2]) == {"a", "deeper/b"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.txt", "tea\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl", b'{"text": ' + b"[" * 10**6, "nesting too deep"),
        ("a.jsonl", b'{"messages": [{"role": "user", "x": %b%b}]}' % (b"[" * 2000, b"]" * 2000), "line 1: the nesting"),
        ("a.csv", b"text,text\na,b", 'two columns are called "text"'),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"id": "1", "story": "a"}', 'line 1: each record needs one "text" field, but it has id, story'),
        ("a.jsonl", b'{"body": "a", "code": "b"}', "DATA#FIELD"),
        ("a.csv", b"one sentence\nand another", "the header"),
        ("a.csv", b"id,text\n1,fine\n2,one, two", "line 3: 3 cells"),
        ("a.csv", b'text\n"never closed\nmore', "line 3: unexpected end"),
        ("a.jsonl", b'{"messages": ["a"]}', 'line 1: "messages" must be a list of objects'),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "truncated"),
        ("a.jsonl.zst", zstd.compress(LINES)[:-5], "truncated"),
        ("a.jsonl", b'{"code": "en", "sentence": "the cat"}', 'in the longer "sentence"'),
        ("a.tsv", b'id\ttext\n1\t"So it began\n2\tA nail of 3"\n', "quote mark joins"),
        ("a.json", b'[{"text": "a"},', "one array"),
        ("a.jsonl", b'{"messages": "hello"}', "not JSON"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ("a.parquet", b"PAR1", "truncated"),
        ("a.docx", b"PK", "format of a.docx is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_their_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(documents(name))


def test_identity_follows_the_content(corpus):
    before = data_identity(str(corpus))
    corpus.touch()
    assert data_identity(str(corpus)) == before
    corpus.write_text(corpus.read_text().replace("cat", "dog"))
    assert data_identity(str(corpus)) != before


def test_held_out_documents_never_return_even_as_duplicates():
    split = hold_out(tokenised(tiny.sentences(2000) * 2, tiny.tokenizer()), "data")
    assert split.held_out and not {doc.tobytes() for doc in split.held_out} & {doc.tobytes() for doc in split.rest}


def test_one_long_document_is_split_between_held_out_and_training():
    split = hold_out(iter([np.arange(1000, dtype=np.int32)]), "data")
    assert [doc.tolist() for doc in (*split.held_out, *split.rest)] == [list(range(100)), list(range(100, 1000))]


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.parquet"])
def test_chats_go_through_the_models_template_and_gain_no_other_special_tokens(name, tmp_path):
    records = [{"messages": [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]}]
    tiny.write_jsonl(tmp_path / "chat.jsonl", records)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "chat.parquet")
    tokenizer = copy.deepcopy(tiny.tokenizer(bos=True))
    with pytest.raises(UserError, match="no chat template"):
        next(tokenised(documents(name), tokenizer))
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    (ids,) = tokenised(documents(name), tokenizer)
    assert tokenizer.decode(ids) == "<|endoftext|><user>the cat<assistant>a dog"
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(UserError, match="Roles must alternate"):
        next(tokenised(documents(name), tokenizer))


HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
CALLS = [{"role": "assistant", "content": "", "tool_calls": [{"arguments": {key: "x"}}]} for key in "ab"]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "arrow folder"])
@pytest.mark.parametrize(
    ("record", "document"),
    [
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]}, Chat(HELLO)),
        ({"messages": json.dumps(HELLO), "tools": [{"name": "clock"}]}, Chat(HELLO, [{"name": "clock"}])),
        (
            {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in HELLO]},
            Chat(HELLO),
        ),
        ({"messages": [turn | {"content": None} for turn in CALLS]}, Chat(CALLS)),
        ({"prompt": HELLO[:1], "completion": HELLO[1:]}, Chat(HELLO)),
        ({"prompt": "1 + 1 =", "completion": " 2"}, "1 + 1 = 2"),
        ({"instruction": "Add.", "input": "", "output": "2"}, "Add.\n\n2"),
        ({"input_ids": [5, 0, 7]}, (5, 0, 7)),
    ],
)
def test_each_kind_of_record_in_each_form(record, document, form, tmp_path):
    import datasets

    (tmp_path / "data").mkdir()
    if form == "jsonl":
        tiny.write_jsonl(tmp_path / "data/a.jsonl", [record])
    elif form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "data/a.parquet")
    else:
        datasets.Dataset(pyarrow.Table.from_pylist([record])).save_to_disk("data")
    assert list(documents("data")) == [document]


def test_ids_pass_unchanged_and_special_tokens_come_once():
    tokenizer = tiny.tokenizer(bos=True)
    given, marked, plain = tokenised([(5, 0, 7), "<|endoftext|>a cat<|endoftext|>", "a cat"], tokenizer)
    assert given.tolist() == [5, 0, 7] and marked.tolist() == plain.tolist()
    with pytest.raises(UserError, match="token ids run from 5 to 999"):
        next(tokenised([(5, 999)], tokenizer))


def test_a_folder_gives_its_code_only_if_that_is_all_and_never_our_own_output(tmp_path, caplog):
    for folder, mark in (("out.partial", "uptrain.lock"), ("out", "uptrain.json")):
        tiny.write_jsonl(tmp_path / f"data/{folder}/metrics.jsonl", [{"step": 1}]).with_name(mark).touch()
    (tmp_path / "data/tool.py").write_text("pass\n")
    assert list(documents("data")) == ["pass"]
    tiny.write_jsonl(tmp_path / "data/a.jsonl", [{"text": "prose"}])
    assert list(documents("data")) == ["prose"] and "not read, such as tool.py" in caplog.text


def test_any_field_can_be_named(tmp_path):
    tiny.write_jsonl(tmp_path / "C#/a.jsonl", [{"text": "one", "story": "two"}])
    assert [list(documents(data)) for data in ("C#", "C#/a.jsonl#story")] == [["one"], ["two"]]
    assert data_identity("C#/a.jsonl") != data_identity("C#/a.jsonl#story")


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n{"text": "b"}', "line 2"),
        ("a.jsonl", b'{"id": 1}\n{"text": "a"}\n{"text": "b"}', "line 1"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n{"text": "b"}', "line 2"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "' + b"long " * 30 + b'"}\n{"text": "b"}', "line 2"),
        ("a.json", b'[{"text": "a"},\n5,\n{"text": "b"}]', "item 2"),
        ("a.csv", b"id,text\n1,a\n2,one,two\n3,b", "line 3"),
        ("a.csv", b'id,text\n1,a\n2,"one"two\n3,b', "line 3"),
    ],
)
def test_reading_can_go_on_past_a_fault_and_names_it_once(name, content, place, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("uptrain.data.lines.MAX_LINE_CHARACTERS", 50)
    (tmp_path / name).write_bytes(content)
    assert list(documents(name, Skipped(name))) == ["a", "b"]
    assert len(caplog.messages) == 1 and f"{name}, {place}:" in caplog.text


def test_a_damaged_file_costs_only_itself(tmp_path, caplog):
    files = [tiny.write_jsonl(tmp_path / f"data/{name}.jsonl", [{"text": name}]) for name in "abc"]
    files[1].write_text("{broken")
    (tmp_path / "data/d.parquet").write_bytes(b"PAR1")
    assert sorted(documents("data", Skipped("data"))) == ["a", "c"] and "d.parquet can't be read" in caplog.text


def test_no_data_file_in_a_folder_is_passed_over(tmp_path):
    tiny.write_jsonl(tmp_path / "data/license.jsonl", [{"text": "a"}])
    assert list(documents("data")) == ["a"]
    (tmp_path / "data/b.jsonl").symlink_to("elsewhere")
    with pytest.raises(UserError, match=r"b\.jsonl is a link"):
        documents("data")


@pytest.mark.parametrize(
    ("on_system", "text"),
    [
        ("[{{ m.content }}]", "[Be brief.]<Hi>"),
        ("", "<Be brief.\n\nHi>"),
        ("{{ raise_exception('No') }}", "<Be brief.\n\nHi>"),
    ],
)
def test_a_system_turn_reaches_the_model_whatever_the_template_does_with_it(on_system, text):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    turn = "{% if m.role == 'system' %}" + on_system + "{% else %}<{{ m.content }}>{% endif %}"
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    (ids,) = tokenised([Chat([{"role": "system", "content": "Be brief."}, HELLO[0]])], tokenizer)
    assert tokenizer.decode(ids) == text


def test_a_project_is_read_as_code_and_a_corpus_without_its_scripts(tmp_path):
    (tmp_path / "data").mkdir()
    files = {"a.py": "x = 1\n" * 20, "requirements.txt": "torch", "package.json": '{"name": "a"}'}
    for name, content in files.items():
        (tmp_path / "data" / name).write_text(content)
    assert sorted(text[:5] for text in documents("data")) == ["torch", "x = 1"]
    (tmp_path / "data/package.json").write_text(json.dumps({"text": "words " * 99}))
    assert sorted(text[:5] for text in documents("data")) == ["torch", "words"]
