"""A loaded model's parts, and how a prompt and its options become a request to them.

This is the interface below `Engine` that the commands, the server and the measurements share.
"""

import math
from collections import abc
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hipfire_cli.backends.base import Backend
from hipfire_cli.decoding.constraint import Constraint, Phase
from hipfire_cli.decoding.costs import CostFile
from hipfire_cli.decoding.loop import TurnTokens
from hipfire_cli.decoding.speculator import Speculator, Strategy
from hipfire_cli.engine.options import OptionError, Options, with_defaults
from hipfire_cli.engine.scheduler import Scheduler
from hipfire_cli.errors import ContextError, DeviceError, UsageError
from hipfire_cli.hub.cards import file_sampling
from hipfire_cli.hub.resolve import Resolved
from hipfire_cli.reporter import Reporter
from hipfire_cli.runtime.busiest_experts import BusiestExperts
from hipfire_cli.runtime.runner import Runner
from hipfire_cli.runtime.sequence import Sequence
from hipfire_cli.sampling import POOL, Penalties, Sampler
from hipfire_cli.settings import Settings
from hipfire_cli.text.chat_template import FALLBACK_NOTE, ChatTemplate, check_supplied
from hipfire_cli.text.grammar import Grammar, Grammars
from hipfire_cli.text.messages import Message, checked_messages
from hipfire_cli.text.reply_tags import opens_reasoning
from hipfire_cli.text.tokenizer import Tokenizer, unmarked
from hipfire_cli.text.tools import Tool, ToolUse, spelt_out
from hipfire_cli.weights.file_watch import FileWatch

_ALWAYS_COUNTED = 4096  # tokens


@dataclass(frozen=True)
class Request:
    """`options` has every default filled in; `text` is the prompt after the chat template."""

    text: str
    ids: list[int]
    options: Options
    sampler: Sampler
    strategy: Strategy
    grammar: Grammar | None = None
    tools: ToolUse | None = None
    scores_prompt: bool = False


