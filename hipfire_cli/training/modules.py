"""The drafters as PyTorch modules, with their losses. Parameters have the names that speculators gives them.

Every loss is KL(p ‖ q) over the draft vocabulary, on the rows of replies.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hipfire_cli.training.recipe import EAGLE_STEPS, EPS, MARKOV_RANK, ROPE_BASE, Shape

_BLOCK_DECAY = 4.0  # drafts over which the loss's weight falls by e
_MOST_ANCHORS = 512  # in a sequence


class Batch(NamedTuple):
    """Sequences, padded at their ends. Rows from `firsts` to `lengths` predict a token of the reply."""

    ids: Tensor  # [sequences, positions]
    states: Tensor  # [sequences, positions, taps + 1, width], with the output matrix's input last
    firsts: Tensor
    lengths: Tensor


class Verdict(NamedTuple):
    loss: Tensor
    first_right: Tensor  # the share of first drafts that are the target's likeliest token


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


class Attention(nn.Module):
    """Heads are [sequences, heads, rows, size], and positions [sequences or 1, rows]."""

    def __init__(self, s: Shape, inputs: int) -> None:
        super().__init__()
        self.size, self.group = s.head_size, s.heads // s.kv_heads
        self.q_proj, self.o_proj = _linear(inputs, s.heads * self.size), _linear(s.heads * self.size, s.width)
        self.k_proj, self.v_proj = (_linear(inputs, s.kv_heads * self.size) for _ in "kv")
        self.q_norm, self.k_norm = (Norm(self.size) if s.block else nn.Identity() for _ in "qk")

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.size)).transpose(1, 2)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.size, 2, device=x.device) / self.size
        angles = positions[:, None, :, None] * torch.pow(ROPE_BASE, -exponents)
        (first, second), cosine, sine = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)

    def entries(self, x: Tensor, positions: Tensor) -> Tensor:
        """The rows' keys, and then their values."""
        keys = self._rotated(self.k_norm(self._heads(self.k_proj(x))), positions)
        return torch.stack([keys, self._heads(self.v_proj(x))])

    def forward(self, x: Tensor, positions: Tensor, cache: list[Tensor], visible: Tensor) -> Tensor:
        """Attends to the `cache`, which the rows' own entries join first."""
        cache.append(self.entries(x, positions))
        keys, values = torch.cat(cache, 3).repeat_interleave(self.group, 2)
        queries = self._rotated(self.q_norm(self._heads(self.q_proj(x))), positions)
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible[:, None])
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    def __init__(self, s: Shape) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(s.width, s.ffn_width), _linear(s.width, s.ffn_width)
        self.down_proj = _linear(s.ffn_width, s.width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    def __init__(self, s: Shape, *, takes_tokens: bool = False) -> None:
        """A layer. EAGLE-3's first `takes_tokens` beside the hidden state."""
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(s.width), Norm(s.width)
        self.hidden_norm = Norm(s.width) if takes_tokens else None
        self.self_attn, self.mlp = Attention(s, s.width * (1 + takes_tokens)), FeedForward(s)

    def forward(
        self,
        r: Tensor,
        positions: Tensor,
        cache: list[Tensor],
        visible: Tensor,
        embedded: Tensor | None = None,
    ) -> Tensor:
        if self.hidden_norm:
            r = self.hidden_norm(r)
            x = torch.cat([self.input_layernorm(embedded), r], -1)
        else:
            x = self.input_layernorm(r)
        r = r + self.self_attn(x, positions, cache, visible)
        output: Tensor = r + self.mlp(self.post_attention_layernorm(r))
        return output


class Drafter(nn.Module):
    """A drafter in training. The embedding and the output matrix are the target's, and stay as they are."""

    embedding: Tensor
    output: Tensor
    logit_cap = 0.0  # the target's
    tap_scales: Tensor

    def __init__(self, s: Shape, embedding: Tensor, output: Tensor) -> None:
        super().__init__()
        self.shape = s
        self.register_buffer("embedding", embedding, persistent=False)
        self.register_buffer("output", output, persistent=False)
        self.register_buffer("tap_scales", torch.ones(len(s.taps), 1))
        self.fc, self.norm = _linear(len(s.taps) * s.width, s.width), Norm(s.width)
        self.layers = nn.ModuleList(
            Layer(s, takes_tokens=not (s.block or index)) for index in range(s.layers)
        )

    @torch.no_grad()
    def fit_scales(self, states: Tensor) -> None:
        """Scales the taps alike. Deep ones are a hundred times early ones, and would drown them."""
        sizes = states.float().square().mean(-1).sqrt().median(0).values.clamp(min=EPS)
        self.tap_scales[:, 0] = 1 / sizes[:-1]
        self.norm.weight.fill_(sizes[-1] / 2)

    def fused(self, batch: Batch) -> Tensor:
        output: Tensor = self.fc((batch.states[:, :, :-1] * self.tap_scales).flatten(2))
        return output

    def embedded(self, ids: Tensor) -> Tensor:
        return self.embedding[ids].float()

    @torch.no_grad()
    def targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """p for the rows that predict a reply's token, and each position's place among those, or -1."""
        positions = torch.arange(batch.ids.shape[1], device=batch.ids.device)
        wanted = (positions >= batch.firsts[:, None]) & (positions < batch.lengths[:, None])
        places = torch.where(wanted, wanted.flatten().cumsum(0).view_as(wanted) - 1, -1)
        logits = batch.states[:, :, -1][wanted].float() @ self.output.T
        if self.logit_cap:
            logits = self.logit_cap * (logits / self.logit_cap).tanh()
        return logits.float().softmax(-1), functional.pad(places, (0, self.shape.drafts), value=-1)

    def exported(self) -> dict[str, Tensor]:
        weights = dict(self.state_dict())
        scales = weights.pop("tap_scales").repeat_interleave(self.shape.width)
        return weights | {
            "fc.weight": weights["fc.weight"] * scales,
            "embed_tokens.weight": self.embedding,
            "lm_head.weight": self.output,
        }


def _divergence(p: Tensor, logits: Tensor) -> Tensor:
    """Each row's KL divergence, without p's own entropy, which has no gradient."""
    return functional.cross_entropy(logits.float(), p, reduction="none")


def _share_right(p: Tensor, logits: Tensor) -> Tensor:
    return (p.argmax(-1) == logits.argmax(-1)).float().mean()


class Eagle3(Drafter):
    def unrolled(self, batch: Batch) -> list[Tensor]:
        """The output matrix's input at each step. At step s, row j has read token j + s + 1."""
        count, device = batch.ids.shape[1], batch.ids.device
        positions, ids = torch.arange(count, device=device)[None], functional.pad(batch.ids, (0, EAGLE_STEPS))
        own = torch.eye(count, dtype=torch.bool, device=device)
        caches: list[list[Tensor]] = [[] for _ in self.layers]
        r, visible, hidden = self.fused(batch), torch.ones_like(own).tril(), []
        for step in range(EAGLE_STEPS):
            embedded = self.embedded(ids[:, step + 1 :][:, :count])
            for layer, cache in zip(self.layers, caches, strict=True):
                r = layer(r, positions + step, cache, visible[None], embedded)
            hidden.append(self.norm(r))
            visible = torch.cat([visible, own], 1)
        return hidden

    def forward(self, batch: Batch) -> Verdict:
        (p, places), count, verdicts = self.targets(batch), batch.ids.shape[1], []
        for step, hidden in enumerate(self.unrolled(batch)):
            place = places[:, step + 1 :][:, :count]
            wanted = (place >= 0) & (places[:, 1 : count + 1] >= 0)
            own, logits = p[place[wanted]], hidden[wanted] @ self.output.T
            verdicts.append(Verdict(_divergence(own, logits).sum() / len(p), _share_right(own, logits)))
        return Verdict(torch.stack([each.loss for each in verdicts]).mean(), verdicts[0].first_right)


class DFlash(Drafter):
    def __init__(self, s: Shape, embedding: Tensor, output: Tensor) -> None:
        super().__init__(s, embedding, output)
        self.hidden_norm = Norm(s.width)

    def blocks(self, batch: Batch, anchors: Tensor) -> Tensor:
        """The blocks' states, [sequences, anchors, drafts, width]. Each sees itself and earlier taps."""
        s, device = self.shape, anchors.device
        earlier, row = torch.arange(batch.ids.shape[1], device=device), torch.arange(s.block, device=device)
        ids = torch.where(row == 0, batch.ids.gather(1, anchors)[..., None], s.mask_token).flatten(1)
        positions = (anchors[..., None] + row).flatten(1)
        block_of = torch.arange(anchors.shape[1], device=device).repeat_interleave(s.block)
        together = (block_of[:, None] == block_of).expand(len(anchors), -1, -1)
        visible = torch.cat([earlier < anchors[:, block_of, None], together], 2)
        z, r = self.hidden_norm(self.fused(batch)), self.embedded(ids)
        for layer in self.layers:
            assert isinstance(layer, Layer)
            r = layer(r, positions, [layer.self_attn.entries(z, earlier[None])], visible)
        hidden: Tensor = self.norm(r)
        return torch.unflatten(hidden, 1, (-1, s.block))[:, :, s.first_draft :]

    def forward(self, batch: Batch) -> Verdict:
        (p, places), s = self.targets(batch), self.shape
        # Drawn at random, and enough that each token of a reply is drafted about twice.
        count = min(-(-2 * len(p) // (len(places) * s.block)), _MOST_ANCHORS)
        chances = torch.rand(len(places), count, device=p.device)
        anchors = batch.firsts[:, None] + (chances * (batch.lengths - batch.firsts)[:, None]).long()
        depths = torch.arange(s.drafts, device=p.device).expand(*anchors.shape, -1)
        rows = (anchors[..., None] + depths).flatten(1)
        place = places.gather(1, rows).view_as(depths)
        wanted = place >= 0
        previous = functional.pad(batch.ids, (0, s.drafts)).gather(1, rows).view_as(depths)[wanted]
        own, depths = p[place[wanted]], depths[wanted]
        losses, logits = self.row_losses(own, self.blocks(batch, anchors)[wanted], previous)
        weights = torch.exp(-depths / _BLOCK_DECAY)
        return Verdict(
            (weights * losses).sum() / weights.sum(), _share_right(own[depths == 0], logits[depths == 0])
        )

    def row_losses(self, p: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and its logits. `previous` is the true token before each draft."""
        logits = hidden @ self.output.T
        return _divergence(p, logits), logits


class DSpark(DFlash):
    def __init__(self, s: Shape, embedding: Tensor, output: Tensor) -> None:
        super().__init__(s, embedding, output)
        rank = min(MARKOV_RANK, s.width)
        w1, w2 = nn.Embedding(s.target_vocabulary, rank), _linear(rank, len(output))
        nn.init.normal_(w1.weight, std=0.1)
        self.markov_head = nn.ModuleDict({"markov_w1": w1, "markov_w2": w2})
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(s.width + rank, 1)})

    def heads(self, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the log odds of acceptance."""
        e = self.markov_head["markov_w1"](previous)
        logits = hidden @ self.output.T + self.markov_head["markov_w2"](e)
        return logits, self.confidence_head["proj"](torch.cat([hidden, e], -1))[..., 0]

    def row_losses(self, p: Tensor, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        logits, log_odds = self.heads(hidden, previous)
        accepted = torch.minimum(p, logits.detach().float().softmax(-1)).sum(-1)
        surprise = functional.binary_cross_entropy_with_logits(log_odds.float(), accepted, reduction="none")
        return _divergence(p, logits) + surprise, logits


MODULES: dict[str, type[Drafter]] = {"eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}
