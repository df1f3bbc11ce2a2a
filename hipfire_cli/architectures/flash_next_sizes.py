"""Flash-Next's sizes, read from the metadata and held to what the kernels support."""

from hipfire_cli.architectures.loader import MAX_HEADS, MAX_LAYERS, Keys
from hipfire_cli.backends.abi import CONSTANTS, GROUP

MAX_TAPS = 8
MAX_BLOCK = 64


def trunk_layers(keys: Keys) -> int:
    """`block_count` includes the head, where the file declares one."""
    blocks = keys.size("block_count", MAX_LAYERS)
    return blocks - keys.size("nextn_predict_layers", blocks - 1, least=0, default=0)


class Sizes:
    def __init__(self, keys: Keys) -> None:
        self.layers = trunk_layers(keys)
        self.width = keys.hidden_width()
        self.eps = keys.eps()
        self.streams = keys.size("hyper_connection.count", CONSTANTS["MAX_STREAMS"])
        self.rank = keys.size("hyper_connection.low_rank", CONSTANTS["MAX_RANK"])

        self.heads = keys.size("attention.head_count", MAX_HEADS)
        self.kv_heads = keys.divisor("attention.head_count_kv", self.heads)
        self.head_size = keys.head_size("attention.key_length")
        index_sizes = range(GROUP, CONSTANTS["MAX_HEAD_SIZE"] + 1, GROUP)
        self.index_size = keys.one_of("attention.indexer.key_length", index_sizes, "32, 64, ... or 256")
        self.index_heads = keys.size(
            "attention.indexer.head_count", CONSTANTS["MAX_INDEX_WIDTH"] // self.index_size
        )
        self.blocks = _block_sizes(keys, self.layers)
        self.index_budget = keys.size("attention.indexer.top_k", 1 << 30, least=max(self.blocks))

        self.value_heads = keys.size("ssm.time_step_rank", MAX_HEADS)
        self.key_heads = keys.divisor("ssm.group_count", self.value_heads)
        self.state_size = keys.head_size("ssm.state_size")
        self.taps = keys.size("ssm.conv_kernel", MAX_TAPS)
        self.recurrent = _recurrent_layers(keys, self.layers)

        self.experts = keys.size("expert_count", CONSTANTS["MAX_EXPERTS"])
        self.experts_used = keys.size("expert_used_count", min(self.experts, CONSTANTS["MAX_SLOTS"] - 1))
        self.expert_width = keys.size("expert_feed_forward_length")
        self.shared_width = keys.size("expert_shared_feed_forward_length")

        self.ple_layers = keys.values.integers("ple.layers", [])
        keys.require(
            all(0 <= layer < self.layers for layer in self.ple_layers), "ple.layers", "layers of the model"
        )
        self.ple_taps = keys.size("ple.conv_kernel", MAX_TAPS) if self.ple_layers else 0


def _recurrent_layers(keys: Keys, layers: int) -> list[bool]:
    if "attention.recurrent_layers" in keys.values:
        flags = keys.values.integers("attention.recurrent_layers")
        keys.require(len(flags) >= layers, "attention.recurrent_layers", "a flag for each layer")
        return [bool(flag) for flag in flags[:layers]]
    interval = keys.size("full_attention_interval", MAX_LAYERS)
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def _block_sizes(keys: Keys, layers: int) -> list[int]:
    """For each layer, and last for the head. Where the file says 0, the other layers' size holds."""
    ratios = keys.values.integers("attention.compress_ratios")[: layers + 1]
    usable = any(ratios) and all(0 <= ratio <= MAX_BLOCK for ratio in ratios)
    keys.require(usable, "attention.compress_ratios", f"block sizes of up to {MAX_BLOCK}, not all 0")
    return [ratio or max(ratios) for ratio in ratios + [0] * (layers + 1 - len(ratios))]
