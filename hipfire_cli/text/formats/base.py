"""What a chat format defines, and the grammar of calls that the formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from hipfire_cli.errors import UsageError
from hipfire_cli.text.call_parser import CallParser, Reading, ToolUse
from hipfire_cli.text.grammar import check_size, json_rule
from hipfire_cli.text.messages import Message
from hipfire_cli.text.reply import ReasoningTags
from hipfire_cli.text.schemas import Parameters, Schema, Shape, standalone
from hipfire_cli.text.tool_values import as_json

Mark = Callable[[str], str]  # It makes the markup in a text of ours into real tokens.

_MOST_UNORDERED = 64  # parameters, for each of which llguidance has a bit


class ChatFormat(ABC):
    """How a family of models marks its reasoning and its tool calls. Grammars are in llguidance's Lark."""

    template_sign: str  # a text that its templates have
    vocabulary_sign = ""  # a token that only its models have

    reasoning = ReasoningTags("<think>", "<think>", "</think>", "\n\n")
    think_variable = "enable_thinking"  # of its templates
    keeps_reasoning = False  # of every earlier turn, and not only of those with calls

    call_tokens: tuple[str, ...]  # the one that opens a call, and then any others
    call_starts = "<{"  # the characters that a call may begin with
    between_calls = "\n"
    rules = ""  # that its `call_rule` refers to

    # The notation of arguments, which is JSON's unless a format says otherwise.
    around_key = '"', '": '
    between_arguments = ", "
    unfit_for_a_key = ""

    @abstractmethod
    def read_call(self, parser: CallParser, *, alone: bool) -> Reading[None]:
        """Reads a call, or raises `Malformed`. It is `alone` at the start of a line that is not code."""

    @abstractmethod
    def call_rule(self, name: str, arguments: str) -> str:
        """The grammar of one tool's call after the opening token, given the rule for its `arguments`."""

    def write_calls(self, calls: Sequence[Schema], mark: Mark) -> str:
        """Earlier calls, each a name and arguments, for a template that leaves them out."""
        return "\n".join(mark("<tool_call>\n{}\n</tool_call>").format(as_json(call)) for call in calls)

    def render(
        self, messages: list[Message], tools: Sequence[Schema], render: Callable[..., str], mark: Mark
    ) -> str:
        """Calls `render`, and makes up for faults that only this format's templates have."""
        return render(messages, tools)

    def leads_with_space(self, prompt: str) -> bool:
        """Whether the reply starts with the space that SentencePiece puts before a text."""
        return False

    def parser(self, use: ToolUse) -> CallParser:
        return CallParser(use, self.call_starts, self.read_call)

    def grammar(self, use: ToolUse, answer: object = None, *, strict_only: bool = False) -> str:
        """The grammar of a reply whose calls fit their schemas. `answer` is the schema of one without calls.

        With `strict_only`, the other tools' arguments may have any values.
        """
        start = self.reply_rule(use, None if answer is None else json_rule(answer))
        calls = " | ".join(self.call_rule(name, f"tool_{at}") for at, name in enumerate(use.callable))
        rules = [
            f"start: {start}",
            f"call: {self.calls_rule('one_call', single=use.single)}",
            f"one_call: {calls}",
            f"before_call[lazy]: TEXT {literals(self.call_tokens[0])}",
            "TEXT: /(?s:.*)/",
            self.rules,
        ]
        size = 0
        for at, (name, parameters) in enumerate(use.callable.items()):
            strict = name in use.strict
            if strict_only and not strict:
                parameters = Parameters({"properties": {key: {} for key in sorted(parameters.names)}})
            for rule in self._arguments_rules(f"tool_{at}", name, parameters, strict):
                check_size("tools", size := size + len(rule))
                rules.append(rule)
        return "\n".join(rules)

    def reply_rule(self, use: ToolUse, answer: str | None) -> str:
        """The whole reply, in terms of `call`, and of the rule for an `answer` without calls."""
        if not (use.required or answer):
            return "before_call call | TEXT" if use.single else "(before_call call)* TEXT"
        first, further = literals(self.call_tokens[0]), literals(self.between_calls + self.call_tokens[0])
        calls = f"{first} call" + ("" if use.single else f" ({further} call)*")
        return calls if use.required else f"{calls} | {answer}"

    def calls_rule(self, call: str, *, single: bool) -> str:
        """What follows one opening token."""
        return call

    def value_rule(self, schema: object, root: Schema, strict: bool) -> str:
        return json_rule(standalone(schema, root), strict=strict)

    def _arguments_rules(self, label: str, name: str, parameters: Parameters, strict: bool) -> Iterator[str]:
        shapes, is_json = parameters.shapes, not self.unfit_for_a_key
        faults = [f"the keyword {keyword}" for shape in shapes for keyword in sorted(shape.unread)]
        if is_json and faults:  # llguidance may know it, and then the arguments keep their order.
            yield f"{label}: {json_rule({'type': 'object', **parameters.root}, strict=strict)}"
            return
        faults += [
            f"the parameter {key!r}"
            for key in sorted(parameters.names)
            if not is_json and (key != key.strip() or set(key) & set(self.unfit_for_a_key))
        ]
        if strict and faults:
            raise UsageError(
                f"The strict tool {name} has {faults[0]:.80}, which this model's form of call cannot enforce."
            )
        either = " | ".join(f"{label}_{at}" for at in range(len(shapes)))
        yield f'{label}: "{{" ({either}) "}}"' if is_json else f"{label}: {either}"
        for at, shape in enumerate(shapes):
            yield from self._shape_rules(f"{label}_{at}", shape, parameters.root, strict)

    def _shape_rules(self, label: str, shape: Shape, root: Schema, strict: bool) -> Iterator[str]:
        before, after = self.around_key
        keys = sorted(shape.properties, key=lambda key: key not in shape.required)
        keys = keys if len(keys) <= _MOST_UNORDERED else list(shape.properties)
        spelt = {key: key if self.unfit_for_a_key else as_json(key)[1:-1] for key in (*keys, *shape.excluded)}
        for at, key in enumerate(keys):
            value = self.value_rule(shape.properties[key], root, strict)
            yield f"{label}_is_{at}: {literals(before + spelt[key] + after)} ({value})"
        other = None if shape.others is False else f"{label}_other"
        if other:
            unknown = f" & ~({either_of(spelt.values())})" if spelt else ""
            name = rf"(/[\w$@.\-\/]([\w$@.\-\/ ]{{0,62}}[\w$@.\-\/])?/{unknown})"
            yield f"{other.upper()}: {literals(before)} {name} {literals(after)}"
            yield f"{other}: {other.upper()} ({self.value_rule(shape.others, root, strict)})"
        separator = literals(self.between_arguments)
        if 0 < len(keys) <= _MOST_UNORDERED:
            yield from _in_any_order(label, shape, separator, other)
        else:
            yield from _in_order(label, [key in shape.required for key in keys], separator, other)


