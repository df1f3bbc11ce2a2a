"""The chat template: the Jinja program in a model file that turns messages into the model's prompt.

Only the template may write control tokens. Those that it writes or builds are marked, and the tokenizer
reads all others as text, however the template joins or cuts what a caller supplied.
"""

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence

from hipfire_cli.errors import ContextError, ModelError, UsageError
from hipfire_cli.system.child import ChildEnded, Sandbox
from hipfire_cli.system.console import neutralise
from hipfire_cli.text.formats import format_of_template, format_of_vocabulary
from hipfire_cli.text.messages import PICTURE, Message
from hipfire_cli.text.prompt_file import MAX_BYTES
from hipfire_cli.text.tokenizer import Tokenizer, check_unicode, unmarked
from hipfire_cli.text.vocabulary import MetadataSource

MAX_SECONDS, MAX_MEMORY, MAX_LENGTH = 5.0, 1 << 30, 1 << 26  # of one rendering
FALLBACK_NOTE = "This model has no chat template, so ChatML is used. --raw sends the prompt as it is."

_SANDBOX = Sandbox("hipfire_cli.text.sandbox:serve", MAX_MEMORY, MAX_SECONDS, MAX_LENGTH)
_OPTIONS = ("enable_thinking", "reasoning_effort")
_MOST_TOOLS = 4096
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """A model's template. With no source it is ChatML and `is_fallback` is true: show `FALLBACK_NOTE`.

    Its `format` reads reasoning, and its `call_format` calls. They differ under a foreign template.
    It is compiled on first use, so a model with a broken template still runs raw prompts.
    """

    def __init__(
        self, source: str | None, bos_token: str = "", eos_token: str = "", markup: Container[str] = ()
    ) -> None:
        self.is_fallback = not source
        self.source = source or _CHATML
        self.takes_tools = bool(re.search(r"\btools\b", self.source))
        self.call_format = format_of_template(self.source)
        self.format = format_of_vocabulary(markup) or self.call_format
        self.switches_thinking = bool(re.search(rf"\b{self.call_format.think_variable}\b", self.source))
        self.trims = "trim" in self.source or "strip" in self.source
        self.for_tools = self  # A file may have a second template, for requests with tools.
        self._special_tokens = {"bos_token": bos_token, "eos_token": eos_token}

    @classmethod
    def from_metadata(
        cls, metadata: MetadataSource, tokenizer: Tokenizer, override: str | None = None
    ) -> "ChatTemplate":
        """A model file's template. `override` takes its place, and that of its one for tools."""
        vocabulary = tokenizer.vocabulary
        bos = tokenizer.decode([] if vocabulary.bos_id is None else [vocabulary.bos_id])
        eos = tokenizer.decode(vocabulary.eos_ids[:1])
        template = cls(override or metadata.string("tokenizer.chat_template", ""), bos, eos, tokenizer.markup)
        if not override and (source := metadata.string("tokenizer.chat_template.tool_use", "")):
            template.for_tools = cls(source, bos, eos, tokenizer.markup)
        return template

    def render(
        self,
        messages: Sequence[Message],
        *,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, object]] | None = None,
        add_generation_prompt: bool = True,
        others: Mapping[str, object] | None = None,
        marker: Tokenizer | None = None,
    ) -> str:
        """The prompt for these messages. An option left at None gets the template's own default.

        `others` are further variables, which cannot stand in for those named here.
        With a `marker`, the result is for its `encode_marked`.
        """
        options = {self.call_format.think_variable: enable_thinking, "reasoning_effort": reasoning_effort}
        mark, markup = (marker.mark, marker.markup_pattern) if marker else (str, None)
        variables = {
            **{name: value for name, value in (others or {}).items() if name not in _OPTIONS},
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            **{name: mark(token) for name, token in self._special_tokens.items()},
            **{name: value for name, value in options.items() if value is not None},
        }
        try:
            outcome, text = _SANDBOX.ask(json.dumps([self.source, markup, variables], default=_plain))
        except MemoryError:
            outcome, text = "fault", f"it needs more than {MAX_MEMORY >> 20:,} MiB of memory"
        except ChildEnded as end:
            outcome = "fault"
            text = f"it ran for more than {MAX_SECONDS:g} s" if end.out_of_time else f"its process {end}"
        if outcome == "refusal":
            raise UsageError(f"the model's chat template refuses this request: {_brief(text)}")
        if outcome == "fault":
            raise ModelError(f"the model's chat template failed: {_brief(text)}. --raw runs without it")
        return str(text)


def _plain(value: object) -> object:
    """What JSON has no form for, such as a client library's objects, as plain data."""
    if isinstance(value, Mapping):
        return dict(value)
    return getattr(value, "__dict__", None) or (list(value) if isinstance(value, Iterable) else str(value))


def check_supplied(messages: Sequence[Message], tools: Sequence[object], *others: object) -> None:
    """Refuses what is too large for a template, or is not text and could pass for a mark."""
    if len(tools) > _MOST_TOOLS:
        raise UsageError(f"There are {len(tools):,} tools, and the limit is {_MOST_TOOLS:,}.")
    messages = [{**message, "content": PICTURE.sub("", str(message["content"]))} for message in messages]
    try:
        supplied = json.dumps([messages, tools, *others], ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The messages cannot be given to a chat template: {_brief(error)}.") from None
    if len(supplied) > 2 * MAX_BYTES:  # JSON doubles a line break
        raise ContextError(f"The messages are over the limit of {2 * MAX_BYTES >> 20} MiB. Shorten them.")
    check_unicode(supplied)


def _brief(error: object) -> str:
    return neutralise(" ".join(unmarked(str(error)).split())[:300]).rstrip(".")
