"""The bodies of the two completion requests, as pydantic models.

They take OpenAI's parameters, and the spellings of llama.cpp and vLLM. Null is the same as leaving one out.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from hipfire_cli.engine.options import (
    UNSUPPORTED,
    WHOLE_CONTEXT,
    WHOLE_NUMBERS,
    OptionError,
    Options,
    as_whole,
    first_unsupported,
    override,
)
from hipfire_cli.engine.other_apis import FIELDS, translated
from hipfire_cli.errors import ContextError, UsageError
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.text.messages import checked_messages
from hipfire_cli.text.tokenizer import SURROGATE

T = TypeVar("T")
Object = dict[str, Any]

MOST_CHOICES = 128

_WITHOUT_EFFECT = (
    *("model", "store", "user", "metadata", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
_OWN_VARIABLES = {"messages", "tools", "bos_token", "eos_token"}  # which every template is given
_ROLES = ("developer", "system", "user", "assistant", "tool")
_NAME = re.compile(r"[^\s<>]+")
# By pydantic's error type.
_COMPLAINTS = {
    "missing": "is required",
    "bool_type": "must be true or false",
    "string_type": "must be a string",
    "dict_type": "must be an object",
    "list_type": "must be an array",
    "model_type": "must be an object",
    "int_type": "must be a whole number",
}


class _UnsupportedError(ValueError):
    """A value is valid in the API, but hipfire cannot honour it. The message is the remedy."""


def invalid(error: ValidationError, where: str = "") -> ApiError:
    """The first fault, with its field spelt as in `tools[0].function.name`."""
    fault = error.errors()[0]
    param = where + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])[1:]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, _UnsupportedError):
        return _unsupported_parameter(param, str(cause))
    complaint = cause or _COMPLAINTS.get(fault["type"], f"is not valid: {fault['msg']}")
    return ApiError(400, "invalid_value", f"{param} {complaint}.", param)


def _unsupported_parameter(param: str, remedy: str) -> ApiError:
    message = f"{param} is not supported, and ignoring it would change the result. {remedy}"
    return ApiError(400, "unsupported_parameter", message, param)


def _rule(
    holds: Callable[[Any], object], message: str, error: type[ValueError] = ValueError
) -> AfterValidator:
    def check(value: T) -> T:
        if not holds(value):
            raise error(message)
        return value

    return AfterValidator(check)


def _shaped_as(model: type[BaseModel]) -> AfterValidator:
    """Keeps the object as it was sent, since a chat template shows its keys in their order."""
    return AfterValidator(lambda sent: model.model_validate(sent) and sent)


def _without_surrogates(sent: Any) -> Any:
    """Clients cut strings in mid-emoji, and to refuse the half would end that conversation for good."""
    text, count = SURROGATE.subn("\ufffd", json.dumps(sent, ensure_ascii=False))
    return json.loads(text) if count else sent


def parse_json(data: bytes) -> Object:
    try:  # Pydantic's own parser refuses half of a surrogate pair, which clients do send.
        sent = _without_surrogates(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(sent, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return sent


def _nested(*path: str) -> Any:
    return Field(None, validation_alias=AliasPath(*path))


def _spelt(*names: str) -> Any:
    """Of several that are given, the first wins."""
    return Field(None, validation_alias=AliasChoices(*names))


def _engine_option(value: Any, info: ValidationInfo) -> Any:
    """Translate other servers' ways to say no limit, no seed and no stop. `Options` knows the ranges."""
    name = str(info.field_name)
    if name == "stop":
        value = [stop for stop in (value if isinstance(value, list) else [value]) if stop != ""]
    elif name in WHOLE_NUMBERS:
        value = as_whole(value)
        if value == -1 and name != "mtp_k":
            value = {"top_k": 0, "penalty_window": WHOLE_CONTEXT}.get(name)
        elif name == "seed" and type(value) is int and value < 0:
            value %= 1 << 64
    try:
        Options(**{name: value})
    except OptionError as error:
        raise ValueError(error.complaint) from None
    return value


