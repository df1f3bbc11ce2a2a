"""Embeddings and scores through the server, `hipfire embed` and `Engine`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hipfire_cli.errors import ContextError, ModelError, UsageError
from tests.cli.conftest import _environment, hipfire  # noqa: F401
from tests.support import gguf_edit
from tests.support.servers import CHAT, serving, user
from tests.texts.conftest import LONGEST, TEXTS, unit

EMBEDDINGS, RERANK, LONG = "/v1/embeddings", "/v1/rerank", "a " * 200


@pytest.fixture(scope="module")
def path(checkpoint):
    return checkpoint("bert mean").path


@pytest.fixture(scope="module")
def engine(open_engine, path):
    return open_engine(path, context=LONGEST)


@pytest.fixture(scope="module")
def vectors(engine):
    return engine.embed(TEXTS)


@pytest.fixture(scope="module")
def served(open_engine, path):
    with serving(open_engine(path, context=LONGEST, parallel=2)) as served:
        yield served


def rows(response):
    assert [each.index for each in response.data] == list(range(len(response.data)))
    return np.array([each.embedding for each in response.data], np.float32)


def test_the_openai_sdk_gets_the_engine_s_bytes(served, vectors, checkpoint):
    create = served.client().embeddings.create
    ids = [checkpoint("bert mean").tokenizer.encode(text).ids for text in TEXTS]
    for asked in {"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}:
        assert rows(response := create(model="", **asked)).tobytes() == vectors.tobytes()
        assert response.usage.prompt_tokens == response.usage.total_tokens == sum(map(len, ids))
    for one in TEXTS[1], ids[1]:
        assert rows(create(model="", input=one)).tobytes() == vectors[1].tobytes()
    np.testing.assert_allclose(rows(create(model="", input="a", dimensions=9))[0], unit(vectors[0, :9]), 1e-5)


def test_requests_that_share_passes_get_their_own_vectors(served, vectors):
    def ask(at):
        return rows(served.client().embeddings.create(model="", input=[TEXTS[at]] * 300))

    with ThreadPoolExecutor(4) as pool:
        assert all(
            (got == vector).all() for got, vector in zip(pool.map(ask, range(4)), vectors, strict=True)
        )


def test_short_texts_long_ones_and_ids_keep_their_places(engine, vectors, checkpoint):
    ids = checkpoint("bert mean").tokenizer.encode(TEXTS[2]).ids
    mixed = [TEXTS[0], " " * 5000 + TEXTS[1], ids, TEXTS[3]]
    assert engine.embed(mixed * 99).tobytes() == vectors.tobytes() * 99


def test_a_long_text_is_cut_only_on_request(served, engine):
    status, reply = served.ask(EMBEDDINGS, {"input": ["a", LONG]})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert all(part in reply["error"]["message"] for part in ("input[1]", "202", "128", "truncate"))
    for asked, kept in ({"truncate": True}, LONGEST), ({"truncate_prompt_tokens": 9}, 9):
        reply = served.ask(EMBEDDINGS, {"input": LONG} | asked)[1]
        assert reply["usage"]["prompt_tokens"] == kept
        assert reply["data"][0]["embedding"] == engine.embed("a " * (kept - 2)).tolist()
    with pytest.raises(ContextError, match="202"):
        engine.embed(LONG)


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({}, "input"),
        ({"input": []}, "0 texts"),
        ({"input": ["a", ""]}, "Text 1 is empty"),
        ({"input": ["a"] * 2049}, "2,048"),
        ({"input": [5, 9999]}, "token ids"),
        ({"input": [["a"]]}, "token ids"),
        ({"input": {"text": "a"}}, "string"),
        ({"input": "a", "dimensions": 65}, "64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "normalize": False}, "normalize"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate"),
    ],
)
def test_bad_requests_name_their_cause(served, body, word):
    status, reply = served.ask(EMBEDDINGS, body)
    assert status == 400 and word in reply["error"]["message"]


def test_each_kind_of_model_refuses_the_others_work(served, open_engine):
    for route, body, word in (
        (CHAT, {"messages": user("a")}, "no text"),
        (RERANK, {"query": "a", "texts": []}, "reranker"),
    ):
        status, reply = served.ask(route, body)
        assert status == 400 and word in reply["error"]["message"]
    with pytest.raises(UsageError, match="declares no pooling"):
        open_engine().embed("a")


def test_rerank(open_engine, checkpoint):
    engine = open_engine(checkpoint("bert reranker").path, context=LONGEST)
    expected = [vars(each) for each in engine.rerank("the fox", TEXTS)]
    with serving(engine) as served:
        asked = {"query": "the fox", "documents": TEXTS}
        assert served.ask(RERANK, asked)[1]["results"] == expected
        more = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": True}
        best = expected[0] | {"document": {"text": TEXTS[expected[0]["index"]]}}
        assert served.ask("/v2/rerank", asked | more)[1]["results"] == [best]
        assert served.ask(RERANK, asked | {"documents": []})[1]["results"] == []
        assert "documents[0]" in served.ask(RERANK, asked | {"documents": [LONG]})[1]["error"]["message"]
        assert served.ask(RERANK, asked | {"documents": [LONG], "truncate": True})[0] == 200
        for bad in {"query": LONG, "truncate": True}, {"top_n": 0}, {"documents": [3]}, {"query": ""}:
            assert served.ask(RERANK, asked | bad)[0] == 400
        assert served.ask(EMBEDDINGS, {"input": "a"})[0] == 400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_embed_reads_lines_as_people_save_them(hipfire, path, vectors, encoding):  # noqa: F811
    outcome = hipfire("embed", "-m", path, stdin="\r\n".join([TEXTS[0], "", *TEXTS[1:]]).encode(encoding))
    lines = list(map(json.loads, outcome.out.splitlines()))
    assert [(each["index"], each["line"]) for each in lines] == [(0, 1), (1, 3), (2, 4), (3, 5)]
    assert [each["embedding"] for each in lines] == vectors.tolist()


def test_embed_writes_files_as_an_array_and_loses_nothing_on_an_error(hipfire, path, vectors, tmp_path):  # noqa: F811
    files, output = [tmp_path / name for name in "abc"], tmp_path / "out.npy"
    for file, text in zip(files, [*TEXTS[:2], LONG], strict=True):
        file.write_text(text + "\n", "utf-8")
    assert hipfire("embed", "-m", path, *files[:2], "-o", output).status == 0
    refused = hipfire("embed", "-m", path, *files, "-o", output)
    assert refused.status and str(files[2]) in refused.err and "--truncate" in refused.err
    assert np.load(output).tobytes() == vectors[:2].tobytes()
    assert hipfire("embed", "-m", path, files[0], "-o", files[0]).status == 2
    assert hipfire("embed", "-m", path, *files, "--truncate").out.count("\n") == 3


def test_pooling_is_the_file_s_unless_a_flag_names_one(open_engine, path, checkpoint, tmp_path):
    silent = gguf_edit.rewrite(path, tmp_path / "silent.gguf", {"bert.pooling_type": None})
    with pytest.raises(ModelError, match="--pooling"):
        open_engine(silent)
    first = open_engine(checkpoint("bert cls").path).embed(TEXTS)
    assert open_engine(silent, pooling="cls").embed(TEXTS).tobytes() == first.tobytes()


def test_a_reranker_without_its_pooler_is_refused(open_engine, checkpoint, tmp_path):
    gone = dict.fromkeys(["cls.weight", "cls.bias"])
    with pytest.raises(ModelError, match="pooler"):
        open_engine(gguf_edit.rewrite(checkpoint("bert reranker").path, tmp_path / "bare.gguf", tensors=gone))
