"""A real llama GGUF that says a given text over and over, a byte a token."""

import itertools

import numpy as np

from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.text.vocabulary import TokenKind
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support import gguf_edit
from tests.support.random_metadata import SPECIALS
from tests.support.random_models import write_llama


def write_scripted_model(path, script: str):
    """After any token of `script` comes the next, and after any other, its first. None may repeat."""
    blank = write_llama(path.with_suffix(".blank"), layers=1)
    return scripted(blank, path, Tokenizer.from_metadata(open_gguf(blank).metadata).encode(script))


def scripted(blank, path, ids, branches=()):
    model = open_gguf(blank)
    steps = [step for chain in (ids, *branches) for step in itertools.pairwise(chain)]
    assert len(dict(steps)) == len(steps)

    # With the block silenced, a token's embedding goes straight to the output matrix.
    embedding = np.zeros(model.tensors["token_embd.weight"].shape, np.float32)
    output = np.zeros_like(embedding)
    embedding[:, 0], output[ids[0], 0] = 1, 4
    for axis, (token, following) in enumerate(steps, 1):
        embedding[token], output[following, axis] = np.eye(embedding.shape[1])[axis], 4
    changes = {
        "token_embd.weight": lambda _: embedding,
        "output.weight": lambda _: output,
        "output_norm.weight": np.ones_like,
        "blk.0.attn_output.weight": np.zeros_like,
        "blk.0.ffn_down.weight": np.zeros_like,
    }
    return gguf_edit.rewrite(blank, path, tensors=changes)


def write_phrase_model(path, phrases, template=None, branches=(), **sizes):
    """As `write_scripted_model`, with a token for each phrase, and the end of the turn after the last.

    After the first phrase of a branch, which the template may write, come the rest of that branch.
    """
    blank = write_llama(path.with_suffix(".blank"), layers=1, **sizes)
    metadata = open_gguf(blank).metadata
    vocabulary = Tokenizer.from_metadata(metadata).vocabulary
    tokens, kinds = list(vocabulary.tokens), [int(kind) for kind in vocabulary.kinds]
    # They replace the last ordinary words, whose merges go too.
    new = [phrase for phrase in itertools.chain(phrases, *branches) if phrase not in SPECIALS]
    replaced = slice(-len(SPECIALS) - len(new), -len(SPECIALS))
    tokens[replaced], kinds[replaced] = new, [int(TokenKind.USER_DEFINED)] * len(new)
    changes = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": list(vocabulary.merges[: -len(new)]),
    } | ({"tokenizer.chat_template": template} if template else {})
    worded = gguf_edit.rewrite(blank, path.with_suffix(".worded"), changes)
    ids, *others = ([*map(tokens.index, [*chain, "<|im_end|>"])] for chain in (phrases, *branches))
    return scripted(worded, path, ids, others)
