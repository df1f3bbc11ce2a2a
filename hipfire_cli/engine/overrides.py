"""Change options by their flags' names, as a batch line or a chat command does."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from hipfire_cli.engine.options import Options
from hipfire_cli.errors import UsageError

# Reuse is no flag: it would let one request's numbers depend on the one before.
NAMES = tuple(field.name for field in fields(Options) if field.name != "reuse_prefix")

WHOLE_NUMBERS = {field.name for field in fields(Options) if field.type == int | None}
_LLAMA_CPP_NAMES = {"temp": "temperature", "n_predict": "max_tokens", "repeat_last_n": "penalty_window"}
_UNSET_BY_MINUS_ONE = ("max_tokens", "seed")
_LOADING = ("model", "device", "context", "ctx_size", "threads", "draft")
_NO_TEMPLATE: dict[str, Any] = {"system": None, "think": None, "reasoning_effort": None}


def override(options: Options, changes: Mapping[str, Any]) -> Options:
    """None changes nothing. `raw` drops the template's options, unless `changes` holds them too."""
    values: dict[str, Any] = {}
    for spelling, value in changes.items():
        name = option_name(spelling)
        if name in WHOLE_NUMBERS:
            value = as_whole(value)
        if value is not None:
            values[name] = None if name in _UNSET_BY_MINUS_ONE and value == -1 else value
    return replace(options, **(_NO_TEMPLATE | values if values.get("raw") else values))


def as_whole(value: Any) -> Any:
    """JSON does not tell 20.0 from 20. Anything else is left for `Options` to judge."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def option_name(spelling: str) -> str:
    name = _LLAMA_CPP_NAMES.get(spelling, spelling)
    if name in _LOADING:
        raise UsageError(f"{name!r} is fixed when the model loads. Use --{name.replace('_', '-')} instead.")
    if name not in NAMES:
        nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(NAMES)}."
        raise UsageError(f"{name!r} is not a setting. {hint}")
    return name
