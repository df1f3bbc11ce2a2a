"""A request's options. Each is declared here once, for Python, flags, chat commands, batches and the APIs."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hipfire_cli.errors import OptionError, UnsupportedError, UsageError
from hipfire_cli.fields import SWITCH, TEXT, Rule, check_fields, declarations, declared, number
from hipfire_cli.settings import DEFAULT_DEPTH, DEPTH, LOAD_FLAGS, MAX_DEPTH, SPEC, Spec

# Sections of --help.
PROMPT, SAMPLING, CONSTRAINT = "Prompt", "Sampling", "Structured output"
SPECULATION, OUTPUT = "Speculation", "Output"

CONSTRAINTS = ("json_schema", "grammar", "regex")
OF_THE_TEMPLATE = ("system", "think", "reasoning_effort", "reasoning_budget")
_MOST_STOPS, _LONGEST_STOP = 1024, 4096  # Every piece of a reply is searched for each.
_WHOLE_CONTEXT = 1 << 31  # as a penalty window
_MEANT_BY_MINUS_ONE = {
    "max_tokens": None,
    "seed": None,
    "reasoning_budget": None,
    "penalty_window": _WHOLE_CONTEXT,
}
_OWN_VARIABLES = ("bos_token", "eos_token", "messages", "tools")  # which every template is given
_TOOL_NAME = re.compile(r"[^\s<>]+")

# The bounds of penalties and biases keep their float32 arithmetic finite.
_SHARE, _COUNT, _OFFSET = number(float, 0, 1), number(int, 0), number(float, -100, 100)
# With any white space. A grammar takes less, but each copy of the options reads its schema again.
_LONGEST_SCHEMA = 1 << 20


def _schema(schema: object) -> object:
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, default=dict)
        if len(text) > _LONGEST_SCHEMA:
            raise UsageError(f"The JSON schema is too large, with over {_LONGEST_SCHEMA:,} characters.")
        parsed = json.loads(text, parse_constant=int)
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not isinstance(parsed, dict | bool):
        raise ValueError
    return parsed


def _bias(bias: object) -> dict[int, float]:
    """A bias by token id, which JSON spells as text."""
    if not isinstance(bias, Mapping) or not all(re.fullmatch(r"[0-9]{1,9}", str(token)) for token in bias):
        raise ValueError
    return {int(token): _OFFSET.checked("logit_bias", value) for token, value in bias.items()}


def _stops(stop: object) -> tuple[str, ...]:
    listed = isinstance(stop, Iterable) and not isinstance(stop, str | bytes | Mapping)
    strings = tuple(map(TEXT.normal, stop if listed and isinstance(stop, Iterable) else [stop]))
    if "" in strings:
        raise ValueError("cannot be empty")
    if len(strings) > _MOST_STOPS or any(len(string) > _LONGEST_STOP for string in strings):
        raise ValueError(f"takes at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
    return strings


def _images(images: object) -> tuple[bytes | Path | str, ...]:
    if not (isinstance(images, list | tuple) and all(isinstance(x, bytes | Path | str) for x in images)):
        raise ValueError
    return tuple(images)


def _check_function(tool: object, where: str) -> None:
    def require(holds: object, part: str, complaint: str) -> None:
        if not holds:
            raise OptionError(where + part, complaint, where + part)

    require(isinstance(tool, Mapping), "", "must be an object")
    assert isinstance(tool, Mapping)
    if tool.get("type", "function") != "function":
        raise UnsupportedError.of(f"{where}.type", "Only function is")
    require(isinstance(function := tool.get("function") or {}, Mapping), ".function", "must be an object")
    require(
        isinstance(function.get("parameters"), Mapping | None), ".function.parameters", "must be an object"
    )
    require(isinstance(function.get("strict"), bool | None), ".function.strict", "must be true or false")
    is_name = isinstance(name := function.get("name"), str) and _TOOL_NAME.fullmatch(name)
    require(is_name, ".function.name", "must be a name, without spaces or angle brackets")


def _tools(tools: object) -> object:
    """Checks tools, and leaves them as they were sent, since a chat template shows their keys in order."""
    if not isinstance(tools, list | tuple):
        raise ValueError
    for index, tool in enumerate(tools):
        _check_function(tool, f"tools[{index}]")
    return tools


def _tool_choice(choice: object) -> object:
    if isinstance(choice, Mapping):
        _check_function(choice, "tool_choice")
    elif choice not in ("auto", "none", "required"):
        raise ValueError
    return choice


def _variables(given: object) -> object:
    if not isinstance(given, Mapping):
        raise ValueError
    if any(map(given.get, _OWN_VARIABLES)) or not given.get("add_generation_prompt", True):
        remedy = f"Leave out add_generation_prompt, {', '.join(_OWN_VARIABLES)}"
        raise UnsupportedError.of("chat_template_kwargs", remedy)
    return given


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that a request asks for besides its prompt. None leaves a value to the environment or the model.

    Of an option's names in one request, the first here counts.
    """

    # fmt: off
    system: str | None = declared(TEXT, None, PROMPT, "The system message.", aliases="system_prompt")
    raw: bool = declared(SWITCH, False, PROMPT, "Skip the chat template.")
    think: bool | None = declared(
        SWITCH, None, PROMPT, "Reason before answering.", flags="--think/--no-think",
        aliases="enable_thinking chat_template_kwargs.enable_thinking reasoning.enabled")
    reasoning_effort: str | None = declared(
        TEXT, None, PROMPT, "Flash-Next takes xhigh, medium or low.",
        aliases="reasoning.effort chat_template_kwargs.reasoning_effort")
    reasoning_budget: int | None = declared(
        _COUNT, None, PROMPT, "End the reasoning after this many tokens.",
        aliases="thinking.budget_tokens reasoning.max_tokens reasoning_budget reasoning_budget_tokens "
        "thinking_budget thinking_token_budget thinking_budget_tokens")

    temperature: float | None = declared(
        number(float, 0, 2), None, SAMPLING, "From 0 (greedy) to 2.", flags="-t --temperature --temp",
        aliases="temp")
    top_k: int | None = declared(_COUNT, None, SAMPLING, "Keep this many candidates, at most 64; 0 keeps 64.")
    top_p: float | None = declared(
        _SHARE, None, SAMPLING, "Keep the likeliest tokens, up to this total probability.")
    min_p: float | None = declared(_SHARE, None, SAMPLING, "Drop tokens under this share of the likeliest.")
    seed: int | None = declared(_COUNT, None, SAMPLING, "Make a sampled reply repeatable.")
    repeat_penalty: float | None = declared(
        number(float, 0.01, 100), None, SAMPLING, "Scale down the logits of recent tokens; 1 is none.",
        aliases="repetition_penalty")
    presence_penalty: float | None = declared(
        _OFFSET, None, SAMPLING, "Subtract this from each recent token's logit.")
    frequency_penalty: float | None = declared(
        _OFFSET, None, SAMPLING, "Subtract this for each recent appearance.")
    penalty_window: int | None = declared(
        _COUNT, None, SAMPLING, "How many tokens count as recent: 128 by default, 0 for no penalties.",
        flags="--penalty-window --repeat-last-n", aliases="repeat_last_n")

    json_schema: Mapping[str, Any] | str | bool | None = declared(
        Rule("a JSON object", _schema, metavar="SCHEMA"), None, CONSTRAINT,
        "Make the answer fit this JSON schema: its text, or a file.", aliases="guided_json")
    grammar: str | None = declared(
        TEXT, None, CONSTRAINT, "Make it fit this Lark or GBNF grammar: its text, or a file.",
        aliases="guided_grammar ebnf")
    regex: str | None = declared(
        TEXT, None, CONSTRAINT, "Make it match this regular expression.", aliases="guided_regex")
    logit_bias: Mapping[int, float] | None = declared(
        Rule("a map from token ids to numbers", _bias, metavar="ID=N"), None, CONSTRAINT,
        "Add N, from -100 to 100, to a token's logit. Repeatable.")

    spec: Spec | None = declared(
        SPEC, None, SPECULATION, "What drafts tokens for the model to check, which is faster and gives the "
        "same reply. auto takes --draft, else the model's MTP head, else repeats of earlier text (ngram). "
        "Without --draft, eagle3, dflash and dspark fetch the model's published drafter.")
    mtp_k: int | None = declared(
        DEPTH, None, SPECULATION,
        f"The most drafts at a time: 1 to {MAX_DEPTH}, by default {DEFAULT_DEPTH} or a whole block.")
    fixed_depth: bool = declared(
        SWITCH, False, SPECULATION, "Always draft --mtp-k tokens, even where fewer or none would be faster.")

    max_tokens: int | None = declared(
        number(int, 1), None, OUTPUT, "Stop after this many tokens.", flags="-n --max-tokens --n-predict",
        aliases="max_completion_tokens max_tokens n_predict num_predict max_new_tokens")
    stop: Sequence[str] = declared(
        Rule("a string, or a list of them", _stops), (), OUTPUT,
        "End the answer before this text. Repeatable.")
    ignore_eos: bool = declared(SWITCH, False, OUTPUT, "Go on when the model ends its turn.")
    logprobs: int | None = declared(
        number(int, 0, 64), None, OUTPUT,
        "In the JSON, give each token's log-probability and the N likeliest.")
    # fmt: on

    reuse_prefix: bool = declared(SWITCH, False, aliases="cache_prompt")
    cache_salt: str | None = declared(TEXT)
    images: Sequence[bytes | Path | str] = declared(Rule("an array of pictures", _images), ())
    tools: Sequence[Mapping[str, Any]] | None = declared(Rule("an array", _tools))
    tool_choice: str | Mapping[str, Any] | None = declared(
        Rule("auto, none, required or a function", _tool_choice)
    )
    parallel_tool_calls: bool | None = declared(SWITCH)
    chat_template_kwargs: Mapping[str, object] | None = declared(Rule("an object", _variables))
    continue_final_message: bool = declared(SWITCH, False)
    add_special_tokens: bool = declared(SWITCH, True)

    def __post_init__(self) -> None:
        check_fields(self)
        constraints = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise OptionError(
                constraints[1], f"cannot go with `{constraints[0]}`: a reply has one constraint"
            )
        if constraints and self.ignore_eos:
            raise OptionError("ignore_eos", f"cannot go with `{constraints[0]}`, which ends the reply")
        names = [tool["function"]["name"] for tool in self.tools or ()]
        if self.only_tool and self.only_tool not in names:
            raise OptionError("tool_choice", f"names {self.only_tool!r:.80}, which is not among the tools")
        if self.forces_a_call and not names:
            raise OptionError("tool_choice", "requires a call, but there are no tools")
        for name in (*OF_THE_TEMPLATE, "tools", "chat_template_kwargs", "continue_final_message") * self.raw:
            if (value := getattr(self, name)) or (name in OF_THE_TEMPLATE and value is not None):
                raise OptionError(name, "cannot go with a `raw` prompt, which skips the chat template")

    @property
    def only_tool(self) -> str | None:
        """The name of the tool that must be called."""
        return self.tool_choice["function"]["name"] if isinstance(self.tool_choice, Mapping) else None

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


