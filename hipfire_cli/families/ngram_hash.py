"""The hash from a token's n-grams to rows of the n-gram embedding table."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.families.loader import Loader
from hipfire_cli.families.sizes import MAX_HEADS, MAX_WIDTH, Keys

MAX_NGRAM = 8
WORD = (1 << 64) - 1


class NgramHash:
    def __init__(self, keys: Keys, load: Loader) -> None:
        self.size = keys.size("ple.ngram_size", MAX_NGRAM, least=2)
        per_order = keys.size("ple.heads_per_ngram", MAX_HEADS)
        self.heads = per_order * (self.size - 1)
        self.table = load.table(
            "per_layer_token_embd", keys.size("embedding_length_per_layer_input"), scalable=True
        )
        self.width = self.heads * self.table.width
        keys.require(self.width <= MAX_WIDTH, "embedding_length_per_layer_input", "smaller")
        self._boundary = keys.size("ple.eos_token_id", WORD, least=0)
        key = "ple.image_token_id"
        self.picture_token = keys.size(key, WORD, least=0) if key in keys.values else None
        multipliers = keys.values.integers("ple.layer_multipliers")
        keys.require(len(multipliers) == self.size, "ple.layer_multipliers", f"{self.size} numbers")
        sizes, offsets = (keys.values.integers(f"ple.head_{name}") for name in ("vocab_sizes", "offsets"))
        spans = list(zip(sizes, offsets, strict=False))
        inside = all(size > 0 and 0 <= offset <= self.table.rows - size for size, offset in spans)
        rule = f"{self.heads} ranges, with ple.head_offsets, inside the table's {self.table.rows} rows"
        keys.require(len(sizes) == len(offsets) == self.heads and inside, "ple.head_vocab_sizes", rule)
        by_order = self.size - 1, 1, per_order
        self._sizes, self._offsets = (np.array(x, np.uint64).reshape(by_order) for x in (sizes, offsets))
        self._multipliers = np.array([number & WORD for number in multipliers], np.uint64)[:, None]

    def rows(self, spans: Iterable[tuple[Sequence[int], Sequence[int]]]) -> NDArray[np.uint64]:
        """`heads` rows for each token. A span is some earlier tokens, and the ids that follow them."""
        boundary, grams = self._boundary, [list[int]() for _ in range(self.size)]
        for earlier, ids in spans:
            tokens, count = [*[boundary] * self.size, *earlier[-self.size :], *ids], len(ids)
            grams[0] += ids
            grams[1] += tokens[-count - 1 : -1]
            for back in range(2, self.size):  # no n-gram reaches across a boundary
                pairs = zip(grams[back - 1][-count:], tokens[-count - back : -back], strict=True)
                grams[back] += [boundary if later == boundary else token for later, token in pairs]
        hashes = np.bitwise_xor.accumulate(np.array(grams, np.uint64) * self._multipliers)[1:, :, None]
        rows: NDArray[np.uint64] = (hashes % self._sizes + self._offsets).transpose(1, 0, 2).ravel()
        return rows
