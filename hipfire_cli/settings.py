"""How to load a model: the one `LoadConfig` that flags, variables, cards and `Engine`'s keywords build."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from hipfire_cli.errors import OptionError, UsageError
from hipfire_cli.fields import (
    SWITCH,
    TEXT,
    Rule,
    check_fields,
    declarations,
    declared,
    number,
    one_of,
    only,
    path,
)
from hipfire_cli.kernel_files import CONSTANTS

Spec = Literal["auto", "off", "mtp", "ngram", "model", "eagle3", "dflash", "dspark"]

MAX_DEPTH = CONSTANTS["DECODE_ROWS"] - 1  # a pass also has the row of the last emitted token
DEFAULT_DEPTH = 3
PENALTY_WINDOW = 128
MODEL, PREFIX_CACHE = "Model", "Prefix cache"  # sections of --help

_MOST_DEVICES, _MOST_MIB = 16, 1 << 24
_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}
_PREFIX = "HIPFIRE_"
_BUILD_VARIABLE = "HIPFIRE_BUILD_TARGETS"  # read only while installing


def _devices(text: object) -> str:
    named = [item.strip() for item in str(text).lower().split(",")]
    known = all(re.fullmatch(r"cpu|(hip|cuda)(:[0-9]{1,4})?", name) for name in named)
    if named == ["auto"] or (known and len(named) <= _MOST_DEVICES):
        return ",".join(named)
    raise ValueError(f"has the unknown device {text!r:.80}: use {DEVICES.expected}")


def _tower(given: object) -> object:
    return "off" if isinstance(given, str) and given.lower() == "off" else path("FILE").normal(given)


def _layer_counts(given: object) -> tuple[int, ...]:
    counts = given if isinstance(given, list | tuple) else str(given).split(",")
    return tuple(_LAYERS.normal(_LAYERS.read(str(count))) for count in counts or [None])


def _seconds(text: str) -> float:
    if (text := text.lower().replace(" ", "")) in ("-1", "forever"):
        return math.inf
    count = r"\d{1,9}(?:\.\d+)?"
    if not re.fullmatch(f"{count}|({count}[hms])+", text):
        raise ValueError
    return sum(float(each) * _SECONDS[unit] for each, unit in re.findall(f"({count})([hms]?)", text))


SPEC, DEPTH, PARALLEL = one_of(*get_args(Spec)), number(int, 1, MAX_DEPTH), number(int, 1, 64)
DEVICES = Rule(
    f"auto, hip, cuda or cpu; hip:1 picks a card, and hip:0,cpu lists up to {_MOST_DEVICES}", _devices
)
_LAYERS, _MIB, _CACHE_TYPE = number(int, 0, 1024), number(int, 0, _MOST_MIB, "MIB"), one_of("f16", "q8_0")
_NAME = Rule("a model's name or path", only(lambda x: isinstance(x, str | os.PathLike), str), metavar="MODEL")
_SPLIT = Rule("a number of layers for each device, such as 30,18", _layer_counts, metavar="N,N")
_CONTEXT = replace(number(int, 2), parse=lambda text: int(text) or None)
_AUTO_SWITCH = replace(SWITCH, parse=lambda text: text.lower() == "auto" or SWITCH.parse(text))
_TIME = Rule(
    "a time such as 30s, 10m or 1h30m; 0 for none, or -1 for ever", number(float, 0).normal, _seconds, "TIME"
)


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """Everything that decides what is loaded, and how. Two equal ones may share a resident model."""

    # fmt: off
    model: str | None = declared(
        _NAME, None, MODEL, "A GGUF path, a built-in name such as smollm2:360m or flash-next:tiny, or "
        "owner/repo:quant.", flags="-m --model", variable="MODEL")
    device: str = declared(
        DEVICES, "auto", MODEL, "auto, hip, cuda or cpu; hip:1 picks a card. hip:0,cuda:0,cpu splits the "
        "layers.", variable="DEVICE")
    split: tuple[int, ...] | None = declared(
        _SPLIT, None, MODEL, "How many layers each of those devices gets.", variable="SPLIT")
    gpu_layers: int | None = declared(
        _LAYERS, None, MODEL, "Put only the last N layers on the card, and the rest on the CPU. Also -ngl.")
    context: int | None = declared(
        _CONTEXT, None, MODEL, "Tokens of prompt and reply together. By default, or with 0, the trained "
        "length or what fits.", flags="-c --context --ctx-size")
    threads: int | None = declared(number(int, 1, 1024), None, MODEL, "Threads of the CPU back end.")
    draft: str | None = declared(
        _NAME, None, MODEL, "What guesses tokens ahead: an EAGLE-3, DFlash or DSpark drafter, a smaller "
        "model with the same vocabulary, or a file with the model's multi-token prediction (MTP) head.")
    mmproj: Path | Literal["off"] | None = declared(
        Rule("a path, or off", _tower, metavar="FILE"), None, MODEL, "The vision tower that reads pictures, "
        "or off for none. By default, one that comes with the model.", variable="MMPROJ")
    image_max_tokens: int | None = declared(
        number(int, 1, 1 << 14), None, MODEL, "The most tokens of a picture. By default 4096 for Qwen, "
        "and 280 for Gemma.")
    pooling: str | None = declared(
        one_of("none", "mean", "cls", "last", "rank"), None, MODEL, "How an embedder makes one vector of a "
        "text's. By default, as the model declares.")
    expert_cache: int | None = declared(
        _MIB, None, MODEL, "The card's cache of experts. By default, what is free if they do not all fit.",
        variable="EXPERT_CACHE")
    expert_ram: int | None = declared(
        _MIB, None, MODEL, "Host memory for experts; the rest stay on disk. By default, what is free.",
        variable="EXPERT_RAM")
    requantize: Literal["q6", "q4", "off"] = declared(
        one_of("q6", "q4", "off"), "off", MODEL, "Narrow the dense weights: faster, and less exact.",
        variable="REQUANTIZE")
    chat_template_file: Path | None = declared(
        path("FILE"), None, MODEL, "A Jinja template to use in place of the model's.",
        variable="CHAT_TEMPLATE_FILE")
    cache_type_k: str = declared(
        _CACHE_TYPE, "f16", MODEL, "How attention's keys are kept. q8_0 nearly halves them.",
        variable="CACHE_TYPE_K")
    cache_type_v: str = declared(
        _CACHE_TYPE, "f16", MODEL, "The same for its values.", variable="CACHE_TYPE_V")

    cache_ram: int = declared(
        _MIB, 8192, PREFIX_CACHE, "Host memory for conversations that leave the device.",
        variable="CACHE_RAM")
    cache_dir: Path | None = declared(
        path("DIR"), None, PREFIX_CACHE, "Also keep them here, to outlive a restart.", variable="CACHE_DIR")
    cache_disk: int = declared(
        number(int, 1, _MOST_MIB, "MIB"), 16384, PREFIX_CACHE, "The most that --cache-dir holds.",
        variable="CACHE_DISK")
    # fmt: on

    parallel: int = declared(PARALLEL, 1)
    spec: Spec = declared(SPEC, "auto", variable="SPECULATION")
    mtp_k: int | None = declared(DEPTH, variable="MTP_K")
    mtp_sampled: bool = declared(SWITCH, True, variable="MTP_SAMPLED")
    mtp_ngram: bool = declared(_AUTO_SWITCH, True, variable="MTP_NGRAM")
    ar_floor: bool = declared(SWITCH, True, variable="MTP_AR_FLOOR")
    draft_vocabulary: int = declared(number(int, 0, 1 << 21), 65536, variable="MTP_VOCABULARY")
    ngram_match: int = declared(number(int, 1, 64), 5, variable="NGRAM_MOD_N_MATCH")
    ngram_min: int | None = declared(DEPTH, variable="NGRAM_MOD_N_MIN")
    ngram_max: int | None = declared(DEPTH, variable="NGRAM_MOD_N_MAX")
    penalty_prepass: bool = declared(SWITCH, True, variable="QWEN4_PENALTY_PREPASS")
    state_quant: str = declared(one_of("f32", "q8"), "f32", variable="STATE_QUANT")
    graphs: bool = declared(SWITCH, True, variable="GRAPHS")
    parse_special: bool = declared(SWITCH, False, variable="PARSE_SPECIAL")
    home: Path | None = declared(path("DIR"), variable="HOME")

    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # which no card overrides

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.ngram_min or 1) > (self.ngram_max or MAX_DEPTH):
            raise UsageError(f"HIPFIRE_NGRAM_MOD_N_MIN ({self.ngram_min}) is above HIPFIRE_NGRAM_MOD_N_MAX.")

    def with_flags(self, **flags: Any) -> Self:
        """Overrides the fields of those names. None changes nothing."""
        changes = {name: value for name, value in flags.items() if value is not None}
        if changes.get("gpu_layers") == 0:
            if "device" in changes:
                raise OptionError("gpu_layers", "of 0 means --device cpu, so give only one of them")
            changes |= {"device": "cpu", "gpu_layers": None}
        if "device" in changes:  # An earlier split was for other devices.
            changes.setdefault("split", None)
        if "cache_disk" in changes and not changes.get("cache_dir", self.cache_dir):
            raise OptionError("cache_disk", "bounds --cache-dir, which is not given")
        return replace(self, **changes, given=self.given.union(changes))

    def with_defaults(self, card: Mapping[str, Any]) -> Self:
        """Takes a card's values for the fields that nothing else has set."""
        own = declarations(LoadConfig)
        taken = self.given | {name for name in own if getattr(self, name) != own[name].default}
        if taken & {"device", "gpu_layers"}:
            taken |= {"split", "gpu_layers"}
        return replace(self, **{name: value for name, value in card.items() if name not in taken})

    @property
    def state_types(self) -> str:
        """How a sequence is stored, for the keys of files that depend on that."""
        caches = self.cache_type_k, self.cache_type_v
        return " ".join([self.state_quant, *caches * ("q8_0" in caches)])

    @property
    def data_directory(self) -> Path:
        """Where converted models and cost tables are kept."""
        if self.home:
            return self.home
        import platformdirs

        return platformdirs.user_data_path("hipfire")