DECLARED = declarations(Options)
FLAGS = tuple(name for name, each in DECLARED.items() if each.help)
SPELLINGS = {
    name: each.aliases.split() if name in each.aliases.split() else [name, *each.aliases.split()]
    for name, each in DECLARED.items()
}
NAMES = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}


def override(options: Options, changes: Mapping[str, Any]) -> Options:
    """Changes options as flags do. None changes nothing, and -1 lifts a limit.

    `raw` drops the template's options, unless `changes` holds them too. A constraint replaces any other.
    """
    values = {name: value for name, value in changes.items() if value is not None}
    values |= {name: meant for name, meant in _MEANT_BY_MINUS_ONE.items() if values.get(name) == -1}
    if values.keys() & CONSTRAINTS:
        values = dict.fromkeys(CONSTRAINTS) | values
    if values.get("raw"):
        values = dict.fromkeys(OF_THE_TEMPLATE) | values
    return replace(options, **values)


def flag_name(spelling: str) -> str:
    """The option that a user means by a flag's name in snake case."""
    name = NAMES.get(spelling, spelling)
    if name in FLAGS:
        return name
    if name in (*LOAD_FLAGS, "ctx_size"):
        raise UsageError(f"{name!r} is fixed when the model loads. Use --{name.replace('_', '-')} instead.")
    nearest = difflib.get_close_matches(name.lower(), FLAGS, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The settings are {', '.join(FLAGS)}."
    raise UsageError(f"{name!r} is not a setting. {hint}")
