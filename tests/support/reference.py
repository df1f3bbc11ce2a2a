"""The forward passes in plain float32 NumPy, over a whole sequence at once: what the kernels must compute.

Activations are [tokens, ...]; Flash-Next's residual is [tokens, streams, hidden].
"""

import copy
from dataclasses import replace

import numpy as np

from hipfire_cli.weights.gguf_file import open_gguf
from hipfire_cli.weights.tensor import BF16, F16, F32, Q8_0


def trunk_logits(path, ids) -> np.ndarray:
    """[tokens, vocabulary]."""
    w = Weights(open_gguf(path))
    hidden = trunk(w, np.asarray(ids, int))
    return w.logits(mix(w, "output_hc", hidden)[0] if w.mixes else hidden)


def head_logits(path, sidecar, ids, drafted=0) -> np.ndarray:
    """[tokens - 1, vocabulary]: row j reads the trunk at j and ids[j + 1]. No sidecar: the file's own.

    The last `drafted` rows read the head's own row before them, and not the trunk.
    """
    model, ids = open_gguf(path), np.asarray(ids, int)
    w = Weights(model, open_gguf(sidecar)) if sidecar else Weights(model)
    hidden = trunk(Weights(model), ids[: -1 - drafted])
    for _ in range(drafted + 1):
        logits, own = head_step(w, hidden, ids[1 : len(hidden) + 1])
        hidden = np.concatenate([hidden, own[-1:]])
    return logits


class Weights:
    """Dequantises tensors by their short names. The last model's sizes and tensors win."""

    def __init__(self, *models):
        self.architecture = models[-1].architecture
        self.mixes = self.architecture == "qwen4exp"
        self.sizes = models[-1].metadata.scoped(self.architecture)
        self.tensors = {name.removesuffix(".weight"): t for m in models for name, t in m.tensors.items()}
        self.trunk_layers = self.sizes.integer("block_count") - self.sizes.integer("nextn_predict_layers", 0)
        self.prefix = ""

    def block(self, layer):
        block = copy.copy(self)
        block.layer, block.prefix = layer, f"blk.{layer}."
        return block

    def __contains__(self, name):
        return self.prefix + name in self.tensors

    def __getitem__(self, name):
        return self.rows(name, slice(None))

    def rows(self, name, index):
        tensor = self.tensors.get(self.prefix + name) or self.tensors[name]
        data = np.ascontiguousarray(tensor.data[index])
        if tensor.type in (F32, F16, BF16, Q8_0):
            return replace(tensor, data=data, shape=(*data.shape[:-1], tensor.shape[-1])).floats()
        import gguf

        return gguf.dequantize(data, gguf.GGMLQuantizationType(tensor.type.id))

    def joined(self, merged, *separate, index=slice(None)):
        """A merged tensor, or its parts stacked in the same order."""
        names = [merged] if merged in self else separate
        return np.concatenate([self.rows(name, index) for name in names])

    def rms(self, x):
        return x / np.sqrt(
            (x * x).mean(-1, keepdims=True) + self.sizes.number("attention.layer_norm_rms_epsilon")
        )

    def logits(self, x):
        return x @ self["output" if "output" in self.tensors else "token_embd"].T


def trunk(w, ids):
    """The hidden states that the head takes: Flash-Next's residual, or the others' after the final norm."""
    r = w.rows("token_embd", ids)
    if w.mixes:
        r = np.repeat(r[:, None], w.sizes.integer("hyper_connection.count"), 1)
    for layer in range(w.trunk_layers):
        if layer in w.sizes.integers("ple.layers", []):
            r = r + ple(w.block(layer), r, ids)
        r = block(w.block(layer), r)
    return r if w.mixes else w.rms(r) * w["output_norm"]


def head_step(w, r, next_ids):
    """The MTP head's logits, and the hidden states for its next step."""
    w = w.block(w.trunk_layers)
    h = (w.rms(flat(r)) * w["nextn.hnorm"].ravel()).reshape(r.shape)
    e = w.rms(w.rows("token_embd", next_ids)) * w["nextn.enorm"]
    e = np.broadcast_to(e[:, None], h.shape) if w.mixes else e
    r = block(w, np.concatenate([e, h], -1) @ w["nextn.eh_proj"].T)
    if w.mixes:
        return w.logits(mix(w, "nextn.hc_head", r)[0]), r
    r = w.rms(r) * w["nextn.shared_head_norm"]
    return w.logits(r), r


