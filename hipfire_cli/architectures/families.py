"""The model families that hipfire runs, by their GGUF architecture."""

from collections.abc import Callable
from dataclasses import replace

from hipfire_cli.architectures.flash_next import FlashNext, FlashNextHead
from hipfire_cli.architectures.llama import Llama
from hipfire_cli.architectures.loader import Keys, Loader
from hipfire_cli.architectures.network import HeadNetwork, Network
from hipfire_cli.errors import ModelError
from hipfire_cli.weights.gguf_file import GgufModel

FAMILIES: dict[str, Callable[[Loader], Network]] = {"qwen4exp": FlashNext, "llama": Llama}


def check_architecture(file: GgufModel) -> None:
    if file.architecture not in FAMILIES:
        raise ModelError(
            f"{file.path}: the architecture {file.architecture!r} is not supported; "
            f"hipfire runs {' and '.join(FAMILIES)}"
        )


def declares_head(file: GgufModel) -> bool:
    return Keys(file).values.integer("nextn_predict_layers", 0) > 0


def load_networks(load: Loader, head_file: GgufModel | None) -> tuple[Network, HeadNetwork | None]:
    network = FAMILIES[load.file.architecture](load)
    if head_file and isinstance(network, FlashNext):
        return network, FlashNextHead(replace(load, file=head_file), network)
    return network, None