_Option = Annotated[T | None, BeforeValidator(_engine_option)]
_Budget = Annotated[int | None, _rule(lambda budget: budget is None or budget >= -1, "must be 0 or more")]
_Unset = Annotated[Any, _rule(lambda value: not value, "Leave it out.", _UnsupportedError)]
_Variables = Annotated[
    Object,
    _rule(
        lambda given: not any(map(given.get, _OWN_VARIABLES)) and given.get("add_generation_prompt", True),
        f"Leave out add_generation_prompt, {', '.join(sorted(_OWN_VARIABLES))}.",
        _UnsupportedError,
    ),
]
_ToolName = Annotated[str, _rule(_NAME.fullmatch, "must be a name, without spaces or angle brackets")]
# Every piece of a reply is searched for the start of each stop string.
_FEW_STOPS = _rule(
    lambda stops: len(stops) <= 64 and all(len(stop) <= 256 for stop in stops),
    "can have at most 64 strings of 256 characters",
)


class RequestBody(BaseModel, strict=True):
    """What both endpoints take. Each `_Option` sets the field of `Options` that has its name."""

    supported: ClassVar[tuple[str, ...]] = ("n",)  # of what a batch refuses
    _translated: dict[str, Any] = PrivateAttr()
    _spellings: dict[str, str] = PrivateAttr()

    n: Annotated[
        int,
        BeforeValidator(as_whole),
        _rule(range(1, MOST_CHOICES + 1).__contains__, f"must be from 1 to {MOST_CHOICES}"),
    ] = 1
    stream: bool = False
    stream_options: Object | None = None
    include_usage: bool | None = _nested("stream_options", "include_usage")

    stop: Annotated[_Option[list[str]], _FEW_STOPS] = None
    ignore_eos: _Option[bool] = None
    fixed_depth: _Option[bool] = None
    reuse_prefix: _Option[bool] = _spelt("cache_prompt")
    max_tokens: _Option[int] = _spelt(
        "max_completion_tokens", "max_tokens", "n_predict", "num_predict", "max_new_tokens"
    )
    temperature: _Option[float] = None
    top_k: _Option[int] = None
    top_p: _Option[float] = None
    min_p: _Option[float] = None
    seed: _Option[int] = None
    repeat_penalty: _Option[float] = _spelt("repeat_penalty", "repetition_penalty")
    presence_penalty: _Option[float] = None
    frequency_penalty: _Option[float] = None
    penalty_window: _Option[int] = _spelt("penalty_window", "repeat_last_n")
    mtp_k: _Option[int] = None
    spec: _Option[str] = None
    ollama_options: _Unset = _spelt("options")
    ollama_format: _Unset = _spelt("format")

    @classmethod
    def parse(cls, sent: Mapping[str, Any], vocabulary_size: int) -> tuple[Self, list[str]]:
        """The body, and the names in it that are unknown. Raises ApiError or OptionError."""
        continues = ("add_generation_prompt",) if sent.get("continue_final_message") else ()
        if unsupported := first_unsupported(sent, (*cls.supported, *continues)):
            raise _unsupported_parameter(*unsupported)
        known: list[object] = [*UNSUPPORTED, *_WITHOUT_EFFECT, *FIELDS]
        for name, field in cls.model_fields.items():
            alias = field.validation_alias
            known += alias.choices if isinstance(alias, AliasChoices) else [alias or name]
        try:
            given = {name: value for name, value in sent.items() if value is not None}
            body = cls.model_validate(given, context={"vocabulary_size": vocabulary_size})
        except ValidationError as error:
            raise invalid(error) from None
        body._translated, body._spellings = translated(sent)  # noqa: SLF001
        return body, sorted(name for name in sent if name not in known)

    def options(self, defaults: Options) -> Options:
        names = self.model_fields_set & RequestBody.model_fields.keys() & vars(defaults).keys()
        return override(replace(defaults, **{name: getattr(self, name) for name in names}), self._translated)

    @property
    def spellings(self) -> dict[str, str]:
        """The field that set each option, where that has another name."""
        return self._spellings


