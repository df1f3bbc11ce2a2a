"""Builds a request from a prompt or messages and options: its tokens, its defaults and its grammar."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

from hipfire_cli.drafters import KINDS
from hipfire_cli.errors import ContextError, OptionError, UsageError
from hipfire_cli.families.pictures import Frame, Pictures
from hipfire_cli.hub.cards import Card
from hipfire_cli.request.attachments import Attachments, Sight
from hipfire_cli.request.options import Options
from hipfire_cli.sampling import POOL, Penalties, Sampler
from hipfire_cli.settings import PENALTY_WINDOW, LoadConfig
from hipfire_cli.text.call_parser import ToolUse
from hipfire_cli.text.chat_template import FALLBACK_NOTE, ChatTemplate, check_supplied
from hipfire_cli.text.grammar import Grammar, Grammars
from hipfire_cli.text.infill import Infill, InfillFormat
from hipfire_cli.text.messages import Message, checked_messages, from_openai
from hipfire_cli.text.repairs import Repairs
from hipfire_cli.text.schemas import Parameters
from hipfire_cli.text.tokenizer import Tokenizer, unmarked

AnyContent = str | Sequence[int] | Sequence[Message] | Infill
Note = Callable[[str], None]

_ALWAYS_COUNTED = 4096  # tokens
_SAMPLING = {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "penalty_window": PENALTY_WINDOW}
_NO_PENALTIES = {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# OpenAI has more levels than Flash-Next's template takes.
_NEAREST_EFFORT = {"minimal": "low", "high": "xhigh", "max": "xhigh"}


class LongPromptError(ContextError):
    """The prompt has at least `tokens`, which leave no room for a reply."""

    def __init__(self, message: str, tokens: int) -> None:
        super().__init__(message)
        self.tokens = tokens


@dataclass(frozen=True)
class Prompt:
    """What the model reads. The reply `reasons` first, or does not, or with None the model decides."""

    text: str
    ids: list[int]
    reasons: bool | None = False
    frames: tuple[Frame, ...] = ()  # of its pictures
    picture_token: int = 0  # that stands in for their ids


@dataclass(frozen=True)
class Request:
    """A request that is ready to run. Its options have every default, and `notes` are for its sender."""

    prompt: Prompt
    options: Options
    sampler: Sampler
    template: ChatTemplate
    grammar: Grammar | None
    tools: ToolUse | None
    notes: list[str]
    scores_prompt: bool = False
    keys: tuple[str, ...] = field(default=(), repr=False)  # the API keys that it came with

    @property
    def scope(self) -> str:
        """Whose it is. It reuses only the conversations of requests with the same."""
        owner = self.options.cache_salt, self.keys
        return "" if owner == (None, ()) else hashlib.sha256(json.dumps(owner).encode()).hexdigest()

    def with_ids(self, ids: list[int]) -> "Request":
        return replace(self, prompt=replace(self.prompt, ids=ids))


class Capacity(NamedTuple):
    """What a request must fit of the loaded model."""

    context: int
    vocabulary: int
    drafter: str | None  # its kind
    most_drafts: int


class PromptBuilder:
    """Makes the requests to one model. It touches no device and keeps no state, so any thread may use it.

    `recommended` is the model file's own sampling.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        config: LoadConfig,
        capacity: Capacity,
        card: Card | None,
        recommended: Mapping[str, float],
        sight: Sight | None = None,
    ) -> None:
        self.tokenizer, self.template, self.context = tokenizer, template, capacity.context
        self.grammars = Grammars(tokenizer, template.for_tools.format.call_tokens)
        self._infill = InfillFormat(tokenizer)
        self._config, self._capacity, self._card, self._recommended = config, capacity, card, recommended
        self._sight, placeholder = sight, sight.tower.placeholder if sight else ""
        self._picture_token = tokenizer.id_of(sight.tower.token) if sight else 0
        self._repairs = {each: Repairs(each, placeholder) for each in (template, template.for_tools)}
        # Where tokenising gives up: past the context, so that a near miss is told its length.
        self._most_counted = max(self.context * 5 // 4, _ALWAYS_COUNTED)

    def build(self, content: AnyContent, options: Options) -> Request:
        """Checks a text, token ids or messages, and raises UsageError for whatever could not run."""
        try:
            return self._build(content, options)
        except RecursionError:
            raise UsageError("The request is nested too deeply.") from None

    def _build(self, content: AnyContent, options: Options) -> Request:
        notes: list[str] = []
        prompt, options = self._prompt(content, options, notes.append, self._most_counted)
        if not prompt.ids:
            raise UsageError("The prompt is empty.")
        self._check_fit(len(prompt.ids))
        template, tools = self._template(options), _tool_use(options)
        thinking = bool(options.think) or template.format.reasoning.left_open(prompt.text)
        options = self._filled(options, notes.append, thinking=thinking)
        self._check_model(options, notes.append)
        grammar = self._grammar(options, tools)
        if options.continue_final_message and grammar:
            raise OptionError(
                "messages", "cannot end with an assistant's text to continue, under a constraint", "messages"
            )
        return Request(prompt, options, _sampler(options), template, grammar, tools, notes)

    def count(self, content: AnyContent, options: Options) -> list[int]:
        """The prompt's tokens, even if they would not fit the context."""
        prompt = self._prompt(content, options, lambda _: None, math.inf)[0]
        return Pictures(prompt.frames, prompt.picture_token).plain(prompt.ids)

    def raw_ids(self, text: str) -> list[int]:
        """The tokens of a text without the template, as far as needed to tell that they do not fit."""
        return self._prompt(text, Options(raw=True), lambda _: None, self._most_counted)[0].ids

    def spelt_count(self, tokens: int) -> str:
        return f"more than {self._most_counted}" if tokens > self._most_counted else str(tokens)

    def _template(self, options: Options) -> ChatTemplate:
        return self.template.for_tools if _offered(options) else self.template

    def _prompt(
        self, content: AnyContent, options: Options, note: Note, most: float
    ) -> tuple[Prompt, Options]:
        """Tokenises up to `most` tokens. Returns the options too, with thinking as the prompt needs it."""
        tokenizer, add_bos = self.tokenizer, None if options.add_special_tokens else False
        if options.raw and options.images:
            raise OptionError("raw", "cannot go with a picture, which only a chat template can place")
        if isinstance(content, list | tuple) and content and type(content[0]) is int:
            return self._from_ids(cast(list[int], list(content)), options), options
        if isinstance(content, Infill):
            if not options.raw:
                raise OptionError("raw", "must be true for a prompt with a suffix")
            self._check_length(content.text, most)
            return Prompt(content.prefix, self._infill.encode(content, add_bos)), options
        if options.raw:
            if not isinstance(content, str):
                raise OptionError("raw", "needs a prompt that is text, not messages")
            self._check_length(content, most)
            return Prompt(content, tokenizer.encode(content, add_bos, most=most)), options
        pictures = Attachments(self._sight, partial(self._check_count, most=most))
        text, options = self._chat(content, options, note, most, pictures)
        self._check_length(text, most)
        marked = tokenizer.mark(unmarked(text)) if self._config.parse_special else text
        (ids, frames), text = (
            pictures.tokenised(marked, tokenizer, add_bos, most),
            pictures.as_text(unmarked(text)),
        )
        template = self._template(options)
        tags = template.format.reasoning
        closed = (
            options.think is False
            or text.rstrip().endswith(tags.closing)
            or tags.token not in template.source
        )
        reasons = tags.left_open(text) or (False if closed else None)
        return Prompt(text, ids, reasons, frames, self._picture_token), options

    def _from_ids(self, ids: list[int], options: Options) -> Prompt:
        size = self.tokenizer.size
        if not (options.raw and all(type(token) is int and 0 <= token < size for token in ids)):
            raise OptionError(
                "prompt", f"must be a string, or if it is raw, token ids below {size}", "prompt"
            )
        self._check_fit(len(ids))
        return Prompt(self.tokenizer.decode(ids), ids)

    def _chat(
        self, content: object, options: Options, note: Note, most: float, pictures: Attachments
    ) -> tuple[str, Options]:
        """The conversation through the template, and then any start of the reply. Real tokens are marked."""
        messages = checked_messages(
            [{"role": "user", "content": content}] if isinstance(content, str) else content, pictures.attach
        )
        system = [] if options.system is None else [{"role": "system", "content": options.system}]
        messages = pictures.arranged(from_openai([*system, *messages]), options.images)
        begun = messages.pop() if options.continue_final_message else {}
        if begun and (begun["role"] != "assistant" or "tool_calls" in begun or not messages):
            raise OptionError(
                "continue_final_message", "needs a last message of the assistant's, without calls"
            )
        # A forced call or a begun answer leaves no place for reasoning, unless that was asked for.
        reasoning, answer = begun.get("reasoning_content"), begun.get("content", "")
        if answer or reasoning is not None or options.forces_a_call:
            options = replace(options, think=reasoning is not None if begun else bool(options.think))
        text, tags = self._rendered(messages, options, note, most), self._template(options).format.reasoning
        if reasoning:
            text += ("" if tags.left_open(text) else self.tokenizer.mark(f"{tags.opening}\n")) + str(
                reasoning
            )
        unwanted = answer if begun else options.forces_a_call and not options.think
        if reasoning or (unwanted and tags.left_open(text)):
            text += self.tokenizer.mark(f"\n{tags.closing}{tags.gap}")
        return text + str(answer), options

    def _rendered(self, messages: list[Message], options: Options, note: Note, most: float) -> str:
        """Renders the messages, with the nearest effort that the template takes."""
        template, effort = self._template(options), options.reasoning_effort
        if messages[-1]["role"] in ("user", "tool"):  # A template may drop earlier text, but not this.
            latest = str(messages[-1]["content"])
            self._check_length(latest.strip() if template.trims else latest, most)
        check_supplied(messages, _offered(options), options.chat_template_kwargs, effort)
        if nearest := _NEAREST_EFFORT.get(effort or ""):
            with suppress(UsageError):
                return self._render(messages, effort, options, note)
        return self._render(messages, nearest or effort, options, note)

    def _render(self, messages: list[Message], effort: str | None, options: Options, note: Note) -> str:
        template, tools, think = self._template(options), _offered(options), options.think
        switches = template.switches_thinking
        if options.reasoning_budget == 0 and think is None and switches:
            think = False
        marker = None if self._config.parse_special else self.tokenizer
        if marker:
            messages = [_with_own_tokens(message, marker, template) for message in messages]
        if template.is_fallback:
            note(FALLBACK_NOTE)
        if not template.takes_tools and (tools or any("tool_calls" in message for message in messages)):
            note("This model's chat template knows no tools, so they are described in plain text.")
        text = self._repairs[template].render(
            messages,
            tools,
            marker.mark if marker else str,
            enable_thinking=think,
            reasoning_effort=effort,
            others=options.chat_template_kwargs,
            marker=marker,
        )
        if effort and "reasoning_effort" not in template.source:
            note("This model's chat template takes no reasoning effort, so that has no effect.")
        if think not in (None, template.format.reasoning.left_open(text)) and not switches:
            note("This model's chat template cannot turn thinking on or off.")
        return text

    def _check_length(self, text: str, most: float) -> None:
        """Refuses, without tokenising it, a text that `most` of the longest tokens could not spell."""
        if len(text) > most and len(text) > most * self.tokenizer.longest_token:
            self._check_fit(self._most_counted + 1)

    def _check_count(self, tokens: int, most: float) -> None:
        if tokens > most:
            self._check_fit(tokens)

    def _check_fit(self, tokens: int) -> None:
        if tokens >= self.context:
            raise LongPromptError(
                f"The prompt has {self.spelt_count(tokens)} tokens, but the context holds "
                f"{self.context}, reply included. Shorten the prompt, or raise -c.",
                tokens,
            )

    def _filled(self, options: Options, note: Note, *, thinking: bool) -> Options:
        """Fills in what is not set: from the environment, the card, the file, and last our own defaults."""
        card, config = self._card, self._config
        defaults: dict[str, Any] = {**_SAMPLING, **_NO_PENALTIES, **self._recommended}
        defaults |= {**card.sampling_defaults(thinking), "max_tokens": card.max_tokens} if card else {}
        defaults |= {"spec": config.spec, "mtp_k": config.mtp_k}
        if (defaults["temperature"] if options.temperature is None else options.temperature) == 0:
            defaults |= _NO_PENALTIES  # A model's recommended penalty is for sampled requests only.
        options = replace(
            options, **{name: defaults[name] for name in defaults if getattr(options, name) is None}
        )
        if options.top_k and options.top_k > POOL:
            note(f"A top-k above {POOL} is treated as {POOL}, the size of the candidate pool.")
            return replace(options, top_k=POOL)
        return options

    def _check_model(self, options: Options, note: Note) -> None:
        _, vocabulary, drafter, most_drafts = self._capacity
        if (spec := options.spec or "") in KINDS and spec != drafter:
            raise OptionError(
                "spec", f"{spec} needs {KINDS[spec].noun}, and none is loaded. Name one with --draft"
            )
        if spec not in ("off", "ngram") and most_drafts < (options.mtp_k or 0):
            note(f"This drafter's block holds {most_drafts} drafts, so that is the most it makes.")
        if (unknown := max(options.logit_bias or [0])) >= vocabulary:
            raise OptionError("logit_bias", f"has the token {unknown}, but the ids end at {vocabulary - 1}")

    def _grammar(self, options: Options, tools: ToolUse | None) -> Grammar | None:
        if tools and (options.grammar, options.regex) != (None, None):
            raise UsageError("A grammar or a regular expression cannot go with tools. A JSON schema can.")
        if tools and tools.constrained:
            if options.ignore_eos:
                raise OptionError(
                    "ignore_eos", "cannot go with a strict or required tool, which ends the reply"
                )
            write = partial(self.template.for_tools.call_format.grammar, tools)
            return self.grammars.for_tools(write, options.json_schema)
        if options.json_schema is not None:
            return self.grammars.for_json(options.json_schema)
        if options.regex is not None:
            return self.grammars.for_regex(options.regex)
        return None if options.grammar is None else self.grammars.for_grammar(options.grammar)


def _offered(options: Options) -> Sequence[Mapping[str, Any]]:
    return () if options.tool_choice == "none" else options.tools or ()


def _tool_use(options: Options) -> ToolUse | None:
    if not (functions := [tool["function"] for tool in _offered(options)]):
        return None
    declared: dict[str, object] = {}
    for function in functions:
        if declared.setdefault(function["name"], function) != function:
            raise OptionError("tools", f"has two different functions named {function['name']!r:.80}", "tools")
    strict = frozenset(function["name"] for function in functions if function.get("strict"))
    return ToolUse(
        {function["name"]: Parameters(function.get("parameters")) for function in functions},
        strict,
        options.forces_a_call,
        options.only_tool,
        single=bool(options.only_tool) or options.parallel_tool_calls is False,
        constrained=options.forces_a_call or bool(strict) or options.json_schema is not None,
    )


def _sampler(filled: Any) -> Sampler:
    penalties = Penalties(
        filled.repeat_penalty, filled.presence_penalty, filled.frequency_penalty, filled.penalty_window
    )
    return Sampler(filled.temperature, filled.top_k, filled.top_p, filled.min_p, penalties)


def _with_own_tokens(message: Message, tokenizer: Tokenizer, template: ChatTemplate) -> Message:
    """Marks the tags in an assistant's message, which the model wrote as tokens."""
    if message["role"] != "assistant":
        return message
    tokens = template.format.reasoning.token, template.format.reasoning.closing, *template.format.call_tokens
    texts = (name for name in ("content", "reasoning_content") if name in message)
    return {**message, **{name: tokenizer.mark(str(message[name]), tokens) for name in texts}}
