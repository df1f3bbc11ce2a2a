"""A reply's Markdown as rows for a terminal."""

import io
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.text import Text

# Rich would hide HTML, such as the <int> of vector<int>, and a link's definition. An entity could spell a
# control code. Without the newline rule, a paragraph keeps its lines and their indentation.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
PARSER.disable(["reference", "entity", "newline", "image"])

_ASIDE_BAR = "\N{BOX DRAWINGS LIGHT VERTICAL} "


def render(console: Console, source: str, *, aside: bool = False, spaced: bool = False) -> list[str]:
    """Each row fits the console's width, and is styled already. `spaced` puts an empty one first."""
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
    """Padding would be copied with the text, and would wrap in a window that is made narrower."""
    while line and not line[-1].text.strip(" "):
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []


class _Code(markdown.MarkdownElement):
    """In the terminal's own colours, with no margin to get in the way of copying."""

    def __init__(self, token: Token) -> None:
        self.token = token

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Code":
        return cls(token)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        token = self.token
        if token.type == "fence":
            yield Text(token.markup + token.info, "dim", overflow="crop", no_wrap=True)
        if token.content:
            code = Syntax("", language(token), theme="ansi_dark").highlight(token.content)
            for line in code.split():
                yield Text.assemble(line, overflow="fold", no_wrap=False)
        if token.type == "fence" and is_closed(token):
            yield Text(token.markup, "dim")


def language(fence: Token) -> str:
    return fence.info.strip().partition(" ")[0] or "text"


def is_closed(fence: Token) -> bool:
    first, end = fence.map or (0, 0)
    return end - first > len(io.StringIO(fence.content).readlines()) + 1


class _Item(markdown.ListItem):
    """Numbered as it was written, so that it looks the same apart from its list."""

    number = 0

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Item":
        item = cls()
        item.number = int(token.info or 0)
        return item

    def render_number(self, console: Console, options: ConsoleOptions, *_: int) -> RenderResult:
        return super().render_number(console, options, self.number, self.number)


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = {
        **markdown.Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "list_item_open": _Item,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # A link then shows where it leads.
        self.parsed = PARSER.parse(source)
        for token in self.parsed:
            _keep_code_marks(token.children or [])


def _keep_code_marks(inline: list[Token]) -> None:
    """The marks in __init__ and 2*3*4 are far more often code than emphasis, so they stay as text."""
    literal, before = [], ""
    for token in inline:
        if token.type in ("em_open", "strong_open"):
            literal.append("_" in token.markup or (before.isascii() and before.isalnum()))
        before = token.content[-1:]
        if token.tag in ("em", "strong") and (literal[-1] if token.nesting > 0 else literal.pop()):
            token.type, token.content = "text", token.markup
