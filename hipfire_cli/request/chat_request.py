"""The one parser of a request in JSON, for batch lines and every API.

It takes OpenAI's fields, and the spellings of llama.cpp and vLLM. Null is the same as leaving a field out.
"""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hipfire_cli.errors import ContextError, OptionError, UnsupportedError, UsageError
from hipfire_cli.fields import TEXT
from hipfire_cli.request.options import CONSTRAINTS, DECLARED, NAMES, SPELLINGS, Options, override
from hipfire_cli.text.infill import Infill
from hipfire_cli.text.messages import SURROGATE, Message, checked_messages

Content = str | list[int] | list[Message] | Infill

# What other engines' requests can ask for and hipfire cannot do, each with the values that ask for nothing.
# Anything empty does too, unless the default is true.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "typical_p", "tfs_z", "length_penalty", "min_keep"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (-1,)),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning", "separate_reasoning"), (True,)),
    **dict.fromkeys(
        (
            *("prompt_logprobs", "echo", "structural_tag", "guided_whitespace_pattern"),
            *("return_tokens", "return_token_ids", "response_fields", "prompt_embeds", "logits_processors"),
            *("functions", "audio", "web_search_options", "lora", "lora_path", "documents", "chat_template"),
            *("allowed_token_ids", "bad_words", "stop_token_ids", "stop_sequences", "n_indent"),
            *("top_a", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "samplers"),
            *("min_tokens", "min_new_tokens", "use_beam_search", "no_repeat_ngram_size"),
            *("include_stop_str_in_output", "no_stop_trim", "truncate_prompt_tokens"),
            *("options", "format", "reasoning.exclude"),
        ),
        (),
    ),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}
_OBJECTS = ("thinking", "reasoning", "chat_template_kwargs")  # whose keys are read as `thinking.type` is
_TRANSLATED = ("response_format", "structured_outputs", "guided_choice", "top_logprobs", "n_probs")
_STRUCTURED = {
    "json": "json_schema",
    **{name: name for name in ("json_object", "regex", "choice", "grammar")},
}
_OWNERS = ("user", "safety_identifier", "metadata")
FIELDS = {*NAMES, *_OWNERS, *_OBJECTS, *_TRANSLATED, *_UNSUPPORTED, "suffix"}

_ROLES = ("developer", "system", "user", "assistant", "tool")
# Claude Code's line for Anthropic's accounts. It changes with each request, so no prefix would be reused.
_BILLING = re.compile(r"^x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\n]*;?)*[ \t]*\n*", re.MULTILINE)
_ANY_OBJECT = {"type": "object"}
_NEAR_MISS = 0.82  # difflib's ratio: `topk` is 0.89 of top_k, and `step` 0.75 of stop
_DEEPEST = 128
_MOST_UNKNOWN = 256  # fields, since each is compared with every name


@dataclass(frozen=True)
class ChatRequest:
    """A request in hipfire's own terms. `spellings` has the field that set each option, for errors."""

    content: Content
    options: Options
    spellings: Mapping[str, str]
    ignored: list[str]  # the fields that mean nothing here


def parse_request(sent: Mapping[str, Any], defaults: Options) -> ChatRequest:
    """Reads `messages` or else `prompt`, and the options that the other fields change. Raises UsageError."""
    check_depth(sent)
    fields = {name: value for name, value in without_surrogates(sent).items() if value is not None}
    content: Content = (
        _messages(fields.pop("messages")) if "messages" in fields else _prompt(fields.pop("prompt", None))
    )
    if (suffix := fields.pop("suffix", "")) != "":
        if not (isinstance(content, str) and isinstance(suffix, str)):
            raise _fault("suffix", "must be a string, and go with a prompt that is one")
        content, defaults = Infill(content, suffix), override(defaults, {"raw": True})
    ignored = [name for name in fields if name not in FIELDS]
    _check_unknown(ignored)
    for name in _OBJECTS:
        if not isinstance(inner := fields.get(name, {}), dict):
            raise _fault(name, "must be an object")
        fields |= {f"{name}.{key}": value for key, value in inner.items() if value is not None}
    _check_supported(fields)

    values, spellings = _options(fields)
    _read_thinking(fields, values)
    if owners := _owners(fields):
        values["cache_salt"] = json.dumps([values.get("cache_salt", defaults.cache_salt), *owners])
    first = content[0] if isinstance(content, list) else None
    if isinstance(first, Mapping) and first["role"] in ("system", "developer"):
        defaults = replace(defaults, system=None)
    if values.get("tool_choice") not in (None, "auto", "none"):  # Only the request makes a forced call think.
        defaults = replace(defaults, think=None)
    if values.get("reasoning_effort") == "none":
        defaults, values["reasoning_effort"] = replace(defaults, reasoning_effort=None), None
    if values.get("raw", defaults.raw) and values.get("think") is False:
        del values["think"]
    try:
        return ChatRequest(content, override(defaults, values), spellings, ignored)
    except OptionError as error:
        raise type(error)(error.name, error.complaint, spellings.get(error.name, error.name)) from None


