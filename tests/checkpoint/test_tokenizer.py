import copy
import io
import json

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests import tiny
from tests.conversions import grouped
from tests.training.runs import run
from uptrain.checkpoint.loading import load_tokenizer
from uptrain.checkpoint.location import locate
from uptrain.checkpoint.reader import open_checkpoint
from uptrain.errors import UserError


def tokenizer_of(folder):
    return load_tokenizer(open_checkpoint(locate(str(folder))))


def test_a_lone_sentencepiece_model_splits_indents_as_sentencepiece_does(tmp_path):
    lines = [f"{'    ' * (1 + number % 2)}{text}" for number, text in enumerate(tiny.sentences(40))]
    options = {"model_type": "bpe", "vocab_size": tiny.VOCABULARY, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "num_threads": 1}
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=trained, allow_whitespace_only_pieces=True, **options
    )
    pieces = ModelProto.FromString(trained.getvalue())
    for piece in pieces.pieces:
        if set(piece.piece) == {"▁"}:  # As in Llama 2, these have low ids but are joined last.
            piece.score = -1e9
    tiny.model().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(pieces.SerializeToString())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    texts = [f"then:\n{line}" for line in lines]
    expected = sentencepiece.SentencePieceProcessor("tokenizer.model").encode(texts)
    assert tokenizer_of(tmp_path)(texts, add_special_tokens=False).input_ids == expected


def test_tokens_beyond_the_embedding_are_spelled_out(source, tmp_path):
    longer = copy.deepcopy(tiny.tokenizer(bos=True))
    longer.add_tokens(["<first>", "<second>", "<third>"])
    longer.add_special_tokens({"pad_token": "<pad>"})
    longer.chat_template = "{{ messages }}"
    longer.save_pretrained(source)
    loaded, text = tokenizer_of(source), "the <third> cat<pad>"
    assert len(loaded) == tiny.VOCABULARY and loaded.chat_template == longer.chat_template
    assert loaded(text).input_ids == tiny.tokenizer(bos=True)(text).input_ids
    assert loaded("<second>").input_ids == [0, tiny.VOCABULARY - 1]
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"text": line + text} for line in tiny.sentences(30)])
    assert (run(grouped(source, 2, out=tmp_path / "converted"), data, tokens=128) / "model.safetensors").exists()


def test_a_tokenizer_whose_own_pieces_lie_beyond_the_embedding_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"18 token\(s\) beyond the 300 of its embedding"):
        tokenizer_of(tiny.save(tiny.model(vocab_size=300), tmp_path / "model"))


def test_a_byte_order_mark_that_transformers_refuses_is_named(source):
    (source / "config.json").write_text(json.dumps(tiny.config_of(source)), encoding="utf-8-sig")
    with pytest.raises(UserError, match=r"config\.json\. Save it without a byte-order mark"):
        tokenizer_of(source)
