"""A request's options: how they are checked, changed by name, and filled in with defaults."""

import difflib
import json
import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from hipfire_cli.errors import UsageError
from hipfire_cli.settings import MAX_DEPTH, PENALTY_WINDOW, Spec

MOST_LOGPROBS = 64
CONSTRAINTS = ("json_schema", "grammar", "regex")
_LARGEST_BIAS = 100
_SAMPLING_DEFAULTS = {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "min_p": 0.0}
_NO_PENALTIES = {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

# Each number's type and range. The penalties' bounds keep their float32 arithmetic finite.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, 2),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, 0, math.inf),
    "repeat_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -100, 100),
    "frequency_penalty": (float, -100, 100),
    "penalty_window": (int, 0, math.inf),
    "mtp_k": (int, 1, MAX_DEPTH),
    "reasoning_budget": (int, 0, math.inf),
    "logprobs": (int, 0, MOST_LOGPROBS),
}
_SWITCHES = ("raw", "ignore_eos", "fixed_depth", "reuse_prefix")
_MOST_STOPS, _LONGEST_STOP = 1024, 4096  # Every piece of a reply is searched for each.


class OptionError(UsageError):
    """Its arguments are the option's name and the complaint, for callers that spell names another way."""

    def __init__(self, name: str, complaint: str) -> None:
        super().__init__(name, complaint)
        self.name, self.complaint = name, complaint

    def __str__(self) -> str:
        hint = " To set the number of threads, use --threads." if self.name == "temperature" else ""
        return f"--{self.name.replace('_', '-')} {self.complaint}.{hint}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `hipfire run`, in snake case. None leaves a value to the environment or the model."""

    system: str | None = None
    raw: bool = False
    think: bool | None = None
    reasoning_effort: str | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_window: int | None = None
    spec: Spec | None = None
    mtp_k: int | None = None
    fixed_depth: bool = False
    reuse_prefix: bool = False
    json_schema: Mapping[str, Any] | str | bool | None = None  # Text is parsed.
    grammar: str | None = None
    regex: str | None = None
    reasoning_budget: int | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        for name in (*_SWITCHES, "think"):
            _check_type(name, getattr(self, name), bool, optional=name == "think")
        object.__setattr__(self, "json_schema", _schema(self.json_schema))
        object.__setattr__(self, "logit_bias", _bias(self.logit_bias))
        for name in ("system", "reasoning_effort", "grammar", "regex"):
            _check_type(name, getattr(self, name), str, optional=True)
        for name, (kind, low, high) in _RANGES.items():
            check_range(name, getattr(self, name), kind, low, high)
        check_spec(self.spec)
        constraints = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise OptionError(constraints[1], f"cannot go with {constraints[0]}: a reply has one constraint")
        if constraints and self.ignore_eos:
            raise OptionError("ignore_eos", f"cannot go with {constraints[0]}, which ends the reply")
        if self.raw and self.reasoning_budget is not None:
            raise OptionError("reasoning_budget", "cannot apply to a raw prompt, whose reply is not split")
        if self.raw and (self.system, self.think, self.reasoning_effort) != (None, None, None):
            raise UsageError(
                "--raw skips the chat template, so --system, --think and --reasoning-effort cannot apply."
            )


def _schema(schema: object) -> object:
    try:
        parsed = json.loads(
            schema if isinstance(schema, str) else json.dumps(schema, default=dict), parse_constant=int
        )
    except (RecursionError, TypeError, ValueError) as error:
        raise OptionError("json_schema", f"is not JSON: {error}") from None
    if not isinstance(parsed, dict | bool) and schema is not None:
        raise OptionError("json_schema", f"must be a JSON object, not {schema!r:.80}")
    return parsed


def _bias(bias: object) -> dict[int, float] | None:
    """JSON has only text for keys."""
    if bias is None:
        return None
    if not isinstance(bias, Mapping) or not all(re.fullmatch(r"[0-9]{1,9}", str(token)) for token in bias):
        raise OptionError("logit_bias", f"must map token ids to numbers, not {bias!r:.80}")
    for value in bias.values():
        check_range("logit_bias", "null" if value is None else value, float, -_LARGEST_BIAS, _LARGEST_BIAS)
    return {int(token): value for token, value in bias.items()}


