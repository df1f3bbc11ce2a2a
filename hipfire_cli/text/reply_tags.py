"""The tags with which a model marks the reasoning and the tool calls in its reply."""

from typing import NamedTuple

GEMMA_QUOTE = '<|"|>'


class ReplyTags(NamedTuple):
    """`open_reasoning` starts with `reasoning_token`, and `gap` comes between its end and the answer."""

    reasoning_token: str
    open_reasoning: str
    close_reasoning: str
    gap: str
    of_calls: tuple[str, ...]  # the opening, the closing, and any others

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.reasoning_token, self.close_reasoning, *self.of_calls


QWEN_TAGS = ReplyTags("<think>", "<think>", "</think>", "\n\n", ("<tool_call>", "</tool_call>"))
GEMMA_TAGS = ReplyTags(
    "<|channel>", "<|channel>thought", "<channel|>", "", ("<|tool_call>", "<tool_call|>", GEMMA_QUOTE)
)


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt ends inside reasoning that the model is to continue."""
    return prompt.rstrip().endswith((QWEN_TAGS.open_reasoning, GEMMA_TAGS.open_reasoning))
