"""From a request's body to tokenised prompts. Whatever can be refused is refused here, before the queue."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.engine.options import OptionError, Options
from hipfire_cli.errors import ContextError, HipfireError, UsageError
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.schemas import MOST_CHOICES, ChatBody, RequestBody, TextBody
from hipfire_cli.server.translation import ForeignBody, Json
from hipfire_cli.text.grammar import GrammarError
from hipfire_cli.text.messages import Message, from_openai
from hipfire_cli.text.reply_tags import opens_reasoning
from hipfire_cli.text.tools import Tool, ToolUse

# OpenAI has more levels than Flash-Next's template takes.
_NEAREST_EFFORT = {"minimal": "low", "high": "xhigh", "max": "xhigh"}
_SHORT_ID = 9  # characters, which Mistral's templates insist on


@dataclass(frozen=True)
class PreparedRequest:
    """The engine's requests, `copies` in a row for each prompt, and how to answer them."""

    requests: list[Request]
    copies: int
    stream: bool
    stream_usage: bool
    ignored: list[str]  # the unknown parameters
    echo: bool = False
    prompt_only: bool = False  # the one token that is made is not wanted
    foreign: ForeignBody | None = None


@contextmanager
def refusals(loaded: LoadedModel, prompt_field: str, spellings: Mapping[str, str]) -> Iterator[None]:
    """Turns the engine's errors into a 400, with fields named as the request spelt them."""
    try:
        yield
    except ContextError as error:
        # Agents look for these words, to know that they should shorten the conversation.
        message = f"This model's maximum context length is {loaded.runner.context} tokens. {error}"
        raise ApiError(400, error.code, message, spellings.get(prompt_field, prompt_field)) from None
    except OptionError as error:
        param = spellings.get(error.name, error.name)
        raise ApiError(400, "invalid_value", f"{param} {error.complaint}.", param) from None
    except GrammarError as error:
        raise ApiError(400, "invalid_value", str(error), spellings.get(error.name, error.name)) from None
    except HipfireError as error:
        raise ApiError(400, error.code, str(error)) from None
    except RecursionError:
        raise ApiError(400, "invalid_json", "The body is nested too deeply.") from None
    except ApiError as error:
        if not error.param or error.param not in spellings:
            raise
        param = spellings[error.param]
        raise ApiError(error.status, error.code, str(error).replace(error.param, param, 1), param) from None


def prepare_text(loaded: LoadedModel, sent: Mapping[str, Any], defaults: Options) -> PreparedRequest:
    spellings: dict[str, str] = {}
    with refusals(loaded, "prompt", spellings):
        prompt_only = bool(sent.get("echo")) and sent.get("max_tokens") == 0
        body, ignored = TextBody.parse(
            {**sent, "max_tokens": 1} if prompt_only else sent, loaded.tokenizer.size
        )
        spellings |= body.spellings
        if len(body.prompt) * body.n > MOST_CHOICES:
            raise OptionError("n", f"times the prompts must be at most {MOST_CHOICES}")
        raw = replace(
            defaults, system=None, think=None, reasoning_effort=None, reasoning_budget=None, raw=True
        )
        options = body.options(raw)
        scored = body.echo and options.logprobs is not None
        requests = [
            replace(_text_request(loaded, body, each, options), scores_prompt=scored) for each in body.prompt
        ]
    return replace(_prepared(requests, body, ignored), echo=body.echo, prompt_only=prompt_only)


def prepare_chat(loaded: LoadedModel, sent: Json | ForeignBody, defaults: Options) -> PreparedRequest:
    foreign = sent if isinstance(sent, ForeignBody) else None
    with _chat(loaded, sent, defaults) as (body, ignored, options, text):
        if foreign and body.n > 1:
            raise OptionError("n", "must be 1 in this API")
        tools = _tool_use(loaded, body, options)
        request = loaded.prepare(text, options, tools=tools)
        if body.continue_final_message and request.grammar:
            raise OptionError(
                "messages", "cannot end with an assistant's text to continue, under a constraint"
            )
    return replace(_prepared([request], body, ignored), foreign=foreign)


def chat_ids(loaded: LoadedModel, sent: Json | ForeignBody, defaults: Options) -> list[int]:
    """The prompt's tokens, even if they would not fit the context."""
    with _chat(replace(loaded, checks_length=False), sent, defaults) as (*_, text):
        return loaded.encode_prompt(text)


@contextmanager
def _chat(
    loaded: LoadedModel, sent: Json | ForeignBody, defaults: Options
) -> Iterator[tuple[ChatBody, list[str], Options, str]]:
    spellings = dict(sent.spellings if isinstance(sent, ForeignBody) else {})
    with refusals(loaded, "messages", spellings):
        body, ignored = ChatBody.parse(
            sent.as_chat() if isinstance(sent, ForeignBody) else sent, loaded.tokenizer.size
        )
        spellings |= {name: spellings.get(field, field) for name, field in body.spellings.items()}
        options, messages = body.options(defaults), from_openai(body.messages)
        begun = messages.pop() if body.continue_final_message else None
        if begun and (begun["role"] != "assistant" or "tool_calls" in begun or not messages):
            raise OptionError(
                "continue_final_message", "needs a last message of the assistant's, without calls"
            )
        # A forced call or a begun answer leaves no place for reasoning, unless that was asked for.
        if (begun and (begun["content"] or "reasoning_content" in begun)) or body.forces_a_call:
            thinks = "reasoning_content" in begun if begun else bool(body.options(Options()).think)
            options = replace(options, think=thinks)
        tools: Sequence[Tool] = [] if body.tool_choice == "none" else body.tools
        text = _rendered(loaded, messages, options, tools, body.chat_template_kwargs)
        if begun:
            text = _continued(loaded, text, begun)
        elif body.forces_a_call and not options.think:
            text = _without_reasoning(loaded, text)
        yield body, ignored, options, text


