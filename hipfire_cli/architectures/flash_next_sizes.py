"""The sizes that only Flash-Next has, held to what the kernels support."""

from hipfire_cli.architectures.loader import Keys
from hipfire_cli.architectures.sizes import MAX_TAPS, ExpertSizes, HybridSizes
from hipfire_cli.backends.abi import CONSTANTS, GROUP

MAX_BLOCK = 64
MAX_INDEX_WIDTH = 4096


class FlashNextSizes(HybridSizes):
    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.experts = ExpertSizes(keys)
        self.streams = keys.size("hyper_connection.count", CONSTANTS["MAX_STREAMS"])
        self.rank = keys.size("hyper_connection.low_rank", CONSTANTS["MAX_RANK"])

        index_sizes = range(GROUP, CONSTANTS["MAX_HEAD_SIZE"] + 1, GROUP)
        self.index_size = keys.one_of("attention.indexer.key_length", index_sizes, "32, 64, ... or 256")
        self.index_heads = keys.size("attention.indexer.head_count", MAX_INDEX_WIDTH // self.index_size)
        self.blocks = _block_sizes(keys, self.layers)
        self.index_budget = keys.size("attention.indexer.top_k", 1 << 30, least=max(self.blocks))

        self.ple_layers = keys.values.integers("ple.layers", [])
        keys.require(
            all(0 <= layer < self.layers for layer in self.ple_layers), "ple.layers", "layers of the model"
        )
        self.ple_taps = keys.size("ple.conv_kernel", MAX_TAPS) if self.ple_layers else 0


def _block_sizes(keys: Keys, layers: int) -> list[int]:
    """For each layer, and last for the head. Where the file says 0, the other layers' size holds."""
    ratios = keys.values.integers("attention.compress_ratios")[: layers + 1]
    usable = any(ratios) and all(0 <= ratio <= MAX_BLOCK for ratio in ratios)
    keys.require(usable, "attention.compress_ratios", f"block sizes of up to {MAX_BLOCK}, not all 0")
    return [ratio or max(ratios) for ratio in ratios + [0] * (layers + 1 - len(ratios))]
