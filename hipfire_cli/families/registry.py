"""The model families that hipfire runs, by their GGUF architecture."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from hipfire_cli.errors import ModelError
from hipfire_cli.families.dflash import DFlash
from hipfire_cli.families.eagle3 import Eagle3
from hipfire_cli.families.flash_next import FlashNext
from hipfire_cli.families.gemma4 import Gemma4
from hipfire_cli.families.gemma4_assistant import GemmaAssistant
from hipfire_cli.families.granite import Granite
from hipfire_cli.families.llama import Llama, Qwen2, Qwen3, SmolLm3
from hipfire_cli.families.loader import Loader
from hipfire_cli.families.network import Network
from hipfire_cli.families.qwen35 import Qwen35
from hipfire_cli.families.sizes import Keys, trunk_layers
from hipfire_cli.ops.state import StateLayout
from hipfire_cli.weights.draft_checkpoint import ASSISTANT
from hipfire_cli.weights.gguf_file import GgufModel
from hipfire_cli.weights.gguf_header import TOKENS_KEY
from hipfire_cli.weights.sidecar import block_of, head_block, is_head_part, is_sidecar

FAMILIES: dict[str, Callable[[Loader], Network]] = {
    "qwen4exp": FlashNext,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3,
    "qwen2": Qwen2,
    "gemma4": Gemma4,
    "llama": Llama,
    "mistral3": Llama,
    "smollm3": SmolLm3,
    "granite": Granite,
    "granitemoe": Granite,
}

ENCODER = "bert"  # which only embeds and reranks

DRAFTERS: dict[str, Callable[[Loader, Network], Network]] = {
    "eagle3": Eagle3,
    "dflash": DFlash,
    ASSISTANT: GemmaAssistant,
}
_GEMMA = {"hidden_activation": ("gelu_pytorch_tanh", "gelu", "geglu"), "final_logit_softcapping": ()}
_GRANITE: Mapping[str, tuple[float, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), ()),
    "rope.scaling.finetuned": (True,),  # to Granite alone, false means no RoPE
}
# Where an architecture has other neutral values, or none because it applies the key.
_OWN_VALUES: dict[str, Mapping[str, tuple[float | str, ...]]] = {
    "dflash": dict.fromkeys(
        ("attention.causal", "embedding_scale", "logit_scale", "final_logit_softcapping"), ()
    ),
    ENCODER: {"attention.causal": (False,), "hidden_activation": ("gelu",)},
    "mistral3": {"attention.temperature_scale": ()},  # see `longest_context`
    "smollm3": {"attention.rope_pattern": ()},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "gemma4": _GEMMA,
    ASSISTANT: _GEMMA,
}
_OTHER_SENSES = ("v.", "a.", "mm.", "model.vision_tower.")  # which ollama keeps in the model's file

# Keys that few families apply, or none. They change no tensor's name or shape, so nothing else notices them.
# Writers use 0 for a scale or a limit that is not set.
_NEUTRAL_VALUES: dict[str, tuple[float | str, ...]] = {
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "ssm.v_head_reordered": (True,),
    "rope.scaling_beta": (0,),
    "use_parallel_residual": (False,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "expert_gating_func": (1, 0),  # softmax
    "expert_weights_norm": (True,),
    **dict.fromkeys(("expert_group_count", "expert_weights_scale", "num_loops"), (1, 0)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (1, 0)),
    **dict.fromkeys(("attention.output_scale", "attention.value_scale"), (1, 0)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.alibi_bias_max", "rope.scaling.alpha"), (0,)),
    **dict.fromkeys(("attention.clamp_kqv", "attention.clip_kqv", "attention.temperature_scale"), (0,)),
    **dict.fromkeys((f"{part}_logit_softcapping" for part in ("attn", "router", "final")), (0,)),
    **dict.fromkeys(("swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp"), (0,)),
}


def check_architecture(file: GgufModel) -> None:
    keys = Keys(file)
    if file.architecture not in (*FAMILIES, *DRAFTERS, ENCODER):
        raise keys.refuse(
            f"the architecture {file.architecture!r} is not supported; "
            f"hipfire runs {', '.join([*FAMILIES, ENCODER])}"
        )
    for key, allowed in {**_NEUTRAL_VALUES, **_OWN_VALUES.get(file.architecture, {})}.items():
        if allowed:
            keys.neutral(key, allowed)
    if "prism.hadamard.version" in file.metadata:
        raise keys.refuse("weights in a Hadamard basis (prism.hadamard) are not supported")
    # Found here, before any time goes into a tokenizer.
    tokens, embedding = file.metadata.length(TOKENS_KEY), file.tensors.get("token_embd.weight")
    if tokens and embedding and embedding.shape[0] != tokens and not is_sidecar(file):
        raise ModelError(
            f"{file.path} is damaged: its vocabulary has {tokens} tokens, "
            f"but its embedding has {embedding.shape[0]} rows."
        )


def longest_context(file: GgufModel) -> int | None:
    """Any limit on the context. Past its original one, Ministral 3 sharpens attention, and we do not."""
    keys = Keys(file)
    sharpens = keys.values.number("attention.temperature_scale", 0)
    return keys.size("rope.scaling.original_context_length", 1 << 62) if sharpens else None


def has_other_senses(file: GgufModel) -> bool:
    return any(name.startswith(_OTHER_SENSES) for name in file.tensors)


def declares_head(file: GgufModel) -> bool:
    return Keys(file).values.integer("nextn_predict_layers", 0) > 0


def load_networks(load: Loader, head_file: GgufModel | None) -> tuple[Network, Network | None]:
    """The trunk, and the MTP head or other drafter that `head_file` holds."""
    keys = Keys(load.file)
    if load.file.architecture == ENCODER:
        raise keys.refuse("an encoder cannot write or draft text")
    head_blocks = range(trunk_layers(keys), keys.values.integer("block_count"))
    if (own := head_block(load.file)) is not None and own not in head_blocks:
        raise keys.refuse(f"block {own} is an MTP head, but nextn_predict_layers does not count it")
    network = FAMILIES[load.file.architecture](load)
    network.sees = load.sees
    if suppressed := load.file.metadata.integers("tokenizer.ggml.suppress_tokens", []):
        network.suppressed = load.backend.upload(np.isin(np.arange(network.output.outputs), suppressed))
    refuse_unread(load, lambda block: block is None or block not in head_blocks)
    if head_file and head_file.architecture in DRAFTERS:
        load = replace(load, file=head_file, layout=StateLayout(), earlier=(), taken=set(), matrices=[])
        drafter = DRAFTERS[head_file.architecture](load, network)
        refuse_unread(load, lambda _: True)
        return network, drafter
    if head_file is None or (index := head_block(head_file)) is None:
        return network, None
    load = replace(load, file=head_file, layout=StateLayout(), earlier=()).block(index)
    try:
        head = network.load_head(load)
        refuse_unread(load, lambda block: block == index)
    except ModelError as error:
        raise ModelError(f"{error}. --spec off runs the model without this head") from error
    return network, head


def refuse_unread(load: Loader, in_scope: Callable[[int | None], bool]) -> None:
    """A bias or a scale that was left out would change the text without any error."""
    for name in sorted(load.file.tensors.keys() - load.taken):
        if in_scope(block_of(name)) and not (is_head_part(name) or name.startswith(_OTHER_SENSES)):
            variant = f"this variant of {load.file.architecture}"
            raise Keys(load.file).refuse(f"{variant} is not supported: it has the tensor {name}")
