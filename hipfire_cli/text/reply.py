"""Streaming detokenisation: generated ids become reasoning and answer text, cut at any stop string."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from hipfire_cli.text.tokenizer import Tokenizer

Kind = Literal["reasoning", "answer"]


class ReasoningTags(NamedTuple):
    """How a model marks its reasoning. `opening` starts with `token`, and `gap` comes before the answer.

    `reserved` tags are never the text of an answer. `around_answer` may enclose the one after reasoning.
    """

    token: str
    opening: str
    closing: str
    gap: str
    reserved: bool = False
    around_answer: tuple[str, ...] = ()

    def left_open(self, prompt: str) -> bool:
        """Whether the prompt ends inside reasoning that the model is to continue."""
        return prompt.rstrip().endswith(self.opening)


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model's own distribution, and in `top` the likeliest tokens'."""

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
    """Turns tokens into pieces: `push` each until `stopped`, then `finish`. Where they cut it never matters.

    Reasoning runs to its closing tag if the reply opens it, or starts `in_reasoning`; the tags and the line
    breaks around them are dropped. Without `tags` everything is the answer. Stop strings apply to the answer,
    which ends before the first one to be completed. With `spare_space`, a first space is dropped.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        tags: ReasoningTags | None,
        stop: Sequence[str] = (),
        *,
        in_reasoning: bool = False,
        spare_space: bool = False,
    ) -> None:
        self.stopped_by: str | None = None
        self._tokenizer, self._stop, self._spare_space = tokenizer, tuple(stop), spare_space
        self._opening, self._closing = (tags.opening, tags.closing) if tags else ("", "")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._breaks = 0  # line breaks that follow the held text
        self._long_gap = "\n" * max(map(len, [*stop, self._closing]))
        self._pieces: list[Piece] = []
        self._section: Kind | None = None if tags else "answer"
        self._after_tag = False
        if in_reasoning:
            self._enter("reasoning", "")

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    @property
    def is_reasoning(self) -> bool:
        """Whether the answer has yet to begin, even after `finish`."""
        return self._section == "reasoning"

    def push(self, token: int) -> list[Piece]:
        return self._advance(self._tokenizer.token_bytes(token), final=False)

    def finish(self) -> list[Piece]:
        """Releases what was held back in case it became a tag, a stop string or a character."""
        return self._advance(b"", final=True)

    def _advance(self, data: bytes, final: bool) -> list[Piece]:
        if self.stopped:
            return []
        self._pieces = []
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
        return self._pieces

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


class StrayTags:
    """Takes the tags of reasoning out of an answer's text, where a model puts them by mistake.

    A closing tag goes if it is first or last, or anywhere if it is reserved. A reserved opening tag starts
    more reasoning. Any other is text, since an answer may be about such tags.
    """

    def __init__(self, tags: ReasoningTags) -> None:
        self._tags, self._held, self._begun, self._after_tag = tags, "", False, False
        self._kind: Kind = "answer"
        self._last: list[str] = []  # a closing tag and the white space after it, until text follows
        self._firsts, self._lasts = [tags.closing], [tags.closing]

    def after_reasoning(self) -> None:
        if self._tags.around_answer and not self._begun:
            self._firsts[1:], self._lasts[1:] = self._tags.around_answer[:1], self._tags.around_answer[1:]

    def push(self, text: str, *, final: bool = False) -> Iterator[Piece]:
        """With `final` the text ends here, as it does before a call."""
        tags, text, self._held = self._tags, self._held + text, ""
        while text:
            markers = [*(self._lasts if self._begun else self._firsts), *[tags.opening] * tags.reserved]
            at, marker = _first_stop(text, markers) or (
                len(text) if final else unfinished_at(text, markers),
                "",
            )
            said = text[:at].lstrip("\n" * (self._after_tag and not self._begun))
            if said and not self._begun:
                text, self._begun = said + text[at:], True
                continue
            if said:
                yield from self._say(said)
            text = text[at + len(marker) :]
            if not marker:
                self._held = text
                break
            self._after_tag = True
            if tags.reserved:
                was, self._kind = self._kind, "reasoning" if marker == tags.opening else "answer"
                self._begun &= was == self._kind
            elif self._begun:
                self._last.append(marker)
        if final:
            self._last = []

    def _say(self, text: str) -> Iterator[Piece]:
        if self._last and text.isspace():
            self._last.append(text)
        else:
            yield Piece(self._kind, "".join([*self._last, text]))
            self._last = []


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
