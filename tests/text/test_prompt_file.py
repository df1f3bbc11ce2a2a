import pytest

from hipfire_cli.errors import UsageError
from hipfire_cli.text.prompt_file import decode_prompt

TEXT = "Café 🦙\nline two\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_from_windows_equal_clean_utf8(mark, encoding):
    assert decode_prompt((mark + TEXT.replace("\n", "\r\n")).encode(encoding), "a.txt") == TEXT


def test_utf32_and_nothing():
    assert (decode_prompt(TEXT.encode("utf-32"), "a.txt"), decode_prompt(b"", "a.txt")) == (TEXT, "")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Café au lait".encode("latin-1"), "not UTF-8 text: invalid continuation byte at byte 3"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16-LE text"),
        (b"GGUF\3\0 and more", "binary data"),
    ],
)
def test_undecodable_files_name_the_cause(data, cause):
    with pytest.raises(UsageError, match=rf"a\.txt is {cause}"):
        decode_prompt(data, "a.txt")
