"""Which rows of the n-gram table a token reads."""

from collections.abc import Sequence

from hipfire_cli.architectures.loader import MAX_HEADS, MAX_WIDTH, Keys, Loader

MAX_NGRAM = 8
WORD = (1 << 64) - 1


class Ngrams:
    def __init__(self, keys: Keys, load: Loader) -> None:
        self.size = keys.size("ple.ngram_size", MAX_NGRAM, least=2)
        per_order = keys.size("ple.heads_per_ngram", MAX_HEADS)
        self.heads = per_order * (self.size - 1)
        self.table = load.table("per_layer_token_embd", keys.size("embedding_length_per_layer_input"))
        self.width = self.heads * self.table.width
        keys.require(self.width <= MAX_WIDTH, "embedding_length_per_layer_input", "smaller")
        self._boundary = keys.size("ple.eos_token_id", WORD, least=0)
        self._multipliers = keys.values.integers("ple.layer_multipliers")
        keys.require(len(self._multipliers) == self.size, "ple.layer_multipliers", f"{self.size} numbers")
        sizes, offsets = (keys.values.integers(f"ple.head_{name}") for name in ("vocab_sizes", "offsets"))
        spans = list(zip(sizes, offsets, strict=False))
        inside = all(size > 0 and 0 <= offset <= self.table.rows - size for size, offset in spans)
        rule = f"{self.heads} ranges, with ple.head_offsets, inside the table's {self.table.rows} rows"
        keys.require(len(sizes) == len(offsets) == self.heads and inside, "ple.head_vocab_sizes", rule)
        self._spans = [spans[first : first + per_order] for first in range(0, self.heads, per_order)]

    def rows(self, earlier: Sequence[int], ids: Sequence[int]) -> list[int]:
        """`heads` rows for each of `ids`, which follow the tokens `earlier`."""
        tokens = [*[self._boundary] * self.size, *earlier[-self.size :], *ids]
        rows = []
        for at in range(len(tokens) - len(ids), len(tokens)):
            hashed, cut = tokens[at] * self._multipliers[0], False
            for back, spans in enumerate(self._spans, 1):
                cut = cut or tokens[at - back] == self._boundary  # no n-gram reaches across a boundary
                hashed ^= (self._boundary if cut else tokens[at - back]) * self._multipliers[back]
                rows += [(hashed & WORD) % size + offset for size, offset in spans]
        return rows
