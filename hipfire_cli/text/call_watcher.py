"""Follows a reply's tool calls while it is generated."""

from dataclasses import replace

from hipfire_cli.text.reply import Piece
from hipfire_cli.text.tool_calls import ToolCallParser
from hipfire_cli.text.tools import ToolUse


class CallWatcher:
    """Passes on a reply's pieces, and follows its calls for the two things that cannot wait for a reader.

    Calls that end the turn are the answer, even if the model forgot to end its reasoning first. And a reply
    that may have one call is `done` with that.
    """

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._in_reasoning, self._in_answer = ToolCallParser(replace(use, single=False)), ToolCallParser(use)
        self._held: list[str] = []
        self._released = 0

    @property
    def done(self) -> bool:
        return self._use.single and self._in_answer.calls > 0

    def push(self, piece: Piece) -> list[Piece]:
        if piece.kind == "reasoning":
            self._held.append(piece.text)
            self._in_reasoning.push(piece.text)
            return self._release(self._in_reasoning.text_length - self._released)
        if self._use.single:
            self._in_answer.push(piece.text)
        return [*self._release(None), piece]

    def finish(self, *, stopped_reasoning: bool) -> list[Piece]:
        if not stopped_reasoning:
            return self._release(None)
        self._in_reasoning.finish()
        reasoning = self._release(self._in_reasoning.text_length - self._released)
        calls = "".join(self._held).strip()
        return [*reasoning, Piece("answer", calls)] if calls else reasoning

    def _release(self, length: int | None) -> list[Piece]:
        if length == 0 or not self._held:
            return []
        held = "".join(self._held)
        released = held[:length]
        self._held, self._released = [held[len(released) :]], self._released + len(released)
        return [Piece("reasoning", released)] if released else []
