"""The chat template: the Jinja program in a model file that turns messages into the model's prompt.

Only the template may write control tokens. Those in its own strings are marked before it runs, and
the tokenizer reads all others as text, however the template joins or cuts what a caller supplied.
"""

import json
import re
from collections.abc import Mapping, Sequence

from hipfire_cli.errors import ContextError, ModelError, UsageError
from hipfire_cli.text.control_characters import neutralise
from hipfire_cli.text.messages import Message
from hipfire_cli.text.prompt_file import MAX_BYTES
from hipfire_cli.text.reply_tags import GEMMA_TAGS
from hipfire_cli.text.tokenizer import Tokenizer, check_unicode, unmarked
from hipfire_cli.text.tools import OPEN_CALL, CallForm
from hipfire_cli.text.vocabulary import MetadataSource

FALLBACK_NOTE = "This model has no chat template, so ChatML is used. --raw sends the prompt as it is."

_MOST_TOOLS = 4096
# The first of these that a template has tells how its model writes a call.
_CALL_SIGNS: dict[str, CallForm] = {
    GEMMA_TAGS.of_calls[0]: "gemma",
    "<function=": "xml",
    OPEN_CALL: "json",
    '"parameters"': "bare",
}
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """A model's template. With no source it is ChatML and `is_fallback` is true: show `FALLBACK_NOTE`.

    It is compiled on first use, so a model with a broken template still runs raw prompts.
    """

    def __init__(self, source: str | None, bos_token: str = "", eos_token: str = "") -> None:
        self.is_fallback = not source
        self.source = source or _CHATML
        self.takes_tools = bool(re.search(r"\btools\b", self.source))
        self.call_form: CallForm = next(
            (form for sign, form in _CALL_SIGNS.items() if sign in self.source), "json"
        )
        self.trims = "trim" in self.source or "strip" in self.source
        self.for_tools = self  # A file may have a second template, for requests with tools.
        self._special_tokens = {"bos_token": bos_token, "eos_token": eos_token}

    @classmethod
    def from_metadata(
        cls, metadata: MetadataSource, tokenizer: Tokenizer, override: str | None = None
    ) -> "ChatTemplate":
        """`override` takes the place of the file's own, and of its one for tools."""
        vocabulary = tokenizer.vocabulary
        bos = tokenizer.decode([] if vocabulary.bos_id is None else [vocabulary.bos_id])
        eos = tokenizer.decode(vocabulary.eos_ids[:1])
        template = cls(override or metadata.string("tokenizer.chat_template", ""), bos, eos)
        if not override and (source := metadata.string("tokenizer.chat_template.tool_use", "")):
            template.for_tools = cls(source, bos, eos)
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
        """An option left at None stays undefined, so the template's own default applies.

        `others` are further variables, which cannot stand in for those named here.
        With a `marker`, the result is for its `encode_marked`.
        """
        from hipfire_cli.text import sandbox

        options = {"enable_thinking": enable_thinking, "reasoning_effort": reasoning_effort}
        mark, marks = (marker.mark, marker.literal_marks) if marker else (str, ())
        variables = {
            **{name: value for name, value in (others or {}).items() if name not in options},
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            **{name: mark(token) for name, token in self._special_tokens.items()},
            **{name: value for name, value in options.items() if value is not None},
        }
        try:
            return sandbox.compile_template(self.source).render(variables, marks)
        except sandbox.Refusal as refusal:
            raise UsageError(f"the model's chat template refuses this request: {_brief(refusal)}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(
                f"the model's chat template failed: {_brief(error)}. --raw runs without it"
            ) from error


def check_supplied(messages: Sequence[Message], tools: Sequence[object], *others: object) -> None:
    """Refuse what is too large for a template, or is not text and could pass for a mark."""
    from hipfire_cli.text.sandbox import plain

    if len(tools) > _MOST_TOOLS:
        raise UsageError(f"There are {len(tools):,} tools, and the limit is {_MOST_TOOLS:,}.")
    try:
        supplied = json.dumps([messages, tools, *others], ensure_ascii=False, default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The messages cannot be given to a chat template: {_brief(error)}.") from None
    if len(supplied) > 2 * MAX_BYTES:  # JSON doubles a line break
        raise ContextError(f"The messages are over the limit of {2 * MAX_BYTES >> 20} MiB. Shorten them.")
    check_unicode(supplied)


def _brief(error: Exception) -> str:
    return neutralise(" ".join(unmarked(str(error)).split())[:300]).rstrip(".") or type(error).__name__
