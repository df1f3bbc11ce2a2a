"""A request's pictures, on their way from its messages to its tokens. Marks hold their places meanwhile."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from hipfire_cli.errors import ContextError, PictureError, UsageError
from hipfire_cli.families.pictures import Frame
from hipfire_cli.families.towers.base import Spelling, Tower
from hipfire_cli.text.messages import PICTURE, PICTURE_MARK, Message, left_out
from hipfire_cli.text.picture_file import Picture, holds_data, read_picture
from hipfire_cli.text.tokenizer import Tokenizer

MOST_PICTURES = 512
_FOLLOWS = "[The picture follows.]"


class Sight(NamedTuple):
    """A tower, and the kernels that run it, on which the last bits of its rows depend."""

    tower: Tower
    kernels: str


class Attachments:
    """`check_fit` is given the tokens that the pictures so far take, so that no more are decoded in vain."""

    def __init__(self, sight: Sight | None, check_fit: Callable[[int], None]) -> None:
        self._sight, self._check_fit = sight, check_fit
        self._pictures: list[tuple[Picture, Spelling]] = []
        self._tokens = 0

    def __len__(self) -> int:
        return len(self._pictures)

    def attach(self, source: object, where: str, of_a_tool: bool) -> str:
        """The mark for a picture, or words for one of a tool's that cannot be shown."""
        if of_a_tool and not (self._sight and holds_data(source)):
            return left_out("image")
        if not self._sight:
            raise PictureError(
                f"{where} is a picture, and the model reads only text. --mmproj names a vision tower"
            )
        if len(self) == MOST_PICTURES:
            raise ContextError(f"There are more than {MOST_PICTURES} pictures, which is the limit.")
        picture = read_picture(source, where)
        try:
            spelling = self._sight.tower.spelling((picture.height, picture.width))
        except ValueError as error:
            raise PictureError(f"{where} {error}") from None
        self._tokens += sum(height * width for height, width in spelling.sizes)
        self._check_fit(self._tokens)
        self._pictures.append((picture, spelling))
        return f"{PICTURE_MARK}{len(self) - 1}{PICTURE_MARK}"

    def arranged(self, messages: list[Message], given: Sequence[object]) -> list[Message]:
        """The messages with the `given` pictures before the user's last text, and each in its place."""
        if given:
            last = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=None)
            if last is None:
                raise UsageError("Pictures go with a message of the user's, and there is none.")
            marks = "".join(self.attach(each, f"picture {at}", False) for at, each in enumerate(given, 1))
            asked = {**messages[last], "content": marks + str(messages[last]["content"])}
            messages = [*messages[:last], asked, *messages[last + 1 :]]
        return (
            messages
            if not (self and self._sight) or self._sight.tower.in_results
            else _after_results(messages)
        )

    def as_text(self, text: str) -> str:
        return PICTURE.sub(self._sight.tower.placeholder, text) if self and self._sight else text

    def tokenised(
        self, text: str, tokenizer: Tokenizer, add_bos: bool | None, most: float
    ) -> tuple[list[int], tuple[Frame, ...]]:
        """The ids of a marked prompt with each picture spelt out in it, and where their frames lie."""
        pending, *rest = PICTURE.split(text) if self else [text]
        if sorted(map(int, rest[::2])) != list(range(len(self))):
            raise PictureError("the model's chat template does not show each picture once")
        ids: list[int] = []
        frames: list[Frame] = []
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            picture, (sizes, markup) = self._pictures[int(number)]
            for index, size in enumerate(sizes):
                before = pending + tokenizer.mark(markup[index])
                ids += tokenizer.encode_marked(before, False if ids else add_bos, most=most - len(ids))
                frames.append(Frame(picture, index, len(ids), *size))
                ids += self._ids_of(frames[-1], len(sizes))
                pending = ""
            pending = tokenizer.mark(markup[-1]) + following
        ids += tokenizer.encode_marked(pending, False if ids else add_bos, most=most - len(ids))
        return ids, tuple(frames)

    def _ids_of(self, frame: Frame, frames: int) -> list[int]:
        assert self._sight
        tower, kernels = self._sight
        key = repr(
            (frame.picture.digest, frame.index, frames, frame.height, frame.width, tower.identity, kernels)
        )
        words = hashlib.shake_256(key.encode()).digest(4 * frame.height * frame.width)
        ids: list[int] = (np.frombuffer(words, "<i4") | np.int32(-(1 << 31))).tolist()
        return ids


def _after_results(messages: list[Message]) -> list[Message]:
    """Moves the pictures of each run of tool results into a turn of the user's that follows it."""
    moved: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        same = list(run)
        marks = "".join(found[0] for each in same for found in PICTURE.finditer(str(each["content"])))
        if are_results and marks:
            same = [{**each, "content": PICTURE.sub(_FOLLOWS, str(each["content"]))} for each in same]
            same.append({"role": "user", "content": marks})
        moved += same
    return moved
