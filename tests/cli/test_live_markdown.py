import io
import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from hipfire_cli.cli.chat import live_markdown
from hipfire_cli.cli.chat.live_markdown import LiveMarkdown, render

HEIGHT = 6
FUNCTION = 'def f(x):\n    """One.\n\n    Two.\n    """\n    return x + 1  # 你好\n\n\n'
BLOCKS = [
    "# A title",
    "Some **bold words** and `code`, in a line that is long enough to be wrapped.\n  Then another.",
    "Underlined\n---",
    "9. nine\n10. ten\n    - inside\n\n11. eleven",
    "- a\n- b\n\n  more of b",
    "> quoted\n> twice",
    "| a | b |\n|---|---|\n" + "| 1 | 2 |\n" * 6 + "| a much wider cell | 3 |",
    f"```python\n{FUNCTION * 3}```",
    "    indented\n\n    code",
    "***",
]


def console(width):
    return Console(
        file=io.StringIO(), force_terminal=True, color_system="standard", width=width, height=HEIGHT
    )


def streamed(pieces, width):
    """The rows that a terminal holds afterwards, if every piece gets a frame."""
    out, ticks = console(width), itertools.count()
    live = LiveMarkdown(out, clock=lambda: next(ticks) // 2)
    for piece in pieces:
        live.write(piece)
    live.finish()
    rows, reach = [], 0
    for erasure, row in re.findall(r"(\x1b\[A\x1b\[2K)|(.*)\n", out.file.getvalue()):
        reach = reach - 1 if erasure else min(reach + 1, HEIGHT - 1)
        assert reach >= 0, "the cursor went back to a row that had scrolled away"
        rows = rows[:-1] if erasure else [*rows, row]
    return rows


def plain(rows):
    return [re.sub(r"\x1b\[[\d;]*m", "", row) for row in rows]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=4), st.integers(3, 40), st.sampled_from([24, 80])
)
def test_streaming_leaves_the_rows_that_one_piece_would(blocks, step, width):
    text = "\n\n".join(blocks)
    rows = streamed([text[at : at + step] for at in range(0, len(text), step)], width)
    assert rows == streamed([text], width)
    assert all(cell_len(row) <= width for row in plain(rows))
    assert [row for row in rows if row] == [row for row in render(console(width), text) if row]


@pytest.mark.parametrize("text", [f"```python\n{FUNCTION * 12}```", "- item\n" * 100, "Words.\n\n" * 50])
def test_a_long_reply_is_never_drawn_whole(monkeypatch, text):
    drawn = []

    def counting(out, source, **style):
        drawn.append(source.count("\n"))
        return render(out, source, **style)

    monkeypatch.setattr(live_markdown, "render", counting)
    assert streamed(text.splitlines(keepends=True), 40) == render(console(40), text)
    assert max(drawn) < 16


def test_slow_frames_come_less_often():
    out, times = console(40), iter([0, 0.1, 4.9, 5.1, 5.2])
    live = LiveMarkdown(out, clock=lambda: next(times))
    for piece, shown in [("a", "a\n"), ("b", "a\n"), ("c", "abc\n")]:
        live.write(piece)
        assert out.file.getvalue().endswith(shown)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a vector<int> &amp; &#12;", "a vector<int> &amp; &#12;"),
        ("__init__ 2*3*4 **a *b***", "__init__ 2*3*4 a b"),
        ("<div>\nhi\n</div>", "<div>hi</div>"),
        ("[1]: notes.txt", "[1]: notes.txt"),
        ("[here](other/place)", "here (other/place)"),
        ("[red]a\x1b[2J\x9bb", "[red]a␛[2J�b"),
        ("| a |\n|-|\n| " + "x" * 50 + " |", "x" * 50),
        ("```\n" + "x" * 50, "x" * 50),
    ],
)
def test_nothing_is_hidden_and_nothing_is_obeyed(text, shown):
    assert shown in "".join(row.strip() for row in plain(streamed([text], 30)))
