"""`hipfire chat`. Its parts import heavy packages, so they are loaded only when it runs."""

from pathlib import Path
from typing import Any

from click.exceptions import Exit

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import flag
from hipfire_cli.request.options import OUTPUT, PROMPT
from hipfire_cli.settings import MODEL, PREFIX_CACHE


@flags.shared(MODEL, "keep_alive", PREFIX_CACHE, *flags.REPLY)
@flag("--image images", "Add a picture to the first message. Repeatable.", PROMPT, type=Path, multiple=True)
@flag("--resume", "Go on with a conversation that /save wrote.", PROMPT, type=Path)
@flag("--no-history", "Do not read or save what is typed.", PROMPT)
@flag("--plain", "Show replies as written, not as Markdown.", OUTPUT)
@flags.quiet
@flag("--json as_json", "Print a line of JSON for each reply.", OUTPUT)
def chat(
    images: tuple[Path, ...],
    resume: Path | None,
    no_history: bool,
    plain: bool,
    quiet: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Talk with a model. /help lists the commands and keys.

    If standard input is not a terminal, each of its lines is a message or a command.

    Examples:
        hipfire chat
        hipfire chat -m smollm2:1.7b --system "Answer in one sentence."
        printf 'Name a planet.\\nName its moons.\\n' | hipfire chat --json
    """
    from hipfire_cli.cli.chat.screen import Screen
    from hipfire_cli.cli.chat.session import Session
    from hipfire_cli.cli.chat.transcript import from_markdown
    from hipfire_cli.cli.prompt_input import read_picture, read_text
    from hipfire_cli.engine.conversation import Conversation

    options = flags.options(given)
    with Screen(quiet=quiet, markdown=not plain) as screen:
        settings = flags.settings(given, screen)
        saved = from_markdown(read_text(resume, warn=screen.warn), resume) if resume else None
        # Standard input has the messages, so - is a file's name here.
        pictures = [read_picture(file.absolute(), warn=screen.warn) for file in images]
        with flags.attach_or_open(settings, screen) as engine:
            session = Session(Conversation(engine, options), screen, as_json=as_json)
            if saved:
                session.resume(*saved)
            for picture in pictures:
                session.attach_picture(picture)
            if status := session.run(None if no_history else settings.data_directory):
                raise Exit(status)