def block(w, r):
    first, second = delta_net if "ssm_out" in w else attention, experts if "ffn_gate_inp" in w else dense
    if not w.mixes:
        r = r + first(w, w.rms(r) * w["attn_norm"])
        return r + second(w, w.rms(r) * w["ffn_norm" if "ffn_norm" in w else "post_attention_norm"])
    for prefix, f in (("hc_attn", first), ("hc_ffn", second)):
        x, inject = mix(w, prefix, r)
        r = r + inject[:, :, None] * f(w, x)[:, None]
    return r


def mix(w, prefix, r):
    streams, rank = r.shape[1], w.sizes.integer("hyper_connection.low_rank")
    n = flat(w.rms(r)) * w[f"{prefix}_norm"].ravel()
    parts = [name for name in (f"{prefix}_down", f"{prefix}_inject") if name in w]
    low = n @ w.joined(f"{prefix}_down_inject", *parts).T / streams
    gate = sigmoid(silu(low[:, :rank]) @ w[f"{prefix}_up"].T)
    return (gate * n).reshape(r.shape).mean(1), 2 * sigmoid(low[:, rank:])


def delta_net(w, x):
    keys, values, size = (
        w.sizes.integer(f"ssm.{k}") for k in ("group_count", "time_step_rank", "state_size")
    )
    qkv, gate = np.split(
        x @ w.joined("attn_qkv_gate", "attn_qkv", "attn_gate").T, [(2 * keys + values) * size], 1
    )
    beta, alpha = np.split(x @ w.joined("ssm_beta_alpha", "ssm_beta", "ssm_alpha").T, 2, 1)
    q, k, v = np.split(heads(silu(causal_conv(qkv, w["ssm_conv1d"])), size), [keys, 2 * keys], 1)
    q, k = ((h / np.sqrt((h * h).sum(-1, keepdims=True) + 1e-6))[:, np.arange(values) % keys] for h in (q, k))
    beta, decay = sigmoid(beta), np.exp(w["ssm_a"] * np.logaddexp(0, alpha + w["ssm_dt.bias"]))
    state, out = np.zeros((values, size, size), np.float32), np.empty_like(v)
    for t in range(len(x)):
        state *= decay[t, :, None, None]
        state += k[t, :, :, None] * (beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state))
        out[t] = (q[t, :, None] @ state)[:, 0] / size**0.5
    return (flat(w.rms(out) * w["ssm_norm"]) * (sigmoid if w.mixes else silu)(gate)) @ w["ssm_out"].T


