"""The parameters that both endpoints take: which are options, which are refused, and which do not matter."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from hipfire_cli.engine.options import OptionError, Options
from hipfire_cli.engine.overrides import WHOLE_NUMBERS, as_whole
from hipfire_cli.server.errors import invalid, unsupported

Body = Mapping[str, Any]
T = TypeVar("T")

# Each option's names. Of two that are both given, the later wins.
_OPTIONS = {
    "max_tokens": ("n_predict", "max_tokens", "max_completion_tokens"),
    "repeat_penalty": ("repetition_penalty", "repeat_penalty"),
    "penalty_window": ("repeat_last_n", "penalty_window"),
    "reuse_prefix": ("cache_prompt",),
} | {
    name: (name,)
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty"),
        *("stop", "ignore_eos", "spec", "mtp_k", "fixed_depth"),
    )
}

# OpenAI's, llama.cpp's and vLLM's, each with the value that asks for nothing. Empty ones are allowed too.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "typical_p", "tfs_z", "length_penalty"), 1),
    **dict.fromkeys(
        (
            *("logprobs", "top_logprobs", "prompt_logprobs", "n_probs", "logit_bias", "echo", "suffix"),
            *("functions", "audio", "web_search_options", "lora", "documents", "chat_template"),
            *("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex"),
            *("guided_choice", "guided_grammar", "allowed_token_ids", "bad_words", "stop_token_ids"),
            *("top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "samplers"),
            *("min_tokens", "use_beam_search", "no_repeat_ngram_size", "include_stop_str_in_output"),
            *("truncate_prompt_tokens", "continue_final_message", "thinking_budget"),
        )
    ),
    "response_format": {"type": "text"},
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
    "top_n_sigma": -1,
    "add_generation_prompt": True,
}
_WITHOUT_EFFECT = (
    *("model", "store", "user", "metadata", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
KNOWN = frozenset(
    [*_UNSUPPORTED, *_WITHOUT_EFFECT, "stream", "stream_options"]
    + [name for names in _OPTIONS.values() for name in names]
)

# Every piece of a reply is searched for the start of each.
_MOST_STOPS, _LONGEST_STOP = 64, 256
_NOUNS = {bool: "true or false", str: "a string", dict: "an object", list: "an array"}


def field(body: Body, name: str, kind: type[T], within: str = "") -> T | None:
    """Null is the same as leaving it out."""
    value = body.get(name)
    if value is not None and not isinstance(value, kind):
        raise invalid(f"{within}.{name}" if within else name, f"must be {_NOUNS[kind]}")
    return value


def refuse_unsupported(body: Body) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if body.get(name) and body[name] != neutral:
            alternative = f", or send {json.dumps(neutral)}" if neutral else ""
            raise unsupported(name, f"Leave it out{alternative}.")


def options_of(body: Body, defaults: Options) -> Options:
    given = {
        option: name for option, names in _OPTIONS.items() for name in names if body.get(name) is not None
    }
    try:
        values = {option: _translated(option, body[name]) for option, name in given.items()}
        options = replace(defaults, **values)
    except OptionError as error:
        raise invalid(given[error.name], error.complaint) from None
    if len(options.stop) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in options.stop):
        raise invalid("stop", f"can have at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
    return options


def _translated(option: str, value: Any) -> Any:
    """Other servers' ways to say no limit, no seed and no stop."""
    if option == "stop":
        return [stop for stop in (value if isinstance(value, list) else [value]) if stop != ""]
    if option not in WHOLE_NUMBERS:
        return value
    value = as_whole(value)
    if value == -1 and option != "mtp_k":
        return {"top_k": 0, "penalty_window": 1 << 31}.get(option)
    return value % (1 << 64) if option == "seed" and type(value) is int and value < 0 else value
