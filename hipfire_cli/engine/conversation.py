"""A conversation with a model: its turns, and how many of them the context still holds."""

import bisect
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

from hipfire_cli.engine.generation import Generation, Result
from hipfire_cli.errors import ContextError
from hipfire_cli.request.options import Options
from hipfire_cli.text.messages import Message
from hipfire_cli.text.reply import Piece

_REPLY_ROOM = 8192  # tokens, unless a quarter of the context or the reply's limit is less


class ChatEngine(Protocol):
    """An `Engine`, or a resident model."""

    @property
    def context(self) -> int: ...

    def check(self, prompt: str | Sequence[Message], options: Options) -> tuple[int, Options]: ...

    def generate(self, prompt: str | Sequence[Message], options: Options) -> Generation: ...

    def catch_up(self) -> bool: ...


@dataclass
class Turn:
    """A question, the files of its pictures, and its reply. `result` stays None if that is given up."""

    question: str
    reasoning: str = ""
    answer: str = ""
    result: Result | None = None
    pictures: tuple[bytes, ...] = ()

    @property
    def message(self) -> Message:
        """The user's message, with its pictures first."""
        images = [{"type": "image", "image": picture} for picture in self.pictures]
        content = [*images, {"type": "text", "text": self.question}] if images else self.question
        return {"role": "user", "content": content}


class Conversation:
    """The `turns` of a chat. The model is not shown the first `forgotten`, which no longer fit."""

    def __init__(self, engine: ChatEngine, options: Options) -> None:
        self.engine = engine
        self.configure(options)
        self.turns: list[Turn] = []
        self.forgotten = 0

    def configure(self, options: Options) -> Options:
        """Takes `options` if the model and its template accept them. Returns them with their defaults."""
        _, filled = self.engine.check("?", options)
        self.options = options
        return filled

    def keep(self, count: int) -> None:
        """Drops the turns after the first `count`."""
        del self.turns[count:]
        self.forgotten = min(self.forgotten, count)

    def reply(self, turn: Turn, *, replace_last: bool = False) -> Generator[Piece, None, None]:
        """Fills in `turn`. Nothing changes until the reply begins, and what there is of it is then kept."""
        earlier = self.turns[:-1] if replace_last else self.turns
        forgotten = self._turns_to_forget(earlier, turn)
        turns = [*earlier, turn]
        messages = _messages(earlier[forgotten:], turn)
        with closing(self.engine.generate(messages, replace(self.options, reuse_prefix=True))) as generation:
            for piece in generation:
                self.turns, self.forgotten = turns, forgotten
                setattr(turn, piece.kind, getattr(turn, piece.kind) + piece.text)
                yield piece
            self.turns, self.forgotten, turn.result = turns, forgotten, generation.result()

    def _turns_to_forget(self, earlier: list[Turn], asked: Turn) -> int:
        """How many turns to leave out. That means reading the rest again, so it frees half the context."""
        context = self.engine.context

        def fits(start: int, room: int) -> bool:
            return self._length(_messages(earlier[start:], asked)) + room <= context

        start = min(self.forgotten, len(earlier))
        if fits(start, min(_REPLY_ROOM, context // 4, self.options.max_tokens or context)):
            return start
        cut = bisect.bisect(range(len(earlier)), False, start, key=lambda at: fits(at, context // 2))
        # The question is most likely about the last exchange, which is worth a shorter reply.
        return cut - 1 if start < cut == len(earlier) and fits(cut - 1, context // 16) else cut

    def _length(self, messages: list[Message]) -> float:
        try:
            return self.engine.check(messages, self.options)[0]
        except ContextError:
            return math.inf


def _messages(turns: list[Turn], asked: Turn) -> list[Message]:
    messages: list[Message] = []
    for turn in turns:
        reasoning = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        messages.append(turn.message)
        messages.append({"role": "assistant", "content": turn.answer, **reasoning})
    return [*messages, asked.message]
