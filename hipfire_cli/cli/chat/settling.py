"""Find the start of a growing Markdown text whose look no later text can change."""

from typing import Literal, NamedTuple

from markdown_it.token import Token
from rich.syntax import Syntax

from hipfire_cli.cli.chat.markdown import PARSER, is_closed, language

Join = Literal["directly", "after a gap", "inside a fence"]

_LONG_CODE = 12  # lines


class Split(NamedTuple):
    """`join` is how `rest` follows. Inside a fence it repeats the opening line, which is not shown again."""

    settled: str
    rest: str
    join: Join


def split_settled(source: str) -> Split | None:
    """Before the second block, else before a list's last item, else inside a long piece of code."""
    lines = source.split("\n")
    tokens = PARSER.parse(source[: len(source) - len(lines[-1])])  # Half a line could become anything.

    def split(at: int, join: Join, repeated: list[str]) -> Split:
        return Split("".join(f"{line}\n" for line in lines[:at]), "\n".join(repeated + lines[at:]), join)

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
    """The rest is highlighted afresh, so the cut is outside strings and comments, and best at a gap."""
    lines = fence.content.split("\n")
    if len(lines) <= _LONG_CODE or is_closed(fence):
        return 0
    syntax = Syntax("", language(fence))
    cuts, count = [], 0
    for kind, text in (syntax.lexer or syntax.default_lexer).get_tokens(fence.content):
        breaks = range(count + 1, count + 1 + text.count("\n"))
        if not {"String", "Multiline"} & set(kind):
            cuts += [at for at in breaks if at < len(lines) - 1 and lines[at - 1].strip()]
        count += len(breaks)
    return max(cuts, key=lambda at: (not lines[at].strip(), at), default=0)
