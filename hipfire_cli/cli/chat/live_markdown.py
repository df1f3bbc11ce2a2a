"""Markdown drawn in a terminal while it streams.

The start of the text is *settled* once no later text can change how it looks. That part is printed once, and
only the rest is redrawn.
"""

import io
import itertools
import time
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.text import Text

from hipfire_cli.system.console import neutralise

# Rich would hide HTML, such as the <int> of vector<int>, and a link's definition. An entity could spell a
# control code. Without the newline rule, a paragraph keeps its lines and their indentation.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["reference", "entity", "newline", "image"])

_ASIDE_BAR = "\N{BOX DRAWINGS LIGHT VERTICAL} "

_Join = Literal["directly", "after a gap", "inside a fence"]

_LONG_CODE = 12  # lines

_FRAME_S = 0.05
_DRAWING_SHARE = 0.02  # Decoding waits while a frame is drawn, so slower frames come less often.


def render(console: Console, source: str, *, aside: bool = False, spaced: bool = False) -> list[str]:
    """Markdown as styled rows that fit the console's width. `spaced` puts an empty one first."""
    margin = [Segment(_ASIDE_BAR)] if aside else []
    options = console.options.update_width(max(console.width - Segment.get_line_length(margin), 1))
    lines = [_unpadded(line) for line in console.render_lines(_Markdown(source), options, pad=False)]
    filled = [at for at, line in enumerate(lines) if line]
    if not filled:
        return []
    lines = lines[filled[0] : filled[-1] + 1]
    with console.capture() as capture:
        for line in [[], *lines] if spaced else lines:
            console.print(Segments([*margin, *line, Segment.line()]), style="dim" if aside else None)
    return capture.get().split("\n")[:-1]


def _unpadded(line: list[Segment]) -> list[Segment]:
    """A row without trailing spaces, which would be copied with the text, and wrap in a narrowed window."""
    while line and not line[-1].text.strip(" "):
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []


class _CodeBlock(markdown.MarkdownElement):
    """Code in the terminal's own colours, with no margin to get in the way of copying."""

    def __init__(self, token: Token) -> None:
        self.token = token

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_CodeBlock":
        return cls(token)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        token = self.token
        if token.type == "fence":
            yield Text(token.markup + token.info, "dim", overflow="crop", no_wrap=True)
        if token.content:
            code = Syntax("", _language(token), theme="ansi_dark").highlight(token.content)
            for line in code.split():
                yield Text.assemble(line, overflow="fold", no_wrap=False)
        if token.type == "fence" and _is_closed(token):
            yield Text(token.markup, "dim")


def _language(fence: Token) -> str:
    return fence.info.strip().partition(" ")[0] or "text"


def _is_closed(fence: Token) -> bool:
    first, end = fence.map or (0, 0)
    return end - first > len(io.StringIO(fence.content).readlines()) + 1


class _ListItem(markdown.ListItem):
    """An item numbered as it was written, so that it looks the same apart from its list."""

    number = 0

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_ListItem":
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(self, console: Console, options: ConsoleOptions, *_: int) -> RenderResult:
        return super().render_number(console, options, self.number, self.number)


class _FoldingTable(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = {
        **markdown.Markdown.elements,
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
        "list_item_open": _ListItem,
        "table_open": _FoldingTable,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # A link then shows where it leads.
        self.parsed = _PARSER.parse(source)
        for token in self.parsed:
            _keep_code_marks(token.children or [])


def _keep_code_marks(inline: list[Token]) -> None:
    """Keeps the marks in __init__ and 2*3*4 as text, since they are far more often code than emphasis."""
    literal, before = [], ""
    for token in inline:
        if token.type in ("em_open", "strong_open"):
            literal.append("_" in token.markup or (before.isascii() and before.isalnum()))
        before = token.content[-1:]
        if token.tag in ("em", "strong") and (literal[-1] if token.nesting > 0 else literal.pop()):
            token.type, token.content = "text", token.markup


class _Split(NamedTuple):
    """A text cut after its settled part. `join` is how `rest` follows that.

    Inside a code fence, `rest` repeats the opening line, which is not shown again.
    """

    settled: str
    rest: str
    join: _Join


def _split_settled(source: str) -> _Split | None:
    """Cut before the second block, else before a list's last item, else inside a long piece of code."""
    lines = source.split("\n")
    tokens = _PARSER.parse(source[: len(source) - len(lines[-1])])  # Half a line could become anything.

    def split(at: int, join: _Join, repeated: list[str]) -> _Split:
        return _Split("".join(f"{line}\n" for line in lines[:at]), "\n".join(repeated + lines[at:]), join)

    blocks = [token.map[0] for token in tokens if token.level == 0 and token.map]
    items = [
        token.map[0] for token in tokens if token.level == 1 and token.type == "list_item_open" and token.map
    ]
    if len(blocks) > 1:
        return split(blocks[1], "after a gap", [])
    if len(items) > 1:
        return split(items[-1], "directly", [])
    if tokens and tokens[0].type == "fence" and (count := _settled_code_lines(tokens[0])):
        return split(blocks[0] + 1 + count, "inside a fence", [lines[blocks[0]]])
    return None


def _settled_code_lines(fence: Token) -> int:
    """Where to cut. The rest is highlighted afresh, so outside strings and comments, and best at a gap."""
    lines = fence.content.split("\n")
    if len(lines) <= _LONG_CODE or _is_closed(fence):
        return 0
    syntax = Syntax("", _language(fence))
    cuts, count = [], 0
    for kind, text in (syntax.lexer or syntax.default_lexer).get_tokens(fence.content):
        breaks = range(count + 1, count + 1 + text.count("\n"))
        if not {"String", "Multiline"} & set(kind):
            cuts += [at for at in breaks if at < len(lines) - 1 and lines[at - 1].strip()]
        count += len(breaks)
    return max(cuts, key=lambda at: (not lines[at].strip(), at), default=0)


class LiveMarkdown:
    """One streaming text. An `aside` is dimmed, behind a bar that sets it apart without colour too."""

    def __init__(
        self, console: Console, *, aside: bool = False, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.aside = aside
        self._console, self._clock = console, clock
        self._source = ""
        self._join: _Join = "directly"
        self._shown: list[str] = []
        self._next_frame = 0.0

    def write(self, text: str) -> None:
        self._source += neutralise(text)
        if (began := self._clock()) >= self._next_frame:
            self._draw(final=False)
            self._next_frame = began + max(_FRAME_S, (self._clock() - began) / _DRAWING_SHARE)

    def finish(self) -> None:
        self._draw(final=True)

    def _draw(self, *, final: bool) -> None:
        settled = []
        while split := _split_settled(self._source):
            settled += self._rows(split.settled)
            self._source, self._join = split.rest, split.join
        rest = self._rows(self._source)
        if not final:  # The cursor cannot go back to a row that has scrolled away.
            rest = rest[-max(self._console.height - 2, 1) :]
        self._replace_shown([*settled, *rest])
        self._shown = rest

    def _rows(self, source: str) -> list[str]:
        rows = render(self._console, source, aside=self.aside, spaced=self._join == "after a gap")
        return rows[1:] if self._join == "inside a fence" else rows

    def _replace_shown(self, rows: list[str]) -> None:
        pairs = zip(self._shown, rows, strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        # Row by row: some terminals copy the screen to the scrollback when all of it is erased at once.
        erase = "\x1b[A\x1b[2K" * (len(self._shown) - same)
        self._console.file.write(erase + "".join(f"{row}\n" for row in rows[same:]))
        self._console.file.flush()