@dataclass
class LoadedModel:
    source: Resolved
    tokenizer: Tokenizer
    template: ChatTemplate
    device: str
    speculator: Speculator
    scheduler: Scheduler
    cost_file: CostFile
    settings: Settings
    reporter: Reporter
    load_s: float
    watch: FileWatch
    grammars: Grammars
    busiest_experts: BusiestExperts | None = None
    checks_length: bool = True  # A copy that only counts tokens does not.
    _noted: set[str] = field(default_factory=set, init=False)  # so a copy for another client notes again

    @property
    def runner(self) -> Runner:
        return self.speculator.runner

    @property
    def backend(self) -> Backend:
        """Of several devices, the last."""
        return self.runner.backend

    @property
    def turn_tokens(self) -> TurnTokens:
        opening = self.tokenizer.encode_within(self.tokenizer.tags.reasoning_token)
        return TurnTokens(self.tokenizer.stop_ids, opening[0] if len(opening) == 1 else None)

    @property
    def sequence(self) -> Sequence:
        """The one that was last given to a request, or claimed."""
        return self.scheduler.pool.latest

    def claim(self) -> Sequence:
        return self.scheduler.claim()

    def close(self) -> None:
        if not self.scheduler.closed:
            with ExitStack() as devices:
                for backend in self.runner.backends:
                    devices.callback(backend.close)
                self.scheduler.close()
                if self.busiest_experts:
                    with suppress(DeviceError):  # A fault has been reported already.
                        self.busiest_experts.save()

    def request(self, prompt: str | abc.Sequence[Message], options: Options) -> Request:
        return self.prepare(self.render(prompt, options), options)

    def prepare(
        self, text: str, options: Options, ids: list[int] | None = None, tools: ToolUse | None = None
    ) -> Request:
        """`text` is raw, or comes from `render`. Like that, this never touches the device."""
        if ids is None:
            self.check_length(text)
        if ids is None and options.raw:
            ids = self.tokenizer.encode(text, most=self.most_counted)
        elif ids is None:
            ids, text = self.encode_prompt(text, self.most_counted), unmarked(text)
        if not ids:
            raise UsageError("The prompt is empty.")
        self.check_fit(len(ids))
        options = self._fill(options, thinking=bool(options.think) or opens_reasoning(text))
        sampler = sampler_of(options)
        strategy = self.speculator.strategy(
            options.spec or "auto", options.mtp_k, fixed=options.fixed_depth, sampled=sampler.temperature > 0
        )
        if 0 < strategy.depth < (options.mtp_k or 0):
            self._note_once(
                f"This drafter's block holds {strategy.depth} drafts, so that is the most it makes."
            )
        if (unknown := max(options.logit_bias or [0])) >= self.runner.vocabulary:
            raise OptionError(
                "logit_bias", f"has the token {unknown}, but the ids end at {self.runner.vocabulary - 1}"
            )
        return Request(text, ids, options, sampler, strategy, self._grammar(options, tools), tools)

    def encode_prompt(self, rendered: str, most: float = math.inf) -> list[int]:
        text = self.tokenizer.mark(unmarked(rendered)) if self.settings.parse_special else rendered
        return self.tokenizer.encode_marked(text, most=most)

    def _grammar(self, options: Options, tools: ToolUse | None) -> Grammar | None:
        if tools and (options.grammar, options.regex) != (None, None):
            raise UsageError("A grammar or a regular expression cannot go with tools. A JSON schema can.")
        if tools and tools.constrained:
            if options.ignore_eos:
                raise OptionError(
                    "ignore_eos", "cannot go with a strict or required tool, which ends the reply"
                )
            return self.grammars.for_tools(tools, options.json_schema)
        if options.json_schema is not None:
            return self.grammars.for_json(options.json_schema)
        if options.regex is not None:
            return self.grammars.for_regex(options.regex)
        return None if options.grammar is None else self.grammars.for_grammar(options.grammar)

    def constraint(self, request: Request) -> Constraint | None:
        """A new one, for one reply."""
        options, phase, tags = request.options, Phase.ANSWER, self.tokenizer.tags
        if not request.grammar and options.reasoning_budget is None:
            return None
        if not options.raw and opens_reasoning(request.text):
            phase = Phase.REASONING
        elif not (
            options.raw or options.think is False or request.text.rstrip().endswith(tags.close_reasoning)
        ):
            phase = Phase.OPENING if tags.reasoning_token in self.template.source else phase
        return Constraint(self.tokenizer, request.grammar, phase, options.reasoning_budget)

    @property
    def most_counted(self) -> int:
        """Where tokenising gives up: past the context, so that a near miss is told its length."""
        return max(self.runner.context * 5 // 4, _ALWAYS_COUNTED)

    def spelt_count(self, tokens: int) -> str:
        return f"more than {self.most_counted}" if tokens > self.most_counted else str(tokens)

    def check_length(self, text: str) -> None:
        """Refuses, without tokenising it, a text that even the longest tokens could not spell."""
        if (
            self.checks_length
            and len(text) > self.most_counted
            and len(text) > self.most_counted * self.tokenizer.longest_token
        ):
            self.check_fit(self.most_counted + 1)

    def check_fit(self, prompt_tokens: int) -> None:
        if prompt_tokens >= self.runner.context:
            raise ContextError(
                f"The prompt has {self.spelt_count(prompt_tokens)} tokens, but the context holds "
                f"{self.runner.context}, reply included. Shorten the prompt, or raise -c."
            )

    def render(
        self,
        prompt: str | abc.Sequence[Message],
        options: Options,
        tools: abc.Sequence[Tool] = (),
        variables: abc.Mapping[str, object] | None = None,
    ) -> str:
        """The prompt for `prepare`. Unless it is raw, its real control tokens are marked."""
        if (
            options.reasoning_budget == 0
            and options.think is None
            and "enable_thinking" in self.template.source
        ):
            options = replace(options, think=False)
        if options.raw:
            if not isinstance(prompt, str):
                raise UsageError("A raw prompt must be text, not messages.")
            return prompt
        messages = checked_messages(
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if options.system is not None:
            messages.insert(0, {"role": "system", "content": options.system})
        template = self.template.for_tools if tools else self.template
        if messages[-1]["role"] in ("user", "tool"):  # A template may drop earlier text, but not this.
            latest = str(messages[-1]["content"])
            self.check_length(latest.strip() if template.trims else latest)
        check_supplied(messages, tools, variables, options.reasoning_effort)
        marker = None if self.settings.parse_special else self.tokenizer
        if marker:
            messages = [_with_reply_tags(message, marker) for message in messages]
        if template.is_fallback:
            self._note_once(FALLBACK_NOTE)
        if not template.takes_tools and (tools or any("tool_calls" in message for message in messages)):
            self._note_once("This model's chat template knows no tools, so they are described in plain text.")
            messages = spelt_out(messages, tools, marker.mark if marker else str)
        text = template.render(
            messages,
            enable_thinking=options.think,
            reasoning_effort=options.reasoning_effort,
            tools=tools or None,
            others=variables,
            marker=marker,
        )
        if options.reasoning_effort and "reasoning_effort" not in template.source:
            self._note_once("This model's chat template takes no reasoning effort, so that has no effect.")
        if options.think not in (None, opens_reasoning(text)) and "enable_thinking" not in template.source:
            self._note_once("This model's chat template cannot turn thinking on or off.")
        return text

    def _fill(self, options: Options, *, thinking: bool) -> Options:
        """Flags beat the environment, which beats the card, then the file, then our own defaults."""
        card = self.source.card
        recommended = file_sampling(self.source.model.metadata)
        options = with_defaults(
            options, {**recommended, **(card.sampling_defaults(thinking) if card else {})}
        )
        if options.top_k and options.top_k > POOL:
            self._note_once(f"A top-k above {POOL} is treated as {POOL}, the size of the candidate pool.")
            options = replace(options, top_k=POOL)
        return replace(
            options,
            max_tokens=options.max_tokens or (card.max_tokens if card else None),
            spec=options.spec or self.settings.spec,
            mtp_k=options.mtp_k or self.settings.mtp_k,
        )

    def _note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self.reporter.note(message)


def sampler_of(filled: Any) -> Sampler:
    """`filled` is the result of `with_defaults`."""
    penalties = Penalties(
        filled.repeat_penalty, filled.presence_penalty, filled.frequency_penalty, filled.penalty_window
    )
    return Sampler(filled.temperature, filled.top_k, filled.top_p, filled.min_p, penalties)


def _with_reply_tags(message: Message, tokenizer: Tokenizer) -> Message:
    """A model writes these itself, so they are tokens again when its reply comes back as a message."""
    if message["role"] != "assistant":
        return message
    texts = (name for name in ("content", "reasoning_content") if name in message)
    return {**message, **{name: tokenizer.mark(str(message[name]), tokenizer.tags.tokens) for name in texts}}
