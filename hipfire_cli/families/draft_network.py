"""What the networks that draft from a trunk's taps have in common."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.backends.abi import DECODE_ROWS
from hipfire_cli.backends.memory import Buffer, Matrix
from hipfire_cli.errors import ModelError
from hipfire_cli.families.layers import normed_attention, plain_attention
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Inputs, Network
from hipfire_cli.families.rope import Rope
from hipfire_cli.families.sizes import Keys, Sizes
from hipfire_cli.kernel_files import CONSTANTS
from hipfire_cli.ops.attention import Attention
from hipfire_cli.ops.drafting import join_taps
from hipfire_cli.ops.linear import linear, rescore
from hipfire_cli.ops.movement import low_bit_matrix
from hipfire_cli.ops.plan import Plan
from hipfire_cli.ops.select import DRAFT_CANDIDATES, select_best
from hipfire_cli.weights.gguf_header import TOKENS_KEY

SPARE_ENTRIES = 4096  # of the draft list, for the tokens of a request

Ids = NDArray[np.int32]


class Ranking:
    """Finds the best rows of an output matrix among those `listed`, by a low-bit copy that a drafter fills.

    `token_ids` is the token of each row, where the matrix has only some. Then every row is listed.
    """

    def __init__(self, load: Loader, output: Matrix, count: int, token_ids: Ids | None = None) -> None:
        backend, self.output, self.token_ids = load.backend, output, token_ids
        every = list(range(output.outputs)), output.outputs
        self.listed, self.fixed_entries = (
            _draft_list(load, output.outputs, count) if token_ids is None else every
        )
        self.low_bit = low_bit_matrix(backend, len(self.listed), output.inputs)
        self.rows = backend.allocate((len(self.listed),), np.int32, zeroed=True)  # of each entry
        self.tokens = self.rows if token_ids is None else backend.upload(token_ids)
        self.entries = backend.allocate((DECODE_ROWS, min(count, output.outputs)), np.int32)

    def record(self, plan: Plan, x: Buffer, rows: Buffer, logits: Buffer) -> None:
        """Scores the best few exactly, without penalties. They arrive in the list's order."""
        select_best(plan, linear(plan, [self.low_bit], x), None, self.entries, logits)
        rescore(plan, self.output, x, self.entries, self.rows, rows, logits)

    def tokens_of(self, rows: Ids) -> Ids:
        return rows if self.token_ids is None else self.token_ids[rows]


def _draft_list(load: Loader, vocabulary: int, least: int) -> tuple[list[int], int]:
    """Distinct tokens, and how many of them stay. A tokenizer numbers its tokens roughly by frequency."""
    likely = list(range(min(load.draft_vocabulary or vocabulary, vocabulary)))
    if load.draft_vocabulary and (given := _draft_tokens(load, vocabulary)) is not None:
        likely = list(dict.fromkeys(given.tolist()))
    size = max(len(likely) + min(len(likely), SPARE_ENTRIES), least)
    if size >= vocabulary:
        return list(range(vocabulary)), vocabulary
    return list(dict.fromkeys([*likely, *range(size)]))[:size], len(likely)


def _draft_tokens(load: Loader, vocabulary: int) -> Ids | None:
    """The file's own draft vocabulary, if it has one."""
    if not (d2t := load.file.tensors.get("d2t")):
        return None
    given = d2t.data.reshape(-1).view(np.int64) if d2t.type.name == "I64" else np.array([-1])
    if Keys(load.file).values.flag("d2t_holds_offsets", False):
        given = given + np.arange(len(given))
    if not ((given >= 0) & (given < vocabulary)).all():
        raise ModelError(f"{d2t.path}: d2t must be I64 token ids below {vocabulary}")
    return given.astype(np.int32)


class DraftNetwork(Network):
    kind: str  # its drafter's name
    ranking: Ranking
    candidates = DRAFT_CANDIDATES

    @property
    def listed_ranking(self) -> Ranking | None:
        """Its ranking of listed tokens, or None if it finds its candidates in another way."""
        return self.ranking

    def count_bytes(self, load: Loader, output_bytes: int) -> None:
        self.token_bytes = output_bytes + sum(w.nbytes for w in load.matrices if w is not self.output)

    def record_candidates(self, plan: Plan, inputs: Inputs, x: Buffer, ids: Buffer, logits: Buffer) -> None:
        self.ranking.record(plan, x, ids, logits)


