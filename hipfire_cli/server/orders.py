"""From a request's body to work for the engine. Everything that can be refused is refused here."""

import json
import re
from dataclasses import dataclass, field, replace

from hipfire_cli.engine.options import Options
from hipfire_cli.engine.runtime import Request, Runtime
from hipfire_cli.errors import ContextError, HipfireError
from hipfire_cli.server import parameters
from hipfire_cli.server.errors import ApiError, invalid, unsupported
from hipfire_cli.server.parameters import Body
from hipfire_cli.server.prompts import CHAT_PARAMETERS, prompt_of, with_thinking
from hipfire_cli.server.tools import toolbox_of
from hipfire_cli.text.tool_calls import CLOSE_CALL

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Order:
    """`opening` is the part of the answer that the prompt holds. Only with `schemas` are calls looked for."""

    request: Request
    chat: bool
    opening: str = ""
    schemas: dict[str, object] = field(default_factory=dict)
    stream: bool = False
    stream_usage: bool = False
    ignored: tuple[str, ...] = ()


def order_of(runtime: Runtime, data: bytes, defaults: Options, *, chat: bool) -> Order:
    body = _parsed(data)
    parameters.refuse_unsupported(body)
    stream = parameters.field(body, "stream", bool)
    streaming = parameters.field(body, "stream_options", dict) or {}
    usage = parameters.field(streaming, "include_usage", bool, "stream_options")
    try:
        order = (_chat if chat else _completion)(runtime, body, parameters.options_of(body, defaults))
    except ContextError as error:
        # Agents look for these words, to know that they should shorten the conversation.
        message = f"This model's maximum context length is {runtime.model.context} tokens. {error}"
        raise ApiError(400, error.code, message, "messages" if chat else "prompt") from None
    except HipfireError as error:
        raise ApiError(400, error.code, str(error)) from None
    except RecursionError:
        raise ApiError(400, "invalid_json", "The body is nested too deeply.") from None
    ignored = body.keys() - parameters.KNOWN - (CHAT_PARAMETERS if chat else {"prompt"})
    return replace(order, stream=bool(stream), stream_usage=bool(usage), ignored=tuple(sorted(ignored)))


def _parsed(data: bytes) -> Body:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return body


def _chat(runtime: Runtime, body: Body, options: Options) -> Order:
    options, toolbox = with_thinking(body, options), toolbox_of(body)
    if toolbox.required:  # The call is begun for the model, which leaves no place for reasoning before it.
        options = replace(options, think=False)
    if toolbox.single:
        options = replace(options, stop=(*options.stop, CLOSE_CALL))
    text, opening = prompt_of(runtime, body, options, toolbox)
    return Order(runtime.prepare(_mended(text), options), True, opening, toolbox.schemas)


def _completion(runtime: Runtime, body: Body, options: Options) -> Order:
    options = replace(options, raw=True, system=None, think=None, reasoning_effort=None)
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported("prompt", "It can hold one prompt: send a request for each.")
        prompt = prompt[0]
    if isinstance(prompt, str):
        return Order(runtime.prepare(_mended(prompt), options), False)
    size = runtime.tokenizer.size
    if not (isinstance(prompt, list) and all(type(token) is int and 0 <= token < size for token in prompt)):
        raise invalid("prompt", f"must be a string, or an array of token ids below {size}")
    return Order(runtime.prepare(runtime.tokenizer.decode(prompt), options, prompt), False)


def _mended(text: str) -> str:
    """Clients cut strings in mid-emoji, and to refuse the half would end that conversation for good."""
    return _SURROGATE.sub("\ufffd", text)
