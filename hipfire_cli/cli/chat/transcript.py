"""A conversation as Markdown, which can be read back."""

import re

from hipfire_cli.engine.conversation import Turn
from hipfire_cli.errors import UsageError

FORMAT = 1
_TITLES = "(System|User|Reasoning|Assistant)"
_HEADING = re.compile(rf"^## {_TITLES}[ \t]*(?:\n\n?|\Z)", re.MULTILINE)
# A line of a message that looks like a heading of ours gets a backslash, as does one that has some already.
_LIKE_A_HEADING = rf"(?m)^(?=\\*## {_TITLES}[ \t]*$)"


def as_markdown(system: str | None, turns: list[Turn]) -> str:
    sections = [("System", system)]
    for turn in turns:
        sections += [("User", turn.question), ("Reasoning", turn.reasoning), ("Assistant", turn.answer)]
    escaped = [(title, re.sub(_LIKE_A_HEADING, r"\\", text)) for title, text in sections if text]
    return "\n".join(
        [*(f"## {title}\n\n{text}\n" for title, text in escaped), f"<!-- hipfire chat {FORMAT} -->\n"]
    )


def from_markdown(text: str, name: object) -> tuple[str | None, list[Turn]]:
    """The system message and the turns. A file without a version is in the first format."""
    marker = re.search(r"^<!-- hipfire chat (\d{1,9}) -->\s*\Z", text, re.MULTILINE)
    if marker and int(marker[1]) != FORMAT:
        raise UsageError(f"{name} was saved by a later version of hipfire.")
    body = text[: marker.start()] if marker else text
    before, *parts = _HEADING.split(body)
    if before.strip() or not parts:
        raise UsageError(f"{name} is not a saved conversation: it must start with `## System` or `## User`.")
    system, turns = None, list[Turn]()
    for title, section in zip(parts[::2], parts[1::2], strict=True):
        said = re.sub(rf"(?m)^\\(?=\\*## {_TITLES}[ \t]*$)", "", re.sub(r"\n\n?\Z", "", section))
        field = {"Reasoning": "reasoning", "Assistant": "answer"}.get(title)
        if title == "User":
            turns.append(Turn(said))
        elif title == "System" and not turns and system is None:
            system = said
        elif field and turns and not (getattr(turns[-1], field) or turns[-1].answer):
            setattr(turns[-1], field, said)
        else:
            raise UsageError(
                f"{name} has `## {title}` out of turn. If it is part of a message, put \\ before it."
            )
    return system, turns