class DraftSizes(Sizes):
    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.ffn_width = keys.size("feed_forward_length")
        for backbone in "hyper_connection.count", "attention.kv_lora_rank":
            keys.neutral(backbone, (0,))

    def read_windows(self, keys: Keys) -> list[int]:
        window = keys.size("attention.sliding_window", 1 << 30, least=0, default=0)
        sliding = keys.values.integers("attention.sliding_window_pattern", []) if window else []
        keys.require(
            not 0 < len(sliding) < self.layers, "attention.sliding_window_pattern", "a flag for each layer"
        )
        return [window * bool(flag) for flag in sliding or [True] * self.layers]


class SeparateDrafter(DraftNetwork):
    """One that was trained apart from its trunk. It joins several taps, and `fc` brings them to its width.

    It uses the trunk's embedding and output matrix unless it has its own.
    """

    def __init__(self, load: Loader, trunk: Network, usual_taps: list[int] | None, *, adjacent: bool) -> None:
        """`adjacent` says how this architecture's GGUF files pair dimensions for RoPE."""
        self.keys = keys = Keys(load.file)
        self.sizes = s = DraftSizes(keys)
        listed = keys.values.integers("target_layers", usual_taps)
        _check_fit(load, trunk, s, listed)
        self.taps, self.tap_shape = tuple(sorted(set(listed))), (trunk.streams, trunk.embedding.width)
        self.joined = [self.taps.index(layer) for layer in listed]
        self.fc = load.matrix("fc", s.width, len(listed) * trunk.embedding.width)
        self.rope = Rope(keys, load.block(0) if "blk.0.rope_freqs" in load else load, s.head_size)
        self._adjacent = keys.values.flag("rope.pairs_adjacent", adjacent)
        self.embedding = load.table("token_embd", s.width) if "token_embd" in load else trunk.embedding
        self.output, self.token_ids, self.layout = trunk.output, None, load.layout
        if "output" in load:
            self.token_ids = token_ids = _draft_tokens(load, trunk.embedding.rows)
            rows = trunk.embedding.rows if token_ids is None else len(token_ids)
            if token_ids is not None and not DRAFT_CANDIDATES <= len(set(token_ids.tolist())) == rows:
                raise keys.refuse(f"d2t must hold at least {DRAFT_CANDIDATES} tokens, and none twice")
            self.output = load.matrix("output", rows, s.width)

    def attention(self, load: Loader, index: int) -> Attention:
        s = self.sizes
        layer = normed_attention(load, s, gated=False) if "attn_q_norm" in load else plain_attention(s)
        return replace(layer, rope_adjacent=self._adjacent, window=s.windows[index])

    def record_fused(self, plan: Plan, norm: Buffer | None = None, *, together: bool = False) -> Buffer:
        """`fc` times the taps, as `join_taps` leaves them."""
        joined = join_taps(plan, self.joined, self.tap_shape, self.sizes.eps, norm, together=together)
        return linear(plan, [self.fc], joined)


def _check_fit(load: Loader, trunk: Network, s: DraftSizes, taps: list[int]) -> None:
    keys, width, layers = Keys(load.file), trunk.embedding.width, len(trunk.layers)
    most = CONSTANTS["MAX_DRAFT_TAPS"]
    keys.require(1 <= len(taps) <= most and min(taps) >= 0, "target_layers", f"1 to {most} layers")
    tensors, rows = load.file.tensors, trunk.embedding.rows
    embedding, fc = tensors.get("token_embd.weight"), tensors.get("fc.weight")
    stated = keys.values.integer("vocab_size", load.file.metadata.length(TOKENS_KEY) or rows)
    borrows = not (embedding and "output" in load)
    sizes = [
        ("width", fc.shape[-1] // len(taps) if fc else width, width),
        ("width", s.width if borrows else width, width),
        ("vocabulary size", embedding.shape[0] if embedding else stated, rows),
        ("layer count", keys.values.integer("target_block_count", layers), layers),
    ]
    for name, wanted, found in sizes:
        if wanted != found:
            raise keys.refuse(f"it drafts for a model whose {name} is {wanted}, but this model's is {found}")
    if max(taps) >= layers:
        raise keys.refuse(f"it reads layer {max(taps)}, counted from 0, but this model has {layers} layers")