def literals(*texts: str) -> str:
    return " ".join(as_json(text) for text in texts if text)


def either_of(texts: Iterable[str]) -> str:
    return " | ".join(map(as_json, texts))


def _in_any_order(label: str, shape: Shape, separator: str, other: str | None) -> Iterator[str]:
    """Rules whose parameter has a bit for each argument that was given. The required ones come first."""
    count, complete = len(shape.properties), f" %if is_ones([0:{len(shape.required)}])" * bool(shape.required)
    choices = [f"{label}_is_{at} {label}_more::set_bit({at}) %if bit_clear({at})" for at in range(count)]
    if other:  # Unless the schema invites them, they are no way to put off a required one.
        choices.append(f"{other} {label}_more::_{complete * (shape.others is None)}")
    room = "" if other else f" %if bit_count_lt(_, {count})"
    yield f"{label}: {label}_next::0x0" + ("" if shape.required else ' | ""')
    yield f"{label}_next::_: " + "\n | ".join(choices)
    yield f'{label}_more::_: {separator} {label}_next::_{room}\n | ""{complete}'


def _in_order(label: str, required: list[bool], separator: str, other: str | None) -> Iterator[str]:
    end = len(required)
    firsts = required.index(True) + 1 if any(required) else end
    starts = [f"{label}_is_{at} {label}_from_{at + 1}" for at in range(firsts)]
    starts += [] if any(required) else ['""', *[f"{other} {label}_from_{end}"] * bool(other)]
    yield f"{label}: {' | '.join(starts)}"
    for at, needed in enumerate(required):
        yield f"{label}_from_{at}: ({separator} {label}_is_{at}){'?' * (not needed)} {label}_from_{at + 1}"
    yield f"{label}_from_{end}: " + (f"({separator} {other})*" if other else '""')