def _prepared(requests: list[Request], body: RequestBody, ignored: list[str]) -> PreparedRequest:
    def copy(request: Request, number: int) -> Request:
        seed = request.options.seed
        return (
            request
            if seed is None
            else replace(request, options=replace(request.options, seed=seed + number))
        )

    copies = [copy(request, number) for request in requests for number in range(body.n)]
    return PreparedRequest(copies, body.n, body.stream, bool(body.include_usage), ignored)


def _text_request(loaded: LoadedModel, body: TextBody, prompt: str | list[int], options: Options) -> Request:
    if isinstance(prompt, str):
        loaded.check_length(prompt)
        add_bos = None if body.add_special_tokens else False
        ids = loaded.tokenizer.encode(prompt, add_bos, most=loaded.most_counted)
        return loaded.prepare(prompt, options, ids)
    loaded.check_fit(len(prompt))
    return loaded.prepare(loaded.tokenizer.decode(prompt), options, prompt)


def _tool_use(loaded: LoadedModel, body: ChatBody, options: Options) -> ToolUse | None:
    if body.tool_choice == "none" or not body.tools:
        return None
    functions = [tool["function"] for tool in body.tools]
    only = None if isinstance(body.tool_choice, str) else body.tool_choice.name
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    return ToolUse(
        {function["name"]: function.get("parameters") for function in functions},
        loaded.template.for_tools.call_form,
        strict,
        body.forces_a_call,
        only,
        single=bool(only) or not body.parallel_tool_calls,
        constrained=body.forces_a_call or bool(strict) or options.json_schema is not None,
    )


def _without_reasoning(loaded: LoadedModel, text: str) -> str:
    return text + (_end_of_reasoning(loaded) if opens_reasoning(text) else "")


def _end_of_reasoning(loaded: LoadedModel) -> str:
    tags = loaded.tokenizer.tags
    return loaded.tokenizer.mark(f"\n{tags.close_reasoning}{tags.gap}")


def _continued(loaded: LoadedModel, text: str, begun: Message) -> str:
    """The prompt, and then the start of the reply."""
    if not (reasoning := begun.get("reasoning_content")):
        return _without_reasoning(loaded, text) + str(begun["content"]) if begun["content"] else text
    text += (
        "" if opens_reasoning(text) else loaded.tokenizer.mark(f"{loaded.tokenizer.tags.open_reasoning}\n")
    )
    return f"{text}{reasoning}{_end_of_reasoning(loaded)}{begun['content']}"


def _rendered(
    loaded: LoadedModel,
    messages: list[Message],
    options: Options,
    tools: Sequence[Tool],
    variables: Mapping[str, object],
) -> str:
    """The prompt. What OpenAI allows and the template refuses is put in the nearest form that it takes."""
    if messages[0]["role"] == "system":
        options = replace(options, system=None)
    effort = options.reasoning_effort
    efforts = dict.fromkeys([effort, _NEAREST_EFFORT.get(effort or "", effort)])
    forms = [messages]
    for repair in _REPAIRS:
        forms += [repaired for form in forms if (repaired := repair(form)) != form]
    *attempts, last = ((form, replace(options, reasoning_effort=each)) for form in forms for each in efforts)
    for attempt in attempts:
        with suppress(UsageError):
            return loaded.render(*attempt, tools, variables)
    return loaded.render(*last, tools, variables)


def _one_system_message(messages: list[Message]) -> list[Message]:
    return [
        {**message, "role": "user"} if index and message["role"] == "system" else message
        for index, message in enumerate(messages)
    ]


def _a_user_s_turn(messages: list[Message]) -> list[Message]:
    if any(message["role"] == "user" for message in messages):
        return messages
    first = int(messages[0]["role"] == "system")
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _short_call_ids(messages: list[Message]) -> list[Message]:
    def short(entry: Any, key: str) -> Any:
        if key not in entry or re.fullmatch(f"[a-zA-Z0-9]{{{_SHORT_ID}}}", str(entry[key])):
            return entry
        return {**entry, key: hashlib.sha256(str(entry[key]).encode()).hexdigest()[:_SHORT_ID]}

    def shortened(message: Any) -> Message:
        calls = (
            {"tool_calls": [short(call, "id") for call in message["tool_calls"]]}
            if "tool_calls" in message
            else {}
        )
        return {**short(message, "tool_call_id"), **calls}

    return list(map(shortened, messages))


_REPAIRS: tuple[Callable[[list[Message]], list[Message]], ...] = (
    _one_system_message,
    _a_user_s_turn,
    _short_call_ids,
)
