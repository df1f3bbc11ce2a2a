"""Ways to load a model and feed it a sequence."""

import numpy as np

from hipfire_cli.architectures.load import Blueprint
from hipfire_cli.weights.gguf_file import open_gguf


def load(backend, path, sidecar=None, progress=lambda *_: None, **options):
    head_file = open_gguf(sidecar) if sidecar else None
    return Blueprint(backend, open_gguf(path), head_file=head_file, **{"context": 1024} | options).load(
        progress
    )


def score(model, ids, rows=None):
    """The trunk's logits and the head's, `rows` at a time or by prefill."""
    model.reset()
    ids, trunk, head = list(map(int, ids)), [], []
    step = rows or model.chunk_rows
    for start in range(0, len(ids), step):
        chunk = ids[start : start + step]
        if rows:
            trunk.append(model.logits(chunk))
            model.commit(len(chunk))
        else:
            trunk.append(model.prefill_logits(chunk))
        if model.head:
            head.append(model.head.logits([*ids, 0][start + 1 : start + step + 1], prefill=not rows))
    return np.concatenate(trunk), np.concatenate(head)[:-1] if head else None
