"""The two MiniLMs' real checkpoints, in one server, against transformers."""

import os

import numpy as np
import pytest
from huggingface_hub import errors

from hipfire_cli.hub.download import HubError
from hipfire_cli.hub.hf_cache import HubCache
from hipfire_cli.hub.resolve import resolve_model
from tests.support.servers import server_process
from tests.support.transformers_models import libraries

pytestmark = pytest.mark.hub

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do bees make honey?"
TEXTS = [
    "Honey is sweet, and keeps for years.",
    "The NAÏVE café's résumé cost €1,024.50 — 東京 🙂\ttabs\u200b and snake_case_names()",
    "Bees gather nectar, break its sugars down with enzymes, and fan it dry in the comb. " * 20,
    "A wasp is no bee.",
    "x",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    try:
        for name in EMBEDDER, RERANKER:
            resolve_model(name, home, download=True)
    except HubError as error:
        if os.environ.get("CI") == "true" and isinstance(error.__cause__, errors.HfHubHTTPError):
            raise
        pytest.skip(f"needs huggingface.co: {error}")
    with server_process(home, "-m", EMBEDDER, "-m", RERANKER) as (_, served):
        yield served


def theirs(name, kind, *texts):
    _, transformers = libraries()
    (folder,) = HubCache(name).folder.glob("snapshots/*")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", padding=True)
    return inputs, getattr(transformers, kind).from_pretrained(folder).requires_grad_(False)(**inputs)[0]


def test_embeddings_match(server):
    inputs, rows = theirs(EMBEDDER, "AutoModel", TEXTS)
    sums = (rows * inputs.attention_mask[..., None]).sum(1).numpy()
    response = server.client().embeddings.create(model=EMBEDDER, input=TEXTS)
    cosines = (sums * [each.embedding for each in response.data]).sum(1) / np.linalg.norm(sums, axis=1)
    assert cosines.min() > 0.998 and response.usage.prompt_tokens == inputs.attention_mask.sum()


def test_the_reranker_gives_the_same_order(server):
    scores = theirs(RERANKER, "AutoModelForSequenceClassification", [QUERY] * len(TEXTS), TEXTS)[1][:, 0]
    results = server.ask("/v1/rerank", {"model": RERANKER, "query": QUERY, "documents": TEXTS})[1]["results"]
    assert [each["index"] for each in results] == scores.argsort(descending=True).tolist()
    assert results[0]["relevance_score"] == pytest.approx(scores.max().sigmoid().item(), abs=0.005)
