"""The names of models that are not paths: `CARD[:quant]` and `owner/repo[:quant]`."""

import difflib
import re
from dataclasses import dataclass

from hipfire_cli.errors import ModelError
from hipfire_cli.weights.cards import Card, Source, cards
from hipfire_cli.weights.file_names import QUANT

_REPOSITORY = re.compile(
    r"((https://)?(hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w.-]+))?"
)


@dataclass(frozen=True)
class Named:
    name: str
    source: Source
    card: Card | None = None


def parse_name(text: str) -> Named | None:
    if card := cards().get(text.lower()):
        return Named(card.name, card.source, card)
    name, _, quant = text.rpartition(":")
    card = cards().get(name.lower())
    if card and card.source.repository and re.fullmatch(QUANT, quant, re.IGNORECASE):
        return Named(f"{card.name}:{quant}", Source(repository=card.source.repository, quant=quant), card)
    match = _REPOSITORY.fullmatch(text)
    if match and not match["repository"].lower().endswith(".gguf"):
        return Named(text, Source(repository=match["repository"], quant=match["quant"]))
    return None


def unknown_name(text: str, *, takes_paths: bool = False) -> ModelError:
    nearest = difflib.get_close_matches(text.lower(), cards(), n=1)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    fault, paths = ("neither a file nor", "a GGUF path, ") if takes_paths else ("not", "")
    return ModelError(
        f"{text!r} is {fault} a known model. {hint}"
        f"Use {paths}owner/repo[:quant], or one of {', '.join(cards())}"
    )


def card_of(repository: str) -> Card | None:
    return next((card for card in cards().values() if card.source.repository == repository), None)
