"""A real llama GGUF that says a given text over and over, a byte a token."""

import numpy as np

from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support import gguf_edit
from tests.support.random_models import write_llama


def write_scripted_model(path, script: str):
    """After any token of `script` comes the next, and after any other, its first. None may repeat."""
    blank = write_llama(path.with_suffix(".blank"), layers=1)
    model = open_gguf(blank)
    ids = Tokenizer.from_metadata(model.metadata).encode(script)
    assert len(set(ids)) == len(ids)

    # With the block silenced, a token's embedding goes straight to the output matrix.
    embedding = np.zeros(model.tensors["token_embd.weight"].shape, np.float32)
    output = np.zeros_like(embedding)
    embedding[:, 0] = 1
    for axis, token in enumerate(ids[:-1], 1):
        embedding[token] = np.eye(embedding.shape[1])[axis]
    for axis, token in enumerate(ids):
        output[token, axis] = 4
    changes = {
        "token_embd.weight": lambda _: embedding,
        "output.weight": lambda _: output,
        "output_norm.weight": np.ones_like,
        "blk.0.attn_output.weight": np.zeros_like,
        "blk.0.ffn_down.weight": np.zeros_like,
    }
    return gguf_edit.rewrite(blank, path, tensors=changes)
