"""The HIPFIRE_* environment, read once into a frozen object."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from hipfire_cli.errors import UsageError
from hipfire_cli.kernel_files import CONSTANTS

Spec = Literal["auto", "off", "mtp", "ngram", "model", "eagle3", "dflash", "dspark"]
CacheType = Literal["f16", "q8_0"]
Requantize = Literal["q6", "q4", "off"]

MAX_DEPTH = CONSTANTS["DECODE_ROWS"] - 1  # a pass also has the row of the last emitted token
DEFAULT_DEPTH = 3
PENALTY_WINDOW = 128
MOST_PARALLEL = 64
_LONGEST_MATCH = 64
MOST_LAYERS = 1024
MOST_DEVICES = 16
MOST_CACHE_MIB = 1 << 24
_SECONDS = {"h": 3600, "m": 60, "s": 1, "": 1}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One field for each variable. `Settings()` holds the defaults and ignores the environment."""

    model: str | None = None
    device: str = "auto"
    split: tuple[int, ...] | None = None
    gpu_layers: int | None = None
    spec: Spec = "auto"
    mtp_k: int | None = None
    mtp_sampled: bool = True
    mtp_ngram: bool = True
    ar_floor: bool = True
    draft_confidence: bool = True
    long_copies: bool = True
    penalty_prepass: bool = True
    ngram_match: int = 5
    ngram_min: int = 3
    ngram_max: int | None = None
    draft_vocabulary: int = 65536
    state_quant: Literal["f32", "q8"] = "f32"
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    requantize: Requantize = "off"
    expert_vram_layers: int | None = None
    expert_cache_mib: int | None = None
    cache_ram_mib: int = 8192
    cache_dir: Path | None = None
    cache_disk_mib: int = 16384
    keep_alive_s: float | None = None
    graphs: bool = True
    offload: bool = True
    chat_template_file: Path | None = None
    parse_special: bool = False
    api_key: str | None = field(default=None, repr=False)
    home: Path | None = None
    debug: bool = False

    def __post_init__(self) -> None:
        if self.ngram_min > (most := self.ngram_max or DEFAULT_DEPTH):
            raise UsageError(
                f"HIPFIRE_NGRAM_MOD_N_MIN ({self.ngram_min}) is above HIPFIRE_NGRAM_MOD_N_MAX "
                f"({most}). Set both."
            )

    @classmethod
    def from_environment(
        cls, environment: Mapping[str, str] = os.environ, *, note: Callable[[str], None] | None = None
    ) -> "Settings":
        """An empty variable counts as unset. `note` is told of unknown HIPFIRE_* names."""
        values = {}
        for name, text in environment.items():
            if name in _VARIABLES and text.strip():
                key, parse = _VARIABLES[name]
                try:
                    values[key] = parse(text.strip())
                except ValueError as expected:
                    raise UsageError(f"{name}={text!r} is not valid. Use {expected}.") from None
            elif name.startswith(_PREFIX) and name not in (*_VARIABLES, _BUILD_VARIABLE) and note:
                note(f"{name} is not a setting and has no effect. The nearest is {_nearest(name)}.")
        return cls(**values)

    @property
    def cache_types(self) -> tuple[str, str]:
        return self.cache_type_k, self.cache_type_v

    @property
    def state_types(self) -> str:
        """How a sequence is stored, for the keys of files that depend on that."""
        return " ".join([self.state_quant, *self.cache_types * ("q8_0" in self.cache_types)])

    @property
    def data_directory(self) -> Path:
        """Where converted models and cost tables are kept."""
        if self.home:
            return self.home
        import platformdirs

        return platformdirs.user_data_path("hipfire")


def _nearest(name: str) -> str:
    known = [variable.removeprefix(_PREFIX) for variable in _VARIABLES]
    return _PREFIX + difflib.get_close_matches(name.removeprefix(_PREFIX).upper(), known, n=1, cutoff=0)[0]


def _boolean(text: str) -> bool:
    if text.lower() in ("1", "on", "true", "yes"):
        return True
    if text.lower() in ("0", "off", "false", "no"):
        return False
    raise ValueError("0/1, on/off, true/false or yes/no")


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(text)

    return parse


def _layer_count(text: str) -> int | None:
    try:
        return None if text.lower() == "auto" else _integer(0, MOST_LAYERS)(text)
    except ValueError as expected:
        raise ValueError(f"auto or {expected}") from None