def attention(w, x):
    count, kv_count = (w.sizes.integer(f"attention.head_count{kind}") for kind in ("", "_kv"))
    size = w.sizes.integer("attention.key_length", x.shape[1] // count)
    projected = x @ w.joined("attn_qkv", "attn_q", "attn_k", "attn_v").T
    q, k, v = np.split(heads(projected, size), [-2 * kv_count, -kv_count], 1)
    q, gate = (q, 1) if q.shape[1] == count else (q[:, ::2], sigmoid(q[:, 1::2]))
    if w.architecture != "llama":
        q, k = w.rms(q) * w["attn_q_norm"], w.rms(k) * w["attn_k_norm"]
    q, k = (rope(w, h, np.arange(len(x))) for h in (q, k))
    visible = indexer(w, x) if w.mixes else np.tri(len(x), dtype=bool)
    return flat(attend(q, k, v, visible) * gate) @ w["attn_output"].T


def indexer(w, x):
    """Which tokens each query sees: [queries, tokens]."""
    ratios = w.sizes.integers("attention.compress_ratios")
    ratio, size = ratios[w.layer] or max(ratios), w.sizes.integer("attention.indexer.key_length")
    budget, blocks = w.sizes.integer("attention.indexer.top_k") // ratio, len(x) // ratio
    means = (x[: blocks * ratio] @ w["indexer.k_proj"].T).reshape(blocks, ratio, 1, size).mean(1)
    keys = rope(w, w.rms(means) * w["indexer.k_norm"], np.arange(blocks) * ratio)[:, 0]
    queries = rope(w, w.rms(heads(x @ w["indexer.q_proj"].T, size)) * w["indexer.q_norm"], np.arange(len(x)))
    scores = np.maximum(queries @ keys.T, 0).sum(1)
    visible = np.tri(len(x), dtype=bool)
    for p in range(len(x)):
        for dropped in np.argsort(-scores[p, : (p + 1) // ratio], kind="stable")[budget:]:
            visible[p, dropped * ratio : (dropped + 1) * ratio] = False
    return visible


def dense(w, x):
    return feed_forward(x, w["ffn_gate"], w["ffn_up"], w["ffn_down"])


def experts(w, x):
    scores = softmax(x @ w["ffn_gate_inp"].T)
    chosen = np.argsort(-scores, -1, kind="stable")[:, : w.sizes.integer("expert_used_count")]
    shares = np.take_along_axis(scores, chosen, -1)
    shares /= shares.sum(-1, keepdims=True)
    out = feed_forward(x, w["ffn_gate_shexp"], w["ffn_up_shexp"], w["ffn_down_shexp"])
    out *= sigmoid(x @ w["ffn_gate_inp_shexp"].reshape(-1, 1))
    for expert in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == expert)
        gate, up = np.split(w.joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", index=expert), 2)
        out[tokens] += shares[tokens, ranks, None] * feed_forward(
            x[tokens], gate, up, w.rows("ffn_down_exps", expert)
        )
    return out


def ple(w, r, ids):
    e = flat(w.rows("per_layer_token_embd", ple_rows(w.sizes.scoped("ple"), ids.tolist())))
    key = flat(w.rms((e @ w["ple_key"].T).reshape(r.shape))) * w["ple_norm_key"].ravel()
    query = flat(w.rms(r)) * w["ple_norm_query"].ravel()
    a = (key * query).reshape(r.shape).sum(-1, keepdims=True) / r.shape[-1] ** 0.5
    y = sigmoid(np.sign(a) * np.sqrt(np.maximum(np.abs(a), 1e-6))) * (e @ w["ple_value"].T)[:, None]
    normed = flat(w.rms(y)) * w["ple_norm_conv"].ravel()
    return y + silu(causal_conv(normed, w["ple_conv1d"], w.sizes.integer("ple.ngram_size"))).reshape(r.shape)


def ple_rows(sizes, ids):
    """The table rows that each token reads: [tokens, heads]."""
    eos, multipliers = sizes.integer("eos_token_id"), sizes.integers("layer_multipliers")
    table = list(
        enumerate(zip(sizes.integers("head_vocab_sizes"), sizes.integers("head_offsets"), strict=True))
    )
    rows, blank = [], [eos] * (len(multipliers) - 1)
    earlier = blank
    for token in ids:
        gram = [token, *earlier]
        hashes = np.bitwise_xor.accumulate(np.array(gram, np.uint64) * np.array(multipliers, np.uint64))[1:]
        rows.append([int(hashes[j // sizes.integer("heads_per_ngram")]) % n + at for j, (n, at) in table])
        earlier = blank if token == eos else gram[:-1]
    return np.array(rows)


def attend(q, k, v, visible):
    k, v = (np.repeat(h, q.shape[1] // k.shape[1], 1).swapaxes(0, 1) for h in (k, v))
    scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
    return (softmax(np.where(visible, scores, -np.inf)) @ v).swapaxes(0, 1)


def rope(w, x, positions):
    """llama pairs dimension 2i with 2i + 1; the others pair i with i + half."""
    half = w.sizes.integer("rope.dimension_count", x.shape[-1]) // 2
    i = np.arange(half)
    divisors = w["rope_freqs"] if "rope_freqs" in w.tensors else 1
    angles = positions[:, None, None] * w.sizes.number("rope.freq_base", 1e4) ** (-i / half) / divisors
    a, b = (2 * i, 2 * i + 1) if w.architecture == "llama" else (i, i + half)
    out = x.copy()
    out[..., a] = x[..., a] * np.cos(angles) - x[..., b] * np.sin(angles)
    out[..., b] = x[..., a] * np.sin(angles) + x[..., b] * np.cos(angles)
    return out


def causal_conv(x, taps, dilation=1):
    """Depthwise; `taps` is [channels, width], newest last."""
    padded = np.pad(x, (((taps.shape[1] - 1) * dilation, 0), (0, 0)))
    return sum(padded[i * dilation :][: len(x)] * tap for i, tap in enumerate(taps.T))


def feed_forward(x, gate, up, down):
    return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def heads(x, size):
    return x.reshape(len(x), -1, size)


def flat(x):
    return x.reshape(len(x), -1)
