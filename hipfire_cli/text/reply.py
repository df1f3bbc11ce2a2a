"""Streaming detokenisation: generated ids become reasoning and answer text, cut at any stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from hipfire_cli.errors import UsageError
from hipfire_cli.text.reply_tags import opens_reasoning

if TYPE_CHECKING:
    from hipfire_cli.text.tokenizer import Tokenizer

Kind = Literal["reasoning", "answer"]


@dataclass(frozen=True)
class TokenLogprob:
    """Under the model's own distribution, over the whole vocabulary. `top` is its likeliest tokens."""

    id: int
    token: str
    bytes: list[int]
    logprob: float
    top: "list[TokenLogprob]" = field(default_factory=list)


@dataclass(frozen=True)
class Piece:
    """A fragment of a streamed reply that no later token can change.

    If they were asked for, it has the `logprobs` of the tokens since the piece before.
    """

    kind: Kind
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


class ReplyStream:
    """`push` each token until `stopped`, then `finish`. The text never depends on where tokens cut it.

    Reasoning runs from the start to its closing tag if `prompt` or the reply itself opens it; the tags and
    the line breaks around them are dropped. `split_reasoning=False` makes everything the answer. Stop strings
    apply to the answer, which ends before the first one to be completed.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt: str = "",
        stop: Sequence[str] = (),
        *,
        split_reasoning: bool = True,
    ) -> None:
        if "" in stop:
            raise UsageError("a stop string cannot be empty")
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._opening, self._closing = tokenizer.tags.open_reasoning, tokenizer.tags.close_reasoning
        # Mistral's older models start a reply with the space that their tokenizer puts before a text.
        self._spare_space = (
            split_reasoning and tokenizer.vocabulary.space_prefix and prompt.endswith("[/INST]")
        )
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._breaks = 0  # line breaks that follow the held text
        self._long_gap = "\n" * max(map(len, [*stop, self._closing]))
        self._pieces: list[Piece] = []
        self._section: Kind | None = None if split_reasoning else "answer"
        self._after_tag = False
        if split_reasoning and opens_reasoning(prompt):
            self._enter("reasoning", "")

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    @property
    def answer(self) -> str:
        return "".join(piece.text for piece in self._pieces if piece.kind == "answer")

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self._pieces if piece.kind == "reasoning")

    @property
    def is_reasoning(self) -> bool:
        """Still true after `finish` when the reply was cut before its answer began."""
        return self._section == "reasoning"

    def push(self, token: int) -> list[Piece]:
        return self._advance(self._tokenizer.token_bytes(token), final=False)

    def finish(self) -> list[Piece]:
        """Release what was held back in case it became a tag, a stop string or a character."""
        return self._advance(b"", final=True)

    def _advance(self, data: bytes, final: bool) -> list[Piece]:
        if self.stopped:
            return []
        known = len(self._pieces)
        text = self._decoder.decode(data, final)
        if self._spare_space and text:
            text, self._spare_space = text.removeprefix(" "), False
        waiting = self._section != "answer" and not final and self._held.endswith(self._long_gap)
        if waiting and not text.strip("\n"):  # More line breaks decide nothing, so they are only counted.
            self._breaks += len(text)
            return []
        self._held += "\n" * self._breaks + text
        self._breaks = 0
        if self._section is None:
            self._read_opening(final)
        if self._section == "reasoning":
            self._read_reasoning(final)
        if self._section == "answer":
            self._read_answer(final)
        return self._pieces[known:]

    def _read_opening(self, final: bool) -> None:
        start = self._held.lstrip("\n")
        opening = self._held[: len(self._held) - len(start) + len(self._opening)]
        if _first_stop(opening, self._stop) is not None:
            self._section = "answer"
        elif start.startswith(self._opening):
            self._enter("reasoning", start.removeprefix(self._opening))
        elif final or not self._opening.startswith(start):
            self._section = "answer"

    def _read_reasoning(self, final: bool) -> None:
        self._skip_breaks_after_tag()
        text, closed, rest = self._held.partition(self._closing)
        if not (closed or final):
            text = text[: unfinished_at(text, [self._closing])]
        self._release("reasoning", len(text.rstrip("\n")))
        if closed:
            self._enter("answer", rest)

    def _read_answer(self, final: bool) -> None:
        self._skip_breaks_after_tag()
        if found := _first_stop(self._held, self._stop):
            end, self.stopped_by = found
        else:
            end = len(self._held) if final else unfinished_at(self._held, self._stop)
        self._release("answer", end)

    def _enter(self, section: Kind, text: str) -> None:
        self._section, self._held, self._after_tag = section, text, True

    def _skip_breaks_after_tag(self) -> None:
        if self._after_tag:
            self._held = self._held.lstrip("\n")
            self._after_tag = not self._held

    def _release(self, kind: Kind, length: int) -> None:
        if length:
            self._pieces.append(Piece(kind, self._held[:length]))
            self._held = self._held[length:]


def _first_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """The stop string that ends earliest, after where it starts."""
    found = [(start + len(stop), start, stop) for stop in stops if (start := text.find(stop)) >= 0]
    return min(found)[1:] if found else None


def unfinished_at(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail starts that more text could turn into a marker."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