def _stop_strings(stop: object) -> tuple[str, ...]:
    strings: tuple[Any, ...] = (stop,)
    if isinstance(stop, Iterable) and not isinstance(stop, str | bytes | Mapping):
        strings = tuple(stop)
    for string in strings:
        _check_type("stop", string, str, optional=False)
    if "" in strings:
        raise OptionError("stop", "cannot be empty")
    if len(strings) > _MOST_STOPS or any(len(string) > _LONGEST_STOP for string in strings):
        raise OptionError("stop", f"takes at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
    return strings


def _check_type(name: str, value: object, kind: type, *, optional: bool) -> None:
    if not (isinstance(value, kind) or (optional and value is None)):
        noun = "text" if kind is str else "true or false"
        raise OptionError(name, f"must be {noun}, not {value!r:.80}")


def check_range(name: str, value: object, kind: type, low: float, high: float = math.inf) -> None:
    """None passes. `kind` is int or float."""
    is_number = isinstance(value, (int, kind)) and not isinstance(value, bool)
    if value is None or (is_number and isinstance(value, int | float) and low <= value <= high):
        return
    noun = "a whole number" if kind is int else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise OptionError(name, f"must be {noun} {bounds}, not {value!r:.80}")


def check_spec(spec: str | None) -> None:
    if spec is not None and spec not in get_args(Spec):
        raise OptionError("spec", f"must be one of {', '.join(get_args(Spec))}, not {spec!r:.80}")


def with_defaults(options: Options, recommended: Mapping[str, float]) -> Options:
    """Every sampler setting filled in. A model's recommended penalty is for sampled requests only."""
    defaults: dict[str, Any] = {
        **_SAMPLING_DEFAULTS,
        **_NO_PENALTIES,
        "penalty_window": PENALTY_WINDOW,
        **{name: value for name, value in recommended.items() if _in_range(name, value)},
    }
    if (defaults["temperature"] if options.temperature is None else options.temperature) == 0:
        defaults |= _NO_PENALTIES
    return replace(options, **{name: defaults[name] for name in defaults if getattr(options, name) is None})


def _in_range(name: str, value: float) -> bool:
    _, low, high = _RANGES[name]
    return low <= value <= high


# Reuse is no flag: it changes no reply, and is on wherever the model outlives the request.
NAMES = tuple(field.name for field in fields(Options) if field.name != "reuse_prefix")

WHOLE_NUMBERS = {field.name for field in fields(Options) if field.type == int | None}
OTHER_NAMES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_completion_tokens", "max_new_tokens"), "max_tokens"),
    "temp": "temperature",
    "repetition_penalty": "repeat_penalty",
    "repeat_last_n": "penalty_window",
    "enable_thinking": "think",
    "system_prompt": "system",
}
WHOLE_CONTEXT = 1 << 31  # as a penalty window
_UNSET_BY_MINUS_ONE = ("max_tokens", "seed", "reasoning_budget")
_LOADING = ("model", "device", "context", "ctx_size", "threads", "draft", "expert_cache", "requantize")
_NO_TEMPLATE: dict[str, Any] = {
    "system": None,
    "think": None,
    "reasoning_effort": None,
    "reasoning_budget": None,
}

# What other engines' requests can ask for and hipfire cannot do, each with the values that ask for nothing.
# Null always does, and so does anything empty unless the default is true.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "typical_p", "tfs_z", "length_penalty", "min_keep"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (-1,)),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning", "separate_reasoning"), (True,)),
    **dict.fromkeys(
        (
            *("prompt_logprobs", "echo", "suffix", "structural_tag", "guided_whitespace_pattern"),
            *("return_tokens", "return_token_ids", "response_fields", "prompt_embeds", "logits_processors"),
            *("functions", "audio", "web_search_options", "lora", "lora_path", "documents", "chat_template"),
            *("allowed_token_ids", "bad_words", "stop_token_ids", "stop_sequences", "n_indent"),
            *("top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "samplers"),
            *("min_tokens", "min_new_tokens", "use_beam_search", "no_repeat_ngram_size"),
            *("include_stop_str_in_output", "no_stop_trim", "truncate_prompt_tokens"),
            "continue_final_message",
        ),
        (),
    ),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}


def first_unsupported(sent: Mapping[str, object], supported: Container[str] = ()) -> tuple[str, str] | None:
    """A field of a request that asks for something in `UNSUPPORTED`, and the remedy."""
    for name, neutral in UNSUPPORTED.items():
        value, on_by_default = sent.get(name), bool(neutral) and neutral[0] is True
        if name not in supported and value is not None and value not in neutral and (value or on_by_default):
            return name, f"Leave it out{f', or send {json.dumps(neutral[0])}' if neutral else ''}."
    return None


def override(options: Options, changes: Mapping[str, Any]) -> Options:
    """Changes options by their flags' names, as a batch line or a chat command does.

    None changes nothing. `raw` drops the template's options, unless `changes` holds them too. A constraint
    takes the place of any other.
    """
    values: dict[str, Any] = {}
    for spelling, value in changes.items():
        name = option_name(spelling)
        if name in WHOLE_NUMBERS:
            value = as_whole(value)
        if name == "penalty_window" and value == -1:
            value = WHOLE_CONTEXT
        if value is not None:
            values[name] = None if name in _UNSET_BY_MINUS_ONE and value == -1 else value
    if any(values.get(name) is not None for name in CONSTRAINTS):
        values = dict.fromkeys(CONSTRAINTS) | values
    return replace(options, **(_NO_TEMPLATE | values if values.get("raw") else values))


def as_whole(value: Any) -> Any:
    """JSON does not tell 20.0 from 20. Anything else is left for `Options` to judge."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def option_name(spelling: str) -> str:
    name = OTHER_NAMES.get(spelling, spelling)
    if name in _LOADING:
        raise UsageError(f"{name!r} is fixed when the model loads. Use --{name.replace('_', '-')} instead.")
    if name not in NAMES:
        nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(NAMES)}."
        raise UsageError(f"{name!r} is not a setting. {hint}")
    return name