@dataclass(frozen=True, kw_only=True, repr=False)  # Its repr leaves out the key.
class Settings(LoadConfig):
    """A `LoadConfig`, and the variables that only commands read. `Settings()` ignores the environment."""

    keep_alive: float | None = declared(
        _TIME,
        None,
        "Resident model",
        "Leave the model loaded in the background for later calls, until it has been idle this long: 10m, "
        "1h, or -1 for ever. 0 loads it in this process even if it is resident.",
        variable="KEEP_ALIVE",
    )
    api_key: str | None = declared(TEXT, variable="API_KEY")
    debug: bool = declared(SWITCH, False, variable="DEBUG")

    @classmethod
    def from_environment(
        cls, environment: Mapping[str, str] = os.environ, *, note: Callable[[str], None] | None = None
    ) -> "Settings":
        """Reads the HIPFIRE_* variables. An empty one counts as unset. `note` is told of unknown names."""
        known = {_PREFIX + each.variable: key for key, each in declarations(cls).items() if each.variable}
        values = {}
        for name, text in environment.items():
            if name in known and text.strip():
                rule = declarations(cls)[known[name]].rule
                try:
                    values[known[name]] = rule.normal(rule.read(text.strip()))
                except ValueError:
                    expected = (
                        "0/1, on/off, true/false or yes/no" if rule.normal is SWITCH.normal else rule.expected
                    )
                    raise UsageError(f"{name}={text!r} is not valid. Use {expected}.") from None
            elif name.startswith(_PREFIX) and name not in (*known, _BUILD_VARIABLE) and note:
                (nearest,) = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
                note(f"{name} is not a setting and has no effect. The nearest is {nearest}.")
        return cls(**values, given=frozenset(values))


LOAD_FLAGS = ("spec", *(name for name, each in declarations(LoadConfig).items() if each.help))
