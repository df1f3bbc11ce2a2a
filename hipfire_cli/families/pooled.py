"""Models that give one row for a whole text: embedders, and rerankers, which turn that row into a score."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.memory import Buffer
from hipfire_cli.families.bert import Bert
from hipfire_cli.families.llama import Llama
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs
from hipfire_cli.families.registry import ENCODER, load_networks, refuse_unread
from hipfire_cli.families.sizes import Keys
from hipfire_cli.ops.attention import Angles
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.residual import Residual
from hipfire_cli.ops.texts import FIRST, HEAD_SIZES, LAST, MEAN, pool_texts
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.hf_pooling import POOLING_TYPES


def pooling_of(file: GgufModel, asked: str | None = None) -> str:
    """One of POOLING_TYPES. With "none", a decoder writes text, and an encoder cannot be used."""
    keys = Keys(file)
    declared = POOLING_TYPES[keys.one_of("pooling_type", range(len(POOLING_TYPES)), "from 0 to 4", 0)]
    return asked or ("rank" if "cls.output.weight" in file.tensors else declared)


def is_pooled(file: GgufModel, asked: str | None = None) -> bool:
    return file.architecture == ENCODER or pooling_of(file, asked) != "none"


class PooledDecoder:
    """A decoder's own layers, over packed texts."""

    def __init__(self, load: Loader, context: int) -> None:
        self._network = network = load_networks(replace(load, pools=True), None)[0]
        if not (isinstance(network, Llama) and network.sizes.head_size in HEAD_SIZES):
            raise Keys(load.file).refuse(
                "only a decoder with plain attention, in heads of up to 128, can embed or rerank"
            )
        angles = np.empty((context, 1, network.rope.pairs, 2), np.float32)
        network.rope.write(0, angles)
        self.embedding, self._angles = network.embedding, Angles(load.backend.upload(angles), (0,))

    def record(self, plan: Plan, token_rows: Buffer, texts: Buffer) -> Buffer:
        network, unread = self._network, token_rows[:0]
        inputs = Inputs(
            self._angles, token_rows, unread, lambda: unread, range(len(network.layers)), texts=texts
        )
        residual = Residual.over(plan, plan.scratch(plan.rows, (1, network.width)))
        network.record(plan, inputs, residual, lambda _: plan.pause(), slice(None))
        return network.record_final(plan, residual)


class Classifier:
    """A reranker's last step, on the host: any pooler, then one logit, or yes and no."""

    def __init__(self, load: Loader, width: int) -> None:
        def dense(name: str, *outputs: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
            weight = load.tensor(name, *((count, width) for count in outputs)).floats()
            if f"{name}.bias" not in load:
                return weight, np.zeros(1, np.float32)
            return weight, load.tensor(f"{name}.bias", weight.shape[:1]).floats()

        if (is_bert := load.file.architecture == ENCODER) and "cls" not in load:
            raise Keys(load.file).refuse(
                "its converter left out the pooler (cls.weight), without which its scores would be wrong. "
                "Name the checkpoint's own repository instead"
            )
        self._pooler = dense("cls", width) if "cls" in load else None
        self._output = dense("cls.output", *(1,) if is_bert else (1, 2))

    def score(self, row: NDArray[np.float32]) -> float:
        """From 0 to 1. Rows come one at a time, since a library may round a batch's differently."""
        x = row.astype(np.float64)
        if self._pooler:
            x = np.tanh(self._pooler[0] @ x + self._pooler[1])
        yes, *no = self._output[0] @ x + self._output[1]
        return float(np.exp(-np.logaddexp(0, sum(no) - yes)))


class PooledNetwork:
    """An encoder or a decoder, its pooling, and for a reranker its `classifier`."""

    def __init__(self, load: Loader, pooling: str, context: int) -> None:
        keys, is_bert = Keys(load.file), load.file.architecture == ENCODER
        if pooling == "none":
            raise keys.refuse(
                "it declares no pooling. --pooling names one, which for most encoders is mean or cls"
            )
        self.width = keys.hidden_width()
        self.classifier = Classifier(load, self.width) if pooling == "rank" else None
        load.ignore("cls", "cls.bias", "cls.output", "cls.output.bias")
        self._layers = Bert(load) if is_bert else PooledDecoder(load, context)
        if is_bert:
            refuse_unread(load, lambda _: True)
        self.embedding = self._layers.embedding
        self._kind = {"mean": MEAN, "cls": FIRST, "last": LAST, "rank": FIRST if is_bert else LAST}[pooling]

    def record(self, plan: Plan, token_rows: Buffer, texts: Buffer) -> Buffer:
        """Each text's row, under the number of its first group."""
        return pool_texts(plan, texts, self._layers.record(plan, token_rows, texts), self._kind)