def _owners(fields: Mapping[str, Any]) -> list[str]:
    """Who a request says that it is for, in any API's field."""
    metadata = fields.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    named = fields.get("user"), fields.get("safety_identifier"), user_id
    return sorted({str(name) for name in named if name is not None})


def without_surrogates(sent: Any) -> Any:
    """Replaces halves of surrogate pairs. Clients cut strings in mid-emoji, and send them in every turn."""
    try:
        # A picture's bytes or path is no JSON, and no text.
        text = json.dumps(sent, ensure_ascii=False, default=lambda _: None)
        return _mended(sent) if not text.isascii() and SURROGATE.search(text) else sent
    except RecursionError:
        raise UsageError("The request is nested too deeply.") from None


def _mended(node: object) -> object:
    if isinstance(node, dict):
        return {_mended(key): _mended(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return list(map(_mended, node))
    return SURROGATE.sub("\ufffd", node) if isinstance(node, str) else node


def check_depth(sent: object) -> None:
    """Refuses what is nested so deeply that the code which walks it could run out of stack."""
    level = [sent]
    for _ in range(_DEEPEST + 1):
        nodes = (
            node.values() if isinstance(node, dict) else node
            for node in level
            if isinstance(node, dict | list)
        )
        if not (level := [value for node in nodes for value in node if isinstance(value, dict | list)]):
            return
    raise UsageError(f"The request is nested too deeply: the limit is {_DEEPEST} levels.")


def _fault(field: str, complaint: str) -> OptionError:
    return OptionError(field, complaint, field)


def _messages(sent: object) -> list[Message]:
    try:
        check_depth(checked := checked_messages(sent))  # Arguments were JSON in JSON.
        messages: list[Message] = without_surrogates(checked)
    except ContextError:
        raise
    except UsageError as error:
        raise _fault("messages", f"is not valid: {str(error).rstrip('.')}") from None
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise _fault(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
        if message["role"] in ("system", "developer") and _BILLING.search(text := str(message["content"])):
            messages[index] = {**message, "content": _BILLING.sub("", text).strip("\n")}
    return messages


def _prompt(sent: object) -> str | list[int]:
    if isinstance(sent, str) or (isinstance(sent, list) and sent and all(type(id_) is int for id_ in sent)):
        return sent
    raise _fault("prompt", "must be a string or an array of token ids")


def _check_unknown(names: list[str]) -> None:
    if len(names) > _MOST_UNKNOWN:
        raise UsageError(f"The request has {len(names):,} unknown fields, and the limit is {_MOST_UNKNOWN}.")
    for name in names:
        if nearest := difflib.get_close_matches(name[:64].lower(), NAMES, 1, _NEAR_MISS):
            raise _fault(name[:64], f"is not a setting. Did you mean {nearest[0]}?")


def _check_supported(fields: Mapping[str, object]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        value, on_by_default = fields.get(name), bool(neutral) and neutral[0] is True
        implied = name == "add_generation_prompt" and fields.get("continue_final_message")
        if value is not None and value not in neutral and (value or on_by_default) and not implied:
            raise UnsupportedError.of(
                name, f"Leave it out{f', or send {json.dumps(neutral[0])}' if neutral else ''}"
            )


def _options(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each option's value, and the field that it came from."""
    found = [
        (field, name, value)
        for name, spellings in SPELLINGS.items()
        for field in spellings
        if field in fields and name != "logprobs" and (value := _value(name, fields[field])) is not None
    ]
    found += _translated(fields)
    constraints = [field for field, name, _ in found if name in CONSTRAINTS]
    if len(constraints) > 1:
        raise _fault(constraints[1], f"cannot go with {constraints[0]}: a reply has one constraint")
    return {name: value for _, name, value in found[::-1]}, {name: field for field, name, _ in found[::-1]}


def as_whole(value: Any) -> Any:
    """Turns 20.0 into 20, which JSON does not tell apart. Anything else is left as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _value(name: str, value: Any) -> Any:
    """Translates other servers' ways to ask for no limit, no stop, a negative seed or a ban."""
    if DECLARED[name].rule.parse is int and type(value := as_whole(value)) is int:
        if value == -1:
            return {"top_k": 0, "reasoning_budget": None}.get(name, value)
        return value % (1 << 64) if name == "seed" and value < 0 else value
    if name == "stop":
        return [stop for stop in (value if isinstance(value, list) else [value]) if stop != ""]
    if (
        name == "logit_bias"
        and isinstance(value, list)
        and all(isinstance(x, list) and len(x) == 2 for x in value)
    ):
        value = {str(token): -100 if bias is False else bias for token, bias in value}
    return (
        None
        if (name in (*CONSTRAINTS, "reasoning_effort") and value == "")
        or (name == "logit_bias" and not value)
        else value
    )


def _translated(fields: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The fields that hold an option in another form: each with that option's name and value."""
    if "response_format" in fields and (schema := _response_schema(fields["response_format"])) is not None:
        yield "response_format", "json_schema", schema
    if fields.get("guided_choice", "") != "":
        yield _constraint("guided_choice", "choice", fields["guided_choice"])
    if not isinstance(structured := fields.get("structured_outputs", {}), dict):
        raise _fault("structured_outputs", "must be an object")
    for key, part in structured.items():
        if key in _STRUCTURED and (part or part == {}):
            yield _constraint("structured_outputs", _STRUCTURED[key], part)
        elif part:
            raise _fault("structured_outputs", f"has {key!r:.40}, which is not supported")

    # In a chat `logprobs` is a switch, with the count beside it. Elsewhere it is the count.
    asked, top = fields.get("logprobs"), fields.get("top_logprobs")
    if top and asked is False:
        raise _fault("top_logprobs", "needs logprobs to be true")
    if asked is True or (top and asked is None):
        yield "top_logprobs", "logprobs", as_whole(top or 0)
    elif asked is not None and asked is not False:
        yield "logprobs", "logprobs", as_whole(asked)
    elif fields.get("n_probs"):
        yield "n_probs", "logprobs", as_whole(fields["n_probs"])


def _constraint(field: str, kind: str, value: Any) -> tuple[str, str, Any]:
    if kind == "json_object":
        return field, "json_schema", _ANY_OBJECT
    if kind != "choice":
        return field, kind, value
    if not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
        raise _fault(field, "must be a list of strings")
    return field, "grammar", "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)


def _response_schema(value: object) -> object:
    """The schema of a `response_format`: OpenAI nests it in `json_schema`, and llama.cpp does not."""
    if not isinstance(value, dict) or value.get("type", "text") not in ("text", "json_object", "json_schema"):
        raise _fault("response_format", "must have a type of text, json_object or json_schema")
    if value.get("type", "text") == "text":
        return None
    nested = value.get("json_schema")
    schema = nested.get("schema") if isinstance(nested, dict) else value.get("schema")
    if schema is None and value["type"] == "json_schema":
        raise _fault("response_format", "needs json_schema.schema")
    return _ANY_OBJECT if schema is None else schema


def _read_thinking(fields: Mapping[str, Any], values: dict[str, Any]) -> None:
    """Sets `think` from the fields that imply it. A budget of 0 beats them all."""
    kind, effort = fields.get("thinking.type"), values.get("reasoning_effort")
    if not isinstance(kind, str | None):
        raise _fault("thinking.type", f"must be {TEXT.expected}")
    if values.get("reasoning_budget") == 0:
        values["think"] = False
    elif kind or effort:
        values.setdefault("think", kind != "disabled" if kind else effort != "none")
