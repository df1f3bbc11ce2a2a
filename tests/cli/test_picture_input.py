"""How `run`, `chat` and batches take pictures, up to where the prompt is built."""

import json
import struct
from pathlib import Path

import pytest

from hipfire_cli.cli.chat.transcript import as_markdown, from_markdown
from hipfire_cli.cli.prompt_input import picture_type
from hipfire_cli.engine import Options, batch
from hipfire_cli.engine.conversation import Turn
from hipfire_cli.errors import UsageError
from hipfire_cli.request.chat_request import parse_request, without_surrogates
from hipfire_cli.text.prompt_file import MAX_BYTES
from tests.support.accuracy import TINY
from tests.support.picture_files import PICTURE, PICTURE_URL, pictures_asked_for
from tests.support.systems import WINDOWS

GIF = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


@pytest.fixture
def asked(monkeypatch, tmp_path, open_engine):
    engine = open_engine(TINY, context=256)
    monkeypatch.setattr("hipfire_cli.cli.flags.open_engine", lambda *_: engine)
    monkeypatch.setattr(engine, "close", lambda: None)
    monkeypatch.chdir(tmp_path)
    Path("a.png").write_bytes(PICTURE)
    Path("b.gif").write_bytes(GIF)
    return pictures_asked_for(monkeypatch)


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (PICTURE, "png"),
        (GIF, "gif"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF\0", "jpg"),
        (b"RIFF\n\0\0\0WEBPVP8 ", "webp"),
        (b"BM" + struct.pack("<4I", 58, 0, 54, 40), "bmp"),
        (b"RIFF\n\0\0\0WAVEfmt ", None),
        (b"BMW makes cars (and more).", None),
        (b"GIF89a is a format.", None),
        ("\u4d42 is a rare character.".encode("utf-16-le"), None),
    ],
)
def test_a_picture_is_known_by_its_bytes(data, kind):
    assert picture_type(data) == kind


def test_run_takes_pictures_from_flags_files_and_a_pipe(hipfire, asked):
    for arguments, stdin, expected in [
        (["--image", "a.png", "--image", "b.gif"], b"", [PICTURE, GIF]),
        (["-f", "b.gif", "--image", "a.png"], b"", [PICTURE, GIF]),
        ([], GIF, [GIF]),
        (["--image", "-"], GIF, [GIF]),
        ([], b"GIF89a is a format.", []),
    ]:
        outcome = hipfire("run", "What?", "-n", 1, "--json", *arguments, stdin=stdin)
        assert asked.pop() == expected and "images" not in outcome.json["settings"]


def test_a_bad_picture_is_refused_before_the_model_is_looked_for(hipfire, tmp_path):
    (text := tmp_path / "text.png").write_text("Hello")
    with (huge := tmp_path / "huge.png").open("wb") as file:
        file.write(PICTURE)
        file.truncate(MAX_BYTES + 1)
    folder = "Permission denied" if WINDOWS else "Is a directory"
    causes = {"none.png": "No such file", tmp_path: folder, text: "not a PNG", huge: "32 MiB"}
    for path, cause in causes.items():
        for command in "run", "chat":
            outcome = hipfire(command, "-m", "absent.gguf", "--image", path, stdin=b"What?")
            assert outcome.status == 2 and str(path) in outcome.err and cause in outcome.err
    assert "a picture but no prompt" in hipfire("run", stdin=PICTURE).err
    assert "only once" in hipfire("run", "--image", "-", "--batch", "-", stdin=PICTURE).err


def test_a_batch_names_local_files_after_the_flag_s_pictures(hipfire, asked, tmp_path):
    lines = [
        {"prompt": "a"},
        {"prompt": "a", "images": ["b.gif", PICTURE_URL]},
        {"prompt": "a", "images": [""]},
    ]
    text = "\n".join(map(json.dumps, lines)).encode()
    outcome = hipfire("run", "--batch", "-", "-n", 1, "--image", "a.png", stdin=text)
    assert asked == [[PICTURE], [PICTURE, tmp_path / "b.gif", PICTURE_URL]]
    assert "Line 3 failed" in outcome.err and "neither a file" in outcome.err


def test_a_batch_s_image_parts_name_local_files(monkeypatch):
    def messages(picture):
        parts = [{"image": picture}, {"image_url": picture}, {"image_url": {"url": picture}}]
        return [{"role": "user", "content": [{"type": next(iter(part)), **part} for part in parts]}]

    def parse(fields, defaults):
        seen.append(fields["messages"])
        return parse_request({"prompt": "a"}, defaults)

    seen = []
    monkeypatch.setattr(batch, "parse_request", parse)
    lines = [json.dumps({"messages": messages(name)}) for name in ("a.png", PICTURE_URL)]
    list(batch.read_requests(lines, Options(), print))
    assert seen == [messages(Path("a.png").absolute()), messages(PICTURE_URL)]


def test_mending_a_request_s_text_leaves_its_pictures_alone():
    pictures = [PICTURE, Path("a.png")]
    assert without_surrogates({"a": ["\ud800", *pictures]}) == {"a": ["\ufffd", *pictures]}


def chat(hipfire, *lines):
    return hipfire("chat", "-n", 1, stdin="\n".join(lines).encode())


def test_a_picture_stays_with_its_message(hipfire, asked):
    for lines, expected in [
        (["/image a.png", "One", "/image b.gif", "Two", "Three"], [PICTURE, GIF]),
        (["/image a.png", "One", "/retry"], [PICTURE]),
        (["/image a.png", "One", "/image b.gif", "Two", "/undo", "Three"], [PICTURE]),
        (["/image a.png", "/clear", "One"], []),
    ]:
        assert chat(hipfire, *lines).status == 0 and asked.pop() == expected


def test_no_picture_is_dropped_in_silence(hipfire, asked):
    assert "No message followed the last picture" in chat(hipfire, "/image a.png").err
    assert "leaves out the picture" in chat(hipfire, "One", "/image a.png", "/save a.md").err
    assert "picture went with it" in chat(hipfire, "/image a.png", "x y " * 400).err


def test_a_saved_chat_keeps_its_pictures_wherever_it_is_moved(hipfire, asked, tmp_path):
    Path("old").mkdir()
    chat(hipfire, "/image a.png", "/image b.gif", "## Picture", "/save old/my chat.md")
    saved = Path("old").rename("new") / "my chat.md"
    assert chat(hipfire, f"/load {saved}", "Two").status == 0 and asked.pop() == [PICTURE, GIF]
    assert from_markdown(saved.read_text(), saved)[1][0].question == "## Picture"
    saved.unlink()
    assert "pictures: File exists" in chat(hipfire, "/image a.png", "One", f"/save {saved}").err
    with pytest.raises(UsageError, match=r"gone\.png cannot be read"):
        from_markdown("## User\na\n## Picture\n![](gone.png)\n<!-- hipfire chat 2 -->", saved)


def test_a_chat_without_pictures_is_saved_in_the_first_format():
    text = as_markdown(None, turns := [Turn("a\n## Picture\nb", answer="c")])
    assert text.endswith("chat 1 -->\n") and "\\" not in text
    assert from_markdown(text, "chat.md") == (None, turns)
