"""The markup of each family of chat models, in a file each, and the table that finds a model's own."""

from collections.abc import Container

from hipfire_cli.text.formats.base import ChatFormat
from hipfire_cli.text.formats.gemma import Gemma
from hipfire_cli.text.formats.granite import Granite
from hipfire_cli.text.formats.llama import Llama
from hipfire_cli.text.formats.mistral import Mistral, MistralList, MistralWithIds, MistralWithoutTools
from hipfire_cli.text.formats.qwen import QwenJson, QwenXml
from hipfire_cli.text.formats.smollm import SmolLM

FORMATS: tuple[ChatFormat, ...] = (
    *(Gemma(), Granite(), SmolLM(), QwenXml(), QwenJson()),
    *(MistralWithIds(), MistralList(), Mistral(), Llama(), MistralWithoutTools()),
)
DEFAULT = QwenJson()  # which a prompt describes if the template knows no tools


def format_of_template(source: str) -> ChatFormat:
    """The first format whose sign the template has."""
    return next((each for each in FORMATS if each.template_sign in source), DEFAULT)


def format_of_vocabulary(markup: Container[str]) -> ChatFormat | None:
    """The format whose token the model has, which it writes under any template."""
    return next((each for each in FORMATS if each.vocabulary_sign in markup), None)
