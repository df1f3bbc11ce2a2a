"""What a chat format defines, and what the formats share: repairs of messages, and parts of grammars."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hipfire_cli.errors import UsageError
from hipfire_cli.text.call_parser import CallParser, Reading, ToolUse
from hipfire_cli.text.grammar import json_rule
from hipfire_cli.text.messages import Message
from hipfire_cli.text.reply import ReasoningTags
from hipfire_cli.text.tool_values import ANNOTATIONS, as_json, is_free_text, properties_of

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}
_SHORT_ID = 9  # characters, which some templates insist on


def _one_system_message(messages: list[Message]) -> list[Message]:
    return [
        {**message, "role": "user"} if index and message["role"] == "system" else message
        for index, message in enumerate(messages)
    ]


def _a_user_turn(messages: list[Message]) -> list[Message]:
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
        calls = [short(call, "id") for call in message.get("tool_calls", ())]
        return {**short(message, "tool_call_id"), **({"tool_calls": calls} if calls else {})}

    return list(map(shortened, messages))


class ChatFormat(ABC):
    """How a family of models marks its reasoning and its tool calls. Grammars are in llguidance's Lark."""

    template_sign: str  # a text that its templates have
    vocabulary_sign = ""  # a token that only its models have

    reasoning = ReasoningTags("<think>", "<think>", "</think>", "\n\n")
    call_tokens: tuple[str, ...]  # the one that opens a call, and then any others
    call_starts = "<{"  # the characters that a call may begin with
    between_calls = "\n"
    rules = ""  # that its `call_rule` refers to

    # Each is tried if the template refuses the messages as they are.
    repairs: tuple[Callable[[list[Message]], list[Message]], ...] = (
        _one_system_message,
        _a_user_turn,
        _short_call_ids,
    )

    @abstractmethod
    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        """Reads a call, or raises `Malformed`. It is `alone` at the start of a line that is not code."""

    @abstractmethod
    def call_rule(self, name: str, schema: Schema, strict: bool, label: str) -> str:
        """The grammar of one tool's call, after the opening token. Rules of its own start with `label`."""

    def leads_with_space(self, prompt: str) -> bool:
        """Whether the reply starts with the space that SentencePiece puts before a text."""
        return False

    def loosened(self, schema: Schema) -> Schema:
        """What is enforced of a schema that cannot be compiled."""
        return {}

    def parser(self, use: ToolUse) -> CallParser:
        return CallParser(use, self.call_starts, self.read_call)

    def grammar(self, use: ToolUse, answer: object = None, *, strict_only: bool = False) -> str:
        """The grammar of a reply whose calls fit their schemas. `answer` is the schema of one without calls.

        With `strict_only`, the schemas of the other tools are `loosened`.
        """
        rules = []
        for index, (name, given) in enumerate(use.callable.items()):
            strict = name in use.strict
            schema = given if isinstance(given, Mapping) else {"additionalProperties": False}
            schema = self.loosened(schema) if strict_only and not strict else schema
            rules.append(f"call_{index}: {self.call_rule(name, schema, strict, f'rest_{index}')}")
        calls = " | ".join(f"call_{index}" for index in range(len(rules)))
        start = self.reply_rule(use, None if answer is None else json_rule(answer))
        before = f"before_call[lazy]: TEXT {literals(self.call_tokens[0])}"
        return "\n".join([f"start: {start}", *rules, f"call: {calls}", before, "TEXT: /(?s:.*)/", self.rules])

    def reply_rule(self, use: ToolUse, answer: str | None) -> str:
        """The whole reply, in terms of `call`, and of the rule for an `answer` without calls."""
        if not (use.required or answer):
            return "before_call call | TEXT" if use.single else "(before_call call)* TEXT"
        first, further = literals(self.call_tokens[0]), literals(self.between_calls + self.call_tokens[0])
        calls = f"{first} call" + ("" if use.single else f" ({further} call)*")
        return calls if use.required else f"{calls} | {answer}"


def literals(*texts: str) -> str:
    return " ".join(map(as_json, texts))


def named_only(schema: Schema) -> Schema:
    """The same parameters, with any values."""
    return {"properties": {key: {} for key in properties_of(schema)}}


def parameters(
    name: str, schema: Schema, strict: bool, unfit: str
) -> Iterator[tuple[str, dict[str, Any] | None, bool]]:
    """Yields each parameter's name, its schema unless it is any text, and whether it is required.

    It is for formats with their own notation for an object, whose keys cannot hold the characters `unfit`.
    """
    properties, required = properties_of(schema), schema.get("required")
    required = required if isinstance(required, list) else []
    if strict:
        faults = [f"the keyword {key}" for key in sorted(schema.keys() - _OF_AN_OBJECT)]
        faults += [f"the undeclared parameter {key}" for key in required if key not in list(properties)]
        faults += [
            f"the parameter {key!r}" for key in properties if key != key.strip() or set(key) & set(unfit)
        ]
        faults += ['a $ref to "#"'] * ('"$ref": "#"' in json.dumps(schema))
        if faults:
            raise UsageError(
                f"The strict tool {name} has {faults[0]:.80}, which this model's form of call cannot enforce."
            )
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    for key, value in properties.items():
        own = shared | (dict(value) if isinstance(value, Mapping) else {})
        yield key, None if is_free_text(value, schema) else own, key in required
