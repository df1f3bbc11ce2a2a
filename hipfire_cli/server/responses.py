"""OpenAI's Responses API, without its stored state: the request as a chat completion's, and the reply."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hipfire_cli.engine import Piece, Result
from hipfire_cli.request.reply_builder import ReplyPart
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.bodies import (
    Content,
    Fields,
    ForeignBody,
    Text,
    ToolOutput,
    call_of,
    function_tool,
    unsupported,
)
from hipfire_cli.server.preparation import PreparedRequest
from hipfire_cli.server.wire import Json
from hipfire_cli.server.writer import Choice, Writer, extras, new_id, spelt_logprobs
from hipfire_cli.text.call_parser import Arguments, CallStart
from hipfire_cli.text.messages import joined

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_ADDING_TOOLS = ("additional_tools", "tool_search_output")
_OF_HOSTED_TOOLS = ("tool_search_call", "web_search_call")  # in a conversation that began on another server
_BETWEEN_NAMES = "__"


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _Reasoning(Fields):
    content: Text = ""
    summary: Text = ""


class _Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _CallOutput(Fields):
    call_id: str
    output: ToolOutput


class _Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Namespace(Fields):
    name: str
    description: str | None = None
    tools: list[dict[str, Any]]


class _MoreTools(Fields):
    tools: list[dict[str, Any]]


class _TextConfig(Fields):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


def _as_items(sent: object) -> object:
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


class ResponsesBody(ForeignBody):
    without_effect = (
        "truncation",
        "stream_options",
        "client_metadata",
        "prompt_cache_options",
        "max_tool_calls",
    )
    spellings = {"max_tokens": "max_output_tokens", "messages": "input", "response_format": "text.format"}  # noqa: RUF012

    input: Annotated[list[dict[str, Any]], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Any = None
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    text: _TextConfig = _TextConfig()
    include: list[str] = Field(default_factory=list)

    def _declared(self) -> Iterator[tuple[_Function, _Namespace | None]]:
        """Yields each function with its namespace, and then those that the input adds."""
        lists = [("", self.tools)] + [
            (f"input[{index}].", _MoreTools.read(item, f"input[{index}].").tools)
            for index, item in enumerate(self.input)
            if item.get("type") in _ADDING_TOOLS
        ]
        for place, tools in lists:
            for index, tool in enumerate(tools):
                where = f"{place}tools[{index}]."
                group = _Namespace.read(tool, where) if tool.get("type") == "namespace" else None
                for each in group.tools if group else [tool]:
                    if each.get("type") == "function":
                        yield _Function.read(each, where), group
                    elif each.get("type") == "custom":
                        raise unsupported(f"{where}type", "It is custom, but only function tools are.")

    @cached_property
    def functions(self) -> dict[tuple[str | None, str], _Function]:
        """The functions as the model sees them, by their namespace and name.

        One that shares its name has its namespace before it. The first of a namespace describes that.
        """
        declared = {
            (group.name if group else None, each.name): (each, group) for each, group in self._declared()
        }
        uses, described, functions = Counter(name for _, name in declared), set(), {}
        for (namespace, name), (function, group) in declared.items():
            shown, description = name, function.description
            if group and uses[name] > 1:
                shown = f"{group.name}{_BETWEEN_NAMES}{name}"
                while uses[shown]:
                    shown += "_"
                uses[shown] += 1
            if group:
                about = "" if group.name in described or not group.description else f": {group.description}"
                description = joined([f"In the namespace {group.name}{about or '.'}", description or ""])
                described |= {group.name} if about else set()
            functions[namespace, name] = function.model_copy(
                update={"name": shown, "description": description}
            )
        return functions

    def _shown_name(self, namespace: object, name: object) -> object:
        if (
            isinstance(namespace, str | None)
            and isinstance(name, str)
            and (namespace, name) in self.functions
        ):
            return self.functions[namespace, name].name
        return f"{namespace}{_BETWEEN_NAMES}{name}" if namespace else name

    def notes(self) -> list[str]:
        hosted = (
            str(tool.get("type")) for tool in self.tools if tool.get("type") not in ("function", "namespace")
        )
        return [
            f"A request offers the tool {kind!r:.60}, which this server cannot run and leaves out."
            for kind in hosted
        ]

    def as_chat(self) -> Json:
        for name in filter(self.restated().get, _STATEFUL):
            raise unsupported(name, "Nothing is stored, so send the whole conversation as input.")
        functions, choice = self.functions.values(), self.tool_choice
        if isinstance(choice, dict):
            chosen = self._shown_name(choice.get("namespace"), choice.get("name"))
            choice = {"type": choice.get("type"), "function": {"name": chosen}}
        chat = self.restated(
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            tools=[
                function_tool(each.name, each.description, each.parameters, each.strict) for each in functions
            ],
            tool_choice=choice,
            response_format=self.text.format,
            verbosity=self.text.verbosity,
            logprobs="message.output_text.logprobs" in self.include or None,
        )
        return {name: value for name, value in chat.items() if name not in _STATEFUL}

    def _messages(self) -> list[Json]:
        """The input as chat messages. A turn's reasoning, text and calls are items of one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            return messages[-1]

        for index, item in enumerate(self.input):
            kind, where = item.get("type") or "message", f"input[{index}]."
            message = _Message.read(item, where) if kind == "message" else None
            if message and message.role == "assistant" and isinstance(message.content, str):
                turn()["content"] = joined([turn()["content"], message.content])
            elif message:
                messages.append({"role": message.role, "content": message.content})
            elif kind == "reasoning":
                reasoning = _Reasoning.read(item, where)
                if thought := reasoning.content or reasoning.summary:
                    turn()["reasoning_content"] = joined([turn().get("reasoning_content", ""), thought])
            elif kind == "function_call":
                call = _Call.read(item, where)
                name = str(self._shown_name(call.namespace, call.name))
                turn()["tool_calls"].append(call_of(call.call_id, name, call.arguments))
            elif kind == "function_call_output":
                output = _CallOutput.read(item, where)
                messages.append({"role": "tool", "tool_call_id": output.call_id, "content": output.output})
            elif kind not in (*_ADDING_TOOLS, *_OF_HOSTED_TOOLS):
                raise unsupported(
                    f"{where}type",
                    f"It is {kind!r:.40}, but only messages, reasoning and function calls are.",
                )
        return messages


