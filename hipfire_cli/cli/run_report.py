"""What `hipfire run` says on stderr: a line for each traced window, then warnings and statistics."""

import json

from hipfire_cli.cli.terminal import Terminal
from hipfire_cli.engine import Result
from hipfire_cli.speculation.window import Window
from hipfire_cli.text.tokenizer import Tokenizer


def trace_line(window: Window, tokenizer: Tokenizer) -> str:
    """Drafts are marked + if kept and - if not; the target's own token follows the arrow."""

    def spelt(token: int) -> str:
        return json.dumps(tokenizer.decode([token]), ensure_ascii=False)

    drafts = [
        f"{'+' if at < window.accepted else '-'}{spelt(token)}" for at, token in enumerate(window.drafts)
    ]
    counts = f"{window.source:<5} kept {window.accepted}/{len(drafts)} {window.ms:7.2f} ms"
    return f"{counts}  {' '.join([*drafts, '->', spelt(window.emitted[-1])])}"


def report(result: Result, retirement: str | None, terminal: Terminal) -> None:
    if warning := _warning(result):
        terminal.warn(warning)
    terminal.inform(_statistics(result, retirement))


def _warning(result: Result) -> str | None:
    only_reasoned = result.reasoning and not result.text
    if result.finish_reason == "stop":
        return (
            "The answer is empty: the model stopped while thinking. Try --no-think."
            if only_reasoned
            else None
        )
    count = len(result.token_ids)
    if count == result.settings["max_tokens"]:
        limit, flag = f"the limit of {count} tokens", "-n"
    else:
        limit, flag = f"the context of {result.settings['context']} tokens", "-c"
    if only_reasoned:
        return f"The answer is empty: thinking used up {limit}. Raise {flag}, or use --no-think."
    return f"The reply was cut short by {limit}. {flag} raises it."


def _statistics(result: Result, retirement: str | None) -> str:
    timings, speculation = result.timings, result.speculation
    parts = [
        f"{len(result.token_ids)} tokens at {timings.decode_tok_s:.1f} tok/s",
        f"prompt {result.prompt_tokens} at {timings.prefill_tok_s:.0f} tok/s",
        f"load {timings.load_s:.1f} s",
    ]
    if speculation.drafted:
        kept = f"kept {speculation.accepted} of {speculation.drafted} drafts"
        parts.append(f"{speculation.mode} {kept} in {speculation.windows} windows")
    if retirement:
        parts.append(f"{speculation.mode} retired, as {retirement}")
    return " | ".join(parts)
