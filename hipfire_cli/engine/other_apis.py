"""Other engines' fields for constraints, log-probabilities and budgets, as our options."""

import json
from collections.abc import Mapping
from typing import Any

from hipfire_cli.engine.options import OptionError

_ANY_OBJECT = {"type": "object"}
_BUDGETS = (
    *("reasoning_budget", "reasoning_budget_tokens"),
    *("thinking_budget", "thinking_token_budget", "thinking_budget_tokens"),
)
_CONSTRAINTS = {
    **{name: name for name in ("json_schema", "grammar", "regex")},
    "guided_json": "json_schema",
    "guided_grammar": "grammar",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "ebnf": "grammar",
}
_STRUCTURED = {
    "json": "json_schema",
    "json_object": "json_object",
    **{name: name for name in ("regex", "choice", "grammar")},
}
FIELDS = (
    *_CONSTRAINTS,
    *_BUDGETS,
    "response_format",
    "structured_outputs",
    "logprobs",
    "top_logprobs",
    "n_probs",
    "logit_bias",
)


def translated(sent: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The options that those of `FIELDS` stand for, and the field that each came from."""
    given = {name: sent[name] for name in FIELDS if sent.get(name) not in (None, "")}
    found: list[tuple[str, str, Any]] = []
    for field, value in given.items():
        if field in _CONSTRAINTS:
            found.append((field, *_constraint(field, _CONSTRAINTS[field], value)))
        elif field in _BUDGETS and value != -1:
            found.append((field, "reasoning_budget", value))
        elif field == "response_format" and (schema := _response_schema(value)) is not None:
            found.append((field, "json_schema", schema))
        elif field == "structured_outputs":
            found += [(field, *_constraint(field, kind, part)) for kind, part in _structured(value)]
        elif field == "logit_bias" and value:
            found.append((field, field, _bias(value)))
    if count := _logprobs(given):
        found.append((count[0], "logprobs", count[1]))
    constraints = [field for field, name, _ in found if name in _CONSTRAINTS]
    if len(constraints) > 1:
        raise OptionError(constraints[1], f"cannot go with {constraints[0]}: a reply has one constraint")
    return {name: value for _, name, value in found}, {name: field for field, name, _ in found}


def _constraint(field: str, kind: str, value: Any) -> tuple[str, Any]:
    if kind == "json_object":
        return "json_schema", _ANY_OBJECT
    if kind != "choice":
        return kind, value
    if not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
        raise OptionError(field, "must be a list of strings")
    return "grammar", "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)


def _structured(value: object) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise OptionError("structured_outputs", "must be an object")
    asked = {key: part for key, part in value.items() if part or part == {}}
    if unknown := sorted(asked.keys() - _STRUCTURED.keys()):
        raise OptionError("structured_outputs", f"has {unknown[0]!r:.40}, which is not supported")
    return [(_STRUCTURED[key], part) for key, part in asked.items()]


def _response_schema(value: object) -> object:
    """OpenAI nests the schema in `json_schema`, and llama.cpp also takes it beside the type."""
    if not isinstance(value, dict) or value.get("type", "text") not in ("text", "json_object", "json_schema"):
        raise OptionError("response_format", "must have a type of text, json_object or json_schema")
    if value.get("type", "text") == "text":
        return None
    nested = value.get("json_schema")
    schema = nested.get("schema") if isinstance(nested, dict) else value.get("schema")
    if schema is None and value["type"] == "json_schema":
        raise OptionError("response_format", "needs json_schema.schema")
    return _ANY_OBJECT if schema is None else schema


def _bias(value: object) -> object:
    """llama.cpp also takes pairs, with false for a ban."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        return {str(token): -100 if bias is False else bias for token, bias in value}
    return value


def _logprobs(given: Mapping[str, Any]) -> tuple[str, Any] | None:
    """In a chat it is a switch, with the count beside it. Elsewhere it is the count."""
    asked, top = given.get("logprobs"), given.get("top_logprobs")
    if asked is True or (top and asked is None):
        return "top_logprobs", top or 0
    if top and asked is False:
        raise OptionError("top_logprobs", "needs logprobs to be true")
    if asked is not None and asked is not False:
        return "logprobs", asked
    return ("n_probs", given["n_probs"]) if given.get("n_probs") else None
