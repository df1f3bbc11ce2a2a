import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfire_cli.errors import UsageError
from hipfire_cli.text.prompt_file import decode_prompt

TEXT = "Café 🦙\nline two\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_from_windows_equal_clean_utf8(mark, encoding):
    assert decode_prompt((mark + TEXT.replace("\n", "\r\n")).encode(encoding), "a.txt", pytest.fail) == TEXT


def test_utf32_and_nothing():
    assert [decode_prompt(data, "a.txt", pytest.fail) for data in (TEXT.encode("utf-32"), b"")] == [TEXT, ""]


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mred\x1b[0m\n" * 5,
        "GIF89a is a format, né 1989",
        "# coding: cp1252\né“",
        '<meta charset="windows-1252">é',
        '<?xml version="1.0" encoding="utf-16"?>é',
        "a" * 300_000 + "é",
        "Ã©",
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_valid_utf8_is_never_misread(text):
    assert decode_prompt(text.encode(), "a.txt", pytest.fail) == text


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")))
def test_nor_is_any_other(text):
    assert decode_prompt(text.encode(), "a.txt", pytest.fail) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("é ü 你好".encode()[:-1], "not UTF-8 text: unexpected end of data at byte 9"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16 text"),
        (b"GGUF\3\0 and more", "binary data"),
    ],
)
def test_undecodable_files_name_the_cause(data, cause):
    with pytest.raises(UsageError, match=rf"a\.txt is {cause}"):
        decode_prompt(data, "a.txt", pytest.fail)
