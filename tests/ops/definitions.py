"""What each op computes, in plain NumPy over a whole sequence."""

import numpy as np

from tests.support.reference import causal_conv, sigmoid, silu, softmax


def rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def best(values, count):
    """The indices of the largest, with ties to the lower index."""
    return np.argsort(-values, kind="stable")[:count]


def swiglu(x, gate, up):
    return silu(x @ gate.T) * (x @ up.T)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def geglu(x, gate, up):
    return gelu(x @ gate.T) * (x @ up.T)


def head_input(embedding, hidden, embedding_norm, hidden_norm, eps):
    normed = (rms(hidden.reshape(len(hidden), -1), eps) * hidden_norm).reshape(hidden.shape)
    repeated = np.broadcast_to((rms(embedding, eps) * embedding_norm)[:, None], hidden.shape)
    return np.concatenate([repeated, normed], -1)


def block_convolution(x, base, dynamic):
    weights = base + dynamic.repeat(base.shape[1] // dynamic.shape[2], 2)
    return sum(weights[:, back] * np.pad(x, ((back, 0), (0, 0)))[: len(x)] for back in range(len(base)))


def mixer(residual, norm, down, inject, up, eps):
    rows, streams, _ = residual.shape
    n = rms(residual, eps).reshape(rows, -1) * norm
    gates = sigmoid(silu(n @ down.T / streams) @ up.T)
    return (gates * n).reshape(residual.shape).mean(1), 2 * sigmoid(n @ inject.T / streams)


def experts(x, logits, used, routed, shared):
    """`routed` and `shared` are gate, up and down; the last logit gates the shared expert."""
    y = sigmoid(logits[:, -1:]) * (swiglu(x, *shared[:2]) @ shared[2].T)
    for row in range(len(x)):
        chosen = best(logits[row, :-1], used)
        for expert, share in zip(chosen, softmax(logits[row, chosen]), strict=True):
            gate, up, down = (matrices[expert] for matrices in routed)
            y[row] += share * (down @ swiglu(x[row], gate, up))
    return y


def delta_rule(projected, conv, decay_rate, decay_bias, key_heads, eight_bit=False):
    """What each position reads from the state, and the last state, as [heads, keys, values]."""
    heads = len(decay_rate)
    size = len(conv) // (2 * key_heads + heads)
    beta, alpha, qkv, _ = np.split(projected, [heads, 2 * heads, 2 * heads + len(conv)], 1)
    q, k, v = np.split(
        silu(causal_conv(qkv, conv)).reshape(len(qkv), -1, size), [key_heads, 2 * key_heads], 1
    )
    q, k = (
        np.tile(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), (1, heads // key_heads, 1))
        for x in (q, k)
    )
    decay = np.exp(decay_rate * np.logaddexp(0, alpha + decay_bias))
    state, attended = np.zeros((heads, size, size)), []
    for t in range(len(projected)):
        state *= decay[t, :, None, None]
        delta = sigmoid(beta[t, :, None]) * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t, :, :, None] * delta[:, None]
        attended.append(np.einsum("hkv,hk->hv", state, q[t] / np.sqrt(size)))
        if eight_bit:
            step = np.abs(state).max(1, keepdims=True) / 127
            state = np.rint(state / step) * step
    return np.array(attended), state


def deltanet(projected, conv, decay_rate, decay_bias, norm, key_heads, eps, eight_bit):
    attended, _ = delta_rule(projected, conv, decay_rate, decay_bias, key_heads, eight_bit)
    gate = projected[:, -attended[0].size :]
    return (rms(attended, eps) * norm).reshape(gate.shape) * sigmoid(gate)


def rope(x, angles, adjacent):
    """`x` is [positions, heads, size] and `angles` [positions, pairs]."""
    pairs = angles.shape[1]
    first, second = (
        (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
        if adjacent
        else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, None])
    y = x.copy()
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def index_scores(queries, raw_keys, angles, norms, block, eps):
    """By position and block."""
    means = raw_keys[: len(queries) // block * block].reshape(-1, block, 1, raw_keys.shape[-1]).mean(1)
    keys = rope(rms(means, eps) * norms[1], angles[::block][: len(means)], adjacent=False)[:, 0]
    return np.maximum(rope(rms(queries, eps) * norms[0], angles, adjacent=False) @ keys.T, 0).sum(1)


def indexer(queries, raw_keys, angles, norms, block, budget, eps):
    """Which tokens each position sees."""
    count, scores = len(queries), index_scores(queries, raw_keys, angles, norms, block, eps)
    visible = np.tri(count, dtype=bool)
    for position in range(count):
        blocks = (position + 1) // block
        kept = np.isin(np.arange(blocks), best(scores[position, :blocks], budget))
        visible[position, : blocks * block] = kept.repeat(block)
    return visible


def attention(q, k, v, visible):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("phd,thd->hpt", q, k) / np.sqrt(q.shape[-1])
    return np.einsum("hpt,thd->phd", softmax(np.where(visible, scores, -np.inf)), v)


def ple(residual, projected, key_norm, query_norm, conv_norm, conv, dilation, eps):
    rows, streams, width = residual.shape
    keys, value = np.split(projected.reshape(rows, streams + 1, width), [streams], 1)
    by_stream = (streams, width)
    match = (
        rms(keys, eps) * key_norm.reshape(by_stream) * rms(residual, eps) * query_norm.reshape(by_stream)
    ).sum(-1, keepdims=True) / np.sqrt(width)
    y = sigmoid(np.sign(match) * np.sqrt(np.maximum(np.abs(match), 1e-6))) * value
    convolved = causal_conv(rms(y, eps).reshape(rows, -1) * conv_norm, conv, dilation)
    return residual + y + silu(convolved).reshape(residual.shape)
