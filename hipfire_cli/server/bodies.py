"""The fields of request bodies, and what the other APIs need to restate one as a chat completion's."""

from abc import abstractmethod
from collections.abc import Container, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from hipfire_cli.errors import UsageError
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.wire import Json
from hipfire_cli.text.messages import has_pictures, text_of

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


def _invalid(error: ValidationError, where: str) -> ApiError:
    """The first fault, with its field spelt as in `tools[0].function.name`."""
    fault = error.errors()[0]
    param = where + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])[1:]
    complaint = fault.get("ctx", {}).get("error") or _COMPLAINTS.get(
        fault["type"], f"is not valid: {fault['msg']}"
    )
    return ApiError(400, "invalid_value", f"{param} {complaint}.", param)


class Fields(BaseModel):
    """An object in a body. Null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def read(cls, sent: Mapping[str, Any], where: str = "") -> Self:
        try:
            return cls.model_validate({name: value for name, value in sent.items() if value is not None})
        except ValidationError as error:
            raise _invalid(error, where) from None


class ForeignBody(Fields):
    """Another API's body. Fields that it does not know pass through, and so work as in a chat."""

    without_effect: ClassVar[Container[str]]
    spellings: ClassVar[Mapping[str, str]]  # its names for a chat's fields, for errors

    @abstractmethod
    def as_chat(self) -> Json: ...

    def notes(self) -> list[str]:
        """What the log should say of it."""
        return []

    def restated(self, **chat: object) -> Json:
        """The fields that pass through, under those of a chat that its own fields stand for."""
        passed = {
            name: value for name, value in (self.model_extra or {}).items() if name not in self.without_effect
        }
        return passed | {name: value for name, value in chat.items() if value is not None}


def _text(content: object, *, of_a_tool: bool = False) -> str:
    try:
        return text_of(content, "its value", of_a_tool=of_a_tool)
    except UsageError as error:
        raise ValueError(f"is not valid: {str(error).rstrip('.')}") from None


def _with_pictures(content: object, *, of_a_tool: bool = False) -> object:
    """Parts that hold pictures stay parts, which a chat's messages take in any API's form."""
    return content if has_pictures(content) else _text(content, of_a_tool=of_a_tool)


Text = Annotated[str, BeforeValidator(lambda content: _text(content))]
Content = Annotated[str | list[Any], BeforeValidator(lambda content: _with_pictures(content))]
ToolOutput = Annotated[
    str | list[Any], BeforeValidator(lambda content: _with_pictures(content, of_a_tool=True))
]


def unsupported(param: str, remedy: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported. {remedy}", param)


def function_tool(name: str, description: str | None, parameters: object, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def call_of(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
