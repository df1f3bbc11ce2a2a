"""Anthropic's Messages API: its request as a chat completion's, and the reply in its form."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hipfire_cli.engine import Piece, Result
from hipfire_cli.request.reply_builder import ReplyPart
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.bodies import (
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
from hipfire_cli.server.writer import Choice, Writer, extras, new_id
from hipfire_cli.text.call_parser import Arguments, CallStart
from hipfire_cli.text.messages import joined

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_AVAILABLE, _WITHDRAWN = "The tool {} is now available.", "The tool {} is no longer available."
# What only the server that wrote it can read, in a conversation that began there.
_OF_ANOTHER_SERVER = (
    "redacted_thinking",
    "server_tool_use",
    "web_search_tool_result",
    "tool_search_tool_result",
)


class _Text(Fields):
    text: str


class _Thinking(Fields):
    thinking: str


class _ToolUse(Fields):
    id: str
    name: str
    input: dict[str, Any]


class _Tool(Fields):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class _ToolNamed(Fields):
    name: str = ""
    definition: _Tool | None = None


class _ToolChange(Fields):
    tool: _ToolNamed


def _readable(block: Any) -> Any:
    """A block as text, if it has any: a reference to a tool, a document of text, or a result of a search."""
    kind, source = (block.get("type"), block.get("source")) if isinstance(block, dict) else (None, None)
    if kind == "tool_reference":
        return _AVAILABLE.format(block.get("tool_name"))
    if kind == "search_result":
        body = [source, *_as_blocks(block.get("content"))]
    elif kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        body = [block.get("context"), *_as_blocks(source.get("data", source.get("content")))]
    else:
        return block
    return joined(
        each.get("text", "") if isinstance(each, dict) else each or "" for each in [block.get("title"), *body]
    )


def _as_blocks(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


class _ToolResult(Fields):
    tool_use_id: str
    content: Annotated[ToolOutput, BeforeValidator(lambda sent: list(map(_readable, _as_blocks(sent))))] = ""
    is_error: bool = False


class _Output(Fields):
    effort: str | None = None
    format: dict[str, Any] | None = None


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[dict[str, Any]], BeforeValidator(_as_blocks)] = Field(default_factory=list)
    output_config: _Output | None = None
    clear_at: Literal["never", "next_user_message"] | None = None

    def as_chat(self, where: str, tools: list[_Tool], withdrawn: set[str], *, past: bool) -> list[Json]:
        """The chat messages that it stands for, tool results first. It may add or withdraw tools.

        It is `past` if a user's message follows it.
        """
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ApiError(400, "invalid_value", f"{where}.content is required.", f"{where}.content")
        texts: list[str | Json] = []  # and pictures
        thoughts, calls, results = [], [], []
        for index, block in enumerate(self.content):
            kind, place = block.get("type"), f"{where}.content[{index}]."
            if kind == "text":
                texts.append(_Text.read(block, place).text)
            elif kind == "thinking":
                thoughts.append(_Thinking.read(block, place).thinking)
            elif kind == "tool_use":
                use = _ToolUse.read(block, place)
                calls.append(call_of(use.id, use.name, use.input))
            elif kind == "tool_result":
                result = _ToolResult.read(block, place)
                content = result.content
                if result.is_error:
                    content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
                results.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": content})
            elif kind in ("tool_addition", "tool_removal"):
                tool, added = _ToolChange.read(block, place).tool, kind == "tool_addition"
                name = tool.definition.name if tool.definition else tool.name
                if tool.definition:
                    tools[:] = [*(each for each in tools if each.name != name), tool.definition]
                (withdrawn.discard if added else withdrawn.add)(name)
                texts.append((_AVAILABLE if added else _WITHDRAWN).format(name))
            elif isinstance(text := _readable(block), str):
                texts.append(text)
            elif kind == "image":
                texts.append(block)
            elif kind not in _OF_ANOTHER_SERVER:
                raise unsupported(
                    f"{place}type", f"It is {kind!r:.40}, but only text, pictures, thinking and tools are."
                )
        if self.role == "system" and (not any(texts) or (past and self.clear_at == "next_user_message")):
            return results
        message: Json = {"role": self.role, "content": texts, "tool_calls": calls}
        message["reasoning_content"] = joined(thoughts) or None
        return results + [message] * bool(texts or calls or not results)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ContextManagement(Fields):
    edits: list[dict[str, Any]] = Field(default_factory=list)


class MessagesBody(ForeignBody):
    without_effect = (
        "cache_control",
        "inference_geo",
        "speed",
        "diagnostics",
        "user_profile_id",
        "workspace_id",
    )
    spellings = {"stop": "stop_sequences", "response_format": "output_config.format"}  # noqa: RUF012

    messages: list[_Message]
    system: Text | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _Output = _Output()
    output_format: dict[str, Any] | None = None
    container: Any = None
    mcp_servers: Any = None
    context_management: _ContextManagement = _ContextManagement()
    thread: dict[str, Any] = Field(default_factory=dict)

    def notes(self) -> list[str]:
        return [
            f"A request asks for the context edit {edit.get('type')!r:.60}, which this server does not make."
            for edit in self.context_management.edits
            if edit.get("keep") not in ("all", {"type": "all"})
        ]

    def as_chat(self) -> Json:
        if self.thread.get("type") == "continue":
            raise unsupported("thread", "Nothing is stored, so send the whole conversation as messages.")
        if self.container or self.mcp_servers:
            raise unsupported("container" if self.container else "mcp_servers", "The server runs no tools.")
        messages = [{"role": "system", "content": self.system}] if self.system else []
        tools, withdrawn = list(self.tools), set[str]()
        last_user = max((at for at, each in enumerate(self.messages) if each.role == "user"), default=0)
        effort = self.output_config.effort
        for index, message in enumerate(self.messages):
            messages += message.as_chat(f"messages[{index}]", tools, withdrawn, past=index < last_user)
            effort = (message.output_config and message.output_config.effort) or effort
        for index, tool in enumerate(tools):
            # Deferred tools are shown like any other, which leaves nothing to search for.
            if tool.type != "custom" and not tool.type.startswith("tool_search_tool"):
                raise unsupported(f"tools[{index}].type", "Only tools with an input_schema are.")
        choice, last = self.tool_choice, messages[-1] if messages else {}
        return self.restated(
            messages=messages,
            continue_final_message=last.get("role") == "assistant" and not last.get("tool_calls"),
            stop=self.stop_sequences,
            tools=[
                function_tool(each.name, each.description, each.input_schema, each.strict)
                for each in tools
                if each.type == "custom" and each.name not in withdrawn
            ],
            tool_choice=_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            reasoning_effort=effort,
            response_format=self.output_config.format or self.output_format,
        )


class MessagesWriter(Writer):
    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        super().__init__(prepared, model)
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(prepared.requests[0].prompt.ids), "output_tokens": 0},
        }
        self._blocks: list[tuple[Json, list[str]]] = []
        self._open: str | None = None  # the last block's type, until it is closed

    def start(self) -> list[Json]:
        return [{"type": "message_start", "message": dict(self._message)}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def add(self, choice: Choice, part: ReplyPart) -> list[Json]:
        if isinstance(part, Piece):
            kind = "text" if part.kind == "answer" else "thinking"
            block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            opening = [] if self._open == kind else self._begin(block)
            return [*opening, self._delta(f"{kind}_delta", kind, part.text)]
        if isinstance(part, CallStart):
            return self._begin({"type": "tool_use", "id": new_id("toolu_"), "name": part.name, "input": {}})
        if isinstance(part, Arguments):
            return [self._delta("input_json_delta", "partial_json", part.text)]
        self._blocks[-1][0]["input"] = part.arguments
        return self._close()

    def _begin(self, block: Json) -> list[Json]:
        closing = self._close()
        self._blocks.append((block, []))
        self._open = block["type"]
        return [
            *closing,
            {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": dict(block)},
        ]

    def _delta(self, kind: str, field: str, text: str) -> Json:
        self._blocks[-1][1].append(text)
        return {
            "type": "content_block_delta",
            "index": len(self._blocks) - 1,
            "delta": {"type": kind, field: text},
        }

    def _close(self) -> list[Json]:
        was_open, self._open = self._open, None
        if was_open in ("text", "thinking"):
            self._blocks[-1][0][was_open] = "".join(self._blocks[-1][1])
        return [{"type": "content_block_stop", "index": len(self._blocks) - 1}] if was_open else []

    def finish(self, choice: Choice, result: Result) -> list[Json]:
        reason = "tool_use" if result.tool_calls else "stop_sequence" if result.stop_string else "end_turn"
        if result.finish_reason == "length":
            limited = len(result.token_ids) == result.settings["max_tokens"]
            reason = "max_tokens" if limited else "model_context_window_exceeded"
        delta = {"stop_reason": reason, "stop_sequence": result.stop_string}
        usage = {
            "input_tokens": result.prompt_tokens - result.cached_tokens,
            "cache_read_input_tokens": result.cached_tokens,
            "output_tokens": len(result.token_ids),
        }
        closing = self._close()
        self._message |= (
            delta | {"content": [block for block, _ in self._blocks], "usage": usage} | extras(result)
        )
        return [*closing, {"type": "message_delta", "delta": delta, "usage": usage}, {"type": "message_stop"}]

    def whole(self) -> Json:
        return self._message

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body
