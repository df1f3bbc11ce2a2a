"""`hipfire chat`. Its parts import heavy packages, so they are loaded only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from hipfire_cli.cli import flags
from hipfire_cli.cli.flags import OUTPUT, PROMPT, CacheFlags, ModelFlags, ReplyFlags
from hipfire_cli.settings import Settings


def chat(
    *,
    loading: ModelFlags,
    keep_alive: flags.KeepAliveFlag = None,
    caching: CacheFlags,
    replying: ReplyFlags,
    resume: Annotated[
        Path | None,
        Option(metavar="FILE", help="Go on with a conversation that /save wrote.", rich_help_panel=PROMPT),
    ] = None,
    no_history: Annotated[
        bool, Option("--no-history", help="Do not read or save what is typed.", rich_help_panel=PROMPT)
    ] = False,
    plain: Annotated[
        bool, Option("--plain", help="Show replies as written, not as Markdown.", rich_help_panel=OUTPUT)
    ] = False,
    quiet: flags.QuietFlag = False,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each reply.", rich_help_panel=OUTPUT)
    ] = False,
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
    from hipfire_cli.cli.prompt_input import read_text
    from hipfire_cli.engine.conversation import Conversation

    options = replying.options()
    with Screen(quiet=quiet, markdown=not plain) as screen:
        settings = Settings.from_environment(note=screen.warn)
        settings = caching.applied_to(flags.with_keep_alive(settings, keep_alive))
        saved = from_markdown(read_text(resume, warn=screen.warn), resume) if resume else None
        with loading.attach_or_open(replying.spec, settings, screen) as engine:
            session = Session(Conversation(engine, options), screen, as_json=as_json)
            if saved:
                session.resume(*saved)
            if status := session.run(None if no_history else settings.data_directory):
                raise Exit(status)
