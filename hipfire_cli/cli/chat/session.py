"""The chat's loop: read an entry, then obey it or answer it."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from hipfire_cli.cli.chat import commands
from hipfire_cli.cli.chat.screen import Screen, Stopped
from hipfire_cli.cli.prompt_input import open_input
from hipfire_cli.cli.terminal import print_json
from hipfire_cli.engine import Result
from hipfire_cli.engine.conversation import Conversation, Turn
from hipfire_cli.errors import ContextError, ModelError, UsageError
from hipfire_cli.text.prompt_file import check_decoded, decode_lines


@dataclass
class Session:
    conversation: Conversation
    screen: Screen
    as_json: bool

    def run(self, history_folder: Path | None) -> int:
        """The exit status. A script learns of the first entry that failed; a person has seen it."""
        if not self.screen.interactive:
            return self._follow(line.rstrip("\n") for line in decode_lines(open_input(Path("-"))))
        from hipfire_cli.cli.chat.editor import typed_entries

        self.screen.inform("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        with closing(typed_entries(history_folder, self.screen)) as entries:
            self._follow(entries)
        return 0

    def _follow(self, entries: Iterable[str]) -> int:
        status = 0
        for entry in filter(str.strip, entries):
            try:
                check_decoded(entry)
                if commands.is_command(entry):
                    commands.obey(self, entry)
                else:
                    self.answer(entry)
            except commands.Leave:
                break
            except (UsageError, ModelError) as error:
                kept = isinstance(error, ContextError) and self.screen.interactive
                self.screen.line(f"error: {error}{' The up arrow brings it back.' * kept}", "red")
                if self.as_json:
                    print_json({"error": {"code": error.code, "message": str(error)}})
                status = status or error.exit_code
            except KeyboardInterrupt:
                if not self.screen.interactive:
                    raise
        return status

    def answer(self, question: str, *, replace_last: bool = False) -> None:
        conversation, screen, turn = self.conversation, self.screen, Turn(question)
        forgotten = conversation.forgotten
        try:
            with screen.replying(), closing(conversation.reply(turn, replace_last=replace_last)) as pieces:
                for piece in pieces:
                    if not self.as_json:
                        (screen.answer if piece.kind == "answer" else screen.reasoning)(piece.text)
                    screen.check_stop()
        except Stopped:
            screen.inform("Stopped." if turn.answer or turn.reasoning else "Stopped, and nothing was added.")
        if self.as_json:
            stopped = {"text": turn.answer, "reasoning": turn.reasoning, "finish_reason": "interrupted"}
            print_json(asdict(turn.result) if turn.result else stopped)
        if conversation.forgotten > forgotten:
            screen.warn(
                f"The context is full, so the model no longer sees the first {conversation.forgotten} of "
                f"{len(conversation.turns)} exchanges. /save still writes them all."
            )
        if turn.result:
            self._report(turn.result)

    def _report(self, result: Result) -> None:
        count, context = len(result.token_ids), self.conversation.engine.context
        if result.finish_reason == "length" and count == result.settings["max_tokens"]:
            self.screen.warn(f"The reply was cut short at {count} tokens. /set max_tokens raises the limit.")
        elif result.finish_reason == "length":
            self.screen.warn(f"The reply was cut short by the context of {context} tokens. -c raises it.")
        elif not result.text:
            self.screen.warn("The answer is empty. /retry asks again.")
        self.screen.inform(
            f"{count} tokens at {result.timings.decode_tok_s:.1f} tok/s | "
            f"prompt {result.prompt_tokens}, {result.cached_tokens} cached | "
            f"context {(result.prompt_tokens + count) / context:.0%} full"
        )
