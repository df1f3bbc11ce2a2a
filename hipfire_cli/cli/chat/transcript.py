"""A conversation as Markdown, which can be read back. It links to its pictures, in a folder beside it."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, unquote

from hipfire_cli.cli.prompt_input import picture_type, read_picture
from hipfire_cli.engine.conversation import Turn
from hipfire_cli.errors import UsageError
from hipfire_cli.reporter import SILENT
from hipfire_cli.system.files import PRIVATE, replacing

# The headings of each format. The first is written unless there are pictures, so that any release reads it.
_TITLES = {1: "(System|User|Reasoning|Assistant)", 2: "(System|User|Picture|Reasoning|Assistant)"}
_LINK = re.compile(r"!\[.*\]\(([^\0\n]+)\)")


def save(path: Path, system: str | None, turns: list[Turn]) -> None:
    """Writes new, private files. If that fails, none of them stays."""
    folder = path.with_name(f"{path.name}.pictures")
    pictures = dict.fromkeys(picture for turn in turns for picture in turn.pictures)
    files = {each: folder / f"{number}.{picture_type(each)}" for number, each in enumerate(pictures, 1)}
    with ExitStack() as on_failure:
        if files:
            folder.mkdir(0o700)
            on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        for picture, file in files.items():
            with replacing(file, PRIVATE) as partial:
                partial.write_bytes(picture)
        links = {
            picture: quote(os.fsencode(file.relative_to(path.parent))) for picture, file in files.items()
        }
        with replacing(path, PRIVATE) as partial:
            partial.write_text(as_markdown(system, turns, links), "utf-8", newline="\n")
        on_failure.pop_all()


def as_markdown(system: str | None, turns: list[Turn], links: Mapping[bytes, str] | None = None) -> str:
    """`links` says where each picture is stored."""
    links = links or {}
    sections, version = [("System", system)], 2 if links else 1
    for turn in turns:
        sections += [("User", turn.question), *(("Picture", f"![]({links[each]})") for each in turn.pictures)]
        sections += [("Reasoning", turn.reasoning), ("Assistant", turn.answer)]
    # A line that looks like a heading of ours gets a backslash, as does one that has some already.
    like_a_heading = rf"(?m)^(?=\\*## {_TITLES[version]}[ \t]*$)"
    escaped = [(title, re.sub(like_a_heading, r"\\", text)) for title, text in sections if text]
    return "\n".join(
        [*(f"## {title}\n\n{text}\n" for title, text in escaped), f"<!-- hipfire chat {version} -->\n"]
    )


def from_markdown(text: str, name: Path | str) -> tuple[str | None, list[Turn]]:
    """The system message and the turns. `name` is the file's path. Without a version, it is format 1."""
    marker = re.search(r"^<!-- hipfire chat (\d{1,9}) -->\s*\Z", text, re.MULTILINE)
    if not (titles := _TITLES.get(int(marker[1]) if marker else 1)):
        raise UsageError(f"{name} was saved by a later version of hipfire.")
    body = text[: marker.start()] if marker else text
    before, *parts = re.split(rf"(?m)^## {titles}[ \t]*(?:\n\n?|\Z)", body)
    if before.strip() or not parts:
        raise UsageError(f"{name} is not a saved conversation: it must start with `## System` or `## User`.")
    system, turns = None, list[Turn]()
    for title, section in zip(parts[::2], parts[1::2], strict=True):
        said = re.sub(rf"(?m)^\\(?=\\*## {titles}[ \t]*$)", "", re.sub(r"\n\n?\Z", "", section))
        field = {"Reasoning": "reasoning", "Assistant": "answer"}.get(title)
        if title == "User":
            turns.append(Turn(said))
        elif title == "Picture" and turns and not (turns[-1].reasoning or turns[-1].answer):
            turns[-1].pictures += (_linked_picture(said, Path(name)),)
        elif title == "System" and not turns and system is None:
            system = said
        elif field and turns and not (getattr(turns[-1], field) or turns[-1].answer):
            setattr(turns[-1], field, said)
        else:
            raise UsageError(
                f"{name} has `## {title}` out of turn. If it is part of a message, put \\ before it."
            )
    return system, turns


def _linked_picture(section: str, transcript: Path) -> bytes:
    link = _LINK.fullmatch(section.strip())
    if not link or "\0" in (name := unquote(link[1], errors="surrogateescape")):
        raise UsageError(f"{transcript} has a `## Picture` that is not one link, such as ![](photo.png).")
    return read_picture(transcript.absolute().parent / name, warn=SILENT.note)
