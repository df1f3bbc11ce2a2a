"""Random embedders and rerankers give transformers' results, on every back end, whatever shares a pass."""

import re

import numpy as np
import pytest

from hipfire_cli.weights.gguf_file import open_gguf
from tests.support.transformers_models import libraries
from tests.texts.conftest import EMBEDDERS, RERANKERS, TEXTS, unit

# Rounding to 8 bits moves a vector by up to 0.030, and the smallest planted mistake by 0.056.
VECTOR_LIMIT, SCORE_LIMIT = 0.04, 0.02


def their_vector(made, name, text):
    torch, _ = libraries()
    rows = made.model(torch.tensor([made.tokenizer.encode(text).ids])).last_hidden_state[0].numpy()
    return unit({"mean": rows.mean(0), "cls": rows[0], "lasttoken": rows[-1]}[name.split()[1]])


def their_score(made, name, query, document):
    torch, _ = libraries()
    if name.startswith("bert"):
        pair = made.tokenizer.encode(query, document)
        logits = made.model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids])).logits
        return logits.sigmoid().item()
    template = open_gguf(made.path).metadata.string("tokenizer.chat_template.rerank")
    made.tokenizer.encode_special_tokens = False
    ids = made.tokenizer.encode(template.format(query=query, document=document)).ids
    logits = made.model(torch.tensor([ids])).logits[0]
    if "classifier" in name:
        return logits.sigmoid().item()
    return logits[-1, list(map(made.tokenizer.token_to_id, ("yes", "no")))].softmax(0)[0].item()


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_match(open_engine, checkpoint, device, name):
    made = checkpoint(name)
    engine = open_engine(made.path, device=device, context=128)
    ours, theirs = engine.embed(TEXTS), [their_vector(made, name, text) for text in TEXTS]
    assert np.linalg.norm(ours - theirs, axis=1).max() < VECTOR_LIMIT
    assert engine.embed(TEXTS[2:0:-1]).tobytes() == ours[2:0:-1].tobytes()
    assert engine.embed(TEXTS[:1]).tobytes() == ours[0].tobytes()


@pytest.mark.parametrize("name", EMBEDDERS)
def test_the_limit_would_catch_any_tensor_that_was_left_out(checkpoint, name):
    made = checkpoint(name)
    right = [their_vector(made, name, text) for text in TEXTS]
    for part, tensor in made.model.named_parameters():
        if not re.search("pooler|key.bias", part):  # A key's bias shifts all of a query's scores alike.
            kept = tensor.clone()
            tensor.fill_(tensor.ndim == 1 and part.endswith("weight"))
            wrong = [their_vector(made, name, text) for text in TEXTS]
            tensor.copy_(kept)
            assert np.linalg.norm(np.subtract(wrong, right), axis=1).max() > VECTOR_LIMIT, part


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match(open_engine, checkpoint, device, name):
    made, documents = checkpoint(name), TEXTS[:3]
    ranked = open_engine(made.path, device=device, context=512).rerank("a fox", documents)
    theirs = [their_score(made, name, "a fox", documents[each.index]) for each in ranked]
    ours = [each.relevance_score for each in ranked]
    assert ours == sorted(ours, reverse=True) and len({each.index for each in ranked}) == 3
    np.testing.assert_allclose(ours, theirs, atol=SCORE_LIMIT)


@pytest.mark.parametrize("name", ["bert mean", "qwen3 lasttoken"])
def test_a_vector_has_the_same_bytes_in_any_batch(open_engine, checkpoint, device, name):
    engine, random = open_engine(checkpoint(name).path, device=device, context=128), np.random.default_rng(0)
    texts = [random.integers(4, 70, length).tolist() for length in (*random.integers(1, 129, 40), *[1] * 90)]
    together = engine.embed(texts)
    assert together.tobytes() == engine.embed(texts[::-1])[::-1].tobytes()
    assert all(engine.embed([texts[at]]).tobytes() == together[at].tobytes() for at in (0, 17, 39, 60))
