"""A request's `tools`, `tool_choice` and `parallel_tool_calls`."""

import re
from dataclasses import dataclass

from hipfire_cli.server.errors import invalid, unsupported
from hipfire_cli.server.parameters import Body, field
from hipfire_cli.text.tool_prompts import Tool

_NAME = re.compile(r"[^\s<>]+")


@dataclass(frozen=True)
class Toolbox:
    """With `required` the reply has to start with a call, and with `single` it ends after its first."""

    tools: list[Tool]
    required: bool = False
    named: str | None = None
    single: bool = False

    @property
    def schemas(self) -> dict[str, object]:
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in self.tools}


def toolbox_of(body: Body) -> Toolbox:
    tools = field(body, "tools", list) or []
    names = [_name(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    choice = "auto" if body.get("tool_choice") is None else body["tool_choice"]
    if isinstance(choice, dict):
        if (named := _name(choice, "tool_choice")) not in names:
            raise invalid("tool_choice", f"names {named!r:.80}, which is not among the tools")
        return Toolbox(tools, required=True, named=named, single=True)
    if choice not in ("auto", "none", "required"):
        raise invalid("tool_choice", "must be auto, none, required or a function")
    if choice == "required" and not tools:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    if choice == "none" or not tools:
        return Toolbox([])
    required, single = choice == "required", field(body, "parallel_tool_calls", bool) is False
    return Toolbox(tools, required, names[0] if required and len(names) == 1 else None, single)


def _name(tool: object, where: str) -> str:
    if not isinstance(tool, dict):
        raise invalid(where, "must be an object")
    if tool.get("type", "function") != "function":
        raise unsupported(f"{where}.type", "Only function is.")
    function = field(tool, "function", dict, where) or {}
    field(function, "parameters", dict, f"{where}.function")
    name = function.get("name")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise invalid(f"{where}.function.name", "must be a name, without spaces or angle brackets")
    return name
