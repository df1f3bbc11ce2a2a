"""The responses of OpenAI's chat and text completions."""

from abc import abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from hipfire_cli.engine import Piece, Result
from hipfire_cli.request.reply_builder import ReplyPart
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.preparation import PreparedRequest
from hipfire_cli.server.wire import Json
from hipfire_cli.server.writer import Choice, Writer, extras, new_id, spelt_logprobs
from hipfire_cli.text.call_parser import Arguments, CallStart
from hipfire_cli.text.reply import TokenLogprob


class _CompletionWriter(Writer):
    names_events, says_done = False, True
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        super().__init__(prepared, model)
        self._head = {"id": new_id(self.id_prefix), "created": self.created, "model": model}
        self._results: dict[int, Result] = {}

    @abstractmethod
    def _said(self, index: int) -> Json:
        """All of a choice's text and log-probabilities."""

    def _chunk(self, index: int, said: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "logprobs": None, **said, "finish_reason": finish_reason}
        return {**self._head, "object": self.chunk_kind, "choices": [choice]}

    def _finished(self, choice: Choice, result: Result, said: Json) -> list[Json]:
        self._results[choice.index] = result
        return [self._chunk(choice.index, said, result.finish_reason) | extras(result)]

    def end(self) -> list[Json]:
        return [self._chunk(0, {}) | {"choices": [], "usage": self._usage()}] * bool(
            self.prepared.delivery.stream_options.include_usage
        )

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "logprobs": None,
                **self._said(index),
                "finish_reason": self._results[index].finish_reason,
            }
            for index in sorted(self._results)
        ]
        return {**self._head, "object": self.kind, "choices": choices, "usage": self._usage()} | extras(
            self._results[0]
        )

    def failure(self, error: ApiError) -> Json:
        return error.body

    def _usage(self) -> Json:
        """The counts of tokens. A prompt counts once, however many choices it has."""
        prompts = [result for index, result in self._results.items() if index % self.prepared.delivery.n == 0]
        read = sum(result.prompt_tokens for result in prompts)
        written = sum(len(result.token_ids) for result in self._results.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
        }


class ChatWriter(_CompletionWriter):
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        super().__init__(prepared, model)
        self._calls = Counter[int]()  # that have begun, by choice

    def start(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._chunk(index, {"delta": delta}) for index in range(len(self.prepared.requests))]

    def add(self, choice: Choice, part: ReplyPart) -> list[Json]:
        said, delta = _content(choice.take_logprobs(part)), Json()
        if isinstance(part, Piece):
            delta = {"content" if part.kind == "answer" else "reasoning_content": part.text}
        elif isinstance(part, CallStart):
            call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": ""}}
            delta = {"tool_calls": [{"index": self._calls[choice.index], **call}]}
            self._calls[choice.index] += 1
        elif isinstance(part, Arguments):
            delta = {
                "tool_calls": [{"index": self._calls[choice.index] - 1, "function": {"arguments": part.text}}]
            }
        return [self._chunk(choice.index, {"delta": delta, **said})] if delta or said else []

    def finish(self, choice: Choice, result: Result) -> list[Json]:
        return self._finished(choice, result, {"delta": {}, **_content(choice.take_logprobs(result))})

    def _said(self, index: int) -> Json:
        result = self._results[index]
        message: Json = {"role": "assistant", "content": result.text}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": result.tool_calls}
        logprobs = None if result.logprobs is None else {"content": spelt_logprobs(result.logprobs)}
        return {"message": message, "logprobs": logprobs}


def _content(logprobs: list[TokenLogprob]) -> Json:
    return {"logprobs": {"content": spelt_logprobs(logprobs)}} if logprobs else {}


class TextWriter(_CompletionWriter):
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        super().__init__(prepared, model)
        self._parts: dict[int, list[Json]] = defaultdict(list)
        self._offsets: dict[int, _Offset] = defaultdict(_Offset)

    def start(self) -> list[Json]:
        return []

    def add(self, choice: Choice, part: ReplyPart) -> list[Json]:
        assert isinstance(part, Piece)
        return [self._chunk(choice.index, self._part(choice, part.text, choice.take_logprobs(part)))]

    def finish(self, choice: Choice, result: Result) -> list[Json]:
        if self.prepared.prompt_only:
            result = replace(result, token_ids=[], finish_reason="length")
        return self._finished(choice, result, self._part(choice, "", choice.take_logprobs(result)))

    def _part(self, choice: Choice, text: str, logprobs: list[TokenLogprob]) -> Json:
        request, prompt, offset = choice.request, choice.request.prompt, self._offsets[choice.index]
        if self.prepared.prompt_only:
            text, logprobs = "", []
        first = []
        if not self._parts[choice.index] and self.prepared.echo:
            text, first = prompt.text + text, [choice.reply.entry(prompt.ids[0], 0.0)] * request.scores_prompt
            logprobs = [*choice.reply.prompt_logprobs, *logprobs]
            offset.unseen = bool(first) and not prompt.text.startswith(first[0].token.rstrip("\ufffd"))
        elif not self._parts[choice.index]:
            offset.characters = len(prompt.text)
        said: Json = {"text": text}
        if request.options.logprobs is not None:
            said["logprobs"] = {
                "tokens": [one.token for one in (*first, *logprobs)],
                "token_logprobs": [None] * len(first) + [one.logprob for one in logprobs],
                "top_logprobs": [None] * len(first) + list(map(_by_token, logprobs)),
                "text_offset": [offset.of(one) for one in (*first, *logprobs)],
            }
        self._parts[choice.index].append(said)
        return said

    def _said(self, index: int) -> Json:
        parts = self._parts[index]
        said: Json = {"text": "".join(part["text"] for part in parts)}
        if columns := parts[0].get("logprobs"):
            said["logprobs"] = {
                name: [item for part in parts for item in part["logprobs"][name]] for name in columns
            }
        return said


def _by_token(one: TokenLogprob) -> dict[str, float]:
    """The likeliest tokens, and the chosen one. Of parts of characters, which look alike, the best stands."""
    return {each.token: each.logprob for each in reversed([*one.top, one])}


@dataclass
class _Offset:
    """Where each token starts in the prompt and its completion. A start token is `unseen` there."""

    characters: int = 0
    unseen: bool = False

    def of(self, one: TokenLogprob) -> int:
        start, unseen, self.unseen = self.characters, self.unseen, False
        self.characters += 0 if unseen else sum(byte & 0xC0 != 0x80 for byte in one.bytes)
        return start