def duration(text: str) -> float:
    """In seconds, which is also what a bare number counts."""
    if (text := text.lower().replace(" ", "")) in ("-1", "forever"):
        return math.inf
    number = r"\d{1,9}(?:\.\d+)?"
    if not re.fullmatch(f"{number}|({number}[hms])+", text):
        raise ValueError("a time such as 30s, 10m or 1h30m; 0 for none, or -1 for ever")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(f"({number})([hms]?)", text))


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.lower().split(",")]


def _devices(text: str) -> str:
    named = _listed(text)
    known = all(re.fullmatch(r"cpu|(hip|cuda)(:[0-9]{1,4})?", name) for name in named)
    if named == ["auto"] or (known and len(named) <= MOST_DEVICES):
        return ",".join(named)
    raise ValueError(f"auto, hip, cuda or cpu; hip:1 picks a card, and hip:0,cpu lists up to {MOST_DEVICES}")


def checked_devices(text: str) -> str:
    """The value of --device, in lower case and without spaces."""
    try:
        return _devices(text)
    except ValueError as expected:
        raise UsageError(f"unknown device {text!r:.80}: use {expected}") from None


def layer_counts(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(_integer(0, MOST_LAYERS), _listed(text)))
    except ValueError:
        raise ValueError("a number of layers for each device, such as 30,18") from None


_PREFIX = "HIPFIRE_"
_BUILD_VARIABLE = "HIPFIRE_BUILD_TARGETS"  # read only while installing
_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "HIPFIRE_MODEL": ("model", str),
    "HIPFIRE_DEVICE": ("device", _devices),
    "HIPFIRE_SPLIT": ("split", layer_counts),
    "HIPFIRE_SPECULATION": ("spec", _choice(*get_args(Spec))),
    "HIPFIRE_MTP_K": ("mtp_k", _integer(1, MAX_DEPTH)),
    "HIPFIRE_MTP_SAMPLED": ("mtp_sampled", _boolean),
    "HIPFIRE_MTP_NGRAM": ("mtp_ngram", lambda text: text.lower() == "auto" or _boolean(text)),
    "HIPFIRE_MTP_AR_FLOOR": ("ar_floor", _boolean),
    "HIPFIRE_DRAFT_CONFIDENCE": ("draft_confidence", _boolean),
    "HIPFIRE_NGRAM_LONG_COPIES": ("long_copies", _boolean),
    "HIPFIRE_QWEN4_PENALTY_PREPASS": ("penalty_prepass", _boolean),
    "HIPFIRE_NGRAM_MOD_N_MATCH": ("ngram_match", _integer(1, _LONGEST_MATCH)),
    "HIPFIRE_NGRAM_MOD_N_MIN": ("ngram_min", _integer(1, MAX_DEPTH)),
    "HIPFIRE_NGRAM_MOD_N_MAX": ("ngram_max", _integer(1, MAX_DEPTH)),
    "HIPFIRE_MTP_VOCABULARY": ("draft_vocabulary", _integer(0, 1 << 21)),
    "HIPFIRE_CACHE_TYPE_K": ("cache_type_k", _choice(*get_args(CacheType))),
    "HIPFIRE_CACHE_TYPE_V": ("cache_type_v", _choice(*get_args(CacheType))),
    "HIPFIRE_STATE_QUANT": ("state_quant", _choice("f32", "q8")),
    "HIPFIRE_REQUANTIZE": ("requantize", _choice(*get_args(Requantize))),
    "HIPFIRE_QWEN4_EXPERT_VRAM_LAYERS": ("expert_vram_layers", _layer_count),
    "HIPFIRE_EXPERT_CACHE": ("expert_cache_mib", _integer(0, MOST_CACHE_MIB)),
    "HIPFIRE_CACHE_RAM": ("cache_ram_mib", _integer(0, MOST_CACHE_MIB)),
    "HIPFIRE_CACHE_DIR": ("cache_dir", lambda text: Path(text).expanduser()),
    "HIPFIRE_CACHE_DISK": ("cache_disk_mib", _integer(1, MOST_CACHE_MIB)),
    "HIPFIRE_KEEP_ALIVE": ("keep_alive_s", duration),
    "HIPFIRE_API_KEY": ("api_key", str),
    "HIPFIRE_GRAPHS": ("graphs", _boolean),
    "HIPFIRE_OFFLOAD": ("offload", _boolean),
    "HIPFIRE_CHAT_TEMPLATE_FILE": ("chat_template_file", lambda text: Path(text).expanduser().absolute()),
    "HIPFIRE_PARSE_SPECIAL": ("parse_special", _boolean),
    "HIPFIRE_HOME": ("home", lambda text: Path(text).expanduser()),
    "HIPFIRE_DEBUG": ("debug", _boolean),
}
