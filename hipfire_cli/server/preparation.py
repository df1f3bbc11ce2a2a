"""From a request's body to a tokenised prompt. Whatever can be refused is refused here, before the queue."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from hipfire_cli.engine.loaded_model import LoadedModel, Request
from hipfire_cli.engine.options import Options
from hipfire_cli.errors import ContextError, HipfireError, UsageError
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.schemas import ChatBody, TextBody
from hipfire_cli.text.messages import Message, from_openai
from hipfire_cli.text.reply import CLOSE_REASONING, opens_reasoning
from hipfire_cli.text.tool_calls import CLOSE_CALL, OPEN_CALL, Tool, call_opening

# OpenAI has more levels than Flash-Next's template takes.
_NEAREST_EFFORT = {"minimal": "low", "high": "xhigh", "max": "xhigh"}


@dataclass(frozen=True)
class PreparedRequest:
    """The engine's request, and how to answer it."""

    request: Request
    chat: bool
    opening: str  # the start of the answer, where the prompt holds that
    schemas: dict[str, object]  # of each tool's parameters; with none, no calls are looked for
    stream: bool
    stream_usage: bool
    ignored: list[str]  # the unknown parameters


def prepare_request(loaded: LoadedModel, data: bytes, defaults: Options, *, chat: bool) -> PreparedRequest:
    try:
        body, ignored = (ChatBody if chat else TextBody).parse(data, loaded.tokenizer.size)
        if isinstance(body, ChatBody):
            tools: Sequence[Tool] = [] if body.tool_choice == "none" else body.tools
            request, opening = _chat_request(loaded, body, tools, body.options(defaults))
        else:
            tools, opening, request = [], "", _text_request(loaded, body, body.options(defaults))
    except ContextError as error:
        # Agents look for these words, to know that they should shorten the conversation.
        message = f"This model's maximum context length is {loaded.runner.context} tokens. {error}"
        raise ApiError(400, error.code, message, "messages" if chat else "prompt") from None
    except HipfireError as error:
        raise ApiError(400, error.code, str(error)) from None
    except RecursionError:
        raise ApiError(400, "invalid_json", "The body is nested too deeply.") from None
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    return PreparedRequest(request, chat, opening, schemas, body.stream, bool(body.include_usage), ignored)


def _text_request(loaded: LoadedModel, body: TextBody, options: Options) -> Request:
    options, prompt = replace(options, raw=True, system=None, think=None, reasoning_effort=None), body.prompt
    if isinstance(prompt, str):
        loaded.check_length(prompt)
        add_bos = None if body.add_special_tokens else False
        ids = loaded.tokenizer.encode(prompt, add_bos, most=loaded.most_counted)
        return loaded.prepare(prompt, options, ids)
    loaded.check_fit(len(prompt))
    return loaded.prepare(loaded.tokenizer.decode(prompt), options, prompt)


def _chat_request(
    loaded: LoadedModel, body: ChatBody, tools: Sequence[Tool], options: Options
) -> tuple[Request, str]:
    """The request, and the opening of a forced tool call, with which its prompt ends."""
    named = None if isinstance(body.tool_choice, str) else body.tool_choice.name
    forced, opening = named or body.tool_choice == "required", ""
    if forced:  # The call is begun for the model, which leaves no place for reasoning before it.
        options = replace(options, think=False)
    if named or not body.parallel_tool_calls:
        options = replace(options, stop=(*options.stop, CLOSE_CALL))
    text = _rendered(loaded, from_openai(body.messages), options, tools, body.chat_template_kwargs)
    if forced:
        text += loaded.tokenizer.mark(f"\n{CLOSE_REASONING}\n\n") if opens_reasoning(text) else ""
        name = tools[0]["function"]["name"] if len(tools) == 1 else named
        opening = call_opening(name, xml=loaded.template.for_tools.writes_xml_calls)
        text += loaded.tokenizer.mark(OPEN_CALL) + opening.removeprefix(OPEN_CALL)
    return loaded.prepare(text, options), opening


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
    nearest = replace(options, reasoning_effort=_NEAREST_EFFORT.get(effort or "", effort))
    one_system = [
        {**message, "role": "user"} if index and message["role"] == "system" else message
        for index, message in enumerate(messages)
    ]
    for attempt in (messages, options), (messages, nearest), (one_system, options):
        with suppress(UsageError):
            return loaded.render(*attempt, tools, variables)
    return loaded.render(one_system, nearest, tools, variables)
