"""Builds a reply from its tokens: reasoning, answer, tool calls and log-probabilities, until it stops."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfire_cli.request.prompt_builder import Request
from hipfire_cli.sampling import Candidates, log_softmax, top_candidates
from hipfire_cli.text.call_parser import Abandoned, Arguments, CallParser, CallStart, Part, ToolCall
from hipfire_cli.text.reply import Kind, Piece, ReplyStream, StrayTags, TokenLogprob
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.text.tool_values import as_json

ReplyPart = Piece | CallStart | Arguments | ToolCall

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ReplyBuilder:
    """One reply: `add` each window's tokens until it has `stopped`, then `finish`. `take` gives its parts.

    A call's parts come once it is whole, and one that never is comes as text. With `streams_calls` they come
    as they are written. A `lazy` one makes text only when that is taken, unless the text could stop it.
    """

    def __init__(
        self, tokenizer: Tokenizer, request: Request, *, streams_calls: bool = False, lazy: bool = False
    ) -> None:
        prompt, options, tools, template = request.prompt, request.options, request.tools, request.template
        self._tokenizer, self._request, self._streams_calls = tokenizer, request, streams_calls
        self._lazy = lazy and not (options.stop or (tools and tools.single))
        spaced = tokenizer.vocabulary.space_prefix and template.format.leads_with_space(prompt.text)
        self._stream = ReplyStream(
            tokenizer,
            None if options.raw else template.format.reasoning,
            options.stop,
            in_reasoning=bool(prompt.reasons),
            spare_space=spaced and not options.raw,
        )
        literal = options.raw or (request.grammar and not tools) or options.json_schema is not None
        self._strays = None if literal else StrayTags(template.format.reasoning)
        self._parser = tools and template.call_format.parser(tools)
        self._held = tools and HeldReasoning(template.call_format.parser(replace(tools, single=False)))
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._met_stop_token = False
        self._spelt = self._given_logprobs = 0  # of the tokens
        self._texts: dict[Kind, list[str]] = {"reasoning": [], "answer": []}
        self._parts: list[ReplyPart] = []
        self._open_call: list[ReplyPart] = []
        self._call_id = ""
        self._entries: dict[int, TokenLogprob] = {}  # whose lists all of a token's entries share

        self.token_ids: list[int] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] = []  # if the request scores it
        self.reasoning_tokens = 0
        self.halted = False  # Any thread may set this, to end the reply at its next token.

    @property
    def length(self) -> int:
        """How many tokens the model wrote, a stop token included."""
        return len(self.token_ids) + self._met_stop_token

    @property
    def stopped(self) -> bool:
        called = self._parser and self._parser.use.single and self._parser.calls
        return self._met_stop_token or self._stream.stopped or bool(called) or self.halted

    @property
    def stop_string(self) -> str | None:
        return self._stream.stopped_by

    @property
    def only_reasoned(self) -> bool:
        reasoned = self._stream.is_reasoning or self._texts["reasoning"]
        return bool(self.stopped and reasoned and not (self._texts["answer"] or self.tool_calls))

    def text(self, kind: Kind) -> str:
        return "".join(self._texts[kind])

    def add(self, tokens: Sequence[int], rows: Sequence[Candidates] = ()) -> None:
        """Takes tokens one by one, so that the reply ends where it would without speculation."""
        for token, candidates in zip_longest(tokens, rows):
            if token in self._stop_ids:
                self._met_stop_token = True
            else:
                self.token_ids.append(token)
                if candidates and candidates.row is not None:
                    self.logprobs.append(self._logprob(token, candidates.row))
                if not self._lazy:
                    self._spell()
            if self.stopped:
                break

    def score_prompt(self, start: int, logits: NDArray[np.float32]) -> None:
        """Takes the prompt's logits from position `start`."""
        self.prompt_logprobs += map(self._logprob, self._request.prompt.ids[start + 1 :], logits)

    def take(self) -> list[ReplyPart]:
        self._spell()
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> bool:
        """Gives up what was held back. Returns whether the reply stopped, rather than being cut."""
        self._spell()
        self._route(self._stream.finish())
        stopped = self.stopped
        if self._parser and self._held:
            reasoning, calls = self._held.finish(stopped=stopped and self._stream.is_reasoning)
            self._give_text("reasoning", reasoning)
            self._give_calls([*self._parser.push(calls), *self._parser.finish(cut_short=not stopped)])
        self._give_answer("", final=True)
        return stopped

    def entry(self, token: int, logprob: float) -> TokenLogprob:
        if not (known := self._entries.get(token)):
            data = self._tokenizer.token_bytes(token)
            known = self._entries[token] = TokenLogprob(token, data.decode(errors="replace"), list(data), 0.0)
        return TokenLogprob(token, known.token, known.bytes, max(logprob, _LEAST_LOGPROB), known.top)

    def _logprob(self, token: int, row: NDArray[np.float32]) -> TokenLogprob:
        values, count = log_softmax(row), self._request.options.logprobs
        best = top_candidates(row, count).ids.tolist() if count else ()
        return replace(
            self.entry(token, values.item(token)), top=[self.entry(each, values.item(each)) for each in best]
        )

    def _spell(self) -> None:
        for token in self.token_ids[self._spelt :]:
            self._spelt += 1
            self.reasoning_tokens += self._stream.is_reasoning
            self._route(self._stream.push(token))

    def _route(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if self._strays and piece.kind == "reasoning":
                self._strays.after_reasoning()
            if not (self._parser and self._held) and piece.kind == "answer":
                self._give_answer(piece.text)
            elif not (self._parser and self._held):
                self._give_text("reasoning", piece.text)
            elif piece.kind == "reasoning":
                self._give_text("reasoning", self._held.push(piece.text))
            else:
                self._give_text("reasoning", self._held.release())
                self._give_calls(self._parser.push(piece.text))

    def _give_calls(self, found: list[Part]) -> None:
        for part in found:
            if isinstance(part, str):
                self._give_answer(part)
            elif isinstance(part, Abandoned):
                self._open_call = []
                self._give_text("answer", part.text, sent=self._streams_calls)
            else:
                self._give_answer("", final=True)
                self._open_call.append(part)
                self._call_id = part.id if isinstance(part, CallStart) else self._call_id
                if isinstance(part, ToolCall):
                    function = {"name": part.name, "arguments": as_json(part.arguments)}
                    self.tool_calls.append({"id": self._call_id, "type": "function", "function": function})
                if self._streams_calls or isinstance(part, ToolCall):
                    self._give(*self._open_call)
                    self._open_call = []

    def _give_answer(self, text: str, *, final: bool = False) -> None:
        for piece in self._strays.push(text, final=final) if self._strays else [Piece("answer", text)]:
            self._give_text(piece.kind, piece.text)

    def _give_text(self, kind: Kind, text: str, *, sent: bool = False) -> None:
        if text:
            self._texts[kind].append(text)
            if not sent:
                self._give(Piece(kind, text))

    def _give(self, first: ReplyPart, *rest: ReplyPart) -> None:
        if new := self.logprobs[self._given_logprobs : self._spelt]:
            first, self._given_logprobs = replace(first, logprobs=tuple(new)), self._spelt
        self._parts += first, *rest


class HeldReasoning:
    """Holds back the calls at the end of reasoning. They are the answer if the model ends its turn there."""

    def __init__(self, parser: CallParser) -> None:
        self._parser, self._released = parser, 0
        self._held: list[str] = []

    def push(self, text: str) -> str:
        """Returns the text that is reasoning for certain."""
        self._held.append(text)
        self._parser.push(text)
        return self.release(self._parser.text_length - self._released)

    def finish(self, *, stopped: bool) -> tuple[str, str]:
        """The rest of the reasoning, and the calls if the model `stopped` in it."""
        if not stopped:
            return self.release(), ""
        self._parser.finish()
        return self.release(self._parser.text_length - self._released), "".join(self._held).strip()

    def release(self, length: int | None = None) -> str:
        if length == 0 or not self._held:
            return ""
        held = "".join(self._held)
        released = held[:length]
        self._held, self._released = [held[len(released) :]], self._released + len(released)
        return released