class ResponsesWriter(Writer):
    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        super().__init__(prepared, model)
        body, options = prepared.foreign, prepared.requests[0].options
        assert isinstance(body, ResponsesBody)
        self._names = {function.name: names for names, function in body.functions.items()}
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": options.parallel_tool_calls is not False,
            "max_output_tokens": body.max_output_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
        }
        self._numbers = itertools.count()
        self._items: list[Json] = []  # that are done
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _of_item(self, kind: str, **fields: object) -> Json:
        assert self._open
        place = {} if self._open["type"] == "function_call" else {"content_index": 0}
        return self._event(kind, item_id=self._open["id"], output_index=len(self._items), **place, **fields)

    def start(self) -> list[Json]:
        return [self._event(kind, response=dict(self._response)) for kind in ("created", "in_progress")]

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", response=dict(self._response))]

    def add(self, choice: Choice, part: ReplyPart) -> list[Json]:
        logprobs = spelt_logprobs(choice.take_logprobs(part))
        if isinstance(part, CallStart):
            namespace, name = self._names.get(part.name, (None, part.name))
            call = {"type": "function_call", "call_id": part.id, "name": name, "arguments": ""}
            return self._begin("fc_", call | ({"namespace": namespace} if namespace else {}))
        if isinstance(part, Arguments):
            self._texts.append(part.text)
            return [self._of_item("function_call_arguments.delta", delta=part.text)]
        if not isinstance(part, Piece):
            return self._close(call_is_whole=True)
        kind, events = "message" if part.kind == "answer" else "reasoning", []
        if not self._open or self._open["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            events = self._begin("msg_" if kind == "message" else "rs_", {"type": kind, "content": [], **own})
            events.append(self._of_item("content_part.added", part=self._part()))
        self._texts.append(part.text)
        if kind == "reasoning":
            return [*events, self._of_item("reasoning_text.delta", delta=part.text)]
        self._logprobs += logprobs
        return [*events, self._of_item("output_text.delta", delta=part.text, logprobs=logprobs)]

    def _begin(self, prefix: str, item: Json) -> list[Json]:
        closing = self._close()
        self._open, self._texts, self._logprobs = (
            {"id": new_id(prefix), "status": "in_progress", **item},
            [],
            [],
        )
        return [*closing, self._event("output_item.added", output_index=len(self._items), item=self._open)]

    def _part(self) -> Json:
        assert self._open
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._texts)}
        return {
            "type": "output_text",
            "text": "".join(self._texts),
            "annotations": [],
            "logprobs": list(self._logprobs),
        }

    def _close(self, *, cut: bool = False, call_is_whole: bool = False) -> list[Json]:
        if not (item := self._open):
            return []
        text = "".join(self._texts)
        if item["type"] == "function_call":
            item, cut = item | {"arguments": text}, not call_is_whole
            events = [self._of_item("function_call_arguments.done", name=item["name"], arguments=text)]
        else:
            item, is_message = item | {"content": [self._part()]}, item["type"] == "message"
            kind, more = (
                ("output_text", {"logprobs": self._logprobs}) if is_message else ("reasoning_text", {})
            )
            events = [
                self._of_item(f"{kind}.done", text=text, **more),
                self._of_item("content_part.done", part=self._part()),
            ]
        item["status"] = "incomplete" if cut else "completed"
        events.append(self._event("output_item.done", output_index=len(self._items), item=item))
        self._items.append(item)
        self._open = None
        return events

    def finish(self, choice: Choice, result: Result) -> list[Json]:
        cut, written = result.finish_reason == "length", len(result.token_ids)
        self._logprobs += spelt_logprobs(choice.take_logprobs(result))
        closing, status = self._close(cut=cut), "incomplete" if cut else "completed"
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": choice.reply.reasoning_tokens},
            "total_tokens": result.prompt_tokens + written,
        }
        details = {"reason": "max_output_tokens"} if cut else None
        self._response |= {
            "status": status,
            "incomplete_details": details,
            "output": self._items,
            "usage": usage,
        }
        self._response |= extras(result)
        return [*closing, self._event(status, response=self._response)]

    def whole(self) -> Json:
        return self._response

    def failure(self, error: ApiError) -> Json:
        failed = {
            "status": "failed",
            "output": self._items,
            "error": {"code": "server_error", "message": str(error)},
        }
        return self._event("failed", response=self._response | failed)
