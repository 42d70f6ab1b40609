import numpy as np
import pytest
import torch

from tests import tiny
from uptrain.data.generated import generate_documents
from uptrain.data.packed import NO_LABEL
from uptrain.data.store import TokenStore, write_store


def store_of(folder, *documents):
    write_store(folder, map(np.array, documents))
    return TokenStore(folder)


def test_positions_restart_and_labels_stop_at_each_document(tmp_path):
    batch = store_of(tmp_path, [0, 1, 2], [3, 4], [5, 6, 7, 8]).packed([0, 4], 4)
    assert batch.token_ids.tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    assert batch.positions.tolist() == [0, 1, 2, 0, 0, 0, 1, 2]
    assert batch.labels.tolist() == [1, 2, NO_LABEL, 4, NO_LABEL, 6, 7, 8]


def test_each_epoch_covers_the_store_once_in_its_own_order(tmp_path):
    store = store_of(tmp_path, range(64))
    first, second = (
        [i for n in range(start, start + 16) for i in store.shuffled(n, 4, seed=0).token_ids.tolist()]
        for start in (0, 16)
    )
    assert sorted(first) == sorted(second) == list(range(64))
    assert first != second


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generated_text_follows_the_models_uncached_predictions(family, monkeypatch):
    monkeypatch.setattr("uptrain.data.generated.sample", lambda logits, _: logits.argmax(-1))
    model = tiny.model(family)
    ids = torch.from_numpy(next(generate_documents(model, tiny.tokenizer(), 80, 40, "training"))).long()
    assert len(ids) == 40
    assert torch.equal(model(ids[None]).logits[0, :-1, : len(tiny.tokenizer())].argmax(-1), ids[1:])


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_generated_text_is_seeded_and_differs_by_purpose(family):
    model = tiny.model(family)
    first, again, other = (
        np.concatenate(list(generate_documents(model, tiny.tokenizer(), 600, 32, purpose))).tolist()
        for purpose in ("training", "training", "evaluation")
    )
    assert len(first) >= 600 and first == again and first != other
