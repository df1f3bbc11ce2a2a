"""What the other APIs need to restate a request as a chat completion's."""

from abc import abstractmethod
from collections.abc import Container, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.schemas import invalid

Json = dict[str, Any]
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Fields(BaseModel):
    """Null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="allow")

    @classmethod
    def read(cls, sent: Mapping[str, Any], where: str = "") -> Self:
        try:
            return cls.model_validate({name: value for name, value in sent.items() if value is not None})
        except ValidationError as error:
            raise invalid(error, where) from None


class ForeignBody(Fields):
    """Fields that it does not know pass through, so `temperature` and hipfire's own work as in a chat."""

    without_effect: ClassVar[Container[str]]
    spellings: ClassVar[Mapping[str, str]]  # its names for a chat's fields, for errors

    @abstractmethod
    def as_chat(self) -> Json: ...

    def passed_on(self) -> Json:
        return {
            name: value for name, value in (self.model_extra or {}).items() if name not in self.without_effect
        }


def text_of(content: object, separator: str = "\n\n") -> str:
    """A text, or parts of text. Raises ValueError."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("must be a string, or an array of parts")
    for part in content:
        if part.get("type", "text") not in _TEXT_PARTS:
            raise ValueError(f"has a part of the type {part['type']!r:.40}, but only text is supported")
        if not isinstance(part.get("text", part.get("refusal")), str):
            raise ValueError("has a part without a text")
    return separator.join(part.get("text", part.get("refusal")) for part in content)


Text = Annotated[str, BeforeValidator(lambda content: text_of(content))]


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