class TextBody(RequestBody):
    """`POST /v1/completions`."""

    supported = ("n", "echo")

    prompt: list[str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _prompts(cls, sent: Any, info: ValidationInfo) -> Any:
        prompts = sent if isinstance(sent, list) and sent and isinstance(sent[0], str | list) else [sent]
        size = (info.context or {})["vocabulary_size"]
        for prompt in prompts:
            are_ids = isinstance(prompt, list) and all(type(id_) is int and 0 <= id_ < size for id_ in prompt)
            if not (are_ids or isinstance(prompt, str)):
                raise ValueError(f"must be a string, or an array of token ids below {size}")
        return prompts


class _FunctionTool(BaseModel, strict=True):
    type: Annotated[Any, _rule(lambda kind: kind == "function", "Only function is.", _UnsupportedError)] = (
        None
    )
    function: Object | None = None
    parameters: Object | None = _nested("function", "parameters")
    strict: bool | None = _nested("function", "strict")
    name: _ToolName = Field(validation_alias=AliasPath("function", "name"))


class _ChatMessage(BaseModel):
    role: Annotated[str, _rule(_ROLES.__contains__, f"must be one of {', '.join(_ROLES)}")]


class ChatBody(RequestBody):
    """`POST /v1/chat/completions`. Every server spells thinking differently, and so do their clients."""

    supported = ("n", "continue_final_message")

    chat_template_kwargs: _Variables = {}
    thinking: Object | None = None
    reasoning: Object | None = None
    continue_final_message: bool = False
    thinking_tokens: _Budget = _nested("thinking", "budget_tokens")
    reasoning_tokens: _Budget = _nested("reasoning", "max_tokens")
    hidden_reasoning: _Unset = _nested("reasoning", "exclude")
    reasoning_effort: str | None = None
    nested_effort: str | None = _nested("reasoning", "effort")
    template_effort: str | None = _nested("chat_template_kwargs", "reasoning_effort")
    thinking_type: str | None = _nested("thinking", "type")
    think: bool | None = None
    enable_thinking: bool | None = None
    template_thinking: bool | None = _nested("chat_template_kwargs", "enable_thinking")
    reasoning_enabled: bool | None = _nested("reasoning", "enabled")

    tools: list[Annotated[Object, _shaped_as(_FunctionTool)]] = []
    tool_choice: str | _FunctionTool = "auto"
    parallel_tool_calls: bool = True
    messages: list[Annotated[Object, _shaped_as(_ChatMessage)]]

    @field_validator("nested_effort", "template_effort", mode="before")
    @classmethod
    def _unless_overridden(cls, effort: object, info: ValidationInfo) -> object:
        return None if info.data.get("reasoning_effort") or info.data.get("nested_effort") else effort

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _among_the_tools(cls, choice: object, info: ValidationInfo) -> object:
        names = [tool["function"]["name"] for tool in info.data.get("tools", ())]
        if isinstance(choice, dict):
            choice = _FunctionTool.model_validate(choice)
            if choice.name not in names:
                raise ValueError(f"names {choice.name!r:.80}, which is not among the tools")
        elif choice not in ("auto", "none", "required"):
            raise ValueError("must be auto, none, required or a function")
        elif choice == "required" and not names:
            raise ValueError("requires a call, but there are no tools")
        return choice

    @field_validator("parallel_tool_calls", mode="before")
    @classmethod
    def _if_it_applies(cls, parallel: object, info: ValidationInfo) -> object:
        applies = info.data.get("tools") and info.data.get("tool_choice") in ("auto", "required")
        return parallel if applies else True

    @field_validator("messages", mode="before")
    @classmethod
    def _as_text(cls, messages: object) -> object:
        try:
            return _without_surrogates(checked_messages(messages))  # Arguments were JSON within JSON.
        except ContextError:
            raise
        except UsageError as error:
            raise ValueError(f"is not valid: {str(error).rstrip('.')}") from None

    def options(self, defaults: Options) -> Options:
        effort = self.reasoning_effort or self.nested_effort or self.template_effort
        options = super().options(defaults)
        budgets = (self.thinking_tokens, self.reasoning_tokens, self._translated.get("reasoning_budget"))
        budget = next((budget for budget in budgets if budget not in (None, -1)), None)
        switches = [
            False if budget == 0 else None,
            *(self.think, self.enable_thinking, self.template_thinking, self.reasoning_enabled),
            self.thinking_type != "disabled" if self.thinking_type else None,
            effort != "none" if effort else None,
        ]
        think = next((switch for switch in switches if switch is not None), defaults.think)
        effort = None if effort == "none" else effort or defaults.reasoning_effort
        budget = options.reasoning_budget if budget is None else budget
        return replace(options, think=think, reasoning_effort=effort, reasoning_budget=budget)

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")
