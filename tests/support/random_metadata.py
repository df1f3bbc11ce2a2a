"""The GGUF keys of a random model, from its sizes `s`."""

import itertools
import string

import numpy as np

from hipfire_cli.text.bpe import spell

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]


def table_sizes(s):
    return s.ple_rows_per_head + 2 * np.arange((s.ple_ngram - 1) * s.ple_heads_per_ngram, dtype=np.uint64)


def flash_next_keys(s, attention):
    table = table_sizes(s)
    multipliers = np.random.default_rng(s.seed).integers(2**40, 2**63 // s.vocabulary, s.ple_ngram, np.uint64)
    ple = {
        "ple.layers": list(s.ple_layers),
        "ple.ngram_size": s.ple_ngram,
        "ple.heads_per_ngram": s.ple_heads_per_ngram,
        "ple.conv_kernel": s.ple_conv_kernel,
        "ple.eos_token_id": s.vocabulary - len(SPECIALS),
        "ple.layer_multipliers": multipliers | np.uint64(1),
        "ple.head_vocab_sizes": table,
        "ple.head_offsets": np.cumsum(table) - table,
        "embedding_length_per_layer_input": s.ple_row_width,
    }
    return hybrid_keys(s, attention) | (ple if s.ple_layers else {}) | {
        "attention.compress_ratios": [s.compress_ratio * is_attention for is_attention in attention],
        "attention.indexer.head_count": s.indexer_heads,
        "attention.indexer.key_length": s.indexer_head_size,
        "attention.indexer.top_k": s.indexer_budget,
        "hyper_connection.count": s.streams,
        "hyper_connection.low_rank": s.rank,
    }  # fmt: skip


def hybrid_keys(s, attention):
    rotated = s.rope_dimensions or s.head_size // 4
    experts = {
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_width,
        "expert_shared_feed_forward_length": s.shared_width,
    }
    return (experts if s.experts else {"feed_forward_length": s.feed_forward}) | {
        "block_count": len(attention),
        "full_attention_interval": s.attention_interval,
        "attention.recurrent_layers": [not is_attention for is_attention in attention],
        "rope.dimension_count": rotated,
        "rope.dimension_sections": [(rotated // 2 + extra) // 3 for extra in (2, 1, 0)] + [0],
        "ssm.conv_kernel": s.conv_kernel,
        "ssm.state_size": s.delta_head_size,
        "ssm.group_count": s.delta_key_heads,
        "ssm.time_step_rank": s.delta_value_heads,
        "ssm.inner_size": s.delta_value_heads * s.delta_head_size,
    }


def model_metadata(architecture, s, keys):
    common = {
        "block_count": s.layers,
        "context_length": s.context,
        "embedding_length": s.hidden,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": float(s.rope_base),
    }
    sizes = {f"{architecture}.{key}": value for key, value in (common | keys).items()}
    return {
        "general.architecture": architecture,
        "general.name": "random",
        **sizes,
        **tokenizer_keys(s.vocabulary),
    }


def tokenizer_keys(size):
    runs = (run for length in (2, 3, 4) for run in itertools.product(string.ascii_lowercase, repeat=length))
    words = ["".join(run) for run in itertools.islice(runs, size - 256 - len(SPECIALS))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": [*spell(bytes(range(256))), *words, *SPECIALS],
        "tokenizer.ggml.token_type": [1] * (size - len(SPECIALS)) + [3, 3, 3, 4, 4],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.eos_token_id": size - len(SPECIALS) + SPECIALS.index("<|im_end|>"),
    }
