import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.engine import Options
from hipfire_cli.errors import UsageError
from hipfire_cli.text.formats import DEFAULT
from hipfire_cli.text.reply import Piece, ReplyStream

TAGS = DEFAULT.reasoning
THINKING = "<|im_start|>assistant\n<think>\n"


class Chunks:
    """A tokenizer whose tokens are their own bytes."""

    @staticmethod
    def token_bytes(token):
        return token


def stream_of(prompt="", stop=(), tags=TAGS):
    return ReplyStream(Chunks, tags, stop, in_reasoning=bool(tags) and tags.left_open(prompt))


def run(chunks, *arguments, **options):
    stream = stream_of(*arguments, **options)
    pieces = [piece for chunk in chunks for piece in stream.push(chunk)] + stream.finish()
    texts = [
        "".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "answer")
    ]
    return *texts, stream.stopped


@pytest.mark.parametrize(
    ("prompt", "output", "stop", "expected"),
    [
        (THINKING, "a\n\nb\n</think>\n\n  c\n", [], ("a\n\nb", "  c\n", False)),
        ("", "\n<think>\na</think>b", [], ("a", "b", False)),
        ("", "\n a <think>b</think>", [], ("", "\n a <think>b</think>", False)),
        ("", "<thi", [], ("", "<thi", False)),
        (THINKING, "cut</thi", [], ("cut</thi", "", False)),
        (THINKING, "END</think>aENDb", ["END"], ("END", "a", True)),
        ("", "xaab", ["ab"], ("", "xa", True)),
        ("", "xabc", ["abc", "b"], ("", "xa", True)),
        ("", "xEN", ["END"], ("", "xEN", False)),
        ("", "\n<think>a", ["\n"], ("", "", True)),
        ("", "🦙你好吗", ["好"], ("", "🦙你", True)),
    ],
)
def test_whole_and_byte_by_byte(prompt, output, stop, expected):
    data = output.encode()
    assert run([data], prompt, stop) == expected
    assert run([bytes([byte]) for byte in data], prompt, stop) == expected


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(
            [b"a", b"b", b"\n", b"<", b"</", b"think>", b"<think>", b"</think>", b"\xc3", b"\xa9"]
        )
    ),
    st.sampled_from(["", THINKING]),
    st.lists(st.text("ab\n<é", min_size=1, max_size=3), max_size=2),
)
def test_streamed_equals_buffered(chunks, prompt, stop):
    assert run(chunks, prompt, stop) == run([b"".join(chunks)], prompt, stop)


def test_text_is_released_as_soon_as_it_is_certain(tokenizer):
    stream = ReplyStream(tokenizer, TAGS, stop=["xy"])
    released = [stream.push(token) for text in ("a", "x", "z", "🦙") for token in tokenizer.encode(text)]
    assert [[piece.text for piece in step] for step in released] == [["a"], [], ["xz"], [], [], [], ["🦙"]]


def test_a_reply_cut_while_thinking_or_in_a_character():
    stream = stream_of(THINKING)
    assert stream.push(b"\xf0\x9f") == []
    assert stream.finish() == [Piece("reasoning", "\ufffd")] and stream.is_reasoning


@pytest.mark.parametrize(("prompt", "start"), [("", ""), (THINKING, "a")])
def test_a_run_of_line_breaks_is_counted_and_not_read_again(prompt, start):
    stream, pieces = stream_of(prompt, ["\n\nc"]), []
    for chunk in [start.encode(), *[b"\n"] * 15_000]:
        pieces += stream.push(chunk)
        assert len(stream._held) < 20
    assert "".join(piece.text for piece in pieces + stream.push(b"b")) == start + "\n" * 15_000 + "b"


def test_the_split_can_be_turned_off():
    assert run([b"a</think>b"], THINKING, tags=None) == ("", "a</think>b", False)


def test_an_empty_stop_string_is_refused():
    with pytest.raises(UsageError, match="cannot be empty"):
        Options(stop=[""])
